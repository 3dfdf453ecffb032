"""Turns what a user names on the command line into a model, an example batch and a loss."""
