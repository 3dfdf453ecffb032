"""Which op runs in which stage, and what follows from that."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from shardwright.core.graph import Graph
from shardwright.core.schedule import Edge

Assignment = tuple[int | None, ...]
"""The stage of each op. A rematerialized op has none: it runs in each stage that needs it."""


@dataclass(frozen=True)
class Partition:
    placement: tuple[int, ...]  # the device of each stage
    ops: tuple[tuple[int, ...], ...]  # of each stage, in order, with the rematerialized ones that it needs
    crossings: dict[tuple[int, int], tuple[int, ...]]  # the ops whose results go from one stage straight to another
    edges: tuple[Edge, ...]

    def sent(self, stage: int) -> frozenset[int]:
        return frozenset(op for (source, _), ops in self.crossings.items() if source == stage for op in ops)


def partition(graph: Graph, assignment: Assignment, placement: Sequence[int]) -> Partition:
    """A value goes to each device once. The first stage there that needs it hands it on to the others."""
    own: list[list[int]] = [[] for _ in placement]
    for index, stage in enumerate(assignment):
        if stage is not None:
            own[stage].append(index)
    members = []
    crossings: dict[tuple[int, int], list[int]] = defaultdict(list)
    first_holder: dict[tuple[int, int], int] = {}
    for stage, indices in enumerate(own):
        members.append(with_rematerialized(graph, indices))
        for value in sorted(operands(graph, members[-1])):
            source = assignment[value]
            assert source is not None
            if placement[source] != placement[stage]:
                holder = first_holder.setdefault((value, placement[stage]), stage)
                source = source if holder == stage else holder
            crossings[source, stage].append(value)
    ordered = {pair: tuple(crossings[pair]) for pair in sorted(crossings)}
    edges = (Edge(*pair, any(graph.ops[op].differentiable for op in ops)) for pair, ops in ordered.items())
    return Partition(tuple(placement), tuple(members), ordered, tuple(edges))


def operands(graph: Graph, ops: Sequence[int]) -> set[int]:
    """What these ops need from others."""
    return {operand for index in ops for operand in graph.ops[index].inputs}.difference(ops)


def with_rematerialized(graph: Graph, ops: Sequence[int]) -> tuple[int, ...]:
    """The ops and the rematerialized ones that they need, in order."""
    members = set(ops)
    pending: Iterable[int] = ops
    while pending := {i for index in pending for i in graph.ops[index].inputs if graph.ops[i].rematerialized} - members:
        members.update(pending)
    return tuple(sorted(members))


def held_parameters(graph: Graph, split: Partition) -> list[tuple[str, ...]]:
    """Each stage's parameters. One that nothing uses lives beside the one that the model declares before it.

    Every device has the copied ones, since another capture of the model may need them in other places.
    """
    users: dict[str, set[int]] = defaultdict(set)
    for stage, ops in enumerate(split.ops):
        for op in ops:
            for name in graph.ops[op].parameters:
                users[name].add(stage)
    for name in graph.copied:
        lacking = set(split.placement).difference(split.placement[stage] for stage in users[name])
        users[name].update(map(split.placement.index, lacking))
    held: list[list[str]] = [[] for _ in split.ops]
    previous = 0
    for name in graph.parameters:
        stages = users.get(name, {previous})
        previous = previous if name in graph.copied else min(stages)
        for stage in stages:
            held[stage].append(name)
    return [tuple(names) for names in held]
