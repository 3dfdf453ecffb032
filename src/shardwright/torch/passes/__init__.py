"""Rewrites of a captured program. Each pass takes a program and returns another that computes the same loss."""

from collections.abc import Callable, Mapping

from shardwright.core.placement import Shard
from shardwright.torch.capture.relating import Related
from shardwright.torch.collectives import AxisGroup
from shardwright.torch.passes.attention import simplify_attention
from shardwright.torch.passes.chunked_loss import chunk_losses
from shardwright.torch.passes.experts import group_experts
from shardwright.torch.passes.tensor_parallel import split_layers
from shardwright.torch.program import Program


def before_splitting(program: Program) -> Program:
    """The passes whose ops have a sharding strategy of their own. Splits are chosen for the result."""
    return chunk_losses(program)


def for_rank(
    program: Program, shards: Mapping[str, Shard], tp_group: AxisGroup, related: Related | None = None
) -> Program:
    """The remaining passes, which choose kernels for one rank's part of each tensor."""
    return group_experts(simplify_attention(split_layers(program, shards, tp_group, related)))


def with_passes(
    capture: Callable[..., Program], shards: Mapping[str, Shard], tp_group: AxisGroup
) -> Callable[..., Program]:
    """`capture`, followed by all the passes."""
    return lambda *args: for_rank(before_splitting(capture(*args)), shards, tp_group)
