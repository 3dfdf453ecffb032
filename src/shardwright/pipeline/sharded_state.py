"""The sizes of parameters under FSDP: as shards, and while they are gathered."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from math import prod
from typing import NamedTuple

from shardwright.core.graph import Graph, Op, Parameter
from shardwright.core.placement import Placement, Shard
from shardwright.cost import optimizer
from shardwright.pipeline.block_collectives import parameters_of, read_by_backward
from shardwright.pipeline.collective_buckets import ParameterLayout
from shardwright.pipeline.recompute_segments import Segment


class GatheredSizes(NamedTuple):
    """Of the parameters of one block."""

    parameters: tuple[str, ...] = ()
    read_by_backward: frozenset[str] = frozenset()
    forward_bytes: int = 0  # of the weights and their casts
    backward_bytes: int = 0
    staging_bytes: int = 0  # the copies that a gather makes
    gradient_bytes: int = 0
    early_gradient_bytes: int = 0  # the part of those that a fused loss makes in the forward pass
    scratch_bytes: int = 0  # beside the whole gradients, for the last of them
    reducing_bytes: int = 0  # the copies that a reduction makes
    shard_gradient_bytes: int = 0

    def without(self, weights: bool, gradients: bool) -> "GatheredSizes":
        """What still comes and goes if the block keeps these."""
        sizes = self._replace(forward_bytes=0, backward_bytes=0) if weights else self
        return sizes._replace(gradient_bytes=0, early_gradient_bytes=0) if gradients else sizes


def sent_bytes(parameter: Parameter) -> int:
    return parameter.size_bytes // 2 if parameter.only_in_bf16 else parameter.size_bytes


def gathered_bytes(parameter: Parameter) -> int:
    """With its cast, unless it is gathered as that."""
    return sent_bytes(parameter) + (0 if parameter.only_in_bf16 else parameter.cast_bytes)


def as_shard(parameter: Parameter, dp: Placement, degree: int) -> Parameter:
    """The first rank's, which is the largest."""
    if not isinstance(dp, Shard):
        return parameter
    shape, itemsize = dp.local_shape(parameter.shape, 0, degree), parameter.size_bytes / prod(parameter.shape)
    return replace(parameter, shape=shape, size_bytes=int(itemsize * prod(shape)), cast_bytes=0)


def whole_bytes(graph: Graph, names: Iterable[str], shards: Mapping[str, Parameter]) -> tuple[int, int]:
    """What these weights and their gradients add to the shards while they are whole. A gradient has no shard yet."""
    pairs = [(graph.parameters[name], shards[name]) for name in names if shards[name] != graph.parameters[name]]
    gradients = (optimizer.gradient_bytes(whole) - optimizer.gradient_bytes(shard) for whole, shard in pairs)
    return sum(gathered_bytes(whole) for whole, _ in pairs), sum(gradients)


def gathered_sizes(
    graph: Graph,
    segment: Segment,
    whole: Collection[str],
    layouts: Mapping[str, ParameterLayout],
    shards: Mapping[str, Parameter],
) -> GatheredSizes:
    """Of a segment's parameters, other than those that stay `whole`."""
    own = {name: graph.parameters[name] for name in parameters_of(graph, segment) if name not in whole}
    ops, again = [graph.ops[index] for index in segment.ops], read_by_backward(graph, segment).intersection(own)
    early = {name for op in ops if op.fused_loss for name in op.parameters}
    gradients = {name: optimizer.gradient_bytes(each) for name, each in own.items()}
    small = [name for name in own if layouts[name].block is None]
    joined = small if len(small) > 1 else []  # they are copied into one message
    return GatheredSizes(
        tuple(own),
        again,
        sum(map(gathered_bytes, own.values())),
        sum(gathered_bytes(own[name]) for name in again),
        sum(sent_bytes(each) for name, each in own.items() if layouts[name].is_copied or name in joined),
        sum(gradients.values()),
        sum(size_bytes for name, size_bytes in gradients.items() if name in early),
        max((op.scratch_bytes for op in ops if op.defers), default=0),
        int(sum(size_bytes * layouts[name].staging_copies for name, size_bytes in gradients.items()))
        + sum(gradients[name] for name in joined if not layouts[name].is_copied),
        sum(shards[name].size_bytes for name, size_bytes in gradients.items() if size_bytes),
    )


def shared_or_changed(graph: Graph, blocks: Iterable[Iterable[int]]) -> set[str]:
    """The parameters that several of these blocks use, or that the forward pass changes."""
    used: set[str] = set()
    found = set(graph.copied)
    for block in blocks:
        names = {name for index in block for name in graph.ops[index].parameters}
        found |= names & used | {name for index in block for name in graph.ops[index].updates if name in names}
        used |= names
    return found


def without_saved_casts(graph: Graph) -> Graph:
    """Autograd saves autocast's copy of a frozen weight, but one that is gathered in bf16 has no such copy."""
    casts = {
        name: sent_bytes(each) for name, each in graph.parameters.items() if each.only_in_bf16 and not each.trained
    }

    def without(op: Op) -> Op:
        cast_bytes = sum(casts.get(name, 0) for name in op.parameters)
        return replace(op, saved_bytes=op.saved_bytes - cast_bytes) if 0 < cast_bytes <= op.saved_bytes else op

    return replace(graph, ops=tuple(map(without, graph.ops))) if casts else graph
