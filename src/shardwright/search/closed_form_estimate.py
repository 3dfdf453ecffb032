"""Step time and memory in closed form. It takes microseconds, and picks the few grids that are worth simulating."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from itertools import pairwise
from typing import NamedTuple

from shardwright.core.cluster import Cluster
from shardwright.core.graph import Graph, Work
from shardwright.core.workload import Workload
from shardwright.cost import optimizer
from shardwright.cost.time import (
    collective_s,
    handling_s,
    pass_overhead_s,
    replicas_s,
    step_overhead_s,
    transfer_s,
    work_s,
)
from shardwright.pipeline.performance_model import PerformanceModel
from shardwright.pipeline.process_groups import Connections
from shardwright.search.mesh_candidates import Grid
from shardwright.search.pinned_options import Pins


class Rough(NamedTuple):
    fullness: float  # 1 if it fits
    step_s: float


class ClosedFormEstimator:
    """Of one device's part of the model, under one `tp`.

    `graphs` describe a microbatch of one size, or of the sizes 1 and 2, from which the others follow in a line.
    """

    def __init__(self, graphs: Sequence[Graph], cluster: Cluster, workload: Workload, pins: Pins) -> None:
        self.cluster, self.workload, self.pins, self.graph = cluster, workload, pins, graphs[0]
        self.device = device = cluster.device(0)
        ends = zip(graphs[0].ops, graphs[-1].ops, strict=True)
        self.kinds = Counter((first.passes, last.passes) for first, last in ends)  # layers repeat, so these are few
        self.passes_s = cache(self._passes_s)
        problem = PerformanceModel(self.graph, cluster, workload, 1)
        self.memory = [_memory(problem), *(_memory(replace(problem, graph=graph)) for graph in graphs[1:])]
        self.blocks, self.units = len(problem.bounds) + 1, len(problem.cuts) + 1
        flops = [sum(work.flops for work in op.passes) for op in self.graph.ops]
        units = pairwise((0, *problem.cuts, len(flops)))
        self.largest_share = max(sum(flops[start:stop]) for start, stop in units) / max(sum(flops), 1)
        parameters = self.graph.parameters.values()
        self.gradient_bytes = sum(map(optimizer.gradient_bytes, parameters))
        self.trained_bytes = sum(each.size_bytes for each in parameters if each.trained)
        self.weight_bytes = sum(each.size_bytes + each.cast_bytes for each in parameters)
        self.state_bytes = sum(optimizer.state_bytes(each, workload.optimizer) for each in parameters)
        self.update_bytes = optimizer.update_bytes(list(parameters), workload.optimizer, cluster.platform)
        self.tied_bytes = sum(optimizer.gradient_bytes(each) for each in parameters if each.aliases)
        self.update_s = cache(
            lambda state_shards: sum(
                optimizer.update_s(each, workload.optimizer, device, state_shards, self.graph.tp > 1)
                for each in parameters
            )
        )

    def rough(self, grid: Grid, rows: int, sharded: bool) -> Rough:
        pins, cluster, device, pp = self.pins, self.cluster, self.device, grid.pp
        microbatches, state_shards = self.workload.microbatches(rows, grid.dp), grid.dp if sharded else 1
        saved, kept, passing = (
            first + (last - first) * (rows - 1) for first, last in zip(self.memory[0], self.memory[-1], strict=True)
        )
        capacity = cluster.memory_bytes / cluster.size
        resident = (self.weight_bytes + self.gradient_bytes + self.state_bytes / state_shards) / pp
        resident += Connections.chain(pp, grid.dp, grid.tp).nccl_bytes(pp // 2, cluster)
        in_flight = (microbatches if pins.schedule == "gpipe" else min(microbatches, pp)) / pp
        least = in_flight * (saved if pins.recompute == "none" else min(saved, kept)) + passing
        if pins.recompute != "none":  # runs of blocks keep fewer inputs, and hold more while they are replayed
            least = min(least, 2 * (in_flight * kept * saved / self.blocks) ** 0.5 + passing)
        if pp > self.blocks:  # a stage that has only part of a block still keeps a whole input
            least = max(least, in_flight * pp * min(saved, kept) / self.blocks + passing)
        excess = resident + in_flight * saved + passing - capacity
        replayed = 1.0 if pins.recompute == "full" else min(max(excess / (in_flight * (saved - kept) + 1), 0), 1)

        forward_s, backward_s, weight_s = self.passes_s(rows)
        trip_s = forward_s * (1 + replayed) + backward_s
        speed = (
            sum(kind.count * kind.fp32_flops_per_s for kind in cluster.devices) / cluster.size / device.fp32_flops_per_s
        )
        # Cuts fall between ops, so the busiest stage has a part of a block more than its share.
        share = max(1 / pp + (pp > 1) / (4 * self.blocks), self.largest_share)
        own_s = (trip_s + weight_s) * share / speed + 2 * pass_overhead_s(device)
        crossing = int(kept / self.blocks)
        hop_s = transfer_s(crossing, 1, cluster.link(0, cluster.size - 1)) * (pp > 1)
        period_s = max(own_s + 2 * min(pp - 1, 2) * handling_s(crossing, 1, device), 2 * hop_s)
        idle = (
            1 / (pins.stages_per_device or 1)
            if excess > 0 or pins.schedule in ("gpipe", "1f1b", "interleaved")
            else 1 / 3
        )
        passes_s = max(
            microbatches * period_s + (pp - 1) * (idle * own_s + 2 * hop_s),
            trip_s + weight_s / pp + 2 * (pp - 1) * hop_s + (microbatches - 1) * period_s * 2 / 3,
        )
        replicas = cluster.link_among(grid.dp, grid.tp)
        gathers = sharded * -(-len(self.graph.parameters) // pp)
        sum_s = replicas_s(
            self.gradient_bytes // pp, self.trained_bytes // pp, gathers, grid.dp, replicas, device, own_s / 2
        )
        ties_s = collective_s("all-reduce", self.tied_bytes, 2 * grid.dp, cluster.link(0, cluster.size - 1)) * (pp > 1)
        closing_s = sum_s + ties_s + self.update_s(state_shards) / pp + step_overhead_s(device)
        peak_bytes = resident + max(least, self.update_bytes / state_shards / pp)
        return Rough(max(peak_bytes / capacity, 1.0), passes_s + closing_s)

    def _passes_s(self, rows: int) -> list[float]:
        def at_rows(first: Work, last: Work) -> Work:
            grown = ("flops", "moved_bytes", "unfused_bytes", "waiting_s")
            return replace(
                first, **{n: getattr(first, n) + (getattr(last, n) - getattr(first, n)) * (rows - 1) for n in grown}
            )

        return [
            sum(
                count * work_s(at_rows(first[phase], last[phase]), self.device)
                for (first, last), count in self.kinds.items()
            )
            for phase in range(3)
        ]


def _memory(problem: PerformanceModel) -> tuple[int, int, int]:
    """What a microbatch holds in the whole model, plainly and recomputed, and the most that a pass needs besides."""
    ops, device = tuple(range(len(problem.graph.ops))), problem.cluster.device(0)
    plain, lean = (
        problem.stage_cost(ops, frozenset(), device, runs).activations for runs in ((), (1,) * len(problem.blocks(ops)))
    )
    return plain.held, lean.held, lean.backward_peak - lean.held
