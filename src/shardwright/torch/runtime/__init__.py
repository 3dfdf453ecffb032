"""Runs one rank's part of a plan over torch.distributed."""
