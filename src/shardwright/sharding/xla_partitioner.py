"""Predicts the collectives that XLA's SPMD partitioner inserts, once every value has a layout.

It takes one op at a time: picks a way for each factor of the mesh, brings the operands into that layout, completes any
sum with an all-reduce, and brings the results into theirs. A value is brought into one layout only once.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from math import prod

from shardwright.core.dimension_relations import Relations, Strategy
from shardwright.core.partition_specs import Mesh, Spec
from shardwright.core.placement import CollectiveKind
from shardwright.sharding.propagation import Collective
from shardwright.sharding.xla_propagation import Factor, Factors, Form, Layout, constants, layout_of, parts_of, spread

Move = tuple[CollectiveKind, int, int]
"""A collective, how many ranks take part, and into how many parts the other factors have cut the tensor."""


def xla_layouts(graph: Relations, specs: Mapping[str, Spec], mesh: Mesh, batch_axes: tuple[str, ...]) -> list[Layout]:
    """For a step whose batch is split over those axes, and whose gradients are asked for like their parameters."""
    wanted = {value: specs.get(name, ()) for name, value in graph.parameters.items()}
    wanted |= {value: specs.get(name, ()) for name, value in (graph.gradients or {}).items()}
    wanted |= dict.fromkeys(graph.inputs, (batch_axes,))
    return spread(graph, {at: layout_of(spec, len(graph.values[at].shape), mesh) for at, spec in wanted.items()})


def xla_collectives(graph: Relations, layouts: Sequence[Layout]) -> Iterator[tuple[Collective, int]]:
    """Each with the number of ranks that take part."""
    free, plan = constants(graph), cache(_plan)
    done: set[tuple[int, Layout, int]] = set()
    for op in graph.ops:
        steps = plan(Form.of(graph, op), tuple(layouts[value] for value in op.ends), not free.isdisjoint(op.operands))
        for end, (value, (layout, moves)) in enumerate(zip(op.ends, steps, strict=True)):
            once = end < len(op.operands) and op.kind == "scan_read"  # the stack, and not each of its layers
            if not moves or value in free or (end < len(op.operands) and (value, layout, op.repeats) in done):
                continue
            done.add((value, layout, op.repeats))
            repeats = op.repeats // max(graph.values[value].shape[0], 1) if once else op.repeats
            for kind, ranks, parts in moves:
                yield Collective(kind, graph.values[value].size_bytes // parts, repeats), ranks


def _plan(form: Form, layouts: Sequence[Layout], has_constant: bool) -> list[tuple[Layout, list[Move]]]:
    """For each end, the layout in which the op has it, and the collectives that this takes."""
    chosen = _strategies(form, layouts, has_constant)
    summed = parts_of(factor for strategy, factors in chosen.items() if strategy.sums for factor in factors)
    shifted = parts_of(factor for strategy, factors in chosen.items() if strategy.starts for factor in factors)
    steps = []
    for end, layout in enumerate(layouts):
        used: Layout = ((),) * len(layout)
        for strategy, factors in chosen.items():
            used = form.extended(strategy, end, used, factors)
        parts = parts_of(sum(used, ()))
        if end < form.operands:
            moves = list(_reshard(layout, used))
        else:
            moves = [("all-reduce", summed, parts)] if summed > 1 else []
            if shifted > 1 and form.kind == "concatenate":  # the split goes to another dimension, and comes back
                moves += [("all-to-all", shifted, parts // shifted)] * 2
            elif shifted > 1:  # the pieces lie on other devices than the same stretches of the whole
                moves.append(("permute", shifted, parts // shifted))
            moves += _reshard(used, layout)
        steps.append((used, moves))
    return steps


def _strategies(form: Form, layouts: Sequence[Layout], has_constant: bool) -> dict[Strategy, Factors]:
    """The factors that split the op in each of its ways."""
    held: dict[Factor, list[Strategy | None]] = {}
    for end in reversed(range(len(layouts))):
        for strategy in form.strategies:
            for factor in form.along(strategy, end, layouts[end]):
                held.setdefault(factor, [None] * len(layouts))[end] = strategy
    chosen: dict[Strategy, Factors] = dict.fromkeys(form.strategies, ())
    for factor, strategies in held.items():
        if picked := _strategy(form, strategies, has_constant):
            chosen[picked] += (factor,)
    for strategy, factors in chosen.items():  # in the order of the end that has most of them, which then need not move
        orders = ([f for f in form.along(strategy, end, layout) if f in factors] for end, layout in enumerate(layouts))
        chosen[strategy] = tuple(dict.fromkeys((*max(reversed(list(orders)), key=len), *factors)))
    return chosen


def _strategy(form: Form, held: Sequence[Strategy | None], has_constant: bool) -> Strategy | None:
    """From the way in which one factor splits each end. The result's counts, unless the operands agree on another."""
    operands, result = held[: form.operands], held[-1]
    if form.product:
        left, right = operands[:2]
        if left and left == right:
            return left
        if has_constant:  # it is made in whatever layout suits the other operand
            return result or next((strategy for strategy in (left, right) if strategy and strategy.sums), None)
        larger = (
            strategy
            for strategy, shape in zip(operands, form.shapes, strict=False)
            if prod(shape) > prod(form.shapes[-1])
        )
        return result or next((strategy for strategy in larger if strategy and strategy.sums), None)
    if form.kind.startswith("scatter"):
        return result or operands[2]
    if form.kind == "gather":
        return operands[0] or operands[1] or result
    return next((strategy for strategy in operands if strategy and strategy.sums), result)


def _reshard(source: Layout, target: Layout) -> Iterator[Move]:
    before, after = ({factor: dim for dim, own in enumerate(layout) for factor in own} for layout in (source, target))
    if all(new[: len(old)] == old for old, new in zip(source, target, strict=True)):
        return  # each device already has its part
    parts = parts_of(before)
    if all(parts_of(new) % parts_of(old) == 0 for old, new in zip(source, target, strict=True)):
        yield "permute", parts_of(after), 1
        return
    moved = parts_of(factor for factor, dim in before.items() if after.get(factor, dim) != dim)
    dropped = parts_of(factor for factor in before if factor not in after)
    if moved > 1:
        yield "all-to-all", moved, parts // moved
    if dropped > 1:
        yield "all-gather", dropped, parts // dropped
