"""Predicts how Shardy, XLA's propagation, spreads the splits of a step's arguments over all of its values.

It works in both directions until nothing changes, and never takes a split back. So the order decides conflicts: ops
that only pass values on come first, and sums and broadcasts last. Within an op, the largest tensor has its way.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from math import gcd, prod
from typing import NamedTuple

from shardwright.core.dimension_relations import Relation, Relations, Strategy
from shardwright.core.partition_specs import Mesh, Spec, names_in, padded


class Factor(NamedTuple):
    """A prime factor of a mesh axis. Of 8 devices, 4 can split 12 heads while 2 are left over."""

    axis: str
    position: int
    size: int


Factors = tuple[Factor, ...]
Layout = tuple[Factors, ...]
"""What splits each dimension, the major factor first."""

# The rounds. Each also repeats what the earlier ones did.
SINGLE_USE, PASSING, UNSUMMED, SUMS, BROADCASTS = range(5)
_NOT_PASSING = ("broadcast_in_dim", "concatenate", "gather", "pad", "reduce", "scatter", "slice", "sort", "split")


def layout_of(spec: Spec, rank: int, mesh: Mesh) -> Layout:
    """Whatever JAX would refuse in the spec is left out."""
    free = dict(mesh)
    return tuple(
        tuple(factor for axis in names_in(entry) for factor in _factors(axis, free.pop(axis, 1)))
        for entry in padded(spec, rank)[:rank]
    )


def parts_of(factors: Iterable[Factor]) -> int:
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


class Form(NamedTuple):
    """An op without its place in the graph, so that layers share their answers."""

    kind: str
    strategies: tuple[Strategy, ...]
    shapes: tuple[tuple[int, ...], ...]
    operands: int
    product: bool

    @staticmethod
    def of(graph: Relations, op: Relation) -> "Form":
        """To XLA, a broadcast that only adds dimensions of size 1 is a reshape."""
        shapes = tuple(graph.values[value].shape for value in op.ends)
        kind = "reshape" if op.kind == "broadcast_in_dim" and prod(shapes[0]) == prod(shapes[-1]) else op.kind
        return Form(kind, op.strategies or (), shapes, len(op.operands), op.flops > 0)

    def along(self, strategy: Strategy, end: int, layout: Layout) -> Factors:
        """The factors of one end's layout that split the op in that way."""
        dim = strategy.dims[end]
        if dim is None:
            return ()
        if not strategy.scales:
            return layout[dim]
        above, room = self._extent(strategy, end)
        skipped = next((n for n in range(len(layout[dim])) if parts_of(layout[dim][:n]) == above), len(layout[dim]))
        own = layout[dim][skipped:]
        return next(own[:n] for n in range(len(own), -1, -1) if room % parts_of(own[:n]) == 0)

    def extended(self, strategy: Strategy, end: int, layout: Layout, factors: Factors) -> Layout:
        """With as many more of the factors as it can take."""
        dim, own = strategy.dims[end], self.along(strategy, end, layout)
        if dim is None or factors[: len(own)] != own:
            return layout
        above = self._extent(strategy, end)[0] if strategy.scales else 1
        if parts_of(layout[dim]) != above * parts_of(own):
            return layout
        grown = layout[dim]
        for factor in factors[len(own) :]:
            if any(factor in others for others in layout):
                break
            grown += (factor,)
        return (*layout[:dim], grown, *layout[dim + 1 :])

    def _extent(self, strategy: Strategy, end: int) -> tuple[int, int]:
        """A reshape's way is a stretch of each dimension: how many entries lie above it, and how many it has."""
        lengths = [
            shape[dim or 0] * scale
            for shape, dim, scale in zip(self.shapes, strategy.dims, strategy.scales, strict=True)
        ]
        top = min(lengths)
        if any(length % top for length in lengths) or any(top % scale for scale in strategy.scales):
            return 1, 1
        return lengths[end] // top, gcd(top // (strategy.grain or 1), *(top // scale for scale in strategy.scales))


def constants(graph: Relations) -> set[int]:
    """Values made from no argument, and broadcast scalars. Each use gets a copy, split as it likes."""
    varying = {*graph.parameters.values(), *graph.inputs}
    for op in graph.ops:
        if op.kind in ("carry", "random_bits") or any(at in varying and graph.values[at].shape for at in op.operands):
            varying.update(op.results)
    return set(range(len(graph.values))) - varying


def spread(graph: Relations, given: Mapping[int, Layout]) -> list[Layout]:
    """The layout of every value. Those that are given stay as they are."""
    layouts = [given.get(at, ((),) * len(value.shape)) for at, value in enumerate(graph.values)]
    closed = constants(graph) | given.keys()
    touching: list[list[int]] = [[] for _ in graph.values]
    for index, op in enumerate(graph.ops):
        for value in op.ends:
            touching[value].append(index)
    uses = Counter(value for op in graph.ops for value in op.operands if value not in closed or value in given)
    numbers: dict[Form, int] = {}
    form_of = [numbers.setdefault(Form.of(graph, op), len(numbers)) for op in graph.ops]
    forms = list(numbers)
    shut = [tuple(value in closed for value in op.ends) for op in graph.ops]
    shared = [any(uses[value] > 1 for value in op.operands) for op in graph.ops]
    step = cache(lambda number, *rest: _step(forms[number], *rest))
    for turn in range(BROADCASTS + 1):
        pending = list(reversed(range(len(graph.ops))))
        waiting = set(pending)
        while pending:
            waiting.remove(index := pending.pop())
            if turn == SINGLE_USE and shared[index]:
                continue
            ends = graph.ops[index].ends
            after = step(form_of[index], tuple(layouts[value] for value in ends), shut[index], turn)
            for value, layout in zip(ends, after, strict=True):
                if layout is not None and sum(map(len, layout)) > sum(map(len, layouts[value])):
                    layouts[value] = layout
                    woken = [other for other in dict.fromkeys(reversed(touching[value])) if other not in waiting]
                    pending += woken
                    waiting.update(woken)
    return layouts


def _step(form: Form, layouts: Sequence[Layout], closed: Sequence[bool], turn: int) -> list[Layout | None]:
    """The new layout of each end that changes."""
    passing = not (form.product or form.kind.startswith(_NOT_PASSING))
    if turn < UNSUMMED and not passing:
        return [None] * len(layouts)
    offers = []
    for number, strategy in enumerate(form.strategies):
        held = [form.along(strategy, end, layout) for end, layout in enumerate(layouts)]
        if (turn >= SUMS or not (strategy.sums or strategy.starts)) and (factors := _agreed(held)):
            size, end = max(
                (prod(form.shapes[end]), -end) for end, own in enumerate(held) if own[: len(factors)] == factors
            )
            offers.append((-size, -parts_of(factors) * passing, -end, number, factors))
    after = list(layouts)
    forward = turn == BROADCASTS or form.kind != "broadcast_in_dim"
    for end in reversed(range(len(layouts) if forward else form.operands)):
        for *_, number, factors in sorted(offers) if not closed[end] else ():
            strategy = form.strategies[number]
            if passing and end < form.operands:  # an operand takes nothing that the result has refused
                factors = factors[: len(form.along(strategy, -1, after[-1]))]
            after[end] = form.extended(strategy, end, after[end], factors)
    return [None if new == old else new for new, old in zip(after, layouts, strict=True)]


def _agreed(held: Sequence[Factors]) -> Factors:
    """The longest run of factors that no end contradicts."""
    agreed: list[Factor] = []
    while len(options := {own[len(agreed)] for own in held if len(own) > len(agreed)}) == 1:
        agreed += options
    return tuple(agreed)
