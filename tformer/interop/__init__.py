"""Bridges to other libraries: Flax modules, and the import and export of Hugging Face models."""
