"""Predicts the collectives that XLA's SPMD partitioner inserts, once every value has a layout.

It takes one op at a time: picks a strategy for each factor of the mesh, reshards the operands for it, all-reduces a
`Partial` result, and reshards the results to their layouts. A value is resharded to one layout only once, unless
that happens within groups of devices, as in a product.
"""

from collections.abc import Iterator, Sequence
from functools import cache
from math import prod
from typing import NamedTuple

from shardwright.core.dimension_relations import Relations, Strategy
from shardwright.core.placement import PARTIAL, Placement, Shard
from shardwright.sharding.collective_traffic import Collective, redistribute
from shardwright.sharding.xla_propagation import Factor, Factors, Layout, Signature, constants, degree_of


class _Step(NamedTuple):
    """What an op does with one of its operands or results."""

    layout: Layout  # in which the op uses it
    groups: Factors  # the devices have been divided along these by the time that it is resharded
    collectives: list[Collective]


def xla_collectives(graph: Relations, layouts: Sequence[Layout]) -> Iterator[Collective]:
    free, partition = constants(graph), cache(_partition)
    done: set[tuple[int, Layout, Factors, int]] = set()
    for op in graph.ops:
        ends = tuple((layouts[value], graph.values[value].size_bytes) for value in op.ends)
        steps = partition(Signature.of(graph, op), ends, not free.isdisjoint(op.operands))
        for end, (value, (layout, groups, collectives)) in enumerate(zip(op.ends, steps, strict=True)):
            reads = end < len(op.operands)
            if not collectives or value in free or (reads and (value, layout, groups, op.repeats) in done):
                continue
            if reads:
                done.add((value, layout, groups, op.repeats))
            once = reads and op.kind == "scan_read"  # the whole stack is resharded, and not each of its layers
            repeats = op.repeats // max(graph.values[value].shape[0], 1) if once else op.repeats
            yield from (collective._replace(repeats=repeats) for collective in collectives)


def _partition(op: Signature, ends: Sequence[tuple[Layout, int]], has_constant: bool) -> list[_Step]:
    """One step for each end, from its layout and bytes."""
    chosen = _strategies(op, [layout for layout, _ in ends], has_constant)
    summed = [factor for strategy, factors in chosen.items() if strategy.sums for factor in factors]
    shifted = [factor for strategy, factors in chosen.items() if strategy.starts for factor in factors]
    steps = []
    for end, (layout, size_bytes) in enumerate(ends):
        used: Layout = ((),) * len(layout)
        for strategy, factors in chosen.items():
            used = op.extended(strategy, end, used, factors)
        if end < op.operands:
            # A convolution gathers all of a dimension where a product would gather a part, and before any grouping.
            whole = tuple(() if len(new) < len(old) else new for old, new in zip(layout, used, strict=True))
            if op.kind == "conv_general_dilated" and whole != used:
                steps.append(_Step(whole, (), _reshard(layout, whole, size_bytes)))
            else:
                steps.append(_Step(used, _groups(op, chosen, ends, end), _reshard(layout, used, size_bytes)))
            continue
        placements = _placements(used)
        collectives = redistribute(placements | dict.fromkeys(summed, PARTIAL), placements, degree_of, size_bytes)
        if op.kind == "concatenate":  # the shards go to another dimension, whichever it is, and come back
            meanwhile = placements | dict.fromkeys(shifted, Shard(len(used), (1,)))
            collectives += 2 * redistribute(placements, meanwhile, degree_of, size_bytes)
        elif shifted:  # the shards of a slice lie on other devices than the same entries of the whole
            ranks = degree_of(*shifted)
            collectives.append(Collective("permute", size_bytes // (degree_of(*placements) // ranks), ranks))
        steps.append(_Step(used, (), collectives + _reshard(used, layout, size_bytes)))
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


def _groups(op: Signature, chosen: dict[Strategy, Factors], ends: Sequence[tuple[Layout, int]], end: int) -> Factors:
    """XLA divides the devices into groups for a product, and reuses a resharded operand only within the same groups.

    It divides them along the batch dimensions, and then along the free dimensions of one operand, for which it
    reshards the other. So a weight that is gathered later than that is gathered again for the backward pass.
    """
    if not op.product or end > 1:
        return ()

    def matching(*sides: bool) -> Factors:
        """The factors of the result that the operands on these sides already have."""
        own = [each for each in chosen if not each.sums and tuple(dim is not None for dim in each.dims[:2]) == sides]
        side = sides.index(True)
        return tuple(f for each in own for f in chosen[each] if f in op.along(each, side, ends[side][0]))

    free = matching(True, False), matching(False, True)
    local_bytes = [size_bytes // degree_of(*_placements(layout)) for layout, size_bytes in ends[:2]]
    other_bytes = [degree_of(*free[side]) * local_bytes[1 - side] for side in (0, 1)]
    first = 0 if free[0] and (not free[1] or other_bytes[0] < other_bytes[1]) else 1
    return matching(True, True) + (free[end] if end == first else ())


def _reshard(source: Layout, target: Layout, size_bytes: int) -> list[Collective]:
    if all(new[: len(old)] == old for old, new in zip(source, target, strict=True)):
        return []  # each device slices what it has
    if all(degree_of(*new) % degree_of(*old) == 0 for old, new in zip(source, target, strict=True)):
        return [Collective("permute", size_bytes, degree_of(*_placements(target)))]  # another device has its new shard
    return redistribute(_placements(source), _placements(target), degree_of, size_bytes)


def _placements(layout: Layout) -> dict[Factor, Placement]:
    """XLA's shards are all plain, so only their dimensions tell them apart."""
    return {factor: Shard(dim, (1,)) for dim, factors in enumerate(layout) for factor in factors}
