"""GPipe and 1F1B for any stages on any devices."""

import heapq
from collections.abc import Sequence

from shardwright.core.schedule import Action, Compute, Edge, Schedule, ScheduleName, Transfer


def build_schedule(
    name: ScheduleName,
    placement: Sequence[int],
    edges: Sequence[Edge],
    microbatches: int,
    times_s: Sequence[tuple[float, float]],
    backward: bool = True,
) -> Schedule:
    """`times_s` holds each stage's forward and backward time. They affect speed alone: any values are safe."""
    depth = [0] * len(placement)  # stages between this one and the loss
    for edge in sorted(edges, reverse=True):
        depth[edge.source] = max(depth[edge.source], depth[edge.target] + 1)
    queues = [
        _stage_order(stage, microbatches, microbatches if name == "gpipe" else depth[stage])
        for stage in range(len(placement))
    ]
    if not backward:
        queues = [[compute for compute in queue if compute.phase == "forward"] for queue in queues]
    computes = _merge(queues, placement, edges, times_s)
    return Schedule(tuple(placement), tuple(edges), with_transfers(computes, edges))


def _stage_order(stage: int, microbatches: int, warmup: int) -> list[Compute]:
    """`warmup` forward passes, then one forward and one backward in turn, then the backward passes that are left."""
    order = []
    for step in range(microbatches + warmup):
        if step < microbatches:
            order.append(Compute("forward", stage, step))
        if step >= warmup:
            order.append(Compute("backward", stage, step - warmup))
    return order


def _merge(
    queues: list[list[Compute]], placement: Sequence[int], edges: Sequence[Edge], times_s: Sequence[tuple[float, float]]
) -> list[Compute]:
    """Interleaves the stages' orders by always starting what can start first, and sorts by finishing time.

    In that order a value that is finished during one of the receiver's passes is asked for before that pass, so it
    travels while the receiver computes.
    """
    earlier = [[edge.source for edge in edges if edge.target == stage] for stage in range(len(queues))]
    later = [[edge.target for edge in edges if edge.source == stage] for stage in range(len(queues))]
    finished_s: dict[Compute, float] = {}
    device_free_s = dict.fromkeys(placement, 0.0)
    position = [0] * len(queues)
    offered: set[int] = set()
    ready: list[tuple[float, bool, int, int]] = []

    def offer(stage: int) -> None:
        if stage in offered or position[stage] == len(queues[stage]):
            return
        phase, _, microbatch = queues[stage][position[stage]]
        start_s = 0.0
        for other in (earlier if phase == "forward" else later)[stage]:
            other_s = finished_s.get(Compute(phase, other, microbatch))
            if other_s is None:
                return
            start_s = max(start_s, other_s)
        offered.add(stage)
        heapq.heappush(ready, (start_s, phase == "forward", microbatch, stage))

    for stage in range(len(queues)):
        offer(stage)
    while ready:
        start_s, forward, microbatch, stage = heapq.heappop(ready)
        device = placement[stage]
        if start_s < device_free_s[device]:
            heapq.heappush(ready, (device_free_s[device], forward, microbatch, stage))
            continue
        finished_s[queues[stage][position[stage]]] = device_free_s[device] = start_s + times_s[stage][not forward]
        position[stage] += 1
        offered.remove(stage)
        for other in (stage, *(later if forward else earlier)[stage]):
            offer(other)
    return sorted(finished_s, key=finished_s.__getitem__)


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
        actions += [Transfer(phase, stage, target, microbatch) for target in targets.get((phase, stage), ())]
    return tuple(actions)
