"""Predicts the collectives that XLA's SPMD partitioner inserts, once every value has a layout.

It takes one op at a time: picks a strategy for each factor of the mesh, reshards the operands for it, all-reduces a
`Partial` result, and reshards the results to their layouts. A value is resharded to one layout only once.
"""

from collections.abc import Iterator, Sequence
from functools import cache
from math import prod

from shardwright.core.dimension_relations import Relations, Strategy
from shardwright.core.placement import PARTIAL, Placement, Shard
from shardwright.sharding.collective_traffic import Collective, redistribute
from shardwright.sharding.xla_propagation import Factor, Factors, Layout, Signature, constants, degree_of


def xla_collectives(graph: Relations, layouts: Sequence[Layout]) -> Iterator[Collective]:
    free, partition = constants(graph), cache(_partition)
    done: set[tuple[int, Layout, int]] = set()
    for op in graph.ops:
        ends = tuple((layouts[value], graph.values[value].size_bytes) for value in op.ends)
        steps = partition(Signature.of(graph, op), ends, not free.isdisjoint(op.operands))
        for end, (value, (layout, collectives)) in enumerate(zip(op.ends, steps, strict=True)):
            reads = end < len(op.operands)
            if not collectives or value in free or (reads and (value, layout, op.repeats) in done):
                continue
            done.add((value, layout, op.repeats))
            once = reads and op.kind == "scan_read"  # the whole stack is resharded, and not each of its layers
            repeats = op.repeats // max(graph.values[value].shape[0], 1) if once else op.repeats
            yield from (collective._replace(repeats=repeats) for collective in collectives)


def _partition(
    op: Signature, ends: Sequence[tuple[Layout, int]], has_constant: bool
) -> list[tuple[Layout, list[Collective]]]:
    """From each end's layout and bytes, the layout in which the op uses it, and the collectives that this takes."""
    chosen = _strategies(op, [layout for layout, _ in ends], has_constant)
    summed = [factor for strategy, factors in chosen.items() if strategy.sums for factor in factors]
    shifted = [factor for strategy, factors in chosen.items() if strategy.starts for factor in factors]
    steps = []
    for end, (layout, size_bytes) in enumerate(ends):
        used: Layout = ((),) * len(layout)
        for strategy, factors in chosen.items():
            used = op.extended(strategy, end, used, factors)
        if end < op.operands:
            steps.append((used, _reshard(layout, used, size_bytes)))
            continue
        placements = _placements(used)
        collectives = redistribute(placements | dict.fromkeys(summed, PARTIAL), placements, degree_of, size_bytes)
        if op.kind == "concatenate":  # the shards go to another dimension, whichever it is, and come back
            meanwhile = placements | dict.fromkeys(shifted, Shard(len(used), (1,)))
            collectives += 2 * redistribute(placements, meanwhile, degree_of, size_bytes)
        elif shifted:  # the shards of a slice lie on other devices than the same entries of the whole
            ranks = degree_of(*shifted)
            collectives.append(Collective("permute", size_bytes // (degree_of(*placements) // ranks), ranks))
        steps.append((used, collectives + _reshard(used, layout, size_bytes)))
    return steps


def _strategies(op: Signature, layouts: Sequence[Layout], has_constant: bool) -> dict[Strategy, Factors]:
    """The mesh factors that shard the op by each of its strategies."""
    held: dict[Factor, list[Strategy | None]] = {}
    for end in reversed(range(len(layouts))):
        for strategy in op.strategies:
            for factor in op.along(strategy, end, layouts[end]):
                held.setdefault(factor, [None] * len(layouts))[end] = strategy
    chosen: dict[Strategy, Factors] = dict.fromkeys(op.strategies, ())
    for factor, strategies in held.items():
        if picked := _strategy(op, strategies, has_constant):
            chosen[picked] += (factor,)
    for strategy, factors in chosen.items():  # in the order of the end that has most of them, which then need not move
        orders = ([f for f in op.along(strategy, end, layout) if f in factors] for end, layout in enumerate(layouts))
        chosen[strategy] = tuple(dict.fromkeys((*max(reversed(list(orders)), key=len), *factors)))
    return chosen


def _strategy(op: Signature, held: Sequence[Strategy | None], has_constant: bool) -> Strategy | None:
    """One factor's strategy, from the one that it has at each end: the result's, unless the operands agree."""
    operands, result = held[: op.operands], held[-1]
    if op.product:
        left, right = operands[:2]
        if left and left == right:
            return left
        # A constant is made in whatever layout suits the other operand. Otherwise only a large operand stays sharded.
        kept = (held[end] for end in range(op.operands) if has_constant or prod(op.shapes[end]) > prod(op.shapes[-1]))
        return result or next((strategy for strategy in kept if strategy and strategy.sums), None)
    if op.kind.startswith("scatter"):
        return result or operands[2]
    if op.kind == "gather":
        return operands[0] or operands[1] or result
    return next((strategy for strategy in operands if strategy and strategy.sums), result)


def _reshard(source: Layout, target: Layout, size_bytes: int) -> list[Collective]:
    if all(new[: len(old)] == old for old, new in zip(source, target, strict=True)):
        return []  # each device slices what it has
    if all(degree_of(*new) % degree_of(*old) == 0 for old, new in zip(source, target, strict=True)):
        return [Collective("permute", size_bytes, degree_of(*_placements(target)))]  # another device has its new shard
    return redistribute(_placements(source), _placements(target), degree_of, size_bytes)


def _placements(layout: Layout) -> dict[Factor, Placement]:
    """XLA's shards are all plain, so only their dimensions tell them apart."""
    return {factor: Shard(dim, (1,)) for dim, factors in enumerate(layout) for factor in factors}
