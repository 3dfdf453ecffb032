"""Tensor-parallel regions: sets of dimensions that are sharded together, such as a block's heads or its hidden units.

A region is found by sharding one dimension of one parameter, and propagating that through the ops in both directions.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from shardwright.core.placement import Shard
from shardwright.sharding.attention_heads import find_heads
from shardwright.sharding.op_propagation import Choice, OpPropagator, strategies_along


@dataclass(eq=False)
class Region:
    single_parameter: bool  # propagation stops at the ops that use its parameter
    shards: dict[int, Shard] = field(default_factory=dict)  # by value
    choices: dict[int, Choice] = field(default_factory=dict)  # by op
    boundary: list[tuple[int, int]] = field(default_factory=list)  # each op and end that needs a value replicated
    conflicting: bool = False  # it would shard one tensor along two dimensions
    cuts_heads: bool = False
    fused: bool = False  # the model cuts the dimension into pieces, and the shards do not follow them


class Regions:
    """All the regions of a graph, for one tensor-parallel degree."""

    def __init__(self, propagator: OpPropagator) -> None:
        self.propagator, self.graph = propagator, propagator.graph
        self.heads = find_heads(propagator)  # by parameter and dimension
        self.cut_heads = {place: heads for place, heads in self.heads.items() if heads % propagator.degree}
        self.all: list[Region] = []
        self._reached: set[tuple[int, Shard]] = set()
        for value, shard in self.seeds():
            self._explore(value, shard)
        self._best: dict[tuple[int, int], Region] = {}
        parameters = set(self.graph.parameters.values())
        for region in sorted(self.all, key=lambda region: (not region.fused, len(region.choices))):
            self._best |= {(value, region.shards[value].dim): region for value in parameters & region.shards.keys()}

    def seeds(self) -> Iterator[tuple[int, Shard]]:
        """Every plain shard of every parameter."""
        for value in self.graph.parameters.values():
            for dim in range(len(self.graph.values[value].shape)):
                if shard := self.propagator.plain(value, dim):
                    yield value, shard

    def of(self, parameter: int, dim: int) -> Region | None:
        """The largest region that shards a parameter's dimension. If that is fused, one by segment is preferred."""
        return self._best.get((parameter, dim))

    def pieces(self, parameter: int, dim: int) -> int:
        """The number of pieces into which the model cuts a parameter's dimension: 3 for fused q, k and v."""
        region = self.of(parameter, dim)
        if region is None:
            return 1
        segments, size = region.shards[parameter].segments, self.graph.values[parameter].shape[dim]
        counts = [len(segments) * size // sum(segments)]
        if self.graph.compiled or region.fused:  # the shard is plain, so its segments do not show the pieces
            cuts = (self.propagator.bounds.get((value, its.dim), ()) for value, its in region.shards.items())
            counts += [len(edges) - 1 for edges in cuts if max(edges, default=0) == size]
        return max(counts)

    def unsplit_heads(self) -> dict[int, list[str]]:
        """For each number of heads that does not divide, the weights that have it."""
        names, found = {value: name for name, value in self.graph.parameters.items()}, defaultdict(list)
        for (value, _), heads in self.cut_heads.items():
            if heads > 1 and len(self.graph.values[value].shape) > 1:
                found[heads].append(names[value])
        return found

    def _explore(self, value: int, shard: Shard) -> None:
        if (value, shard) in self._reached:
            return
        region = self.grow(value, shard, single_parameter=False)
        self.all.append(region)
        self._reached.update(region.shards.items())
        parameters = [(value, its.dim) for value, its in region.shards.items() if (value, its.dim) in self.heads]
        region.cuts_heads = any(place in self.cut_heads for place in parameters)
        for index, end in region.boundary:
            op = self.graph.ops[index]
            dim, reads = region.shards[op.ends[end]].dim, end < len(op.operands)
            strategies = strategies_along(op, end, dim)
            if any(strategy.starts for strategy in strategies):
                region.fused |= reads
                if by_segment := self.propagator.by_segment(op.ends[end], dim):
                    self._explore(op.ends[end], by_segment)
            elif len(strategies) > 1 and reads and not region.cuts_heads:  # as when it is reshaped to [3, heads, width]
                size = self.graph.values[op.ends[end]].shape[dim]
                region.fused |= any(self.graph.values[value].shape[its] == size for value, its in parameters)

    def grow(self, seed: int, shard: Shard, single_parameter: bool) -> Region:
        """The region that one sharded value propagates to."""
        propagator, region = self.propagator, Region(single_parameter, {seed: shard})
        excluded = propagator.activations if single_parameter else set()
        pending = [seed]
        while pending:
            value = pending.pop()
            for index, end in propagator.touching[value]:
                if index in region.choices:
                    region.conflicting |= region.choices[index].placements[end] != region.shards[value]
                elif choice := propagator.follow(index, end, region.shards[value]):
                    region.choices[index] = choice
                    for other, its in zip(self.graph.ops[index].ends, choice.placements, strict=True):
                        if isinstance(its, Shard) and other in propagator.learned and other not in excluded:
                            if other not in region.shards:
                                pending.append(other)
                            region.conflicting |= region.shards.setdefault(other, its) != its
                else:
                    region.boundary.append((index, end))
        return region
