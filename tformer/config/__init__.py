"""Frozen dataclasses of JSON values that describe a model and an experiment."""
