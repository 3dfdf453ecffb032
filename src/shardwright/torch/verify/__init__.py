"""Runs a model split and unsplit, and compares."""
