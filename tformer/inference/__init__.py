"""Runs a `ModelBundle`: searches for its outputs, and reads its predictions of given tokens."""
