"""A trained model with its tokenizer: from text to its translation, continuation or score."""
