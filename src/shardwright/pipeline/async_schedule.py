"""The asynchronous schedule, which never drains the pipeline.

Time runs in ticks. In each, every stage does one forward and one backward pass, of whichever microbatches have reached
it: a value takes a tick to get to another device, so that nobody waits for it. A round is as many ticks as a batch has
microbatches. It ends when one batch's last gradient is in, and then all devices update together, while later batches
are on their way.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise

from shardwright.core.schedule import Compute, Edge, Schedule
from shardwright.pipeline.schedules import with_transfers


class Rounds:
    """Microbatches are numbered through all the batches."""

    def __init__(self, placement: Sequence[int], microbatches: int) -> None:
        self.placement, self.microbatches = tuple(placement), microbatches
        # How many ticks after the first stage's forward pass each pass of a microbatch runs.
        self.forward_lags = list(accumulate((before != after for before, after in pairwise(placement)), initial=0))
        self.backward_lags = [2 * self.forward_lags[-1] - lag for lag in self.forward_lags]
        self.trip = self.backward_lags[0]

    @property
    def staleness(self) -> int:
        """The updates that happen between a batch's start and its own update."""
        return self._updates_within(self.trip)

    def in_flight(self, stage: int) -> int:
        return self.backward_lags[stage] - self.forward_lags[stage] + 1

    def early_gradients(self, stage: int) -> int:
        """For how many later batches a stage has gradients when one batch's update comes."""
        return self._updates_within(self.trip - self.backward_lags[stage])

    def ticks(self, batch: int) -> range:
        """The round that ends with that batch's update. The first also fills the pipeline."""
        end = (batch + 1) * self.microbatches + self.trip
        return range(end - self.microbatches if batch else 0, end)

    def passes(self, ticks: range) -> list[Compute]:
        stages = range(len(self.placement))
        order = [Compute("forward", stage, self.forward_lags[stage]) for stage in stages]
        order += [Compute("backward", stage, self.backward_lags[stage]) for stage in reversed(stages)]
        return [Compute(phase, stage, tick - lag) for tick in ticks for phase, stage, lag in order if tick >= lag]

    def schedule(self, ticks: range, edges: Sequence[Edge]) -> Schedule:
        return Schedule(self.placement, tuple(edges), with_transfers(self.passes(ticks), edges))

    def _updates_within(self, ticks: int) -> int:
        return -(-ticks // self.microbatches)
