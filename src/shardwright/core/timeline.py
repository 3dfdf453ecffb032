"""When each pass and transfer of a step happens. Predictions and measurements have the same form."""

from collections.abc import Sequence
from typing import Literal, NamedTuple


class Span(NamedTuple):
    device: int  # of a transfer, the receiver
    kind: Literal["forward", "backward", "weight", "transfer", "ties", "update"]
    stage: int  # of a transfer, the target; -1 for what belongs to no stage
    microbatch: int
    start_s: float
    end_s: float


Timeline = Sequence[Span]
PASSES = ("forward", "backward", "weight")


def length_s(timeline: Timeline) -> float:
    return max((span.end_s for span in timeline), default=0.0)


def occupancy(timeline: Timeline, devices: int, columns: int, total_s: float) -> list[list[dict[str, float]]]:
    """For each device and each equal part of `total_s`, the share that each kind of work takes."""
    width_s = total_s / columns or 1.0
    rows: list[list[dict[str, float]]] = [[{} for _ in range(columns)] for _ in range(devices)]
    for device, kind, _, _, start_s, end_s in timeline:
        start, end = start_s / width_s, end_s / width_s
        for column in range(int(start), min(int(end) + 1, columns)) if kind != "transfer" else ():
            shares = rows[device][column]
            shares[kind] = shares.get(kind, 0.0) + min(end, column + 1) - max(start, column)
    return rows
