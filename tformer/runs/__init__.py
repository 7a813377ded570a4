"""The run folder and its checkpoints, and how a model is loaded and exported."""
