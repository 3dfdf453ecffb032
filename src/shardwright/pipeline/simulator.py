"""The simulator: step time and peak memory of any partition, placement and schedule."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from math import ceil
from typing import NamedTuple

from shardwright.core.plan import DeviceEstimate, Estimate
from shardwright.core.schedule import Action, Compute, Pace, ScheduleName, Transfer
from shardwright.pipeline.block_costs import BlockCosts
from shardwright.pipeline.partition_costs import PartitionCosts
from shardwright.pipeline.recompute_segments import Checkpointing
from shardwright.pipeline.schedules import SCHEDULES
from shardwright.pipeline.timeline import Clock


class ScheduleSettings(NamedTuple):
    """How the stages of a partition run: the schedule, and each stage's recomputation and in-flight limits."""

    schedule: ScheduleName
    checkpointing: tuple[Checkpointing, ...]
    paces: tuple[Pace, ...]
    kept: tuple[int, ...] = ()  # under FSDP, each stage's place on the scale of `block_costs`

    def blocks(self, costs: PartitionCosts) -> list[tuple[BlockCosts, int]]:
        """Each stage's, and how far it keeps them."""
        kept = self.kept or [0] * len(self.paces)
        return [(costs.of_blocks(stage, each), kept[stage]) for stage, each in enumerate(self.checkpointing)]


class _Played(NamedTuple):
    end_s: float  # of the last pass or collective
    exposed_s: dict[int, float]  # this and the rest are by device
    peak_bytes: dict[int, int]  # of activations
    left_bytes: dict[int, int]  # of the activations that are in flight during the update


def simulate(costs: PartitionCosts, settings: ScheduleSettings) -> Estimate:
    model, residents, played = costs.model, costs.residents(settings.schedule), _play_step(costs, settings)
    devices, memory = [], [blocks.memory(kept) for blocks, kept in settings.blocks(costs)]
    for device, (stages, resident) in enumerate(zip(costs.stages_on, residents, strict=True)):
        passes_bytes, update_bytes = (
            played.peak_bytes[device],
            played.left_bytes[device] + resident.update_scratch_bytes,
        )
        # What FSDP keeps gathered is gone by the update.
        kept_weights, kept_gradients = map(
            sum, zip(resident.gathered_bytes, *(memory[at][1:] for at in stages), strict=True)
        )
        if update_bytes > passes_bytes + kept_weights + kept_gradients:
            passes_bytes = kept_weights = kept_gradients = 0
        else:
            update_bytes = 0
        devices.append(
            DeviceEstimate(
                busy_s=model.microbatches * sum(settings.paces[stage].passes_s for stage in stages) + resident.update_s,
                ties_s=played.exposed_s[device],
                update_s=resident.update_s,
                flops=model.microbatches
                * sum(costs.of_stage(stage, settings.checkpointing[stage]).flops for stage in stages),
                weight_bytes=resident.weight_bytes + kept_weights,
                gradient_bytes=resident.gradient_bytes + kept_gradients,
                optimizer_bytes=resident.optimizer_bytes,
                activation_bytes=max(passes_bytes, update_bytes) + resident.batch_bytes,
                peaks_in_update=update_bytes > 0 and resident.update_scratch_bytes > played.peak_bytes[device],
                nccl_bytes=resident.nccl_bytes,
            )
        )
    between_devices = (pair for pair in costs.split.crossings if costs.placement[pair[0]] != costs.placement[pair[1]])
    # The ranks meet to share the loss, and then update. No step is shorter than its busiest link's transfers.
    step_s = max(played.end_s, costs.busiest_link_s) + max(resident.update_s for resident in residents)
    examples_per_s, graph = model.workload.batch / (step_s or 1.0), model.graph
    return Estimate(
        step_s=step_s,
        tokens_per_s=examples_per_s * graph.example_tokens or None,
        utilisation=examples_per_s * graph.example_flops / model.peak_flops_per_s,
        peak_bytes=tuple(device.peak_bytes for device in devices),
        fits=all(device.peak_bytes <= model.cluster.device(at).memory_bytes for at, device in enumerate(devices)),
        forward_bytes_between_devices=sum(costs.traffic_bytes[pair] for pair in between_devices),
        devices=tuple(devices),
    )


