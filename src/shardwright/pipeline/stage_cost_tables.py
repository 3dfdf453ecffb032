"""The costs of every possible stage at once.

The ops between two neighbouring cuts form a unit. A table `t` holds some cost of the stage that consists of the
units `i` to `j - 1` at `t[i, j]`.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate, pairwise
from math import ceil

import numpy as np
from numpy.typing import NDArray

from shardwright.core.cluster import Device, Link
from shardwright.core.graph import Graph
from shardwright.cost.time import transfer_s
from shardwright.pipeline.activation_memory import storages
from shardwright.pipeline.performance_model import PerformanceModel

Table = NDArray[np.float64]
Share = tuple[float, int, frozenset[int]]
"""A cost that a stage pays once if it starts after the given unit and contains any of the given units."""

MOST_BAND_ENTRIES = 4_000_000  # over all stages; the band of up to 60 stages of 240 units has every possible one
LEAST_REACH = 4  # a stage may always have so many times the units of the average one


class Units:
    """A graph's units, with those in which each op runs and each value or parameter is used."""

    def __init__(self, graph: Graph, cuts: Sequence[int]) -> None:
        self.graph, self.cuts, self.count = graph, cuts, len(cuts) + 1
        self.home = [bisect_right(cuts, index) for index in range(len(graph.ops))]
        self.runs_in = [frozenset([unit]) for unit in self.home]
        self.used_in: list[frozenset[int]] = [frozenset()] * len(graph.ops)
        self.parameter_in: dict[str, frozenset[int]] = defaultdict(frozenset)
        for index in reversed(range(len(graph.ops))):
            op = graph.ops[index]
            if op.rematerialized:
                self.runs_in[index] = self.used_in[index]
            for operand in op.inputs:
                self.used_in[operand] |= self.runs_in[index]
            for name in () if op.rematerialized else op.parameters:
                self.parameter_in[name] |= self.runs_in[index]
        # A stage without parameters could leave its rank's optimizer with nothing, which torch refuses.
        self.valid = self.table((1, -1, units) for units in self.parameter_in.values()) > 0.5
        with_parameters = sorted(frozenset().union(*self.parameter_in.values()))
        self.longest_gap = max(after - before for before, after in pairwise((0, *with_parameters, self.count)))
        beside = frozenset([0])  # a parameter that nothing uses lives with the one that is declared before it
        for name in graph.parameters:
            if name not in graph.copied:
                beside = frozenset([min(self.parameter_in.setdefault(name, beside), default=0)])

    def table(self, shares: Iterable[Share]) -> Table:
        totals: dict[tuple[int, frozenset[int]], float] = defaultdict(float)
        for cost, after, units in shares:
            totals[after, units] += cost
        steps = np.zeros((self.count + 1, self.count + 1))
        for (after, units), cost in totals.items():
            for unit in sorted(units):
                if unit > after:  # `unit` is the first to need it in the stages that start in (after, unit]
                    steps[after + 1, unit + 1] += cost
                    steps[unit + 1, unit + 1] -= cost
                    after = unit
        return steps.cumsum(axis=0).cumsum(axis=1)

    def op_shares(self, costs: Iterable[float]) -> list[Share]:
        return [(cost, -1, units) for cost, units in zip(costs, self.runs_in, strict=True)]

    def parameter_shares(self, cost: Callable[[str], float]) -> list[Share]:
        return [(cost(name), -1, units) for name, units in self.parameter_in.items()]


