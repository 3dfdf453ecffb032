"""The asynchronous schedule, which never drains the pipeline.

Time runs in ticks. In each, every stage does one forward and one backward pass, of whichever microbatches have reached
it: a value takes a tick to get to another device, so that nobody waits for it. A round is as many ticks as a batch has
microbatches. It ends when one batch's last gradient is in, and then all devices update together, while later batches
are on their way.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise

from shardwright.core.mesh import Mesh
from shardwright.core.schedule import Action, Compute, Edge, Pace
from shardwright.pipeline.schedules.list_scheduling import with_transfers
from shardwright.pipeline.schedules.synchronous import Schedule
from shardwright.pipeline.weight_versioning import WeightPrediction, WeightStashing


class Asynchronous(Schedule):
    """Microbatches are numbered through all the batches."""

    drains = False

    def __init__(self, placement: Sequence[int], edges: Sequence[Edge], microbatches: int) -> None:
        super().__init__(placement, edges, microbatches)
        # How many ticks after the first stage's forward pass each pass of a microbatch runs.
        self.forward_lags = list(accumulate((before != after for before, after in pairwise(placement)), initial=0))
        self.backward_lags = [2 * self.forward_lags[-1] - lag for lag in self.forward_lags]
        self.trip = self.backward_lags[0]

    @staticmethod
    def refusal(mesh: Mesh, sharded: bool) -> str | None:
        if mesh.pp == 1 or mesh.degree("cp", "tp") > 1 or sharded:
            return "An asynchronous schedule needs pp above 1, and goes with neither tp, cp, ep nor sharded state."
        return None

    @staticmethod
    def depth(devices: int) -> int:
        """A whole trip's worth, which keeps the staleness at 1."""
        return 2 * devices - 1

    def fixed_in_flight(self) -> list[int]:
        return [back - forth + 1 for forth, back in zip(self.forward_lags, self.backward_lags, strict=True)]

    def staleness(self) -> int:
        return self._updates_within(self.trip)

    def early_gradients(self, stage: int) -> int:
        return self._updates_within(self.trip - self.backward_lags[stage])

    def one_batch(self, paces: Sequence[Pace], backward: bool = True) -> list[Action]:
        """Outside a stream, a batch runs synchronously."""
        return Schedule(self.placement, self.edges, self.microbatches).one_batch(paces, backward)

    def warm_up(self) -> list[Action]:
        return with_transfers(self.round(0), self.edges)

    def steady_step(self, paces: Sequence[Pace]) -> list[Action]:
        return with_transfers(self.round(1), self.edges)

    def round(self, batch: int) -> list[Compute]:
        """The passes that end with that batch's update. The first round also fills the pipeline."""
        end, stages = (batch + 1) * self.microbatches + self.trip, range(len(self.placement))
        ticks = range(end - self.microbatches if batch else 0, end)
        order = [Compute("forward", stage, self.forward_lags[stage]) for stage in stages]
        order += [Compute("backward", stage, self.backward_lags[stage]) for stage in reversed(stages)]
        return [Compute(phase, stage, tick - lag) for tick in ticks for phase, stage, lag in order if tick >= lag]

    def _updates_within(self, ticks: int) -> int:
        return -(-ticks // self.microbatches)


class AsyncStashing(Asynchronous):
    versioning = WeightStashing()


class AsyncPredicting(Asynchronous):
    versioning = WeightPrediction()
