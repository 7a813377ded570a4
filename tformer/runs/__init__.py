"""The run folder, and the trained model that it holds."""
