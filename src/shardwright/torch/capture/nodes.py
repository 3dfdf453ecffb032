"""Moved to `nodes`."""

from shardwright.torch.nodes import is_random, where

__all__ = ["is_random", "where"]
