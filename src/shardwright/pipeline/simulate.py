"""The one simulator: step time and peak memory of any partition, placement and schedule."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from shardwright.core.plan import DeviceEstimate, Estimate
from shardwright.core.schedule import Compute, Pace, Schedule, ScheduleName
from shardwright.pipeline.memory import Activations
from shardwright.pipeline.schedules import build_schedule
from shardwright.pipeline.segments import Runs
from shardwright.pipeline.staging import Staging


class Pacing(NamedTuple):
    """How the stages of a partition run."""

    schedule: ScheduleName
    runs: tuple[Runs, ...]
    paces: tuple[Pace, ...]


def simulate(staging: Staging, pacing: Pacing) -> Estimate:
    problem, placement, paces = staging.problem, staging.placement, pacing.paces
    costs = [staging.cost(stage, runs) for stage, runs in enumerate(pacing.runs)]
    schedule = build_schedule(pacing.schedule, placement, staging.split.edges, problem.microbatches, paces)
    clock_s = _finish_times_s(schedule, paces, staging.traffic_s)
    in_flight = _activation_peaks(schedule, paces, [cost.activations for cost in costs], staging.traffic_bytes)
    for group, reduce_s in staging.ties:
        clock_s.update(dict.fromkeys(group, max(clock_s[device] for device in group) + reduce_s))
    devices = []
    for device, (stages, resident) in enumerate(zip(staging.stages_on, staging.residents, strict=True)):
        passes_s = sum(paces[s].forward_s + paces[s].backward_s + paces[s].weight_s for s in stages)
        devices.append(
            DeviceEstimate(
                busy_s=problem.microbatches * passes_s + resident.update_s,
                flops=problem.microbatches * sum(costs[stage].flops for stage in stages),
                weight_bytes=resident.weight_bytes,
                gradient_bytes=resident.gradient_bytes,
                optimizer_bytes=resident.optimizer_bytes,
                activation_bytes=max(in_flight[device], resident.update_scratch_bytes) + resident.batch_bytes,
            )
        )
    between_devices = (pair for pair in staging.split.crossings if placement[pair[0]] != placement[pair[1]])
    return Estimate(
        # The ranks meet to share the loss, and then update.
        step_s=max(clock_s.values()) + max(resident.update_s for resident in staging.residents),
        peak_bytes=tuple(device.peak_bytes for device in devices),
        fits=all(device.peak_bytes <= problem.cluster.device(at).memory_bytes for at, device in enumerate(devices)),
        forward_bytes_between_devices=sum(staging.traffic_bytes[pair] for pair in between_devices),
        devices=tuple(devices),
    )


def _finish_times_s(
    schedule: Schedule, paces: Sequence[Pace], traffic_s: dict[tuple[int, int], float]
) -> dict[int, float]:
    """A transfer starts once both ends have reached it and their link is free. It runs beside their passes."""
    placement = schedule.placement
    times_s = [{"forward": pace.forward_s, "backward": pace.backward_s, "weight": pace.weight_s} for pace in paces]
    clock_s = dict.fromkeys(placement, 0.0)
    sent_s = dict.fromkeys(placement, 0.0)  # what a device sends to several others shares its bandwidth
    link_free_s: dict[tuple[int, int], float] = defaultdict(float)
    arrival_s: dict[tuple[str, int, int], float] = {}
    for action in schedule.actions:
        if isinstance(action, Compute):
            phase, stage, _ = action
            device = placement[stage]
            clock_s[device] = max(clock_s[device], arrival_s.pop(action, 0.0)) + times_s[stage][phase]
            continue
        phase, source, target, microbatch = action
        sender, receiver = placement[source], placement[target]
        if sender != receiver:
            link = (sender, receiver) if sender < receiver else (receiver, sender)
            offered_s, duration_s = max(clock_s[sender], sent_s[sender]), traffic_s[source, target]
            sent_s[sender] = offered_s + duration_s
            link_free_s[link] = end_s = max(offered_s, clock_s[receiver], link_free_s[link]) + duration_s
            waiter = (phase, target, microbatch)
            arrival_s[waiter] = max(arrival_s.get(waiter, 0.0), end_s)
    return clock_s


def _activation_peaks(
    schedule: Schedule,
    paces: Sequence[Pace],
    activations: Sequence[Activations],
    traffic_bytes: dict[tuple[int, int], int],
) -> dict[int, int]:
    placement = schedule.placement
    effects = [  # of each pass: what it adds at its peak, and what it has added at its end
        {
            "forward": (own.forward_peak, own.held),
            "backward": (own.deferring_peak - own.held, own.deferred - own.held)
            if pace.deferred
            else (own.backward_peak - own.held, -own.held),
            "weight": (0, -own.deferred),
        }
        for pace, own in zip(paces, activations, strict=True)
    ]
    live, peak, leaving = (dict.fromkeys(placement, 0) for _ in range(3))
    waiting: dict[tuple[str, int, int], int] = defaultdict(int)
    for action in schedule.actions:
        if isinstance(action, Compute):
            phase, stage, _ = action
            device, (during, after) = placement[stage], effects[stage][phase]
            before = live[device] - waiting.pop(action, 0)  # the stage's own figures count what it received
            peak[device] = max(peak[device], before + leaving[device] + during)
            live[device], leaving[device] = before + after, 0  # a send's buffer is released after the next pass
            continue
        phase, source, target, microbatch = action
        size_bytes = traffic_bytes[source, target]
        waiting[phase, target, microbatch] += size_bytes
        live[placement[target]] += size_bytes
        if placement[source] != placement[target]:
            leaving[placement[source]] += size_bytes
    return peak
