"""From text files to packed batches of tokens."""
