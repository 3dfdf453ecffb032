"""Predicts how Shardy, XLA's sharding propagation, gives every value of a step a layout from those of its arguments.

It works in both directions until nothing changes, and never removes a sharding. So the order decides conflicts:
pass-through ops come first, and reductions and broadcasts last. Within an op, the largest tensor wins.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cache
from math import gcd, prod
from typing import NamedTuple

from shardwright.core.dimension_relations import Relation, Relations, Strategy
from shardwright.core.mesh import Mesh
from shardwright.core.partition_specs import Spec, placements_of
from shardwright.core.placement import Shard
from shardwright.sharding.op_propagation import ops_touching


class Factor(NamedTuple):
    """A prime factor of a mesh axis. Of 8 devices, 4 can split 12 heads while 2 are left over."""

    axis: str
    position: int
    size: int


Factors = tuple[Factor, ...]
Layout = tuple[Factors, ...]
"""The factors that shard each dimension, the major one first."""

# The rounds of propagation. Each also repeats what the earlier ones did.
SINGLE_USE, PASSING, UNSUMMED, SUMS, BROADCASTS = range(5)
_NOT_PASSING = ("broadcast_in_dim", "concatenate", "gather", "pad", "reduce", "scatter", "slice", "sort", "split")


def _layout_of(spec: Spec, shape: Sequence[int], mesh: Mesh) -> Layout:
    layout: list[Factors] = [()] * len(shape)
    for axis, placement in placements_of(spec, shape, mesh).items():
        if isinstance(placement, Shard):
            layout[placement.dim] += tuple(_factors(axis, mesh[axis]))
    return tuple(layout)


def degree_of(*factors: Factor) -> int:
    return prod(factor.size for factor in factors)


def _factors(axis: str, size: int) -> list[Factor]:
    factors: list[Factor] = []
    prime = 2
    while size > 1:
        if size % prime:
            prime = prime + 1 if prime * prime < size else size
        else:
            factors.append(Factor(axis, len(factors), prime))
            size //= prime
    return factors


class Signature(NamedTuple):
    """An op's kind, strategies and shapes: the key under which identical layers share their results."""

    kind: str
    strategies: tuple[Strategy, ...]
    shapes: tuple[tuple[int, ...], ...]
    operands: int
    product: bool

    @staticmethod
    def of(graph: Relations, op: Relation) -> "Signature":
        """To XLA, a broadcast that only adds dimensions of size 1 is a reshape."""
        shapes = tuple(graph.values[value].shape for value in op.ends)
        kind = "reshape" if op.kind == "broadcast_in_dim" and prod(shapes[0]) == prod(shapes[-1]) else op.kind
        return Signature(kind, op.strategies or (), shapes, len(op.operands), op.flops > 0)

    def along(self, strategy: Strategy, end: int, layout: Layout) -> Factors:
        """The factors of one end's layout that shard the op by that strategy."""
        dim = strategy.dims[end]
        if dim is None:
            return ()
        if not strategy.scales:
            return layout[dim]
        above, room = self._extent(strategy, end)
        skipped = next((n for n in range(len(layout[dim])) if degree_of(*layout[dim][:n]) == above), len(layout[dim]))
        own = layout[dim][skipped:]
        return next(own[:n] for n in range(len(own), -1, -1) if room % degree_of(*own[:n]) == 0)

    def extended(self, strategy: Strategy, end: int, layout: Layout, factors: Factors) -> Layout:
        """One end's layout, with as many more of the factors along the strategy as it can take."""
        dim, own = strategy.dims[end], self.along(strategy, end, layout)
        if dim is None or factors[: len(own)] != own:
            return layout
        above = self._extent(strategy, end)[0] if strategy.scales else 1
        if degree_of(*layout[dim]) != above * degree_of(*own):
            return layout
        grown = layout[dim]
        for factor in factors[len(own) :]:
            if any(factor in others for others in layout):
                break
            grown += (factor,)
        return (*layout[:dim], grown, *layout[dim + 1 :])

    def sizes(self) -> list[int]:
        """How large Shardy takes each end to be. A convolution's window does not count towards its kernel."""
        sizes = [prod(shape) for shape in self.shapes]
        if self.kind == "conv_general_dilated":
            spatial = {end: prod(self._unshardable(end)) for end in (1, 2)}
            kernel = min(spatial, key=spatial.__getitem__)  # the result, in the product that gives a kernel's gradient
            sizes[kernel] //= max(spatial[kernel], 1)
        return sizes

    def _unshardable(self, end: int) -> list[int]:
        shardable = {strategy.dims[end] for strategy in self.strategies}
        return [size for dim, size in enumerate(self.shapes[end]) if dim not in shardable]

    def _extent(self, strategy: Strategy, end: int) -> tuple[int, int]:
        """For the sub-dimension that a reshape's strategy shards: the size of what is major to it, and its own."""
        sizes = (shape[dim or 0] for shape, dim in zip(self.shapes, strategy.dims, strict=True))
        lengths = [size * scale for size, scale in zip(sizes, strategy.scales, strict=True)]
        top = min(lengths)
        if any(length % top for length in lengths) or any(top % scale for scale in strategy.scales):
            return 1, 1
        return lengths[end] // top, gcd(top // (strategy.grain or 1), *(top // scale for scale in strategy.scales))


