"""What is to be split, and what its parts cost. A search asks about the same parts many times."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from shardwright.core.cluster import Cluster, Device, Link
from shardwright.core.graph import Graph
from shardwright.core.workload import Workload
from shardwright.cost import optimizer
from shardwright.cost.time import pass_overhead_s, work_s
from shardwright.pipeline.activation_checkpointing import Runs, Segment, split_stage, stage_blocks
from shardwright.pipeline.activation_memory import Activations, segment_activations, stage_activations
from shardwright.pipeline.cuts import block_bounds, possible_cuts


class Times(NamedTuple):
    """On one kind of device."""

    forward_s: list[float]  # of each op
    backward_s: list[float]
    weight_s: list[float]
    update_s: dict[str, float]  # of each parameter


class StageCost(NamedTuple):
    """For one microbatch."""

    forward_s: float
    backward_s: float  # with what is recomputed, and without the weight gradients that could be deferred
    weight_s: float
    flops: int
    activations: Activations


class Replicas(NamedTuple):
    """Of the whole pipeline."""

    number: int
    link: Link  # the slowest among a device's replicas
    sharded: bool = False


@dataclass(frozen=True, eq=False)
class PerformanceModel:
    """`graph` describes one microbatch, and `cluster` one replica's devices."""

    graph: Graph
    cluster: Cluster
    workload: Workload
    microbatch: int
    replicas: Replicas | None = None
    _known: dict[Any, Any] = field(default_factory=dict, init=False, repr=False)

    @property
    def microbatches(self) -> int:
        return self.workload.microbatches(self.microbatch, self.dp)

    @property
    def dp(self) -> int:
        return self.replicas.number if self.replicas else 1

    @property
    def state_shards(self) -> int:
        """The parts into which the optimizer's state and work are split."""
        return self.dp if self.replicas and self.replicas.sharded else 1

    @cached_property
    def peak_flops_per_s(self) -> float:
        """Of all the devices, in the fastest arithmetic that the step uses.

        No device counts for less than a profile has shown it to do, so that MFU stays within 100%.
        """
        works = [work for op in self.graph.ops for work in op.passes if work.flops]
        dtypes = {work.dtype for work in works} or {"fp32"}
        measured = max((work.flops / work.measured_s for work in works if work.measured_s), default=0.0)
        rates = (kind.count * max(measured, *map(kind.peak_flops_per_s, dtypes)) for kind in self.cluster.devices)
        return sum(rates) * self.dp * self.graph.tp

    @cached_property
    def cuts(self) -> list[int]:
        return possible_cuts(self.graph)

    @cached_property
    def bounds(self) -> list[int]:
        return block_bounds(self.graph)

    def times(self, device: Device) -> Times:
        if device not in self._known:
            passes = [[work_s(op.passes[phase], device) for op in self.graph.ops] for phase in range(3)]
            updates = {
                name: optimizer.update_s(
                    parameter, self.workload.optimizer, device, self.state_shards, self.graph.tp > 1
                )
                for name, parameter in self.graph.parameters.items()
            }
            self._known[device] = Times(passes[0], passes[1], passes[2], updates)
        return self._known[device]

    def replays_s(self, device: Device, recomputes_all: bool) -> list[float]:
        """Each op's second forward pass, which all but the last block have if everything is recomputed."""
        last_block = self.bounds[-1] if self.bounds and recomputes_all else 0
        return [time_s * (at < last_block) for at, time_s in enumerate(self.times(device).forward_s)]

    def resident_bytes(self, name: str) -> int:
        return optimizer.resident_bytes(self.graph.parameters[name], self.workload.optimizer, self.state_shards)

    def blocks(self, ops: tuple[int, ...]) -> list[list[int]]:
        if ops not in self._known:
            self._known[ops] = stage_blocks(self.graph, ops, self.bounds)
        return self._known[ops]

    def stage_cost(self, ops: tuple[int, ...], sent: frozenset[int], device: Device, runs: Runs) -> StageCost:
        key = (ops, sent, device, runs)
        if key not in self._known:
            segments = split_stage(self.graph, self.blocks(ops), sent, runs)
            parts = [self._segment_cost(segment._replace(recomputed=False), device) for segment in segments]
            replayed = [part for segment, part in zip(segments, parts, strict=True) if segment.recomputed]
            replayed_ops = (self.graph.ops[i] for segment in segments if segment.recomputed for i in segment.ops)
            overhead_s = pass_overhead_s(device)
            self._known[key] = StageCost(
                sum(part.forward_s for part in parts) + overhead_s,
                sum(part.backward_s for part in parts) + sum(part.forward_s for part in replayed) + overhead_s,
                sum(part.weight_s for part in parts),
                sum(part.flops for part in parts) + sum(op.forward.flops for op in replayed_ops),
                stage_activations(self.graph, segments, [part.activations for part in parts]),
            )
        return self._known[key]

    def _segment_cost(self, segment: Segment, device: Device) -> StageCost:
        if (segment, device) not in self._known:
            forward_s, backward_s, weight_s = (sum(times[i] for i in segment.ops) for times in self.times(device)[:3])
            flops = sum(work.flops for index in segment.ops for work in self.graph.ops[index].passes)
            activations = segment_activations(self.graph, segment)
            self._known[segment, device] = StageCost(forward_s, backward_s, weight_s, flops, activations)
        return self._known[segment, device]
