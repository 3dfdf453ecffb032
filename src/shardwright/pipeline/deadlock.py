"""Proves that a schedule finishes on the least forgiving transport: untagged, ordered and blocking."""

from collections import Counter, deque
from collections.abc import Sequence
from functools import cache

from shardwright.core.errors import InputError
from shardwright.core.mesh import Mesh
from shardwright.core.schedule import Action, Collective, Compute, Pace, Phase, Transfer, devices_of
from shardwright.pipeline.schedules.synchronous import Schedule


def require_no_deadlock(mesh: Mesh, orders: Sequence[Sequence[Action]], placement: Sequence[int]) -> None:
    """Plays each rank's order. An action happens only when it is next for all the ranks that take part in it."""
    group = cache(lambda rank, axes, devices: mesh.group(rank, *axes, pp=set(devices)))
    queues, awake = [deque(order) for order in orders], list(range(len(orders)))
    while awake:
        if not queues[rank := awake.pop()]:
            continue
        action = queues[rank][0]
        members = group(rank, _axes(action), devices_of(action, placement))
        if all(queues[member] and queues[member][0] == action for member in members):
            for member in members:
                queues[member].popleft()
            awake += members
    if stuck := [f"rank {rank} waits at {queue[0]}" for rank, queue in enumerate(queues) if queue]:
        raise InputError(f"The schedule would deadlock: {'; '.join(stuck[:4])}.")


def _axes(action: Action) -> tuple[str, ...]:
    """A collective among some of the replicas counts as one among all, which is stricter."""
    if isinstance(action, Transfer):
        return ()
    return ("tp",) if isinstance(action, Compute) or action.axis == "tp" else ("dp",)


def require_complete(actions: Sequence[Action], schedule: Schedule, paces: Sequence[Pace], backward: bool) -> None:
    """One batch's actions must run each pass once, and each pass and transfer after all that it needs."""
    expected: list[Compute] = []
    for stage, pace in enumerate(paces):
        phases: tuple[Phase, ...] = ("forward", "backward", "weight") if pace.deferred else ("forward", "backward")
        for phase in phases if backward else phases[:1]:
            expected += [Compute(phase, stage, microbatch) for microbatch in range(schedule.microbatches)]
    if Counter(action for action in actions if isinstance(action, Compute)) != Counter(expected):
        raise InputError("The schedule does not run each pass of each microbatch exactly once.")
    sources: dict[tuple[Phase, int], list[int]] = {}
    for source, target, differentiable in schedule.edges:
        sources.setdefault(("forward", target), []).append(source)
        if differentiable:
            sources.setdefault(("backward", source), []).append(target)
    done: set[Action] = set()
    for action in actions:
        if missing := [need for need in _needs(action, sources) if need not in done]:
            raise InputError(f"The schedule has {action} before {missing[0]}.")
        done.add(action)


def _needs(action: Action, sources: dict[tuple[Phase, int], list[int]]) -> list[Action]:
    if isinstance(action, Collective):
        return []
    if isinstance(action, Transfer):
        return [Compute(action.phase, action.source, action.microbatch)]
    phase, stage, microbatch = action
    needs: list[Action] = [Transfer(phase, source, stage, microbatch) for source in sources.get((phase, stage), ())]
    if phase != "forward":
        needs.append(Compute("backward" if phase == "weight" else "forward", stage, microbatch))
    return needs
