"""A schedule is data: the simulator, the checker and the runtime read the same actions."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

ScheduleName = Literal["1f1b", "gpipe"]
Phase = Literal["forward", "backward"]


class Compute(NamedTuple):
    phase: Phase
    stage: int
    microbatch: int


class Transfer(NamedTuple):
    """Values going forward, or their gradients coming back, from the stage `source` to the stage `target`."""

    phase: Phase
    source: int
    target: int
    microbatch: int


Action = Compute | Transfer


class Edge(NamedTuple):
    """The stage `target` uses a value of the earlier stage `source`."""

    source: int
    target: int
    differentiable: bool = True


@dataclass(frozen=True)
class Schedule:
    placement: tuple[int, ...]  # the device of each stage
    edges: tuple[Edge, ...]
    actions: tuple[Action, ...]  # one order for everybody; each device does its part in that order

    def on(self, device: int) -> list[Action]:
        here = [where == device for where in self.placement]
        return [
            action
            for action in self.actions
            if (here[action.stage] if isinstance(action, Compute) else here[action.source] or here[action.target])
        ]
