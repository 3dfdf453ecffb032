"""The terms of the performance model: what ops, stages, model state and collectives cost.

The simulator, the balancer's tables and the closed-form estimate all take their terms from here. They differ only in
how finely they add them up. A search asks about the same parts many times, so answers are kept.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np

from shardwright.core.cluster import Device
from shardwright.cost.time import pass_overhead_s, work_s
from shardwright.pipeline.activation_memory import (
    Activations,
    SegmentActivations,
    activations_by_segment,
    segment_activations,
    stage_activations,
)
from shardwright.pipeline.cuts import block_bounds, possible_cuts
from shardwright.pipeline.model_state_costs import ModelStateCosts
from shardwright.pipeline.recomputable_ops import RecomputableOps
from shardwright.pipeline.recompute_segments import Checkpointing, Segment, split_stage, stage_blocks
from shardwright.pipeline.selective_ladder import Ladder, RecomputeCurve, block_ladder, cast_s

Recompute = Literal["none", "selective", "full"]


class Times(NamedTuple):
    """Of each op, on one kind of device."""

    forward_s: list[float]
    backward_s: list[float]
    weight_s: list[float]


class SegmentCost(NamedTuple):
    """For one microbatch."""

    forward_s: float
    backward_s: float  # with what is recomputed, and without the weight gradients that could be deferred
    weight_s: float
    flops: int
    own: SegmentActivations


class StageCost(NamedTuple):
    """For one microbatch."""

    forward_s: float
    backward_s: float  # with what is recomputed, and without the weight gradients that could be deferred
    weight_s: float
    flops: int
    activations: Activations
    segments: Sequence[Segment]
    segment_costs: Sequence[SegmentCost]  # their times leave out the overhead of a pass
    activations_by_segment: Sequence[Activations]  # the whole stage's, during and after each segment's passes


class PerformanceModel(ModelStateCosts):
    """Adds the terms of ops, segments and stages."""

    @cached_property
    def peak_flops_per_s(self) -> float:
        """Of all the devices, in the fastest arithmetic that the step uses.

        No device counts for less than a profile has shown it to do, so that MFU stays within 100%.
        """
        works = [work for op in self.graph.ops for work in op.passes if work.flops]
        dtypes = {work.dtype for work in works} or {"fp32"}
        measured = max((work.flops / work.measured_s for work in works if work.measured_s), default=0.0)
        rates = (kind.count * max(measured, *map(kind.peak_flops_per_s, dtypes)) for kind in self.cluster.devices)
        return sum(rates) * self.mesh.stride("pp")

    @cached_property
    def cuts(self) -> list[int]:
        return possible_cuts(self.graph)

    @cached_property
    def bounds(self) -> list[int]:
        return block_bounds(self.graph)

    @cached_property
    def recomputable(self) -> RecomputableOps:
        collectives = {index for index, op in enumerate(self.graph.ops) if op.forward.waiting_s}
        return RecomputableOps(self.graph, self.bounds, collectives)

    def times(self, device: Device) -> Times:
        if device not in self._known:
            self._known[device] = Times(*([work_s(op.passes[at], device) for op in self.graph.ops] for at in range(3)))
        return self._known[device]

    def op_totals_s(self, device: Device, recompute: Recompute | None) -> list[float]:
        """All of each op's passes. If everything is recomputed, all but the last block have a second forward pass."""
        again_s = self.replays_s(device, len(self.bounds) if recompute == "full" else 0)
        return [sum(each) for each in zip(*self.times(device), again_s, strict=True)]

    def replays_s(self, device: Device, blocks: int | None = None) -> list[float]:
        """What each op adds if all the blocks are recomputed, or the first so many."""
        recomputed = range(len(self.bounds) + 1)[:blocks]
        again = frozenset().union(*(self._replayed(self.recomputable.ops_of(block)) for block in recomputed))
        return [time_s if index in again else 0.0 for index, time_s in enumerate(self.times(device).forward_s)]

    def blocks(self, ops: tuple[int, ...]) -> list[list[int]]:
        if ops not in self._known:
            self._known[ops] = stage_blocks(self.graph, ops, self.bounds)
        return self._known[ops]

    def ladder(self, block: int, device: Device) -> Ladder:
        """What one of the model's blocks can recompute, the cheapest for each byte first."""
        if ("ladder", block, device) not in self._known:
            forward_s = self.times(device).forward_s
            self._known["ladder", block, device] = block_ladder(self.recomputable, block, forward_s, device)
        return self._known["ladder", block, device]

    def recompute_curve(self, device: Device) -> RecomputeCurve:
        if ("curve", device) not in self._known:
            ladders = [self.ladder(block, device) for block in range(len(self.bounds) + 1)]
            self._known["curve", device] = RecomputeCurve.of(ladders)
        return self._known["curve", device]

    def stage_cost(
        self, ops: tuple[int, ...], sent: frozenset[int], device: Device, checkpointing: Checkpointing
    ) -> StageCost:
        key = (ops, sent, device, checkpointing)
        if key not in self._known:
            segments = split_stage(self.recomputable, self.blocks(ops), sent, checkpointing, self.sharding.is_full)
            parts = [self._segment_cost(segment, device) for segment in segments]
            by_segment = activations_by_segment(self.graph, segments, [part.own for part in parts])
            overhead_s = pass_overhead_s(device)
            self._known[key] = StageCost(
                sum(part.forward_s for part in parts) + overhead_s,
                sum(part.backward_s for part in parts) + overhead_s,
                sum(part.weight_s for part in parts),
                sum(part.flops for part in parts),
                stage_activations(by_segment),
                segments,
                parts,
                by_segment,
            )
        return self._known[key]

    def _segment_cost(self, segment: Segment, device: Device) -> SegmentCost:
        if (segment, device) not in self._known:
            graph, times = self.graph, self.times(device)
            forward_s, backward_s, weight_s = (sum(each[index] for index in segment.ops) for each in times)
            again, casts = segment.selection or (self._replayed(segment.ops) if segment.recomputed else (), ())
            backward_s += sum(times.forward_s[index] for index in again) + sum(cast_s(graph, i, device) for i in casts)
            flops = sum(work.flops for index in segment.ops for work in graph.ops[index].passes)
            flops += sum(graph.ops[index].forward.flops for index in again)
            own = segment_activations(graph, segment)
            self._known[segment, device] = SegmentCost(forward_s, backward_s, weight_s, flops, own)
        return self._known[segment, device]

    def _replayed(self, ops: tuple[int, ...]) -> frozenset[int]:
        """Those that take time again if all of them are recomputed."""
        return frozenset(ops) - self.recomputable.unread_layers(ops)

    def recomputed_share(self, saved_bytes: Any, least_bytes: Any, room_bytes: Any, recompute: Recompute | None) -> Any:
        """The share of the forward pass that must run again for the activations to fit. It takes numbers or arrays."""
        if recompute == "full":
            return 1.0
        freed = np.clip((saved_bytes - room_bytes) / (saved_bytes - least_bytes + 1), 0, 1)
        if recompute == "none" or not np.any(freed):
            return freed
        return np.interp(freed, *self.recompute_curve(self.cluster.device(0)))


def least_activation_bytes(saved_bytes: Any, checkpointed_bytes: Any, recompute: Recompute | None) -> Any:
    """What is held if all that may be is recomputed. It takes numbers or arrays."""
    return saved_bytes if recompute == "none" else np.minimum(saved_bytes, checkpointed_bytes)
