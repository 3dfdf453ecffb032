"""The one simulator: step time and peak memory of any partition, placement and schedule."""

from collections import defaultdict
from collections.abc import Sequence
from math import ceil
from typing import Any, NamedTuple

from shardwright.core.plan import DeviceEstimate, Estimate
from shardwright.core.schedule import Compute, Pace, Schedule, ScheduleName, is_asynchronous
from shardwright.pipeline.activation_checkpointing import Runs
from shardwright.pipeline.activation_memory import Activations
from shardwright.pipeline.partition_costs import PartitionCosts
from shardwright.pipeline.schedules import build_schedule
from shardwright.pipeline.timeline import finish_times_s


class Pacing(NamedTuple):
    """How the stages of a partition run."""

    schedule: ScheduleName
    runs: tuple[Runs, ...]
    paces: tuple[Pace, ...]


def simulate(staging: PartitionCosts, pacing: Pacing) -> Estimate:
    problem, placement, paces = staging.problem, staging.placement, pacing.paces
    costs = [staging.cost(stage, runs) for stage, runs in enumerate(pacing.runs)]
    asynchronous, residents = is_asynchronous(pacing.schedule), staging.held(pacing.schedule)
    clock_s, in_flight = (_play_round if asynchronous else _play)(staging, pacing, [cost.activations for cost in costs])
    last_s = [sum(paces[stage].weight_s or paces[stage].backward_s for stage in stages) for stages in staging.stages_on]
    replicas_s = [staging.replicas_s(device, beside_s * (not asynchronous)) for device, beside_s in enumerate(last_s)]
    clock_s = {device: end_s + replicas_s[device] for device, end_s in clock_s.items()}
    for group, reduce_s in staging.ties:
        clock_s.update(dict.fromkeys(group, max(clock_s[device] for device in group) + reduce_s))
    devices = []
    at_peak: Any = sum if asynchronous else max  # an asynchronous update finds the pipeline full
    for device, (stages, resident) in enumerate(zip(staging.stages_on, residents, strict=True)):
        passes_s = sum(paces[stage].passes_s for stage in stages)
        devices.append(
            DeviceEstimate(
                busy_s=problem.microbatches * passes_s + resident.update_s,
                ties_s=replicas_s[device] + sum(reduce_s for group, reduce_s in staging.ties if device in group),
                update_s=resident.update_s,
                flops=problem.microbatches * sum(costs[stage].flops for stage in stages),
                weight_bytes=resident.weight_bytes,
                gradient_bytes=resident.gradient_bytes,
                optimizer_bytes=resident.optimizer_bytes,
                activation_bytes=at_peak((in_flight[device], resident.update_scratch_bytes)) + resident.batch_bytes,
                peaks_in_update=resident.update_scratch_bytes > in_flight[device] and not asynchronous,
                nccl_bytes=resident.nccl_bytes,
            )
        )
    between_devices = (pair for pair in staging.split.crossings if placement[pair[0]] != placement[pair[1]])
    # The ranks meet to share the loss, and then update.
    step_s = max(clock_s.values()) + max(resident.update_s for resident in residents)
    examples_per_s, graph = problem.workload.batch / (step_s or 1.0), problem.graph
    return Estimate(
        step_s=step_s,
        tokens_per_s=examples_per_s * graph.example_tokens or None,
        utilisation=examples_per_s * graph.example_flops / problem.peak_flops_per_s,
        peak_bytes=tuple(device.peak_bytes for device in devices),
        fits=all(device.peak_bytes <= problem.cluster.device(at).memory_bytes for at, device in enumerate(devices)),
        forward_bytes_between_devices=sum(staging.traffic_bytes[pair] for pair in between_devices),
        devices=tuple(devices),
    )


def _play_round(
    staging: PartitionCosts, pacing: Pacing, activations: Sequence[Activations]
) -> tuple[dict[int, float], dict[int, int]]:
    """The same for a round of an asynchronous schedule, once the pipeline is full."""
    rounds, edges, placement = staging.rounds, staging.split.edges, staging.placement
    filling = rounds.schedule(range(rounds.trip + 2), edges)
    clock_s = finish_times_s(rounds.schedule(rounds.ticks(1), edges), pacing.paces, staging.traffic_s)
    links_s: dict[frozenset[int], float] = defaultdict(float)
    for (source, target), time_s in staging.traffic_s.items():
        links_s[frozenset((placement[source], placement[target]))] += rounds.microbatches * time_s
    clock_s = {device: max([end_s, *links_s.values()]) for device, end_s in clock_s.items()}
    return clock_s, _activation_peaks(filling, pacing.paces, activations, staging.traffic_bytes)


def _play(
    staging: PartitionCosts, pacing: Pacing, activations: Sequence[Activations]
) -> tuple[dict[int, float], dict[int, int]]:
    """When each device finishes, and its peak of activations. A long step is extrapolated from two shorter ones."""

    def play(microbatches: int) -> tuple[dict[int, float], dict[int, int]]:
        schedule = build_schedule(pacing.schedule, staging.placement, staging.split.edges, microbatches, pacing.paces)
        peaks = _activation_peaks(schedule, pacing.paces, activations, staging.traffic_bytes)
        return finish_times_s(schedule, pacing.paces, staging.traffic_s), peaks

    microbatches, devices = staging.problem.microbatches, len(staging.stages_on)
    holds_all = pacing.schedule == "gpipe"
    ahead = devices if holds_all else max(pace.in_flight + pace.deferred for pace in pacing.paces)
    short = devices * ceil(max(ahead, 32) / devices)  # by then the pipeline is full
    if microbatches <= 4 * short:
        return play(microbatches)
    (first_s, first_peaks), (second_s, peaks) = play(short), play(2 * short)
    busiest_s = short * max(sum(pacing.paces[stage].passes_s for stage in stages) for stages in staging.stages_on)
    further = microbatches / short - 2
    more_s = further * max(max(second_s.values()) - max(first_s.values()), busiest_s)
    return (
        {device: end_s + more_s for device, end_s in second_s.items()},
        {device: peak + round(holds_all * further * (peak - first_peaks[device])) for device, peak in peaks.items()},
    )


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
