"""Sharding propagation through one op: given one tensor's shard, the op's strategy and its other placements.

An op's *ends* are its operands and then its results, and `end` is a position among them.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from shardwright.core.dimension_relations import Relation, Relations, Strategy, Value
from shardwright.core.mesh import Mesh
from shardwright.core.partition_specs import Spec, placements_of
from shardwright.core.placement import PARTIAL, REPLICATE, Placement, Shard

ShardedDims = dict[tuple[str, int], tuple[str, ...]]


class Choice(NamedTuple):
    """The strategy that an op runs with, and the placements that it implies."""

    strategy: Strategy
    placements: tuple[Placement, ...]  # of each operand, and then of each result


class OpPropagator:
    """Propagates shards through the ops of one graph, for one tensor-parallel `degree`.

    With `uneven`, a dimension that is never regrouped, such as a vocabulary, need not divide. XLA can do neither that
    nor shard by segment: a shard passes through its slices and concatenations as a plain one, by moving data.
    """

    def __init__(self, graph: Relations, degree: int, uneven: bool = False) -> None:
        self.graph, self.degree, self.uneven = graph, degree, uneven
        self.touching = ops_touching(graph)
        self.bounds: dict[tuple[int, int], set[int]] = defaultdict(set)  # where ops cut a value's dimension
        for op in graph.ops:
            for strategy in op.strategies or ():
                if strategy.starts:
                    for start, size in zip(strategy.starts, self._sizes(op, strategy), strict=True):
                        self.bounds[self._cut_place(op, strategy)] |= {start, start + size}
        caches: dict[Any, dict[tuple[int, Shard], Choice | None]] = defaultdict(dict)  # identical layers share one
        self._caches = [caches[self._signature(op)] for op in graph.ops]

    @cached_property
    def learned(self) -> set[int]:
        """The values that depend on parameters. Any other value can be sharded without communication."""
        return self._descendants(set(self.graph.parameters.values()))

    @cached_property
    def activations(self) -> set[int]:
        return self._descendants(set(self.graph.inputs))

    def plain(self, value: int, dim: int) -> Shard | None:
        """The one-segment shard of a dimension, or `None` if the degree does not suit its size."""
        size = self.graph.values[value].shape[dim]
        each = -(-size // self.degree)
        possible = size > each * (self.degree - 1) and (self.uneven or size % self.degree == 0)
        return Shard(dim, (size,)) if possible else None

    def by_segment(self, value: int, dim: int) -> Shard | None:
        """The shard whose segments are the pieces into which ops cut the dimension."""
        segments = [stop - start for start, stop in pairwise(sorted(self.bounds.get((value, dim), ())))]
        return self._shard(dim, segments, self.graph.values[value].shape[dim])

    def follow(self, index: int, end: int, shard: Shard) -> Choice | None:
        """The op's first strategy in which that end has that shard, or `None` if it has no such strategy."""
        op, known = self.graph.ops[index], self._caches[index]
        if (end, shard) not in known:
            choices = (self._along(op, strategy, end, shard) for strategy in strategies_along(op, end, shard.dim))
            known[end, shard] = next(filter(None, choices), None)
        return known[end, shard]

    def _along(self, op: Relation, strategy: Strategy, end: int, shard: Shard) -> Choice | None:
        sizes = self._sizes(op, strategy)
        if strategy.plain and shard.segments != (sizes[end],):
            return None
        scales = strategy.scales or (1,) * len(sizes)
        extents = {(size, scale) for size, scale in zip(sizes, scales, strict=True) if size}
        if extents <= {(sizes[end], scales[end])} and not strategy.grain and not strategy.starts:
            return _choice(op, strategy, [None if dim is None else Shard(dim, shard.segments) for dim in strategy.dims])
        if strategy.starts:
            segments = self._sliced_segments(op, strategy, end, shard)
        else:
            common = [segment * scales[end] for segment in shard.segments]
            if any(length % ((strategy.grain or 1) * self.degree) for length in common):
                return None
            segments = [[] if any(n % scale for n in common) else [n // scale for n in common] for scale in scales]
        shards = [
            None if dim is None else self._shard(dim, own, size)
            for dim, own, size in zip(strategy.dims, segments, sizes, strict=True)
        ]
        possible = shards.count(None) == strategy.dims.count(None) and shards[end] == shard
        return _choice(op, strategy, shards) if possible else None

    def _sliced_segments(self, op: Relation, strategy: Strategy, end: int, shard: Shard) -> list[list[int]]:
        """The segments of each end of an op that slices or concatenates the dimension."""
        sizes = self._sizes(op, strategy)
        if self.graph.compiled:
            return [[size] for size in sizes]
        own = shard.segments * (sizes[end] // sum(shard.segments))
        edges = sorted({*self.bounds[self._cut_place(op, strategy)], *accumulate(own, initial=strategy.starts[end])})
        return [
            [stop - begin for begin, stop in pairwise(edges) if start <= begin < start + size]
            for start, size in zip(strategy.starts, sizes, strict=True)
        ]

    def _shard(self, dim: int, segments: Sequence[int], size: int) -> Shard | None:
        if not segments or size % sum(segments) or any(segment % self.degree for segment in segments):
            return None
        count = len(segments)
        period = next(n for n in range(1, count + 1) if list(segments[:n]) * (count // n) == list(segments))
        return Shard(dim, tuple(segments[:period]))

    def _cut_place(self, op: Relation, strategy: Strategy) -> tuple[int, int]:
        """The value and the dimension that the op's other ends are slices of."""
        places = [(value, dim) for value, dim in zip(op.ends, strategy.dims, strict=True) if dim is not None]
        return max(places, key=lambda place: self.graph.values[place[0]].shape[place[1]])

    def _sizes(self, op: Relation, strategy: Strategy) -> list[int]:
        """The size of each end's sharded dimension, or 0 if it has none."""
        pairs = zip(op.ends, strategy.dims, strict=True)
        return [0 if dim is None else self.graph.values[value].shape[dim] for value, dim in pairs]

    def _signature(self, op: Relation) -> Any:
        cuts = [frozenset(self.bounds[self._cut_place(op, each)]) for each in op.strategies or () if each.starts]
        return op.strategies, len(op.operands), *(self.graph.values[value].shape for value in op.ends), *cuts

    def _descendants(self, found: set[int]) -> set[int]:
        pending = list(found)
        while pending:
            for index, end in self.touching[pending.pop()]:
                op = self.graph.ops[index]
                if end < len(op.operands):
                    pending += set(op.results) - found
                    found.update(op.results)
        return found


def _choice(op: Relation, strategy: Strategy, shards: Sequence[Shard | None]) -> Choice:
    unsharded = [REPLICATE] * len(op.operands) + [PARTIAL if strategy.sums else REPLICATE] * len(op.results)
    return Choice(strategy, tuple(shard or other for shard, other in zip(shards, unsharded, strict=True)))


def strategies_along(op: Relation, end: int, dim: int) -> list[Strategy]:
    return [strategy for strategy in op.strategies or () if strategy.dims[end] == dim]


def ops_touching(graph: Relations) -> list[list[tuple[int, int]]]:
    """For each value, the index of every op that reads or writes it, and which of that op's ends it is."""
    touching: list[list[tuple[int, int]]] = [[] for _ in graph.values]
    for index, op in enumerate(graph.ops):
        for end, value in enumerate(op.ends):
            touching[value].append((index, end))
    return touching


def parameter_values(graph: Relations) -> dict[str, Value]:
    return {name: graph.values[value] for name, value in graph.parameters.items()}


def sharded_dims(graph: Relations, specs: Mapping[str, Spec], mesh: Mesh, axes: Collection[str]) -> ShardedDims:
    """Each parameter and dimension that the specs shard over any of `axes`, with those axes."""
    found: ShardedDims = defaultdict(tuple)
    for name, value in parameter_values(graph).items():
        for axis, placement in placements_of(specs.get(name, ()), value.shape, mesh).items():
            if axis in axes and isinstance(placement, Shard):
                found[name, placement.dim] += (axis,)
    return found
