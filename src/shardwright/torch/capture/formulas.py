"""Moved to `ops.cost`."""

from shardwright.torch.ops.cost import arithmetic

__all__ = ["arithmetic"]
