"""GPipe, 1F1B, interleaved 1F1B and zero-bubble schedules, for any stages on any devices.

All four come from one rule. A free device runs a forward pass if it may, else a backward pass, else a weight pass.
Among its stages, microbatches take turns in groups of one for each device, as in Megatron-LM. The schedules differ in
how many microbatches each stage may hold, which bounds their memory. The oldest unfinished microbatch is never held
back, so the rule cannot get stuck.
"""

import heapq
from collections.abc import Sequence

from shardwright.core.schedule import Action, Compute, Edge, Pace, Phase, Schedule, ScheduleName, Transfer

_PHASES: tuple[Phase, ...] = ("forward", "backward", "weight")
_FORWARD, _BACKWARD, _WEIGHT = range(3)


def build_schedule(
    name: ScheduleName,
    placement: Sequence[int],
    edges: Sequence[Edge],
    microbatches: int,
    paces: Sequence[Pace],
    backward: bool = True,
) -> Schedule:
    strict = textbook_limits(name, placement, edges, microbatches) if backward else [microbatches] * len(placement)
    computes = _order(placement, edges, microbatches, paces, strict, backward)
    return Schedule(tuple(placement), tuple(edges), with_transfers(computes, edges))


def textbook_limits(
    name: ScheduleName, placement: Sequence[int], edges: Sequence[Edge], microbatches: int
) -> list[int] | None:
    """The forward passes that each stage runs ahead, where the schedule's name alone fixes that."""
    if name == "gpipe":
        return [microbatches] * len(placement)
    if name != "1f1b" or len(set(placement)) < len(placement):
        return None
    depth = [1] * len(placement)
    for edge in sorted(edges, reverse=True):
        depth[edge.source] = max(depth[edge.source], depth[edge.target] + 1)
    return [min(count, microbatches) for count in depth]


def _order(
    placement: Sequence[int],
    edges: Sequence[Edge],
    microbatches: int,
    paces: Sequence[Pace],
    strict: Sequence[int] | None,
    backward: bool,
) -> list[Compute]:
    """The passes by their finishing time. `strict` stages wait for all the forward passes that they may run.

    In that order a value that is finished during one of the receiver's passes is asked for before that pass, so it
    travels while the receiver computes.
    """
    stages = range(len(placement))
    limits = strict or [pace.in_flight for pace in paces]
    times_s = [(pace.forward_s, pace.backward_s, pace.weight_s) for pace in paces]
    finished_s: list[list[list[float]]] = [[[], [], []] for _ in stages]
    waits_for: list[list[list[tuple[list[float], float]]]] = [[[], [], []] for _ in stages]
    unblocks = [[[(stage, phase) for phase in range(3 if backward else 1)] for _ in _PHASES] for stage in stages]
    for source, target, _ in edges:
        delay_s = paces[target].transfer_s * (placement[source] != placement[target])
        waits_for[target][_FORWARD].append((finished_s[source][_FORWARD], delay_s))
        waits_for[source][_BACKWARD].append((finished_s[target][_BACKWARD], delay_s))
        unblocks[source][_FORWARD].append((target, _FORWARD))
        unblocks[target][_BACKWARD].append((source, _BACKWARD))
    # A stage much lighter than the others goes first. That delays them little, and it would queue at each of its hops.
    longest_s = max(pace.forward_s for pace in paces)
    urgency = [(-2, -1, 2) if pace.forward_s < longest_s / 2 else (0, 1, 2) for pace in paces]
    free_s = dict.fromkeys(placement, 0.0)
    offered = [[False] * 3 for _ in stages]
    ready: list[tuple[float, int, int, int, int]] = []

    def offer(stage: int, phase: int) -> None:
        forwards, backwards, weights = map(len, finished_s[stage])
        deferred = paces[stage].deferred
        if phase == _FORWARD:
            microbatch, allowed = forwards, forwards < min(microbatches, backwards + limits[stage])
        elif phase == _BACKWARD:
            microbatch, allowed = backwards, backwards < forwards and (not deferred or backwards - weights < deferred)
            allowed = allowed and (not strict or forwards == min(microbatches, backwards + limits[stage]))
        else:
            microbatch, allowed = weights, deferred > 0 and weights < backwards
        if not allowed:
            return
        start_s = free_s[placement[stage]]
        for ends_s, delay_s in waits_for[stage][phase]:
            if len(ends_s) <= microbatch:
                return
            start_s = max(start_s, ends_s[microbatch] + delay_s)
        offered[stage][phase] = True
        turn = microbatch // len(free_s) * len(stages) + (stage if phase == _FORWARD else -stage)
        heapq.heappush(ready, (start_s, urgency[stage][phase], turn, stage, phase))

    for stage in stages:
        offer(stage, _FORWARD)
    passes: list[tuple[float, int, Compute]] = []
    while ready:
        entry = heapq.heappop(ready)
        start_s, _, _, stage, phase = entry
        device = placement[stage]
        if start_s < free_s[device]:
            heapq.heappush(ready, (free_s[device], *entry[1:]))
            continue
        free_s[device] = end_s = start_s + times_s[stage][phase]
        passes.append((end_s, len(passes), Compute(_PHASES[phase], stage, len(finished_s[stage][phase]))))
        finished_s[stage][phase].append(end_s)
        offered[stage][phase] = False
        for other, other_phase in unblocks[stage][phase]:
            if not offered[other][other_phase]:
                offer(other, other_phase)
    return [compute for _, _, compute in sorted(passes)]


def with_transfers(computes: Sequence[Compute], edges: Sequence[Edge]) -> tuple[Action, ...]:
    """Puts each transfer right after the pass that produces it.

    Both ends take their order from this one list, so the earliest unfinished action can always proceed.
    """
    targets: dict[tuple[str, int], list[int]] = {}
    for edge in sorted(edges):
        targets.setdefault(("forward", edge.source), []).append(edge.target)
        if edge.differentiable:
            targets.setdefault(("backward", edge.target), []).insert(0, edge.source)
    actions: list[Action] = []
    for compute in computes:
        phase, stage, microbatch = compute
        actions.append(compute)
        for target in targets.get((phase, stage), ()):
            actions.append(Transfer(phase, stage, target, microbatch))
    return tuple(actions)
