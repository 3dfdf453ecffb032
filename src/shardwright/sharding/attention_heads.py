"""Finds attention heads: the groups into which a weight's dimension is reshaped on its way to a batched product."""

from collections.abc import Iterator
from math import gcd

from shardwright.sharding.op_propagation import OpPropagator, strategies_along

_Step = tuple[int, int, int]  # a value, its dimension, and its number of groups (0 until a reshape shows it)
_WIDTH = -1  # in place of that number: the entries lie within a group


def find_heads(propagator: OpPropagator) -> dict[tuple[int, int], int]:
    """The number of heads, by parameter and dimension. A fused dimension has that of its piece with the fewest."""
    graph, found = propagator.graph, {}
    headless: set[_Step] = set()  # kept so that the residual stream is not walked again for every layer
    for value in graph.parameters.values():
        for dim in range(len(graph.values[value].shape)):
            seen, pending, heads = {(value, dim, 0)}, [(value, dim, 0)], 0
            while pending:
                step = pending.pop()
                heads = gcd(heads, step[2]) if step[2] > 0 and _attends(propagator, step) else heads
                fresh = set(_neighbours(propagator, step)) - seen - headless
                seen |= fresh
                pending += fresh
            if heads:
                found[value, dim] = heads
            else:
                headless |= seen
    return found


def _attends(propagator: OpPropagator, step: _Step) -> bool:
    """Whether a product of two activations is batched over the groups. For a single head, any batched one counts."""
    value, dim, groups = step
    for index, end in propagator.touching[value]:
        op = propagator.graph.ops[index]
        if op.flops and "conv" not in op.kind and propagator.activations.issuperset(op.operands[:2]):
            strategies = (op.strategies or ()) if groups == 1 else strategies_along(op, end, dim)
            if any(None not in (*strategy.dims[:2], strategy.dims[-1]) for strategy in strategies):
                return True
    return False


def _neighbours(propagator: OpPropagator, step: _Step) -> Iterator[_Step]:
    """The next steps in either direction: through a weight's own product, and through ops that are no products."""
    (value, dim, groups), graph = step, propagator.graph
    for index, end in propagator.touching[value]:
        op = graph.ops[index]
        if op.flops and value in propagator.activations:
            continue
        strategies = strategies_along(op, end, dim)
        for strategy in strategies:
            for other, its in zip(op.ends, strategy.dims, strict=True):
                if its is None or other == value or other not in propagator.learned:
                    continue
                shape, count = graph.values[other].shape, groups
                if len(strategies) > 1 and groups < 1:  # a reshape into factors, of which the last is a head's width
                    count = _WIDTH if strategy is strategies[-1] else shape[its]
                elif len(strategies) > 1 and shape[its] != groups:  # heads may be grouped in their turn, by key head
                    if strategy is strategies[-1] or groups % shape[its] or shape[its] == 1:
                        continue
                    count = shape[its]
                elif strategy.scales and len(shape) > len(graph.values[value].shape) > 2 and not groups:
                    count = int(0 < its == len(shape) - 1 and shape[its - 1] == 1 and end == 0)  # a single head
                yield other, its, count
