"""Moved to `analysis.sharding_strategies`."""

from shardwright.torch.analysis.sharding_strategies import relate

__all__ = ["relate"]
