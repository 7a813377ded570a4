"""`Model` and what it runs: searches for its outputs, and its predictions of given tokens."""
