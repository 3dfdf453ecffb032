"""The one simulator: step time and peak memory of any partition, placement and schedule."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from shardwright.core.cluster import Cluster
from shardwright.core.graph import Graph
from shardwright.core.plan import DeviceEstimate, Estimate
from shardwright.core.schedule import Compute, Schedule, ScheduleName
from shardwright.core.workload import Workload
from shardwright.cost import optimizer
from shardwright.cost.time import all_reduce_s, transfer_s, work_s
from shardwright.pipeline.memory import Activations, stage_activations
from shardwright.pipeline.partition import Partition, held_parameters
from shardwright.pipeline.schedules import build_schedule


@dataclass(frozen=True)
class Problem:
    """What is to be split. `graph` describes one microbatch."""

    graph: Graph
    cluster: Cluster
    workload: Workload
    microbatch: int
    schedule: ScheduleName

    @property
    def microbatches(self) -> int:
        """A short last microbatch is counted as a full one."""
        return -(-self.workload.batch // self.microbatch)


@dataclass(frozen=True)
class StageCost:
    forward_s: float
    backward_s: float
    flops: int
    activations: Activations


Traffic = dict[tuple[int, int], tuple[int, int]]
"""Bytes and messages from one stage to another: values one way, their gradients the other."""


def stage_cost(problem: Problem, split: Partition, stage: int, device: int) -> StageCost:
    graph, speed = problem.graph, problem.cluster.device(device)
    ops = [graph.ops[index] for index in split.ops[stage]]
    sent = {index for (source, _), values in split.crossings.items() if source == stage for index in values}
    return StageCost(
        sum(work_s(op.forward, speed) for op in ops),
        sum(work_s(op.backward, speed) for op in ops),
        sum(op.forward.flops + op.backward.flops for op in ops),
        stage_activations(graph, split.ops[stage], sent),
    )


def simulate(problem: Problem, split: Partition, placement: Sequence[int], costs: Sequence[StageCost]) -> Estimate:
    graph, cluster, workload = problem.graph, problem.cluster, problem.workload
    traffic: Traffic = {}
    for (source, target), values in split.crossings.items():
        gradients = [index for index in values if graph.ops[index].differentiable]
        for pair, indices in ((source, target), values), ((target, source), gradients):
            traffic[pair] = (sum(graph.ops[index].result_bytes for index in indices), len(indices))
    times_s = [(cost.forward_s, cost.backward_s) for cost in costs]
    schedule = build_schedule(problem.schedule, placement, split.edges, problem.microbatches, times_s)
    clock_s = _finish_times_s(schedule, costs, traffic, cluster)
    in_flight = _activation_peaks(schedule, costs, traffic)

    holders: dict[str, set[int]] = defaultdict(set)
    for device, names in zip(placement, held_parameters(graph, split), strict=True):
        for name in names:
            holders[name].add(device)
    held = defaultdict(list)
    for name, group in holders.items():
        parameter = graph.parameters[name]
        for device in group:
            held[device].append(parameter)
        if len(group) > 1 and parameter.trained:
            reduce_s = all_reduce_s(parameter.size_bytes, len(group), cluster.link(*group))
            clock_s.update(dict.fromkeys(group, max(clock_s[device] for device in group) + reduce_s))

    devices, longest_update_s = [], 0.0
    for device in sorted(clock_s):
        mine = [cost for cost, where in zip(costs, placement, strict=True) if where == device]
        updates = (optimizer.update_work(p, workload.optimizer, cluster.platform) for p in held[device])
        update_s = sum(work_s(work, cluster.device(device)) for work in updates)
        longest_update_s = max(longest_update_s, update_s)
        scratch_bytes = optimizer.scratch_bytes(held[device], workload.optimizer, cluster.platform)
        devices.append(
            DeviceEstimate(
                busy_s=problem.microbatches * sum(cost.forward_s + cost.backward_s for cost in mine) + update_s,
                flops=problem.microbatches * sum(cost.flops for cost in mine),
                weight_bytes=sum(p.size_bytes for p in held[device]) + graph.buffer_bytes,
                gradient_bytes=sum(p.size_bytes for p in held[device] if p.trained),
                optimizer_bytes=sum(optimizer.state_bytes(p, workload.optimizer) for p in held[device]),
                activation_bytes=max(in_flight[device], scratch_bytes) + workload.batch * graph.example_bytes,
            )
        )
    return Estimate(
        step_s=max(clock_s.values()) + longest_update_s,  # the ranks meet to share the loss, and then update
        peak_bytes=tuple(device.peak_bytes for device in devices),
        fits=all(device.peak_bytes <= cluster.device(index).memory_bytes for index, device in enumerate(devices)),
        forward_bytes_between_devices=sum(
            traffic[source, target][0] for source, target in split.crossings if placement[source] != placement[target]
        ),
        devices=tuple(devices),
    )


def _finish_times_s(
    schedule: Schedule, costs: Sequence[StageCost], traffic: Traffic, cluster: Cluster
) -> dict[int, float]:
    """A transfer starts once both ends have reached it and their link is free. It runs beside their passes."""
    placement = schedule.placement
    clock_s = dict.fromkeys(placement, 0.0)
    link_free_s: dict[tuple[int, int], float] = defaultdict(float)
    arrival_s: dict[tuple[str, int, int], float] = {}
    duration_s = {
        (source, target): transfer_s(*load, cluster.link(placement[source], placement[target]))
        for (source, target), load in traffic.items()
    }
    for action in schedule.actions:
        if isinstance(action, Compute):
            device, cost = placement[action.stage], costs[action.stage]
            start_s = max(clock_s[device], arrival_s.pop(action, 0.0))
            clock_s[device] = start_s + (cost.forward_s if action.phase == "forward" else cost.backward_s)
            continue
        phase, source, target, microbatch = action
        sender, receiver = placement[source], placement[target]
        if sender != receiver:
            link = (min(sender, receiver), max(sender, receiver))
            link_free_s[link] = max(clock_s[sender], clock_s[receiver], link_free_s[link]) + duration_s[source, target]
            waiter = (phase, target, microbatch)
            arrival_s[waiter] = max(arrival_s.get(waiter, 0.0), link_free_s[link])
    return clock_s


def _activation_peaks(schedule: Schedule, costs: Sequence[StageCost], traffic: Traffic) -> dict[int, int]:
    placement = schedule.placement
    live, peak, leaving = (dict.fromkeys(placement, 0) for _ in range(3))
    waiting: dict[tuple[str, int, int], int] = defaultdict(int)
    for action in schedule.actions:
        if isinstance(action, Compute):
            device, memory = placement[action.stage], costs[action.stage].activations
            live[device] -= waiting.pop(action, 0)  # from here on the stage's own figures count what it received
            if action.phase == "backward":
                live[device] -= memory.held
            during = memory.forward_peak if action.phase == "forward" else memory.backward_peak
            peak[device] = max(peak[device], live[device] + leaving[device] + during)
            leaving[device] = 0  # a send's buffer is released after the next pass
            if action.phase == "forward":
                live[device] += memory.held
            continue
        phase, source, target, microbatch = action
        size_bytes = traffic[source, target][0]
        waiting[phase, target, microbatch] += size_bytes
        live[placement[target]] += size_bytes
        if placement[source] != placement[target]:
            leaving[placement[source]] += size_bytes
    return peak
