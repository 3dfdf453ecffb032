"""What a plan knows of the real lengths of rows: how much of them is computed, and what that costs."""

from dataclasses import dataclass
from typing import Any, NamedTuple


class PerRow(NamedTuple):
    """The things that a row's cost grows with, or the cost of one of each."""

    positions: float  # with the padding
    tokens: float  # that attention needs, and so all that comes before it
    labels: float  # the tokens that the loss reads
    pairs: float  # of a query and a key in one segment

    def dot(self, other: "PerRow") -> Any:
        return sum(own * its for own, its in zip(self, other, strict=True))


@dataclass(frozen=True)
class Unpadding:
    """Predictions for rows like the example's, through the unsplit model."""

    enabled: bool  # unless the model is faster with its padding
    gain: float  # the time of the padded passes over that of the unpadded ones
    mean: PerRow
    longest: PerRow
    times_s: PerRow
    microbatch_s: float  # what a microbatch takes whatever its rows are
    activation_bytes: PerRow

    def budget(self, microbatch: int) -> PerRow:
        """The fullest microbatch that memory is planned for: the longest row, and mean ones beside it."""
        return PerRow(
            *(longest + (microbatch - 1) * mean for longest, mean in zip(self.longest, self.mean, strict=True))
        )
