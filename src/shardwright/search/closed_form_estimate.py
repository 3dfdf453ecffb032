"""Step time and memory in closed form: an estimate that picks the few meshes worth simulating, and a lower bound.

The estimate takes the performance model's terms for the whole model, and gives each device an equal part of them.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from itertools import pairwise
from typing import NamedTuple

from shardwright.core.cluster import Cluster
from shardwright.core.graph import Graph, Work
from shardwright.core.mesh import Mesh
from shardwright.core.schedule import Collective
from shardwright.core.state_sharding import StateSharding
from shardwright.core.workload import Workload
from shardwright.cost.time import delay_s, handling_s, pass_overhead_s, step_overhead_s, transfer_s, work_s
from shardwright.pipeline.memory_fitting import SPARE_SHARE
from shardwright.pipeline.model_state_costs import Resident
from shardwright.pipeline.performance_model import (
    PerformanceModel,
    Recompute,
    least_activation_bytes,
)
from shardwright.pipeline.process_groups import Connections
from shardwright.pipeline.recompute_segments import Checkpointing, Segment
from shardwright.search.closed_form_blocks import BlockTerms
from shardwright.search.pinned_options import Pins


class Score(NamedTuple):
    """Lower is better."""

    fullness: float  # of the fullest device, and 1 if it fits
    step_s: float


class _StateTerms(NamedTuple):
    """Of the whole model on one device of a mesh."""

    resident: Resident
    exposed_s: float  # collectives that no pass can hide
    overlapping_s: float
    ties_s: float
    blocks: BlockTerms
    slowdown: float


class _Memory(NamedTuple):
    fullness: float
    recomputed: float  # the share of the forward pass
    has_room: bool  # for more microbatches in flight
    spare_bytes: float


class ClosedFormEstimator:
    """For one device's part of the model, under one choice of `tp`, `cp` and `ep`.

    `graphs` describe a microbatch of one size, or of the sizes 1 and 2, from which the others follow in a line.
    """

    def __init__(self, graphs: Sequence[Graph], cluster: Cluster, workload: Workload, pins: Pins) -> None:
        self.cluster, self.workload, self.pins, self.graph = cluster, workload, pins, graphs[0]
        self.device = cluster.device(0)
        ends = zip(graphs[0].ops, graphs[-1].ops, strict=True)
        self.kinds = Counter((first.passes, last.passes) for first, last in ends)  # layers repeat, so these are few
        self.passes_s, self.state = cache(self._passes_s), cache(self._state)
        models = [PerformanceModel(graph, cluster, workload, 1) for graph in graphs]
        self.model, self.activations = models[-1], list(map(_activation_bytes, models))
        self.blocks, self.units = len(models[0].bounds) + 1, len(models[0].cuts) + 1
        own = models[0].blocks(tuple(range(len(self.graph.ops))))
        self.segments = [Segment(tuple(ops), frozenset(), frozenset(), recomputed=False) for ops in own]
        flops = [sum(work.flops for work in op.passes) for op in self.graph.ops]
        units = pairwise((0, *models[0].cuts, len(flops)))
        self.largest_share = max(sum(flops[start:stop]) for start, stop in units) / max(sum(flops), 1)
        mean_flops_per_s = sum(kind.count * kind.fp32_flops_per_s for kind in cluster.devices) / cluster.size
        self.speed = mean_flops_per_s / self.device.fp32_flops_per_s

    def estimate(self, mesh: Mesh, rows: int, sharding: StateSharding) -> Score:
        pins, device, pp, microbatches = self.pins, self.device, mesh.pp, self.workload.microbatches(rows, mesh.dp)
        state = self.state(mesh, sharding, rows if sharding.is_full and microbatches == 1 else 1)
        ends = zip(self.activations[0], self.activations[-1], strict=True)
        saved, kept, passing = (first + (last - first) * (rows - 1) for first, last in ends)
        memory = self._memory(mesh, state.resident, microbatches, saved, kept, passing + state.blocks.passing_bytes)
        forward_s, backward_s, weight_s = self.passes_s(rows)
        trip_s = forward_s * (1 + memory.recomputed) + backward_s
        # Cuts fall between ops, so the busiest stage has a part of a block more than its share.
        share = max(1 / pp + 1 / (4 * self.blocks), self.largest_share) if pp > 1 else 1.0
        own_s = (trip_s + weight_s) * share / self.speed + 2 * pass_overhead_s(device)
        crossing_bytes = int(kept / self.blocks)
        hop_s = transfer_s(crossing_bytes, 1, self.cluster.link(0, self.cluster.size - 1)) if pp > 1 else 0.0
        period_s = max(own_s + 2 * min(pp - 1, 2) * handling_s(crossing_bytes, 1, device), 2 * hop_s)
        may_fill_bubble = pins.schedule is None or pins.schedule_type.defers_weights or not pins.schedule_type.drains
        bubble = 1 / 3 if may_fill_bubble and memory.has_room else 1 / (pins.stages_per_device or 1)
        passes_s = max(
            microbatches * period_s + (pp - 1) * (bubble * own_s + 2 * hop_s),
            trip_s + weight_s / pp + 2 * (pp - 1) * hop_s + (microbatches - 1) * period_s * 2 / 3,
        )
        # The last pass hides what it can of the overlapping collectives, and never its last block's.
        last_pass_s = own_s * (1 - forward_s / (trip_s + weight_s or 1.0)) if pp == 1 else own_s / 2
        overlapping_s = max(state.overlapping_s / pp - last_pass_s, state.overlapping_s / max(self.blocks, pp))
        overlapping_s = delay_s(state.overlapping_s / pp, overlapping_s, state.slowdown)
        update_s = (state.resident.update_s - step_overhead_s(device)) / pp + step_overhead_s(device)
        own_forward_s = own_s * forward_s / (trip_s + weight_s or 1.0)
        own_backward_s = own_s - own_forward_s
        passes_s += state.blocks.waits_s(
            memory.spare_bytes, microbatches, own_forward_s, own_backward_s, state.slowdown
        )
        return Score(memory.fullness, passes_s + overlapping_s + state.exposed_s / pp + state.ties_s + update_s)

    def _memory(self, mesh: Mesh, whole: Resident, microbatches: int, saved: int, kept: int, passing: int) -> _Memory:
        """Of the first device, which has the most microbatches in flight."""
        pins, pp, capacity = self.pins, mesh.pp, self.cluster.memory_bytes / self.cluster.size
        resident = (whole.weight_bytes + whole.gradient_bytes + whole.optimizer_bytes) / pp + whole.nccl_bytes
        passing += sum(whole.gathered_bytes)
        in_flight = pins.schedule_type.typical_in_flight(pp - 1, 1, microbatches) / pp  # of the whole model's
        # Runs of blocks keep fewer inputs than single blocks, and hold more while they are replayed.
        checkpointed = min(in_flight * kept, 2 * (in_flight * kept * saved / self.blocks) ** 0.5)
        least = float(least_activation_bytes(in_flight * saved, checkpointed, pins.recompute))
        if pp > self.blocks:  # a stage that has only part of a block still keeps a whole input
            least = max(least, in_flight * pp * min(saved, kept) / self.blocks)
        room = capacity - resident - passing
        recomputed = float(self.model.recomputed_share(in_flight * saved, in_flight * kept, room, pins.recompute))
        peak_bytes = resident + max(least + passing, whole.update_scratch_bytes / pp)
        spare_bytes = room - (1 - SPARE_SHARE) * capacity - (least if pins.recompute == "full" else in_flight * saved)
        return _Memory(max(peak_bytes / capacity, 1.0), recomputed, in_flight * saved <= room, spare_bytes)

    def _state(self, mesh: Mesh, sharding: StateSharding, rows: int) -> _StateTerms:
        model = PerformanceModel.on_mesh(self.graph, self.cluster, self.workload, rows, mesh, sharding)
        names, connections = list(self.graph.parameters), model.with_axes(Connections.chain(model.state_mesh))
        # Along a pipeline, the blocks that share a parameter are mostly on different devices.
        whole = model.whole_parameters(segment.ops for segment in (self.segments if mesh.pp == 1 else ()))
        blocks = BlockTerms()
        if sharding.is_full:
            blocks = BlockTerms.of(model, [model.gathered_sizes(segment, whole) for segment in self.segments])
        resident = model.resident(names, self.device, connections.nccl_bytes(mesh.pp // 2, self.cluster), whole)
        buckets = model.buckets([names], [0], self.pins.schedule_type.drains, whole)
        tied = tuple(name for name in model.trained if self.graph.parameters[name].aliases)
        ties = [Collective("all-reduce", "dp_replicate", (0, mesh.pp - 1), tied)] if tied and mesh.pp > 1 else []
        kinds = [*buckets.before, *buckets.after], buckets.within.get(0, []), ties
        exposed_s, overlapping_s, ties_s = (sum(map(model.collective_s, each)) for each in kinds)
        return _StateTerms(resident, exposed_s, overlapping_s, ties_s, blocks, model.slowdown)

    def _passes_s(self, rows: int) -> list[float]:
        def at_rows(first: Work, last: Work) -> Work:
            grown = ("flops", "idle_flops", "moved_bytes", "unfused_bytes", "waiting_s")
            return replace(
                first, **{n: getattr(first, n) + (getattr(last, n) - getattr(first, n)) * (rows - 1) for n in grown}
            )

        kinds = self.kinds.items()
        return [
            sum(count * work_s(at_rows(first[phase], last[phase]), self.device) for (first, last), count in kinds)
            for phase in range(3)
        ]


def _activation_bytes(model: PerformanceModel) -> tuple[int, int, int]:
    """What a microbatch holds in the whole model, plainly and recomputed, and the most that a pass needs besides."""
    ops, device = tuple(range(len(model.graph.ops))), model.cluster.device(0)
    plain, lean = (
        model.stage_cost(ops, frozenset(), device, Checkpointing(runs)).activations
        for runs in ((), (1,) * len(model.blocks(ops)))
    )
    return plain.held, lean.held, lean.backward_peak - lean.held


def lower_bound_s(model: PerformanceModel, recompute: Recompute | None) -> float:
    """No split beats the larger of all the work spread perfectly, and one microbatch's way to the loss and back."""
    graph, kinds = model.graph, model.cluster.devices
    works_s = [
        [
            *(model.microbatches * time_s for time_s in model.op_totals_s(kind, recompute)),
            *model.updates_s(kind).values(),
        ]
        for kind in kinds
    ]
    # The busiest device takes at least any weighted mean of the devices' times. Weigh each by its speed.
    speeds = [1 / (sum(work_s) or 1.0) for work_s in works_s]
    weighted = sum(min(map(float.__mul__, speeds, map(float, each))) for each in zip(*works_s, strict=True))
    spread_s = weighted / sum(speed * kind.count for speed, kind in zip(speeds, kinds, strict=True))

    path_s: list[float] = []
    for index, op in enumerate(graph.ops):
        trip_s = min(times.forward_s[index] + times.backward_s[index] for times in map(model.times, kinds))
        path_s.append(trip_s + max((path_s[operand] for operand in op.inputs), default=0.0))
    return max(spread_s, path_s[graph.loss]) + min(map(step_overhead_s, kinds))
