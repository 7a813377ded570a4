"""What a run needs, found without training it."""
