"""Whole models: from tokens to logits, at once or step by step."""
