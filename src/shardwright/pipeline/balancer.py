"""Good cuts for a pattern of devices, and good devices for equal pieces: the starting points of the search.

Stages on distinct devices are balanced exactly by dynamic programming. A pipeline that passes each device several times
is balanced one lap at a time, against what the other laps have put on each device.
"""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import pairwise
from math import ceil
from typing import NamedTuple

import numpy as np

from shardwright.pipeline.cost_tables import Band, Table, Units, memory_tables, time_tables
from shardwright.pipeline.memory_fitting import Recompute
from shardwright.pipeline.performance_model import PerformanceModel
from shardwright.pipeline.process_groups import Connections

_TIME, _FORWARD, _RESIDENT, _SAVED, _KEPT = range(5)


class Layout(NamedTuple):
    cuts: tuple[int, ...]
    placement: tuple[int, ...]


class Outlook(NamedTuple):
    """What a layout is balanced for."""

    recompute: Recompute | None
    holds_all: bool  # every microbatch is in flight at once
    lag: float  # forward passes that each device idles for longer than the one before it, which then takes on more
    usable_share: float = 1.0  # of memory; the tables leave temporaries out


class Balancer:
    def __init__(self, problem: PerformanceModel, cuts: Sequence[int]) -> None:
        self.problem, cluster = problem, problem.cluster
        self.units = units = Units(problem.graph, cuts)
        memory = memory_tables(units, problem)
        kinds = [(cluster.device(index), cluster.link(index, max(index - 1, 0))) for index in range(cluster.size)]
        stacks = {kind: np.stack([*time_tables(units, problem, *kind), *memory]) for kind in dict.fromkeys(kinds)}
        self.tables = [stacks[kind] for kind in kinds]  # of each device: the five figures of each possible stage
        self._first_alike = [kinds.index(kind) for kind in kinds]
        self.capacities = [device.memory_bytes for device, _ in kinds]
        chain = Connections.chain(cluster.size, problem.dp, problem.graph.tp)
        self.nccl_bytes = [chain.nccl_bytes(device, cluster) for device in range(cluster.size)]
        blocks = pairwise([0, *(bisect_right(units.cuts, bound) for bound in problem.bounds), units.count])
        self.replay_bytes = max(memory[1][start, end] for start, end in blocks)
        self.scratch_bytes = max(op.scratch_bytes + op.result_bytes for op in problem.graph.ops)

    def patterned(self, placement: Sequence[int], outlook: Outlook) -> Iterator[tuple[float, Layout]]:
        """Layouts for a placement that visits every device once in each lap, with their rough step times."""
        devices = len(self.tables)
        for turns in self._turns(len(placement) // devices):
            figures = [
                self._figures(placement, stage, outlook, turns[stage // devices], turns[stage // devices + 1]) / devices
                for stage in range(len(placement))
            ]
            starts = [turns[stage // devices] for stage in range(len(placement))] + [self.units.count]
            yield from self._sweep(placement, starts, figures, outlook)

    def packed(self, pieces: int, outlook: Outlook) -> Iterator[tuple[float, Layout]]:
        """Equal pieces, the dearest first, each on the device where it adds least. Then the cuts are balanced again."""
        whole = self.tables[0][:, 0, -1]
        shares = self.tables[0][_TIME] / whole[_TIME] + self.tables[0][_RESIDENT] / max(sum(self.capacities), 1)
        band = Band(self.units, 0, self.units.count, pieces)
        starts = [0, *band.balance([band.of(shares)] * pieces), self.units.count]
        if len(starts) <= pieces:
            return
        devices, placement = range(len(self.tables)), [0] * pieces
        loads, figures = [np.zeros(5) for _ in devices], [np.zeros(5)] * pieces
        for stage in sorted(range(pieces), key=lambda stage: -shares[starts[stage], starts[stage + 1]]):
            options = [self._figures([d] * pieces, stage, outlook, starts[stage], starts[stage + 1]) for d in devices]
            device = min(devices, key=lambda d: float(self._cost(loads[d] + options[d], d, outlook)))
            placement[stage], figures[stage] = device, options[device]
            loads[device] += options[device]
        if len(set(placement)) == len(devices):
            yield from self._sweep(placement, starts, figures, outlook)

    def leanest(self, placement: Sequence[int], outlook: Outlook, besides_bytes: Sequence[float]) -> Layout | None:
        """With the fullest stage as empty as can be. Each device also holds its `besides_bytes`."""
        stages, laps = range(len(placement)), len(placement) / len(self.tables)
        band = Band(self.units, 0, self.units.count, len(stages))
        fullness = (
            (laps * self._least_bytes(figures, outlook) + besides_bytes[device]) / self.capacities[device]
            for device, figures in zip(placement, self._banded(placement, stages, outlook, band), strict=True)
        )
        cuts = tuple(self.units.cuts[start - 1] for start in band.balance(fullness))
        return Layout(cuts, tuple(placement)) if len(cuts) + 1 == len(placement) else None

    def least_bytes(self, layout: Layout, outlook: Outlook) -> list[float]:
        """What the tables give each device, if it recomputes all that it may."""
        starts = [0, *(bisect_right(self.units.cuts, cut) for cut in layout.cuts), self.units.count]
        totals = [0.0] * len(self.tables)
        for stage, device in enumerate(layout.placement):
            figures = self._figures(layout.placement, stage, outlook, starts[stage], starts[stage + 1])
            totals[device] += float(self._least_bytes(figures, outlook))
        return totals

    def _least_bytes(self, figures: Table, outlook: Outlook) -> Table:
        return figures[_RESIDENT] + self._least_activation_bytes(figures, outlook)

    def _least_activation_bytes(self, figures: Table, outlook: Outlook) -> Table:
        saved = figures[_SAVED]
        return saved if outlook.recompute == "none" else np.minimum(saved, figures[_KEPT] + self.replay_bytes)

    def _turns(self, laps: int) -> list[list[int]]:
        """Where the laps start: after equal times, or where the model's ratio of time to memory changes."""
        time, resident = (self.tables[0][figure, 0] / max(self.tables[0][figure, 0, -1], 1e-300) for figure in (0, 2))
        options = [[int(np.abs(time - lap / laps).argmin()) for lap in range(1, laps)]]
        change = int(np.abs(time - resident).argmax())
        if laps > 1 and abs(time - resident)[change] > 0.1:
            before = min(max(round(laps * time[change]), 1), laps - 1)
            shares = np.interp(range(1, laps), [0, before, laps], [0, time[change], 1])
            options.append([int(np.abs(time - share).argmin()) for share in shares])
        return [[0, *turns, self.units.count] for turns in options]

    def _sweep(
        self, placement: Sequence[int], starts: list[int], figures: list[Table], outlook: Outlook
    ) -> Iterator[tuple[float, Layout]]:
        laps: list[list[int]] = [[]]
        for stage, device in enumerate(placement):
            laps += [[]] * any(placement[other] == device for other in laps[-1])
            laps[-1].append(stage)
        microbatches, devices = self.problem.microbatches, range(len(self.tables))
        hop_s = self.tables[0][_FORWARD, 0, starts[len(laps[0])]] / len(laps[0])
        late_s = [placement.index(device) * hop_s / microbatches * outlook.lag for device in devices]

        def load(device: int, without: int | None = None) -> Table:
            own = (figures[s] for s, where in enumerate(placement) if where == device and s != without)
            return sum(own, np.array([late_s[device], 0, 0, 0, 0]))

        for lap in laps * min(len(laps), 2):
            band = Band(self.units, starts[lap[0]], starts[lap[-1] + 1], len(lap))
            found = band.balance(
                self._cost(load(placement[stage], stage)[:, None, None] + own, placement[stage], outlook)
                for stage, own in zip(lap, self._banded(placement, lap, outlook, band), strict=True)
            )
            if len(found) + 1 < len(lap):
                return
            starts[lap[0] + 1 : lap[-1] + 1] = found
            for stage in lap:
                figures[stage] = self._figures(placement, stage, outlook, starts[stage], starts[stage + 1])
        if all(self.units.valid[start, end] for start, end in pairwise(starts)):
            busiest_s = max(float(self._cost(load(device), device, outlook)) for device in devices)
            filling_s = max(2 - outlook.lag, 0) * hop_s * (len(laps[0]) - 1)  # so that all lags are ranked alike
            cuts = tuple(self.units.cuts[start - 1] for start in starts[1:-1])
            yield microbatches * busiest_s + filling_s, Layout(cuts, tuple(placement))

    def _figures(self, placement: Sequence[int], stage: int, outlook: Outlook, start: int, end: int) -> Table:
        return self._in_flight(self.tables[placement[stage]][:, start, end], placement, stage, outlook)

    def _banded(self, placement: Sequence[int], stages: Sequence[int], outlook: Outlook, band: Band) -> Iterator[Table]:
        """For one stage after another, the figures of all that it could consist of."""
        entries = cache(lambda device: band.of(self.tables[device]))
        for stage in stages:
            yield self._in_flight(entries(self._first_alike[placement[stage]]), placement, stage, outlook)

    def _in_flight(self, figures: Table, placement: Sequence[int], stage: int, outlook: Outlook) -> Table:
        """The figures with the activations of all the microbatches that this stage holds at once."""
        laps, microbatches = len(placement) / len(self.tables), self.problem.microbatches
        # With several stages on a device, a microbatch also queues behind the others' passes.
        in_flight = 1 + ceil((len(placement) - 1 - stage) / laps * (1.5 if laps > 1 else 1))
        figures = figures.copy()
        figures[_SAVED:] *= microbatches if outlook.holds_all else min(in_flight, microbatches)
        return figures

    def _cost(self, figures: Table, device: int, outlook: Outlook) -> Table:
        """A device's time per microbatch, with the recomputation that it needs. Not fitting is worse than any time."""
        time_s, forward_s, resident, saved, _ = figures
        room = outlook.usable_share * self.capacities[device] - self.nccl_bytes[device] - self.scratch_bytes - resident
        least = self._least_activation_bytes(figures, outlook)
        recomputed = 1.0 if outlook.recompute == "full" else np.clip((saved - room) / (saved - least + 1), 0, 1)
        overflow = (least - room) / self.capacities[device]
        return np.where(
            overflow > 0, 4 * self.tables[device][_TIME, 0, -1] * (1 + overflow), time_s + recomputed * forward_s
        )


def looped(devices: int, laps: int) -> list[int]:
    return list(range(devices)) * laps


def v_shaped(devices: int, laps: int) -> list[int]:
    """There and back, so that the two ends of the model, and of each skip in a U, share a device."""
    return [device for lap in range(laps) for device in range(devices)[:: -1 if lap % 2 else 1]]
