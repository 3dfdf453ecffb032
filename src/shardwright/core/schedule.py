"""The actions of a step. The simulator, the deadlock check and the runtime all read the same list of them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from shardwright.core.errors import InputError
from shardwright.core.placement import CollectiveKind

ScheduleName = Literal["1f1b", "interleaved", "zero-bubble", "gpipe", "async", "async-predict"]
Phase = Literal["forward", "backward", "weight"]
"""A stage that defers its weight gradients leaves them out of its backward pass, and has a weight pass too."""


def is_asynchronous(name: ScheduleName | None) -> bool:
    """These never drain the pipeline. The first stashes old weights, and the second predicts new ones."""
    return name in ("async", "async-predict")


class Compute(NamedTuple):
    """One pass. A tensor-parallel group takes it together, since its ops include that group's collectives."""

    phase: Phase
    stage: int
    microbatch: int


class Transfer(NamedTuple):
    """Values going forward, or their gradients coming back, from the stage `source` to the stage `target`."""

    phase: Phase
    source: int
    target: int
    microbatch: int


class Collective(NamedTuple):
    """On a bucket of parameters: an all-gather of their values, or any other kind on their gradients."""

    kind: CollectiveKind
    axis: str  # `tp`, `dp_shard` or `dp_replicate`
    devices: tuple[int, ...]  # along the pipeline. The gradients of a tie are summed over several
    parameters: tuple[str, ...]
    overlaps: bool = False  # it starts within the pass before it: unless it has a block, once its gradients are final
    block: int | None = None  # under FSDP, the block of that pass's stage that it serves
    starts_after: int = 0  # and how many blocks the pass has run by then


Action = Compute | Transfer | Collective


def devices_of(action: Action, placement: Sequence[int]) -> tuple[int, ...]:
    """`placement` has the device of each stage."""
    if isinstance(action, Compute):
        return (placement[action.stage],)
    if isinstance(action, Transfer):
        return placement[action.source], placement[action.target]
    return action.devices


def actions_on(device: int, actions: Iterable[Action], placement: Sequence[int]) -> list[Action]:
    """All devices take their actions from one list, in its order, so the earliest unfinished one can always proceed."""
    return [action for action in actions if device in devices_of(action, placement)]


class Edge(NamedTuple):
    """The stage `target` uses a value of the earlier stage `source`."""

    source: int
    target: int
    differentiable: bool = True


@dataclass(frozen=True)
class Pace:
    """A stage's predicted times for one microbatch, and its in-flight limits. Any values give a valid schedule."""

    forward_s: float
    backward_s: float
    weight_s: float = 0.0
    transfer_s: float = 0.0  # of the most that it receives from another device
    in_flight: int = 1  # the most microbatches between their forward and their backward pass
    deferred: int = 0  # the most between their backward and their weight pass; 0 if there is no weight pass

    def __post_init__(self) -> None:
        if not all(0 <= figure < float("inf") for figure in vars(self).values()) or self.in_flight < 1:
            raise InputError("A stage's pace must be finite and not negative, with at least 1 microbatch in flight.")

    @property
    def passes_s(self) -> float:
        return self.forward_s + self.backward_s + self.weight_s
