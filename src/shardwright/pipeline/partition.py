"""Which op runs in which stage, and what follows from that."""

from collections import defaultdict
from dataclasses import dataclass

from shardwright.core.graph import Graph
from shardwright.core.schedule import Edge

Assignment = tuple[int | None, ...]
"""The stage of each op. A recomputable op has none: it runs in each stage that needs it."""


@dataclass(frozen=True)
class Partition:
    ops: tuple[tuple[int, ...], ...]  # of each stage, in order, with the recomputable ones that it needs
    crossings: dict[tuple[int, int], tuple[int, ...]]  # the ops whose results go from one stage straight to another
    edges: tuple[Edge, ...]


def partition(graph: Graph, assignment: Assignment, stages: int) -> Partition:
    members: list[set[int]] = [set() for _ in range(stages)]
    crossings: dict[tuple[int, int], set[int]] = defaultdict(set)
    wanted_by: dict[int, set[int]] = defaultdict(set)
    for index in reversed(range(len(graph.ops))):
        own = assignment[index]
        for stage in wanted_by.pop(index, ()) if own is None else (own,):
            members[stage].add(index)
            for operand in graph.ops[index].inputs:
                source = assignment[operand]
                if source is None:
                    wanted_by[operand].add(stage)
                elif source != stage:
                    crossings[source, stage].add(operand)
    ordered = {pair: tuple(sorted(crossings[pair])) for pair in sorted(crossings)}
    edges = (Edge(*pair, any(graph.ops[op].differentiable for op in ops)) for pair, ops in ordered.items())
    return Partition(tuple(tuple(sorted(ops)) for ops in members), ordered, tuple(edges))


def held_parameters(graph: Graph, split: Partition) -> list[tuple[str, ...]]:
    """Each stage's parameters. One that nothing uses lives beside the one that the model declares before it."""
    users: dict[str, set[int]] = defaultdict(set)
    for stage, ops in enumerate(split.ops):
        for op in ops:
            for name in graph.ops[op].parameters:
                users[name].add(stage)
    held: list[list[str]] = [[] for _ in split.ops]
    previous = 0
    for name in graph.parameters:
        stages = users.get(name, {previous})
        previous = min(stages)
        for stage in stages:
            held[stage].append(name)
    return [tuple(names) for names in held]
