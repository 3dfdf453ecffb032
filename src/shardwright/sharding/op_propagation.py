"""Follows a split through one op: if this tensor is shared out so, how must the op's others be?"""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from shardwright.core.dimension_relations import Relations, Strategy
from shardwright.core.placement import PARTIAL, REPLICATE, Placement, Shard


class Choice(NamedTuple):
    strategy: Strategy
    placements: tuple[Placement, ...]  # of each operand, and then of each result


class Follower:
    """For one graph and one number of `parts`.

    With `uneven`, a dimension that is never regrouped, such as a vocabulary, need not divide. XLA can do neither that
    nor split by segment: a split passes through its slices and concatenations as a plain one, by moving data.
    """

    def __init__(self, graph: Relations, parts: int, uneven: bool = False) -> None:
        self.graph, self.parts, self.uneven = graph, parts, uneven
        self.touching: list[list[tuple[int, int]]] = [[] for _ in graph.values]  # each op, and which of its ends
        self.bounds: dict[tuple[int, int], set[int]] = defaultdict(set)  # where ops cut a value's dimension
        for index, op in enumerate(graph.ops):
            for end, value in enumerate(op.ends):
                self.touching[value].append((index, end))
            for strategy in op.strategies or ():
                if strategy.starts:
                    sizes = _sizes(strategy, [graph.values[value].shape for value in op.ends])
                    edges = {
                        at for start, size in zip(strategy.starts, sizes, strict=True) for at in (start, start + size)
                    }
                    self.bounds[self._cut_place(op.ends, strategy)] |= edges
        forms: dict[Any, dict[tuple[int, Shard], Choice | None]] = defaultdict(dict)  # layers ask the same things
        self._known = [forms[self._form(index)] for index in range(len(graph.ops))]

    @cached_property
    def learned(self) -> set[int]:
        """The values that come from parameters. Any device can have its part of the others for nothing."""
        return self._descendants(set(self.graph.parameters.values()))

    @cached_property
    def activations(self) -> set[int]:
        return self._descendants(set(self.graph.inputs))

    def plain(self, value: int, dim: int) -> Shard | None:
        """`None` if the dimension cannot be split."""
        size = self.graph.values[value].shape[dim]
        each = -(-size // self.parts)
        possible = size > each * (self.parts - 1) and (self.uneven or size % self.parts == 0)
        return Shard(dim, (size,)) if possible else None

    def at_bounds(self, value: int, dim: int) -> Shard | None:
        """By the segments into which ops cut the dimension."""
        segments = [stop - start for start, stop in pairwise(sorted(self.bounds.get((value, dim), ())))]
        return self._shard(dim, segments, self.graph.values[value].shape[dim]) if segments else None

    def follow(self, index: int, end: int, shard: Shard) -> Choice | None:
        known = self._known[index]
        if (end, shard) not in known:
            strategies = (
                strategy for strategy in self.graph.ops[index].strategies or () if strategy.dims[end] == shard.dim
            )
            known[end, shard] = next(
                filter(None, (self._along(index, strategy, end, shard) for strategy in strategies)), None
            )
        return known[end, shard]

    def _along(self, index: int, strategy: Strategy, end: int, shard: Shard) -> Choice | None:
        ends = self.graph.ops[index].ends
        sizes = _sizes(strategy, [self.graph.values[value].shape for value in ends])
        if strategy.plain and shard.segments != (sizes[end],):
            return None
        scales = strategy.scales or (1,) * len(ends)
        alike = all(
            (size, scale) == (sizes[end], scales[end]) for size, scale in zip(sizes, scales, strict=True) if size
        )
        if alike and not strategy.grain and not strategy.starts:
            return self._choice(
                index, strategy, [None if dim is None else Shard(dim, shard.segments) for dim in strategy.dims]
            )
        if strategy.starts:
            segments = self._stretches(ends, strategy, sizes, end, shard)
        else:
            common = [segment * scales[end] for segment in shard.segments]
            fit = [all(length % scale == 0 for length in common) for scale in scales]
            segments = [[length // scale for length in common] * fits for scale, fits in zip(scales, fit, strict=True)]
            if any(length % ((strategy.grain or 1) * self.parts) for length in common):
                return None
        shards = [
            None if dim is None else self._shard(dim, own, size)
            for dim, own, size in zip(strategy.dims, segments, sizes, strict=True)
        ]
        possible = shards.count(None) == strategy.dims.count(None) and shards[end] == shard
        return self._choice(index, strategy, shards) if possible else None

    def _choice(self, index: int, strategy: Strategy, shards: Sequence[Shard | None]) -> Choice:
        operands, unsharded_result = len(self.graph.ops[index].operands), PARTIAL if strategy.sums else REPLICATE
        placements = (shard or (REPLICATE if end < operands else unsharded_result) for end, shard in enumerate(shards))
        return Choice(strategy, tuple(placements))

    def _stretches(
        self, ends: Sequence[int], strategy: Strategy, sizes: Sequence[int], end: int, shard: Shard
    ) -> list[list[int]]:
        """The segments of each end of an op that cuts or joins the dimension."""
        if self.graph.compiled:
            return [[size] for size in sizes]
        own = shard.segments * (sizes[end] // sum(shard.segments))
        edges = sorted({*self.bounds[self._cut_place(ends, strategy)], *accumulate(own, initial=strategy.starts[end])})
        return [
            [stop - begin for begin, stop in pairwise(edges) if start <= begin < start + size]
            for start, size in zip(strategy.starts, sizes, strict=True)
        ]

    def _shard(self, dim: int, segments: Sequence[int], size: int) -> Shard | None:
        if not segments or size % sum(segments) or any(segment % self.parts for segment in segments):
            return None
        count = len(segments)
        period = next(n for n in range(1, count + 1) if list(segments[:n]) * (count // n) == list(segments))
        return Shard(dim, tuple(segments[:period]))

    def _cut_place(self, ends: Sequence[int], strategy: Strategy) -> tuple[int, int]:
        """The value and the dimension that the op's other ends are stretches of."""
        places = [(value, dim) for value, dim in zip(ends, strategy.dims, strict=True) if dim is not None]
        return max(places, key=lambda place: self.graph.values[place[0]].shape[place[1]])

    def _form(self, index: int) -> Any:
        op = self.graph.ops[index]
        cuts = [
            frozenset(self.bounds[self._cut_place(op.ends, strategy)])
            for strategy in op.strategies or ()
            if strategy.starts
        ]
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


def _sizes(strategy: Strategy, shapes: Sequence[Sequence[int]]) -> list[int]:
    return [0 if dim is None else shape[dim] for dim, shape in zip(strategy.dims, shapes, strict=True)]
