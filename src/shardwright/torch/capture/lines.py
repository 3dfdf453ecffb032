"""Moved to `source_lines`."""

from shardwright.torch.source_lines import is_users, source_line

__all__ = ["is_users", "source_line"]
