"""GPipe, 1F1B, interleaved 1F1B and zero-bubble. They differ only in how many microbatches each stage may hold."""

from collections.abc import Sequence
from math import ceil

from shardwright.core.mesh import Mesh
from shardwright.core.schedule import Action, Edge, Pace
from shardwright.pipeline.schedules.list_scheduling import ListScheduler, with_transfers
from shardwright.pipeline.weight_versioning import WeightVersioning


class Schedule:
    """Interleaved 1F1B, within the in-flight limits that the planner gives each stage. The others derive from it."""

    drains = True  # the pipeline is empty at each update
    holds_all = False  # every microbatch is in flight at once
    defers_weights = False  # stages may have a weight pass
    versioning = WeightVersioning()

    def __init__(self, placement: Sequence[int], edges: Sequence[Edge], microbatches: int) -> None:
        self.placement, self.edges, self.microbatches = placement, edges, microbatches

    @staticmethod
    def refusal(mesh: Mesh, sharded: bool) -> str | None:
        """Why the schedule cannot run on that mesh, with or without ZeRO-1."""
        return None

    @staticmethod
    def depth(devices: int) -> int:
        """The microbatches that it takes to keep so many devices busy."""
        return devices

    @classmethod
    def typical_in_flight(cls, later_stages: int, stages_per_device: float, microbatches: int) -> int:
        """For estimates that do not know the stages' times yet."""
        queueing = 1.5 if stages_per_device > 1 else 1  # a microbatch also waits for other stages' passes
        ahead = 1 + ceil(later_stages / stages_per_device * queueing)
        return microbatches if cls.holds_all else min(ahead, microbatches)

    def fixed_in_flight(self) -> list[int] | None:
        """Each stage's in-flight limit, unless the planner is free to choose it."""
        return None

    def staleness(self) -> int:
        """The updates that happen between a batch's start and its own update."""
        return 0

    def early_gradients(self, stage: int) -> int:
        """For how many later batches a stage has gradients when one batch's update comes."""
        return 0

    def one_batch(self, paces: Sequence[Pace], backward: bool = True) -> list[Action]:
        """The passes and transfers of a batch that has the pipeline to itself."""
        limits = self.fixed_in_flight() if backward else [self.microbatches] * len(paces)
        scheduler = ListScheduler(self.placement, self.edges, self.microbatches, paces, limits, backward)
        return with_transfers(scheduler.order(), self.edges)

    def warm_up(self) -> list[Action]:
        """What has happened before a `steady_step`, as far as it still holds memory."""
        return []

    def steady_step(self, paces: Sequence[Pace]) -> list[Action]:
        """The passes and transfers between two updates."""
        return self.one_batch(paces)


class GPipe(Schedule):
    holds_all = True

    def fixed_in_flight(self) -> list[int]:
        return [self.microbatches] * len(self.placement)


class OneForwardOneBackward(Schedule):
    def fixed_in_flight(self) -> list[int] | None:
        """One more than any stage that it feeds. With several stages on a device, it is interleaved."""
        if len(set(self.placement)) < len(self.placement):
            return None
        depth = [1] * len(self.placement)
        for edge in sorted(self.edges, reverse=True):
            depth[edge.source] = max(depth[edge.source], depth[edge.target] + 1)
        return [min(count, self.microbatches) for count in depth]


class ZeroBubble(Schedule):
    defers_weights = True
