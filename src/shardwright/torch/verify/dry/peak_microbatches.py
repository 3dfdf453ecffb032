"""Which microbatches decide a rank's peak memory. In a long step, most only repeat what others have done."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from shardwright.core.schedule import Compute, Transfer

Holdings = Counter[Any]  # how many the rank has of each kind of thing that takes memory


def peak_microbatches(actions: Sequence[Compute | Transfer], placement: Sequence[int], device: int) -> set[int]:
    """Those that are on the device during a pass, unless that stage has another such pass beside at least as much."""
    fullest: dict[tuple[str, int], list[tuple[Holdings, set[int]]]] = defaultdict(list)
    for action, holdings, present in _moments(actions, placement, device):
        rivals = fullest[action[:2]]
        if not any(holdings <= other for other, _ in rivals):
            rivals[:] = [*(rival for rival in rivals if not rival[0] <= holdings), (holdings, present)]
    first = {action.microbatch for action in actions[:1]}  # it makes the gradients, which stay
    return first.union(*(present for rivals in fullest.values() for _, present in rivals))


def _moments(
    actions: Sequence[Compute | Transfer], placement: Sequence[int], device: int
) -> Iterator[tuple[Compute, Holdings, set[int]]]:
    """Each pass, what the rank has as it starts, and the microbatches that this belongs to."""
    passes = {action for action in actions if isinstance(action, Compute)}
    until: dict[Compute, list[tuple[Any, int]]] = defaultdict(list)  # by the pass that frees them
    leaving: list[tuple[Any, int]] = []  # freed by whichever pass is next
    begun: set[tuple[str, int]] = set()  # a stage's first passes leave gradients and cast weights behind
    for action in actions:
        if isinstance(action, Transfer):
            user = Compute(action.phase, action.target, action.microbatch)
            (until[user] if placement[action.target] == device else leaving).append((action[:3], action.microbatch))
            continue
        things = [*leaving, *(thing for group in until.values() for thing in group)]
        holdings: Holdings = Counter([*(kind for kind, _ in things), *(("begun", *kind) for kind in begun)])
        yield action, holdings, {action.microbatch, *(microbatch for _, microbatch in things)}
        until.pop(action, None)
        leaving = []
        begun.add(action[:2])
        following = action._replace(phase="backward" if action.phase == "forward" else "weight")
        if following != action and following in passes:
            until[following].append((action[:2], action.microbatch))
