"""The sets of dimensions that are split together: a block's heads, its hidden units, the residual stream.

A region is found by splitting one dimension of one parameter, and following that through the ops in both directions.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

from shardwright.core.placement import Shard
from shardwright.sharding.attention_heads import find_heads
from shardwright.sharding.op_propagation import Choice, Follower


@dataclass(eq=False)
class Region:
    lone: bool  # it ends at the ops that use its parameter
    shards: dict[int, Shard] = field(default_factory=dict)  # by value
    choices: dict[int, Choice] = field(default_factory=dict)  # by op
    stops: list[tuple[int, int]] = field(default_factory=list)  # the ops that need one of its values whole, and where
    tangled: bool = False  # it reaches a tensor along two dimensions
    cuts_heads: bool = False
    fused: bool = False  # the model cuts the dimension into pieces, and the split does not follow them


class Regions:
    def __init__(self, follower: Follower) -> None:
        self.follower, self.graph = follower, follower.graph
        self.heads = find_heads(follower)
        self.all: list[Region] = []
        self._reached: dict[tuple[int, Shard], Region] = {}
        for value, shard in self.seeds():
            self._explore(value, shard)
        self._best: dict[tuple[int, int], Region] = {}
        parameters = set(self.graph.parameters.values())
        for region in sorted(self.all, key=lambda region: (not region.fused, len(region.choices))):
            self._best |= {(value, region.shards[value].dim): region for value in parameters & region.shards.keys()}

    def seeds(self) -> Iterator[tuple[int, Shard]]:
        for value in self.graph.parameters.values():
            for dim in range(len(self.graph.values[value].shape)):
                if shard := self.follower.plain(value, dim):
                    yield value, shard

    def of(self, parameter: int, dim: int) -> Region | None:
        """The one that suits the model best, which for a fused dimension is by segment."""
        return self._best.get((parameter, dim))

    def pieces(self, parameter: int, dim: int) -> int:
        """Into how many the model cuts a parameter's dimension: 3 for fused q, k and v."""
        region = self.of(parameter, dim)
        if region is None:
            return 1
        segments = region.shards[parameter].segments
        counts = [len(segments) * self.graph.values[parameter].shape[dim] // sum(segments)]
        if self.graph.compiled or region.fused:  # the region has kept to a plain split
            cuts = (self.follower.bounds.get((value, its.dim), ()) for value, its in region.shards.items())
            size = self.graph.values[parameter].shape[dim]
            counts += [len(edges) - 1 for edges in cuts if max(edges, default=0) == size]
        return max(counts)

    def cut_heads(self, parameter: int, dim: int) -> int:
        """The number of heads along a parameter's dimension if a split would cut through one, and otherwise 0."""
        heads = self.heads.get((parameter, dim), 0)
        return heads if heads % self.follower.parts else 0

    def lone(self, parameter: int, shard: Shard) -> Region:
        return self._flood(parameter, shard, lone=True)

    def _explore(self, value: int, shard: Shard) -> None:
        if (value, shard) in self._reached:
            return
        region = self._flood(value, shard, lone=False)
        self.all.append(region)
        self._reached.update(dict.fromkeys(region.shards.items(), region))
        parameters = [(value, its.dim) for value, its in region.shards.items() if (value, its.dim) in self.heads]
        region.cuts_heads = any(self.cut_heads(*place) for place in parameters)
        for index, end in region.stops:
            op = self.graph.ops[index]
            dim, reads = region.shards[op.ends[end]].dim, end < len(op.operands)
            strategies = [strategy for strategy in op.strategies or () if strategy.dims[end] == dim]
            if any(strategy.starts for strategy in strategies):
                region.fused |= reads
                if by_segment := self.follower.at_bounds(op.ends[end], dim):
                    self._explore(op.ends[end], by_segment)
            elif len(strategies) > 1 and reads and not region.cuts_heads:  # as when it is reshaped to [3, heads, width]
                size = self.graph.values[op.ends[end]].shape[dim]
                region.fused |= any(self.graph.values[value].shape[its] == size for value, its in parameters)

    def _flood(self, seed: int, shard: Shard, lone: bool) -> Region:
        follower, region = self.follower, Region(lone, {seed: shard})
        pending = [seed]
        while pending:
            value = pending.pop()
            for index, end in follower.touching[value]:
                if index in region.choices:
                    region.tangled |= region.choices[index].placements[end] != region.shards[value]
                    continue
                choice = follower.follow(index, end, region.shards[value])
                if choice is None:
                    region.stops.append((index, end))
                    continue
                region.choices[index] = choice
                for other, its in zip(self.graph.ops[index].ends, choice.placements, strict=True):
                    if (
                        not isinstance(its, Shard)
                        or other not in follower.learned
                        or (lone and other in follower.activations)
                    ):
                        continue
                    pending += [other] * (other not in region.shards)
                    region.tangled |= region.shards.setdefault(other, its) != its
        return region
