"""Plays a schedule in time."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from shardwright.core.errors import InputError
from shardwright.core.plan import Plan
from shardwright.core.schedule import Action, Collective, Compute, Edge, Pace, Phase, Transfer
from shardwright.core.timeline import Span
from shardwright.cost.time import delay_s
from shardwright.pipeline.schedules import SCHEDULES

MOST_PASSES = 5_000_000


class CollectiveTime(NamedTuple):
    duration_s: float
    ready_after: float = 1.0  # the share of the pass that it overlaps which has to run first


class PassWaits(NamedTuple):
    """How long a stage's passes of one phase wait for FSDP's collectives. The first and the last wait longer."""

    each_s: float
    first_s: float = 0.0
    last_s: float = 0.0

    def at(self, microbatch: int, microbatches: int) -> float:
        first_s = self.first_s if microbatch == 0 else 0.0
        return self.each_s + first_s + (self.last_s if microbatch == microbatches - 1 else 0.0)


class Clock:
    """Each device computes, sends and runs collectives side by side, and each of those one at a time."""

    def __init__(self, placement: Sequence[int], spans: list[Span] | None = None, slowdown: float = 0.0) -> None:
        """`slowdown` is that of a pass, while a collective runs beside it."""
        self.placement, self.spans, self.slowdown = placement, spans, slowdown
        self.now_s = dict.fromkeys(placement, 0.0)
        self.exposed_s = dict.fromkeys(placement, 0.0)  # the time of collectives that no pass hides
        self._collectives_end_s = dict.fromkeys(placement, 0.0)
        self._overlapping_s: dict[int, float] = defaultdict(float)  # of those that have not been waited for

    def play(
        self,
        actions: Iterable[Action],
        paces: Sequence[Pace],
        traffic_s: Mapping[tuple[int, int], float],
        collectives: Mapping[Collective, CollectiveTime],
        waits: Mapping[tuple[Phase, int], PassWaits] = {},
        microbatches: int = 0,
    ) -> "Clock":
        """A transfer starts once both ends have reached it and their link is free. `waits` is by phase and stage."""
        placement, now_s, spans = self.placement, self.now_s, self.spans
        times_s = [{"forward": pace.forward_s, "backward": pace.backward_s, "weight": pace.weight_s} for pace in paces]
        sent_s = dict.fromkeys(placement, 0.0)  # what a device sends to several others shares its bandwidth
        link_free_s: dict[tuple[int, int], float] = defaultdict(float)
        arrival_s: dict[tuple[str, int, int], float] = {}
        pass_start_s = 0.0
        for action in actions:
            if isinstance(action, Compute):
                phase, stage, microbatch = action
                device = placement[stage]
                pass_start_s = max(now_s[device], arrival_s.pop(action, 0.0))
                now_s[device] = pass_start_s + times_s[stage][phase]
                if waits and (phase, stage) in waits:
                    wait_s = waits[phase, stage].at(microbatch, microbatches)
                    now_s[device] += wait_s
                    self.exposed_s[device] += wait_s
                if spans is not None:
                    spans.append(Span(device, phase, stage, microbatch, pass_start_s, now_s[device]))
            elif not isinstance(action, Transfer):
                self._collective(action, collectives[action], pass_start_s)
            elif (sender := placement[action.source]) != (receiver := placement[action.target]):
                phase, source, target, microbatch = action
                link = (sender, receiver) if sender < receiver else (receiver, sender)
                offered_s, duration_s = max(now_s[sender], sent_s[sender]), traffic_s[source, target]
                sent_s[sender] = offered_s + duration_s
                start_s = max(offered_s, now_s[receiver], link_free_s[link])
                link_free_s[link] = end_s = start_s + duration_s
                waiter = (phase, target, microbatch)
                arrival_s[waiter] = max(arrival_s.get(waiter, 0.0), end_s)
                if spans is not None:
                    spans.append(Span(receiver, "transfer", target, microbatch, start_s, end_s))
        self._wait_for_collectives(now_s)
        return self

    def _collective(self, collective: Collective, time: CollectiveTime, pass_start_s: float) -> None:
        if collective.overlaps:
            [device] = collective.devices
            ready_s = pass_start_s + time.ready_after * (self.now_s[device] - pass_start_s)
            self._collectives_end_s[device] = max(ready_s, self._collectives_end_s[device]) + time.duration_s
            self._overlapping_s[device] += time.duration_s
            return
        self._wait_for_collectives(collective.devices)
        end_s = max(self.now_s[device] for device in collective.devices) + time.duration_s
        for device in collective.devices:
            self.now_s[device] = end_s
            self.exposed_s[device] += time.duration_s

    def _wait_for_collectives(self, devices: Iterable[int]) -> None:
        for device in devices:
            exposed_s = max(self._collectives_end_s[device] - self.now_s[device], 0.0)
            wait_s = delay_s(self._overlapping_s.pop(device, 0.0), exposed_s, self.slowdown)
            self.now_s[device] += wait_s
            self.exposed_s[device] += wait_s


def predicted_timeline(plan: Plan) -> list[Span]:
    """From the plan alone. That has only each device's total wait for collectives, which is drawn before the update."""
    if 3 * len(plan.stages) * plan.microbatches > MOST_PASSES:
        raise InputError(f"A step of this plan has more than the {MOST_PASSES:,} passes that can be shown.")
    paces = [stage.pace for stage in plan.stages]
    edges = [Edge(flow.source, flow.target, flow.backward_s is not None) for flow in plan.flows]
    traffic_s = {(flow.source, flow.target): flow.forward_s for flow in plan.flows}
    traffic_s |= {(flow.target, flow.source): flow.backward_s or 0.0 for flow in plan.flows}
    actions = SCHEDULES[plan.schedule](plan.placement, edges, plan.microbatches).steady_step(paces)
    spans: list[Span] = []
    passes_end_s = max(Clock(plan.placement, spans).play(actions, paces, traffic_s, {}).now_s.values())
    update_start_s = max(passes_end_s, plan.estimate.step_s - max(device.update_s for device in plan.estimate.devices))
    for index, device in enumerate(plan.estimate.devices):
        if device.ties_s:
            spans.append(Span(index, "ties", -1, -1, max(update_start_s - device.ties_s, passes_end_s), update_start_s))
        spans.append(Span(index, "update", -1, -1, update_start_s, update_start_s + device.update_s))
    return spans
