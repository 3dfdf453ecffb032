"""Shares rows out by their work: among a replica's microbatches, and between replicas. Every rank gets one answer.

Rows move only between replicas whose captures, buffers and constants are alike, and small enough to compare.
"""

from collections.abc import Sequence
from itertools import count
from math import ceil
from typing import NamedTuple

import numpy as np

LEAST_GAIN = 0.02  # of the busiest replica's time, for which rows are moved
_ROUNDING = 1 + 1e-6


class Move(NamedTuple):
    source: int  # a replica
    target: int
    rows: list[int]


def cut_by_work(times_s: np.ndarray, sizes_bytes: np.ndarray, budget_bytes: float, fewest: int) -> list[list[int]]:
    """The rows of each microbatch. There are as many more than the `fewest` as it takes to keep the budget.

    The lightest come first and last, where the other stages of a pipeline wait for them.
    """
    room_bytes = max(budget_bytes, sizes_bytes.max(), 1) * _ROUNDING  # a row cannot be cut
    fewest = min(max(fewest, ceil(sizes_bytes.sum() / room_bytes)), len(times_s))
    parts = next(filter(None, (_deal(times_s, sizes_bytes, room_bytes, number) for number in count(fewest))))
    if np.ptp(times_s) == np.ptp(sizes_bytes) == 0:  # consecutive rows need no copy
        return [part.tolist() for part in np.array_split(np.arange(len(times_s)), len(parts))]
    parts.sort(key=lambda rows: times_s[rows].sum())
    return [sorted(rows) for rows in (*parts[::2], *reversed(parts[1::2]))]


def _deal(times_s: np.ndarray, sizes_bytes: np.ndarray, room_bytes: float, number: int) -> list[list[int]] | None:
    """The longest row first, each to the part that has the least work and room for it. `None` if one has no place."""
    order = np.argsort(-times_s, kind="stable")
    parts = [[row] for row in order[:number].tolist()]
    busy_s, used_bytes = times_s[order[:number]], sizes_bytes[order[:number]]
    for row in order[number:].tolist():
        has_room = used_bytes + sizes_bytes[row] <= room_bytes
        if not has_room.any():
            return None
        part = np.where(has_room, busy_s, np.inf).argmin()
        parts[part].append(row)
        busy_s[part] += times_s[row]
        used_bytes[part] += sizes_bytes[row]
    return parts


def moves_between(replicas: Sequence[Sequence[float]], microbatch_s: float) -> list[Move]:
    """From the time of each row of each replica. The busiest gives rows to the idlest, the next to the next, and so on.

    The rows keep their own padding, and so become a further microbatch, which takes `microbatch_s` by itself.
    """
    totals_s = [sum(rows) for rows in replicas]
    order = sorted(range(len(replicas)), key=totals_s.__getitem__)
    after_s, moves = list(totals_s), []
    for target, source in zip(order[: len(order) // 2], reversed(order), strict=False):
        rows = _closest_to(replicas[source], (totals_s[source] - totals_s[target] - microbatch_s) / 2)
        moved_s = sum(replicas[source][row] for row in rows)
        if rows and totals_s[target] + moved_s + microbatch_s < totals_s[source]:
            after_s[source] -= moved_s
            after_s[target] += moved_s + microbatch_s
            moves.append(Move(source, target, rows))
    if max(after_s) > (1 - LEAST_GAIN) * max(totals_s):
        return []
    return [move for move in moves if totals_s[move.source] > max(after_s)]


def _closest_to(times_s: Sequence[float], wanted_s: float) -> list[int]:
    """Rows that take about that long, and never all of them. It is greedy, from each of the longest few rows on."""
    order, choices = sorted(range(len(times_s)), key=lambda row: -times_s[row]), [(wanted_s, list[int]())]
    for start in range(min(len(order), 16)):
        left_s, rows = wanted_s, list[int]()
        for row in order[start:]:
            if len(rows) + 1 < len(order):
                choices.append((left_s - times_s[row], [*rows, row]))
                if times_s[row] <= left_s:
                    left_s, rows = choices[-1]
    return sorted(min(choices, key=lambda choice: abs(choice[0]))[1])