def _play_step(costs: PartitionCosts, settings: ScheduleSettings) -> _Played:
    """A long step is extrapolated from two shorter ones."""
    microbatches, devices = costs.model.microbatches, len(costs.stages_on)
    holds_all = SCHEDULES[settings.schedule].holds_all
    ahead = devices if holds_all else max(pace.in_flight + pace.deferred for pace in settings.paces)
    short = devices * ceil(max(ahead, 32) / devices)  # by then the pipeline is full
    if microbatches <= 4 * short:
        return _play(costs, settings, microbatches)
    first, second = _play(costs, settings, short), _play(costs, settings, 2 * short)
    further = microbatches / short - 2
    end_s = second.end_s + further * max(second.end_s - first.end_s, short * costs.busiest_device_s(settings.paces))
    exposed_s = {at: own + further * (own - first.exposed_s[at]) for at, own in second.exposed_s.items()}
    second = second._replace(end_s=end_s, exposed_s=exposed_s if costs.model.sharding.is_full else second.exposed_s)
    if not holds_all:
        return second
    peaks = {at: peak + round(further * (peak - first.peak_bytes[at])) for at, peak in second.peak_bytes.items()}
    return second._replace(peak_bytes=peaks)


def _play(costs: PartitionCosts, settings: ScheduleSettings, microbatches: int) -> _Played:
    schedule = SCHEDULES[settings.schedule](costs.placement, costs.split.edges, microbatches)
    actions, (buckets, times) = schedule.steady_step(settings.paces), costs.collectives(overlap=schedule.drains)
    waits = {
        (phase, stage): wait
        for stage, (blocks, kept) in enumerate(settings.blocks(costs))
        for phase, wait in blocks.waits(kept, settings.paces[stage].deferred > 0).items()
    }
    clock = Clock(costs.placement, slowdown=costs.model.slowdown)
    clock.play(buckets.around(actions), settings.paces, costs.traffic_s, times, waits, microbatches)
    memory = _follow_activations([*schedule.warm_up(), *actions], costs, settings)
    return _Played(max(clock.now_s.values()), clock.exposed_s, *memory)


def _follow_activations(
    actions: Iterable[Action], costs: PartitionCosts, settings: ScheduleSettings
) -> tuple[dict[int, int], dict[int, int]]:
    """Each device's peak, and what it holds at the end."""
    placement: Sequence[int] = costs.placement
    effects = []  # of each stage's passes: what one adds at its peak, and what it has added at its end
    for (blocks, kept), pace in zip(settings.blocks(costs), settings.paces, strict=True):
        own = blocks.memory(kept).activations
        backward_peak, deferred = (own.deferring_peak, own.deferred) if pace.deferred else (own.backward_peak, 0)
        backward = backward_peak - own.held, deferred - own.held
        effects.append({"forward": (own.forward_peak, own.held), "backward": backward, "weight": (0, -deferred)})
    live, peak, leaving = (dict.fromkeys(placement, 0) for _ in range(3))
    waiting: dict[tuple[str, int, int], int] = defaultdict(int)
    for action in actions:
        if isinstance(action, Compute):
            phase, stage, _ = action
            device, (during, after) = placement[stage], effects[stage][phase]
            before = live[device] - waiting.pop(action, 0)  # the stage's own figures count what it received
            peak[device] = max(peak[device], before + leaving[device] + during)
            live[device], leaving[device] = before + after, 0  # a send's buffer is released after the next pass
        elif isinstance(action, Transfer):
            phase, source, target, microbatch = action
            size_bytes = costs.traffic_bytes[source, target]
            waiting[phase, target, microbatch] += size_bytes
            live[placement[target]] += size_bytes
            if placement[source] != placement[target]:
                leaving[placement[source]] += size_bytes
    return peak, live
