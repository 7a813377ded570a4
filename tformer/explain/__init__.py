"""Looking inside a model: helpers for taps, and the attention page."""
