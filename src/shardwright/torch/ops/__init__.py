"""The op registry. All that Shardwright knows of an op stands in one entry, in the file of the op's family."""

from shardwright.torch.ops import (  # noqa: F401 (importing a family registers its ops)
    attention,
    collectives,
    convolution,
    elementwise,
    indexing,
    losses,
    matmul,
    normalization,
    opaque,
    packing,
    reductions,
    views,
)
from shardwright.torch.ops.factors import Factor, OpCall
from shardwright.torch.ops.registry import Trait, entry, has, register

__all__ = ["Factor", "OpCall", "Trait", "entry", "has", "register"]
