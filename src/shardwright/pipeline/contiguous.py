"""The best contiguous split, by dynamic programming.

The ops between two neighbouring cuts form a unit. A table `t` holds some cost of the stage that consists of the
units `i` to `j - 1` at `t[i, j]`, and infinity where there is no such stage.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from shardwright.core.cluster import Device, Link
from shardwright.core.graph import Graph
from shardwright.cost import optimizer
from shardwright.cost.time import transfer_s, work_s
from shardwright.pipeline.memory import storages
from shardwright.pipeline.simulate import Problem

Table = NDArray[np.float64]
Share = tuple[float, int, Iterable[int]]
"""A cost that a stage pays once if it starts after the given unit and contains any of the given units."""


class Units:
    """A graph's units, and who needs what among them."""

    def __init__(self, graph: Graph, cuts: Sequence[int]) -> None:
        self.graph, self.cuts, self.count = graph, cuts, len(cuts) + 1
        self.home = [bisect_right(cuts, index) for index in range(len(graph.ops))]
        self.runs_in: list[set[int]] = [set() for _ in graph.ops]
        self.used_in: list[set[int]] = [set() for _ in graph.ops]
        self.parameter_in: dict[str, set[int]] = defaultdict(set)
        for index in reversed(range(len(graph.ops))):
            op = graph.ops[index]
            self.runs_in[index] = self.used_in[index] if op.recomputable else {self.home[index]}
            for operand in op.inputs:
                self.used_in[operand] |= self.runs_in[index]
            for name in op.parameters:
                self.parameter_in[name].add(self.home[index])
        # A stage without parameters would leave its rank's optimizer with nothing, which torch refuses.
        self._valid = self._sum((1, -1, units) for units in self.parameter_in.values()) > 0.5

    def table(self, shares: Iterable[Share]) -> Table:
        return np.where(self._valid, self._sum(shares), np.inf)

    def _sum(self, shares: Iterable[Share]) -> Table:
        steps = np.zeros((self.count + 1, self.count + 1))
        for cost, after, units in shares:
            for unit in sorted(units):
                if unit > after:  # `unit` is the first to need it in the stages that start in (after, unit]
                    steps[after + 1, unit + 1] += cost
                    steps[unit + 1, unit + 1] -= cost
                    after = unit
        return steps.cumsum(axis=0).cumsum(axis=1)

    def parameter_shares(self, cost: Callable[[str], float]) -> list[Share]:
        return [(cost(name), -1, units) for name, units in self.parameter_in.items()]


def time_table(units: Units, problem: Problem, device: Device, link: Link) -> Table:
    """Time per microbatch: the passes, what the stage receives and the gradients that it returns, and its update."""
    graph = problem.graph
    shares: list[Share] = []
    for index, op in enumerate(graph.ops):
        shares.append((work_s(op.forward, device) + work_s(op.backward, device), -1, units.runs_in[index]))
        if not op.recomputable:
            crossing_s = (1 + op.differentiable) * transfer_s(op.result_bytes, 1, link)
            shares.append((crossing_s, units.home[index], units.used_in[index]))

    def update_s(name: str) -> float:
        work = optimizer.update_work(graph.parameters[name], problem.workload.optimizer, device.platform)
        return work_s(work, device) / problem.microbatches

    return units.table(shares + units.parameter_shares(update_s))


def memory_tables(units: Units, problem: Problem) -> tuple[Table, Table]:
    """What a stage always holds, and what it holds for each microbatch in flight. Temporaries are left out."""
    graph = problem.graph

    def resident_bytes(name: str) -> float:
        parameter = graph.parameters[name]
        return parameter.size_bytes * (1 + parameter.trained) + optimizer.state_bytes(
            parameter, problem.workload.optimizer
        )

    owner = storages(graph)
    saved_in: dict[int | None, set[int]] = defaultdict(set)
    for op, runs_in in zip(graph.ops, units.runs_in, strict=True):
        for value in op.saves:
            saved_in[owner[value]] |= runs_in
    shares: list[Share] = [(op.saved_bytes, -1, runs) for op, runs in zip(graph.ops, units.runs_in, strict=True)]
    shares += [(graph.ops[index].result_bytes, -1, users) for index, users in saved_in.items() if index is not None]
    return units.table(units.parameter_shares(resident_bytes)), units.table(shares)


def cheapest_path(units: Units, tables: Iterable[Table], combine: np.ufunc) -> tuple[float, list[int]]:
    """The cuts that minimise the stages' costs, one table for each stage, under `np.maximum` or `np.add`."""
    best = np.full(units.count + 1, np.inf)
    best[0] = 0.0
    starts = []
    for table in tables:
        reached = combine(best[:, None], table)
        starts.append(reached.argmin(axis=0))
        best = reached.min(axis=0)
    if np.isinf(best[-1]):
        return np.inf, []
    cuts, end = [], units.count
    for start in reversed(starts[1:]):
        end = int(start[end])
        cuts.append(units.cuts[end - 1])
    return float(best[-1]), cuts[::-1]


def balance(units: Units, table_of: Callable[[int], Table], stages: int) -> list[int]:
    """The cuts with the cheapest dearest stage and, among those, the least total. Empty if there are none."""
    worst, _ = cheapest_path(units, map(table_of, range(stages)), np.maximum)
    tables = (np.where(table <= worst * (1 + 1e-9), table, np.inf) for table in map(table_of, range(stages)))
    return cheapest_path(units, tables, np.add)[1]


def contiguous_candidates(problem: Problem, units: Units, placement: Sequence[int]) -> list[list[int]]:
    """The fastest split, the fastest that should fit, and the one that needs the least memory."""
    cluster, stages = problem.cluster, len(placement)
    kinds = [
        (cluster.device(device), cluster.link(device, placement[max(s - 1, 0)])) for s, device in enumerate(placement)
    ]
    times = {kind: time_table(units, problem, *kind) for kind in set(kinds)}
    resident, per_microbatch = memory_tables(units, problem)

    def fullness(stage: int) -> Table:
        in_flight = problem.microbatches if problem.schedule == "gpipe" else min(stages - stage, problem.microbatches)
        capacity = kinds[stage][0].memory_bytes / placement.count(placement[stage])
        return (resident + in_flight * per_microbatch) / capacity

    def fastest_within(share: float) -> list[int]:
        return balance(units, lambda stage: np.where(fullness(stage) <= share, times[kinds[stage]], np.inf), stages)

    fastest = balance(units, lambda stage: times[kinds[stage]], stages)
    if not fastest:
        return []
    bounds = [0, *(units.home[cut] for cut in fastest), units.count]
    if all(fullness(stage)[bounds[stage], bounds[stage + 1]] < 0.5 for stage in range(stages)):
        return [fastest]
    # The tables leave temporaries out, so try several amounts of room for them.
    candidates = [fastest, *map(fastest_within, (1.0, 0.85, 0.7)), balance(units, fullness, stages)]
    return [cuts for cuts in candidates if cuts]
