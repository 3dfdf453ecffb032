"""Moved to `analysis.costs`."""

from shardwright.torch.analysis.costs import with_costs

__all__ = ["with_costs"]
