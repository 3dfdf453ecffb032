"""Proves that a schedule finishes on the least forgiving transport: untagged, ordered and blocking."""

from collections import Counter, deque
from collections.abc import Collection, Sequence

from shardwright.core.errors import InputError
from shardwright.core.schedule import Action, Compute, Edge, Phase, Transfer


def check_schedule(
    orders: Sequence[Sequence[Action]],
    placement: Sequence[int],
    edges: Sequence[Edge],
    microbatches: int,
    backward: bool = True,
    deferring: Collection[int] = (),
) -> None:
    """Plays each device's order. A transfer happens only when it is next for both ends.

    The stages in `deferring` have a weight pass.
    """
    phases: tuple[Phase, ...] = ("forward", "backward") if backward else ("forward",)
    passes = Counter(action for order in orders for action in order if isinstance(action, Compute))
    expected = [Compute(p, stage, m) for p in phases for stage in range(len(placement)) for m in range(microbatches)]
    expected += [Compute("weight", stage, m) for stage in deferring for m in range(microbatches * backward)]
    if passes != Counter(expected):
        raise InputError("The schedule does not run each pass of each microbatch exactly once.")

    sources: dict[tuple[Phase, int], list[int]] = {}
    for edge in edges:
        sources.setdefault(("forward", edge.target), []).append(edge.source)
        if edge.differentiable:
            sources.setdefault(("backward", edge.source), []).append(edge.target)

    def needs(action: Action) -> list[Action]:
        if isinstance(action, Transfer):
            return [Compute(action.phase, action.source, action.microbatch)]
        phase, stage, microbatch = action
        arrivals: list[Action] = [Transfer(phase, s, stage, microbatch) for s in sources.get((phase, stage), ())]
        before: Phase = "backward" if phase == "weight" else "forward"
        return arrivals if phase == "forward" else [*arrivals, Compute(before, stage, microbatch)]

    queues = [deque(order) for order in orders]
    done: set[Action] = set()
    awake = list(range(len(queues)))
    while awake:
        device = awake.pop()
        if not queues[device]:
            continue
        action = queues[device][0]
        stages = (action.stage,) if isinstance(action, Compute) else (action.source, action.target)
        devices = {placement[stage] for stage in stages}
        if device not in devices or not all(queues[d] and queues[d][0] == action for d in devices):
            continue
        for need in needs(action):
            if need not in done:
                raise InputError(f"The schedule has device {device} do {action} before {need}.")
        done.add(action)
        for involved in devices:
            queues[involved].popleft()
            awake.append(involved)
    stuck = [f"device {device} waits at {queue[0]}" for device, queue in enumerate(queues) if queue]
    if stuck:
        raise InputError(f"The schedule would deadlock: {'; '.join(stuck[:4])}.")
