"""Compares runs: tables, statistics and the page."""
