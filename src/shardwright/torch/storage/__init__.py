"""Weights on disk: filling a model that has none, training checkpoints, and models for `from_pretrained`."""
