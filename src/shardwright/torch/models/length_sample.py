"""Chooses the few rows that stand for a data set's lengths."""

import warnings
from collections.abc import Sequence
from statistics import fmean

from shardwright.core.workload import SAMPLE_ROWS, Lengths

_Row = tuple[int, int]
_SPARE_ROWS = 1000


def sample_lengths(lengths: Lengths, seq: int | None, target_seq: int | None, encoder_decoder: bool) -> Lengths:
    """Truncated rows that have the mean of all, and the longest among them. The sample of a sample is itself."""
    rows = [_truncated(row, seq, target_seq, encoder_decoder) for row in lengths]
    if len(rows) > SAMPLE_ROWS:
        mean = fmean(map(sum, rows))
        rows = _stratified(_by_length(rows), encoder_decoder)
        if (sampled := fmean(map(sum, rows))) > 1.1 * mean:
            warnings.warn(
                f"The longest example, of {max(map(sum, rows)):,} tokens, raises the mean that is planned for from "
                f"{mean:,.0f} to {sampled:,.0f}. If training truncates it, pass --seq (seq= in Python).",
                stacklevel=2,
            )
    return _interleaved(_by_length(rows))


def _truncated(row: _Row, seq: int | None, target_seq: int | None, encoder_decoder: bool) -> _Row:
    prompt, answer = row[0] if seq is None else min(row[0], seq), row[1]
    room = target_seq if encoder_decoder else seq and seq - prompt
    return prompt, answer if room is None else min(answer, room)


def _by_length(rows: Sequence[_Row]) -> list[_Row]:
    return sorted(rows, key=lambda row: (sum(row), row))


def _stratified(rows: list[_Row], encoder_decoder: bool) -> list[_Row]:
    """The longest of the sorted rows, and quantiles of the others, of which some are exchanged to keep the mean."""
    prompts, answers = (SAMPLE_ROWS * fmean(column) for column in zip(*rows, strict=True))
    longest = sorted({max(rows), max(rows, key=lambda row: row[::-1])}) if encoder_decoder else [rows[-1]]
    for row in longest:
        rows.remove(row)
    count = SAMPLE_ROWS - len(longest)
    places = [len(rows) * (2 * at + 1) // (2 * count) for at in reversed(range(count))]
    chosen = [rows.pop(place) for place in places]
    spare = rows[:: 1 + len(rows) // _SPARE_ROWS]
    for _ in places:  # from the top, since the longest row weighs more in the sample than in the data
        spare.insert(0, chosen.pop(0))
        chosen.append(_closest(spare, chosen + longest, prompts, answers))
        spare.remove(chosen[-1])
    return chosen + longest


def _interleaved(rows: list[_Row]) -> Lengths:
    """Takes from each quartile in turn the row that keeps the mean so far closest to that of all."""
    prompt, answer = map(fmean, zip(*rows, strict=True))
    quartiles = [rows[len(rows) * at // 4 : len(rows) * (at + 1) // 4] for at in (1, 2, 0, 3)]
    ordered: list[_Row] = []
    while any(quartiles):
        for quartile in filter(None, quartiles):
            count = len(ordered) + 1
            ordered.append(_closest(quartile, ordered, count * prompt, count * answer))
            quartile.remove(ordered[-1])
    return tuple(ordered)


def _closest(rows: Sequence[_Row], others: Sequence[_Row], prompts: float, answers: float) -> _Row:
    """The row that, with the others, comes closest to so many tokens in prompts, in answers and in all."""
    prompt, answer = prompts - sum(row[0] for row in others), answers - sum(row[1] for row in others)
    return min(
        rows, key=lambda row: (row[0] - prompt) ** 2 + (row[1] - answer) ** 2 + (sum(row) - prompt - answer) ** 2
    )
