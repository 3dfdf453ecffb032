"""Plays a schedule in time."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from shardwright.core.errors import InputError
from shardwright.core.plan import Plan
from shardwright.core.schedule import Compute, Edge, Pace, Schedule, is_asynchronous
from shardwright.core.timeline import Span
from shardwright.pipeline.async_schedule import Rounds
from shardwright.pipeline.schedules import build_schedule

MOST_PASSES = 5_000_000


def finish_times_s(
    schedule: Schedule,
    paces: Sequence[Pace],
    traffic_s: Mapping[tuple[int, int], float],
    spans: list[Span] | None = None,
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
            phase, stage, microbatch = action
            device = placement[stage]
            start_s = max(clock_s[device], arrival_s.pop(action, 0.0))
            clock_s[device] = end_s = start_s + times_s[stage][phase]
            if spans is not None:
                spans.append(Span(device, phase, stage, microbatch, start_s, end_s))
            continue
        phase, source, target, microbatch = action
        sender, receiver = placement[source], placement[target]
        if sender != receiver:
            link = (sender, receiver) if sender < receiver else (receiver, sender)
            offered_s, duration_s = max(clock_s[sender], sent_s[sender]), traffic_s[source, target]
            sent_s[sender] = offered_s + duration_s
            start_s = max(offered_s, clock_s[receiver], link_free_s[link])
            link_free_s[link] = end_s = start_s + duration_s
            waiter = (phase, target, microbatch)
            arrival_s[waiter] = max(arrival_s.get(waiter, 0.0), end_s)
            if spans is not None:
                spans.append(Span(receiver, "transfer", target, microbatch, start_s, end_s))
    return clock_s


def predicted_timeline(plan: Plan) -> list[Span]:
    """From the plan alone."""
    if 3 * len(plan.stages) * plan.microbatches > MOST_PASSES:
        raise InputError(f"A step of this plan has more than the {MOST_PASSES:,} passes that can be shown.")
    placement, paces = [stage.device for stage in plan.stages], [stage.pace for stage in plan.stages]
    edges = [Edge(flow.source, flow.target, flow.backward_s is not None) for flow in plan.flows]
    traffic_s = {(flow.source, flow.target): flow.forward_s for flow in plan.flows}
    traffic_s |= {(flow.target, flow.source): flow.backward_s or 0.0 for flow in plan.flows}
    spans: list[Span] = []
    if is_asynchronous(plan.schedule):
        schedule = (rounds := Rounds(placement, plan.microbatches)).schedule(rounds.ticks(1), edges)
    else:
        schedule = build_schedule(plan.schedule, placement, edges, plan.microbatches, paces)
    passes_end_s = max(finish_times_s(schedule, paces, traffic_s, spans).values())
    update_start_s = max(passes_end_s, plan.estimate.step_s - max(device.update_s for device in plan.estimate.devices))
    for index, device in enumerate(plan.estimate.devices):
        if device.ties_s:
            spans.append(Span(index, "ties", -1, -1, max(update_start_s - device.ties_s, passes_end_s), update_start_s))
        spans.append(Span(index, "update", -1, -1, update_start_s, update_start_s + device.update_s))
    return spans
