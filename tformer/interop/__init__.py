"""Other libraries: Flax modules, and Hugging Face models in both directions."""
