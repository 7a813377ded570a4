"""Tasks, optimizers, the step and the loop."""
