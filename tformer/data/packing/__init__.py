"""From examples to the rows of training batches, tokenized once and cached."""
