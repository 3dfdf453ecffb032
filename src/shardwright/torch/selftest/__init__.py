"""Checks a machine with the Python and torch that it has: gradients over each backend, and speed on one card."""
