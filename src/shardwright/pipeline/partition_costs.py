"""The performance model's terms for one partition on its devices: all that the simulator needs besides a schedule."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cache
from itertools import accumulate, chain
from typing import NamedTuple

from shardwright.core.schedule import Collective, Pace, ScheduleName
from shardwright.cost.time import handling_s, transfer_s
from shardwright.pipeline.block_costs import BlockCosts
from shardwright.pipeline.collective_buckets import Buckets
from shardwright.pipeline.model_state_costs import Resident
from shardwright.pipeline.performance_model import PerformanceModel, StageCost
from shardwright.pipeline.process_groups import Connections
from shardwright.pipeline.recompute_segments import Checkpointing
from shardwright.pipeline.schedules import SCHEDULES, Schedule
from shardwright.pipeline.stage_contents import Partition, held_parameters
from shardwright.pipeline.timeline import CollectiveTime


class TimedBuckets(NamedTuple):
    buckets: Buckets
    times: dict[Collective, CollectiveTime]


class PartitionCosts:
    def __init__(self, model: PerformanceModel, split: Partition) -> None:
        self.model, self.split, self.placement = model, split, split.placement
        self.stages_on: list[list[int]] = [[] for _ in range(model.cluster.size)]
        for stage, device in enumerate(self.placement):
            self.stages_on[device].append(stage)
        self.of_stage, self.residents = cache(self._of_stage), cache(self._residents)
        self.collectives, self.of_blocks = cache(self._collectives), cache(self._of_blocks)
        self._sent = [split.sent(stage) for stage in range(len(self.placement))]

        # From one stage to another: values one way, and their gradients the other.
        self.traffic_bytes: dict[tuple[int, int], int] = {}
        self.traffic_s: dict[tuple[int, int], float] = {}
        self._handling_s: dict[tuple[str, int], float] = defaultdict(float)  # in each phase of each stage
        links_s: dict[frozenset[int], float] = defaultdict(float)
        for (source, target), values in split.crossings.items():
            self._add_transfer("forward", source, target, values)
            self._add_transfer("backward", target, source, [at for at in values if model.graph.ops[at].differentiable])
            link = frozenset((self.placement[source], self.placement[target]))
            links_s[link] += self.traffic_s[source, target] + self.traffic_s[target, source]
        self.busiest_link_s = model.microbatches * max(links_s.values(), default=0.0)

        self.parameters = held_parameters(model.graph, split)
        held = [list(dict.fromkeys(n for stage in stages for n in self.parameters[stage])) for stages in self.stages_on]
        flows = [(self.placement[source], self.placement[target]) for source, target in split.crossings]
        connections = model.with_axes(Connections.of(model.state_mesh, flows, enumerate(held)))
        self._whole = [
            model.whole_parameters(block for stage in stages for block in model.blocks(split.ops[stage]))
            for stages in (self.stages_on if model.sharding.is_full else [[]] * len(held))
        ]
        self._tied = {name for name, holders in Counter(chain.from_iterable(held)).items() if holders > 1}
        self._drained = [
            model.resident(names, model.cluster.device(at), connections.nccl_bytes(at, model.cluster), self._whole[at])
            for at, names in enumerate(held)
        ]

    def schedule(self, name: ScheduleName) -> Schedule:
        return SCHEDULES[name](self.placement, self.split.edges, self.model.microbatches)

    def busiest_device_s(self, paces: Sequence[Pace]) -> float:
        """Its passes of one microbatch."""
        return max(sum(paces[stage].passes_s for stage in stages) for stages in self.stages_on)

    def _add_transfer(self, phase: str, source: int, target: int, values: Sequence[int]) -> None:
        cluster, ends = self.model.cluster, (self.placement[source], self.placement[target])
        size_bytes = self.traffic_bytes[source, target] = sum(self.model.graph.ops[at].result_bytes for at in values)
        self.traffic_s[source, target] = 0.0
        if ends[0] != ends[1]:
            self.traffic_s[source, target] = transfer_s(size_bytes, len(values), cluster.link(*ends))
            for stage, device in zip((source, target), ends, strict=True):
                self._handling_s[phase, stage] += handling_s(size_bytes, len(values), cluster.device(device))

    def _of_stage(self, stage: int, checkpointing: Checkpointing) -> StageCost:
        device = self.model.cluster.device(self.placement[stage])
        cost = self.model.stage_cost(self.split.ops[stage], self._sent[stage], device, checkpointing)
        return cost._replace(
            forward_s=cost.forward_s + self._handling_s["forward", stage],
            backward_s=cost.backward_s + self._handling_s["backward", stage],
        )

    def _of_blocks(self, stage: int, checkpointing: Checkpointing) -> BlockCosts:
        device = self.placement[stage]
        return BlockCosts(self.model, self.of_stage(stage, checkpointing), device, self._whole[device], self._tied)

    def _residents(self, name: ScheduleName) -> list[Resident]:
        """Each device's, with the schedule's other versions of the weights and its later batches' gradients."""
        model, schedule, found = self.model, self.schedule(name), []
        if not schedule.staleness():
            return self._drained
        for device, (stages, own) in enumerate(zip(self.stages_on, self._drained, strict=True)):
            blocks = [block for stage in stages for block in model.blocks(self.split.ops[stage])]
            names = [{name for op in block for name in model.graph.ops[op].parameters} for block in blocks]
            extra_bytes, passes = schedule.versioning.cost(model.graph, names, schedule.staleness(), model.microbatches)
            copying_s = passes * own.trained_bytes / model.cluster.device(device).memory_bytes_per_s
            gradient_bytes = own.gradient_bytes * (1 + max(map(schedule.early_gradients, stages)))
            own = own._replace(weight_bytes=own.weight_bytes + extra_bytes, gradient_bytes=gradient_bytes)
            batch_bytes = own.batch_bytes * (2 + schedule.staleness())  # a stream copies each batch in flight
            found.append(own._replace(batch_bytes=batch_bytes, update_s=own.update_s + copying_s))
        return found

    def _collectives(self, overlap: bool) -> TimedBuckets:
        """A stage's last pass finishes its buckets at a rate that goes by their size."""
        model = self.model
        buckets = model.buckets(self.parameters, self.placement, overlap, frozenset().union(*self._whole))
        times = {each: CollectiveTime(model.collective_s(each)) for each in (*buckets.before, *buckets.after)}
        for own in buckets.within.values():
            done_bytes = list(accumulate(map(model.bucket_bytes, own)))
            for each, size_bytes in zip(own, done_bytes, strict=True):
                times[each] = CollectiveTime(model.collective_s(each), size_bytes / done_bytes[-1])
        return TimedBuckets(buckets, times)
