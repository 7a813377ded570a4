"""Searches for the most probable sequence, over any step function."""
