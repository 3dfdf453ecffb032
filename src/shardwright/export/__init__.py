"""Writes what we know in the forms that other tools read."""
