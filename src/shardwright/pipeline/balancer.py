"""Good cuts for a pattern of devices, and good devices for equal pieces: the starting points of the search.

Stages on distinct devices are balanced exactly by dynamic programming. A pipeline that passes each device several times
is balanced one loop at a time, against what the other loops have put on each device.
"""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from shardwright.pipeline.performance_model import PerformanceModel, Recompute, least_activation_bytes
from shardwright.pipeline.process_groups import Connections
from shardwright.pipeline.schedules import Schedule
from shardwright.pipeline.stage_cost_tables import Band, Table, Units, memory_tables, time_tables

_TIME, _REPLAY, _RESIDENT, _SAVED, _KEPT = range(5)


class Layout(NamedTuple):
    """Where the graph is cut into stages, and the device of each."""

    cuts: tuple[int, ...]
    placement: tuple[int, ...]


class Assumptions(NamedTuple):
    """What a layout is balanced for."""

    recompute: Recompute | None
    schedule: type[Schedule]
    lag: float = 0  # forward passes that each device idles for longer than the one before it, which then takes on more
    usable_share: float = 1.0  # of memory; the tables leave temporaries out


class Balancer:
    def __init__(self, model: PerformanceModel, cuts: Sequence[int]) -> None:
        self.model, cluster = model, model.cluster
        self.units = units = Units(model.graph, cuts)
        memory = memory_tables(units, model)
        kinds = [(cluster.device(index), cluster.link(index, max(index - 1, 0))) for index in range(cluster.size)]
        stacks = {kind: np.stack([*time_tables(units, model, *kind), *memory]) for kind in dict.fromkeys(kinds)}
        self.tables = [stacks[kind] for kind in kinds]  # of each device: the five figures of each possible stage
        self._first_alike = [kinds.index(kind) for kind in kinds]
        self.capacities = [device.memory_bytes for device, _ in kinds]
        chain = model.with_axes(Connections.chain(model.state_mesh))
        self.nccl_bytes = [chain.nccl_bytes(device, cluster) for device in range(cluster.size)]
        blocks = pairwise([0, *(bisect_right(units.cuts, bound) for bound in model.bounds), units.count])
        self.replay_bytes = max(memory[1][start, end] for start, end in blocks)
        self.scratch_bytes = max(op.scratch_bytes + op.result_bytes for op in model.graph.ops)

    def patterned(self, placement: Sequence[int], assumed: Assumptions) -> Iterator[tuple[float, Layout]]:
        """Layouts for a placement that visits every device once in each loop, with their rough step times."""
        devices = len(self.tables)
        for turns in self._turns(len(placement) // devices):
            figures = [
                self._figures(placement, stage, assumed, turns[stage // devices], turns[stage // devices + 1]) / devices
                for stage in range(len(placement))
            ]
            starts = [turns[stage // devices] for stage in range(len(placement))] + [self.units.count]
            yield from self._sweep(placement, starts, figures, assumed)

    def packed(self, pieces: int, assumed: Assumptions) -> Iterator[tuple[float, Layout]]:
        """Equal pieces, the slowest first, each on the device where it adds least. Then the cuts are balanced again."""
        whole = self.tables[0][:, 0, -1]
        shares = self.tables[0][_TIME] / whole[_TIME] + self.tables[0][_RESIDENT] / max(sum(self.capacities), 1)
        band = Band(self.units, 0, self.units.count, pieces)
        starts = [0, *band.balance([band.of(shares)] * pieces), self.units.count]
        if len(starts) <= pieces:
            return
        devices, placement = range(len(self.tables)), [0] * pieces
        loads, figures = [np.zeros(5) for _ in devices], [np.zeros(5)] * pieces
        for stage in sorted(range(pieces), key=lambda stage: -shares[starts[stage], starts[stage + 1]]):
            options = [self._figures([d] * pieces, stage, assumed, starts[stage], starts[stage + 1]) for d in devices]
            device = min(devices, key=lambda d: float(self._cost(loads[d] + options[d], d, assumed)))
            placement[stage], figures[stage] = device, options[device]
            loads[device] += options[device]
        if len(set(placement)) == len(devices):
            yield from self._sweep(placement, starts, figures, assumed)

    def leanest(self, placement: Sequence[int], assumed: Assumptions, besides_bytes: Sequence[float]) -> Layout | None:
        """With the fullest stage as empty as can be. Each device also holds its `besides_bytes`."""
        stages, loops = range(len(placement)), len(placement) / len(self.tables)
        band = Band(self.units, 0, self.units.count, len(stages))
        fullness = (
            (loops * self._least_bytes(figures, assumed) + besides_bytes[device]) / self.capacities[device]
            for device, figures in zip(placement, self._banded(placement, stages, assumed, band), strict=True)
        )
        cuts = tuple(self.units.cuts[start - 1] for start in band.balance(fullness))
        return Layout(cuts, tuple(placement)) if len(cuts) + 1 == len(placement) else None

    def least_bytes(self, layout: Layout, assumed: Assumptions) -> list[float]:
        """What the tables give each device, if it recomputes all that it may."""
        starts = [0, *(bisect_right(self.units.cuts, cut) for cut in layout.cuts), self.units.count]
        totals = [0.0] * len(self.tables)
        for stage, device in enumerate(layout.placement):
            figures = self._figures(layout.placement, stage, assumed, starts[stage], starts[stage + 1])
            totals[device] += float(self._least_bytes(figures, assumed))
        return totals

    def _least_bytes(self, figures: Table, assumed: Assumptions) -> Table:
        return figures[_RESIDENT] + self._least_activation_bytes(figures, assumed)

    def _least_activation_bytes(self, figures: Table, assumed: Assumptions) -> Table:
        return least_activation_bytes(figures[_SAVED], figures[_KEPT] + self.replay_bytes, assumed.recompute)

    def _turns(self, loops: int) -> list[list[int]]:
        """Where the loops start: after equal times, or where the model's ratio of time to memory changes."""
        time, resident = (self.tables[0][figure, 0] / max(self.tables[0][figure, 0, -1], 1e-300) for figure in (0, 2))
        options = [[int(np.abs(time - loop / loops).argmin()) for loop in range(1, loops)]]
        change = int(np.abs(time - resident).argmax())
        if loops > 1 and abs(time - resident)[change] > 0.1:
            before = min(max(round(loops * time[change]), 1), loops - 1)
            shares = np.interp(range(1, loops), [0, before, loops], [0, time[change], 1])
            options.append([int(np.abs(time - share).argmin()) for share in shares])
        return [[0, *turns, self.units.count] for turns in options]

    def _sweep(
        self, placement: Sequence[int], starts: list[int], figures: list[Table], assumed: Assumptions
    ) -> Iterator[tuple[float, Layout]]:
        loops: list[list[int]] = [[]]
        for stage, device in enumerate(placement):
            if any(placement[other] == device for other in loops[-1]):
                loops.append([])
            loops[-1].append(stage)
        microbatches, devices = self.model.microbatches, range(len(self.tables))
        hop_s = self.tables[0][_REPLAY, 0, starts[len(loops[0])]] / len(loops[0])
        late_s = [placement.index(device) * hop_s / microbatches * assumed.lag for device in devices]

        def load(device: int, without: int | None = None) -> Table:
            own = (figures[s] for s, where in enumerate(placement) if where == device and s != without)
            return sum(own, np.array([late_s[device], 0, 0, 0, 0]))

        for loop in loops * min(len(loops), 2):
            band = Band(self.units, starts[loop[0]], starts[loop[-1] + 1], len(loop))
            found = band.balance(
                self._cost(load(placement[stage], stage)[:, None, None] + own, placement[stage], assumed)
                for stage, own in zip(loop, self._banded(placement, loop, assumed, band), strict=True)
            )
            if len(found) + 1 < len(loop):
                return
            starts[loop[0] + 1 : loop[-1] + 1] = found
            for stage in loop:
                figures[stage] = self._figures(placement, stage, assumed, starts[stage], starts[stage + 1])
        if all(self.units.valid[start, end] for start, end in pairwise(starts)):
            busiest_s = max(float(self._cost(load(device), device, assumed)) for device in devices)
            filling_s = max(2 - assumed.lag, 0) * hop_s * (len(loops[0]) - 1)  # so that all lags are ranked alike
            cuts = tuple(self.units.cuts[start - 1] for start in starts[1:-1])
            yield microbatches * busiest_s + filling_s, Layout(cuts, tuple(placement))

    def _figures(self, placement: Sequence[int], stage: int, assumed: Assumptions, start: int, end: int) -> Table:
        return self._in_flight(self.tables[placement[stage]][:, start, end], placement, stage, assumed)

    def _banded(
        self, placement: Sequence[int], stages: Sequence[int], assumed: Assumptions, band: Band
    ) -> Iterator[Table]:
        """For one stage after another, the figures of all that it could consist of."""
        entries = cache(lambda device: band.of(self.tables[device]))
        for stage in stages:
            yield self._in_flight(entries(self._first_alike[placement[stage]]), placement, stage, assumed)

    def _in_flight(self, figures: Table, placement: Sequence[int], stage: int, assumed: Assumptions) -> Table:
        """The figures with the activations of all the microbatches that this stage holds at once."""
        later_stages, loops = len(placement) - 1 - stage, len(placement) / len(self.tables)
        figures = figures.copy()
        figures[_SAVED:] *= assumed.schedule.typical_in_flight(later_stages, loops, self.model.microbatches)
        return figures

    def _cost(self, figures: Table, device: int, assumed: Assumptions) -> Table:
        """A device's time per microbatch, with the recomputation that it needs. Not fitting is worse than any time."""
        time_s, replay_s, resident, saved, _ = figures
        room = assumed.usable_share * self.capacities[device] - self.nccl_bytes[device] - self.scratch_bytes - resident
        least = self._least_activation_bytes(figures, assumed)
        recomputed = self.model.recomputed_share(saved, least, room, assumed.recompute)
        overflow = (least - room) / self.capacities[device]
        return np.where(
            overflow > 0, 4 * self.tables[device][_TIME, 0, -1] * (1 + overflow), time_s + recomputed * replay_s
        )


def looped(devices: int, loops: int) -> list[int]:
    return list(range(devices)) * loops


def v_shaped(devices: int, loops: int) -> list[int]:
    """There and back, so that the two ends of the model, and of each skip in a U, share a device."""
    return [device for loop in range(loops) for device in range(devices)[:: -1 if loop % 2 else 1]]