def narrow_cuts(graph: Graph, cuts: Sequence[int], most: int) -> list[int]:
    """Of each few neighbouring cuts, the one that the fewest bytes cross. This keeps tables small at any depth."""
    if len(cuts) <= most:
        return list(cuts)
    last_use = {operand: index for index, op in enumerate(graph.ops) for operand in op.inputs}
    steps = [0] * (len(graph.ops) + 1)
    for index, user in last_use.items():
        size_bytes = 0 if graph.ops[index].rematerialized else graph.ops[index].result_bytes
        steps[index + 1] += size_bytes
        steps[user + 1] -= size_bytes
    crossing_bytes = list(accumulate(steps))
    groups = (cuts[len(cuts) * group // most : len(cuts) * (group + 1) // most] for group in range(most))
    return [min(group, key=crossing_bytes.__getitem__) for group in groups]


def time_tables(units: Units, model: PerformanceModel, device: Device, link: Link) -> tuple[Table, Table]:
    """Time per microbatch, with what the stage receives and returns and with its update; and of its recomputation."""
    times, updates_s = model.times(device), model.updates_s(device)
    shares = units.op_shares(map(sum, zip(*times, strict=True)))
    for index, op in enumerate(model.graph.ops):
        if not op.rematerialized and max(units.used_in[index], default=0) > units.home[index]:
            crossing_s = (2 if op.differentiable else 1) * transfer_s(op.result_bytes, 1, link)
            shares.append((crossing_s, units.home[index], units.used_in[index]))
    shares += units.parameter_shares(lambda name: updates_s[name] / model.microbatches)
    return units.table(shares), units.table(units.op_shares(model.replays_s(device)))


def memory_tables(units: Units, model: PerformanceModel) -> tuple[Table, Table, Table]:
    """What a stage always holds, and what it holds for a microbatch in flight: plainly, and if it recomputes."""
    graph = model.graph
    owner, block = storages(graph), [bisect_right(model.bounds, index) for index in range(len(graph.ops))]
    saved_in: dict[int | None, frozenset[int]] = defaultdict(frozenset)
    kept_in: dict[int | None, frozenset[int]] = defaultdict(frozenset)
    for index, (op, runs_in) in enumerate(zip(graph.ops, units.runs_in, strict=True)):
        for value in op.saves:
            saved_in[owner[value]] |= runs_in
        for value in op.inputs:
            if block[value] != block[index] and not graph.ops[value].rematerialized:
                kept_in[value] |= runs_in

    def shares(values: dict[int | None, frozenset[int]]) -> list[Share]:
        return [(graph.ops[index].result_bytes, -1, users) for index, users in values.items() if index is not None]

    saved, kept = shares(saved_in), shares(kept_in)
    saved += units.op_shares(op.saved_bytes for op in graph.ops)
    return units.table(units.parameter_shares(model.resident_bytes)), units.table(saved), units.table(kept)


class Band:
    """The stages that the units `first` to `last - 1` may be cut into, listed by their end and then by their start.

    A whole table for each of many stages would take memory and time as the cube of their number. So where stages are
    many, the band leaves out those that are several times longer than the average.
    """

    def __init__(self, units: Units, first: int, last: int, stages: int) -> None:
        count = last - first
        affordable = MOST_BAND_ENTRIES // (stages * (count + 1))
        longest = min(max(affordable, LEAST_REACH * ceil(count / stages) + units.longest_gap), max(count, 1))
        self._first, self._ends = first, np.arange(count + 1)[:, None]
        starts = self._ends - np.arange(longest, 0, -1)
        self._starts = np.maximum(starts, 0)
        self._valid = (starts >= 0) & self.of(units.valid)

    def of(self, tables: NDArray) -> NDArray:
        """The band's entries of a table, or of each in a stack."""
        return np.ascontiguousarray(tables[..., self._first + self._starts, self._first + self._ends])

    def balance(self, costs: Iterable[Table]) -> list[int]:
        """Where each stage but the first starts, so that the costliest is cheapest and, after that, the rest are even.

        `costs` has the band's entries for each stage. The result is empty if no split is possible.
        """
        possible = [np.where(self._valid, cost, np.inf) for cost in costs]
        worst, _ = self._cheapest_path(possible, np.maximum)
        squares = (np.where(cost <= worst * (1 + 1e-9), cost**2, np.inf) for cost in possible)
        return self._cheapest_path(squares, np.add)[1]

    def _cheapest_path(self, costs: Iterable[Table], combine: np.ufunc) -> tuple[float, list[int]]:
        ends = self._ends[:, 0]
        best, start_by_end = np.where(ends == 0, 0.0, np.inf), []
        for cost in costs:
            totals = combine(best[self._starts], cost)
            choice = totals.argmin(axis=1)
            best = totals[ends, choice]
            start_by_end.append(self._starts[ends, choice])
        if np.isinf(best[-1]):
            return np.inf, []
        path = [len(best) - 1]
        for starts in start_by_end[:0:-1]:
            path.append(int(starts[path[-1]]))
        return float(best[-1]), [self._first + start for start in path[:0:-1]]