def constants(graph: Relations) -> set[int]:
    """Values made from no argument, and broadcast scalars. Each use gets a copy, in the layout that it needs."""
    varying = {*graph.parameters.values(), *graph.inputs}
    for op in graph.ops:
        if op.kind in ("carry", "random_bits") or any(at in varying and graph.values[at].shape for at in op.operands):
            varying.update(op.results)
    return set(range(len(graph.values))) - varying


def xla_layouts(graph: Relations, specs: Mapping[str, Spec], mesh: Mesh, batch_axes: tuple[str, ...]) -> list[Layout]:
    """The layout of every value, if the batch is sharded over those axes and each gradient like its parameter."""
    fixed = {at: specs.get(name, ()) for name, at in (*graph.parameters.items(), *(graph.gradients or {}).items())}
    fixed |= dict.fromkeys(graph.inputs, (batch_axes,))
    given = {at: _layout_of(spec, graph.values[at].shape, mesh) for at, spec in fixed.items()}
    layouts = [given.get(at, ((),) * len(value.shape)) for at, value in enumerate(graph.values)]
    closed, touching = constants(graph) | given.keys(), ops_touching(graph)
    uses = Counter(value for op in graph.ops for value in op.operands if value not in closed or value in given)
    numbers: dict[Signature, int] = {}
    number_of = [numbers.setdefault(Signature.of(graph, op), len(numbers)) for op in graph.ops]
    signatures = list(numbers)
    closed_ends = [tuple(value in closed for value in op.ends) for op in graph.ops]
    shared = [any(uses[value] > 1 for value in op.operands) for op in graph.ops]
    step = cache(lambda number, *rest: _step(signatures[number], *rest))
    order = _visiting_order(graph)
    for turn in range(BROADCASTS + 1):
        pending = order[::-1]
        waiting = set(pending)
        while pending:
            waiting.remove(index := pending.pop())
            if turn == SINGLE_USE and shared[index]:
                continue
            ends = graph.ops[index].ends
            after = step(number_of[index], tuple(layouts[value] for value in ends), closed_ends[index], turn)
            for value, layout in zip(ends, after, strict=True):
                if layout is not None and sum(map(len, layout)) > sum(map(len, layouts[value])):
                    layouts[value] = layout
                    woken = [other for other in dict(reversed(touching[value])) if other not in waiting]
                    pending += woken
                    waiting.update(woken)
    return layouts


def _visiting_order(graph: Relations) -> list[int]:
    """The order of the program, except that what a loop carries comes after the part of its body that makes it."""
    makers = {value: index for index, op in enumerate(graph.ops) for value in op.results}

    def place(index: int) -> tuple[int, bool]:
        op = graph.ops[index]
        return max(index, *(makers.get(value, 0) for value in op.operands), 0), op.kind == "carry"

    return sorted(range(len(graph.ops)), key=place)


def _step(op: Signature, layouts: Sequence[Layout], closed: Sequence[bool], turn: int) -> list[Layout | None]:
    """The new layout of each end that changes."""
    passing = not (op.product or op.kind.startswith(_NOT_PASSING))
    if turn < UNSUMMED and not passing:
        return [None] * len(layouts)
    offers, sizes = [], op.sizes()
    for number, strategy in enumerate(op.strategies):
        held = [op.along(strategy, end, layout) for end, layout in enumerate(layouts)]
        if (turn >= SUMS or not (strategy.sums or strategy.starts)) and (factors := _agreed(held)):
            size, end = max((sizes[end], -end) for end, own in enumerate(held) if own[: len(factors)] == factors)
            offers.append((-size, -degree_of(*factors) if passing else 0, -end, number, factors))
    after = list(layouts)
    forward = turn == BROADCASTS or op.kind != "broadcast_in_dim"
    for end in reversed(range(len(layouts) if forward else op.operands)):
        for *_, number, factors in sorted(offers) if not closed[end] else ():
            strategy = op.strategies[number]
            if passing and end < op.operands:  # an operand takes nothing that the result has refused
                factors = factors[: len(op.along(strategy, -1, after[-1]))]
            after[end] = op.extended(strategy, end, after[end], factors)
    return [None if new == old else new for new, old in zip(after, layouts, strict=True)]


def _agreed(held: Sequence[Factors]) -> Factors:
    """The longest run of factors that no end contradicts."""
    agreed: list[Factor] = []
    while len(options := {own[len(agreed)] for own in held if len(own) > len(agreed)}) == 1:
        agreed += options
    return tuple(agreed)
