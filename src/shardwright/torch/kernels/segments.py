"""Which keys each query sees, and from that the segments of a packed batch that attend only within themselves.

A segment is usually a row, or one document of a row that the user has packed.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from shardwright.torch.kernels.packing import Selection

Pattern = Literal["full", "causal", "dense"]
"""Whether each query sees all keys, those up to its own position, or anything else.

If a causal segment has more keys than queries, its last query sees the last key.
"""


class Visibility(NamedTuple):
    """What a mask lets through in any head. All but `seen` have an entry for each row and query."""

    first: np.ndarray
    last: np.ndarray  # -1 if the query sees no key
    counts: np.ndarray  # of the keys that it sees; -1 if the mask adds to their scores, or differs between heads
    seen: np.ndarray  # for each row and key: whether any query sees it

    @staticmethod
    def of(pattern: Pattern, rows: int, queries: int, keys: int) -> "Visibility":
        """Of a dense mask, nothing is known here."""
        first = np.zeros((rows, queries), dtype=np.int64)
        last = first + (np.arange(queries).clip(max=keys - 1) if pattern == "causal" else keys - 1)
        return Visibility(first, last, first - 1 if pattern == "dense" else last + 1, np.ones((rows, keys), dtype=bool))

    def keys_of(self, queries: np.ndarray) -> np.ndarray:
        """Of a flag for each query, a flag for each key that one of them may see."""
        start, stop = self.spans(np.flatnonzero(queries))
        opened, closed = (np.bincount(end, minlength=self.seen.size + 1) for end in (start, stop))
        return ((opened - closed).cumsum()[:-1] > 0) & self.seen.ravel()

    def spans(self, queries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Where the keys of these queries start and stop. Both kinds are counted row by row."""
        offset = queries // self.first.shape[1] * self.seen.shape[1]
        stop = self.last.ravel()[queries] + 1
        return offset + np.minimum(self.first.ravel()[queries], stop), offset + stop


class Bucket(NamedTuple):
    """Consecutive segments of one shape, which take one call of a kernel."""

    segments: int
    queries: int  # of each segment
    keys: int
    pattern: Pattern
    skipped_keys: int  # before the first segment. No query sees them


@dataclass(frozen=True)
class Segments:
    buckets: tuple[Bucket, ...]
    queries: Selection
    keys: Selection
    shape: tuple[int, int, int]  # the padded numbers of rows, queries and keys
    query_positions: Tensor  # those that any row has a query at
    keys_per_query: np.ndarray  # those of its segment
    boundaries: tuple[Tensor, Tensor] | None  # of the queries and the keys, if a variable-length kernel can take them

    @property
    def needs_mask(self) -> bool:
        return any(bucket.pattern == "dense" for bucket in self.buckets)

    @property
    def indices(self) -> Tensor:
        """Of each segment's pairs of a query and a key. There are many, so they are not kept."""
        keys = self.shape[2]
        return torch.cat([(queries * keys + own_keys % keys).flatten() for queries, own_keys in self.positions()])

    def positions(self) -> list[tuple[Tensor, Tensor]]:
        """For each bucket, the padded places of its queries as columns, and those of its keys as rows."""
        queries, keys = self.split_queries(self.queries.indices[:, None]), self.split_keys(self.keys.indices[:, None])
        return [(column, row.mT) for column, row in zip(queries, keys, strict=True)]

    def split_queries(self, packed: Tensor) -> list[Tensor]:
        """From `[..., tokens, width]`, `[..., segments, tokens, width]` for each bucket."""
        parts = _split(packed, [each.segments * each.queries for each in self.buckets], -2)
        return [
            part.unflatten(-2, (each.segments, each.queries)) for part, each in zip(parts, self.buckets, strict=True)
        ]

    def split_keys(self, packed: Tensor) -> list[Tensor]:
        lengths = [length for each in self.buckets for length in (each.skipped_keys, each.segments * each.keys)]
        whole = lengths == [0, packed.shape[-2]]
        parts = [packed] if whole else packed.split([*lengths, packed.shape[-2] - sum(lengths)], -2)[1::2]
        return [part.unflatten(-2, (each.segments, each.keys)) for part, each in zip(parts, self.buckets, strict=True)]

    def split_pairs(self, packed: Tensor) -> list[Tensor]:
        """From `[..., 1, pairs]`, `[..., segments, queries, keys]` for each bucket."""
        parts = _split(packed.squeeze(-2), [each.segments * each.queries * each.keys for each in self.buckets], -1)
        return [part.unflatten(-1, each[:3]) for part, each in zip(parts, self.buckets, strict=True)]


def _split(tensor: Tensor, lengths: list[int], dim: int) -> tuple[Tensor, ...]:
    """The backward pass of a split copies, even if it has one part. That of each slice would fill a whole tensor."""
    return tensor.split(lengths, dim) if len(lengths) > 1 else (tensor,)


def select(flags: np.ndarray, device: torch.device) -> Selection:
    return Selection(torch.from_numpy(np.flatnonzero(flags)).to(device), len(flags))


def find_segments(visibility: Visibility, queries: np.ndarray, keys: np.ndarray, device: torch.device) -> Segments:
    """From a flag for each query and each key that is packed. Those include every key that such a query sees."""
    places, keys_before = np.flatnonzero(queries), np.concatenate([[0], keys.cumsum()])
    start, stop = (keys_before[end] for end in visibility.spans(places))
    blind, count = start == stop, visibility.counts.ravel()[places]
    # A segment ends where no earlier query sees as far as any later one starts.
    reached = np.maximum.accumulate(np.where(blind, 0, stop))
    coming = np.minimum.accumulate(np.where(blind, keys_before[-1], start)[::-1])[::-1]
    firsts = np.flatnonzero(np.concatenate([[True], reached[:-1] <= coming[1:]]))
    lengths = np.diff(firsts, append=len(places))
    key_stops = reached[firsts + lengths - 1]
    key_starts = np.minimum(coming[firsts], key_stops)
    key_lengths = key_stops - key_starts

    up_to_itself = np.arange(1, len(places) + 1) - (firsts - np.maximum(key_lengths - lengths, 0)).repeat(lengths)
    is_causal = (count == up_to_itself) & (stop - key_starts.repeat(lengths) == up_to_itself)
    causal = np.logical_and.reduceat(is_causal, firsts)
    full = np.logical_and.reduceat(count == key_lengths.repeat(lengths), firsts)
    patterns = np.where(full, "full", np.where(causal, "causal", "dense"))
    skipped = key_starts - np.concatenate([[0], key_stops[:-1]])
    shapes = zip(lengths.tolist(), key_lengths.tolist(), patterns.tolist(), skipped.tolist(), strict=True)
    runs = groupby(zip(shapes, skipped.cumsum().tolist(), strict=True), lambda pair: (pair[0][:3], pair[1]))
    buckets = [Bucket(len(run), *run[0]) for run in ([shape for shape, _ in group] for _, group in runs)]

    uniform = (causal.all() or full.all()) and key_lengths.all() and key_lengths.sum() == keys_before[-1]
    return Segments(
        tuple(buckets),
        select(queries, device),
        select(keys, device),
        (*visibility.first.shape, visibility.seen.shape[1]),
        select(queries.reshape(visibility.first.shape).max(0), device).indices,
        key_lengths.repeat(lengths),
        (_boundaries(lengths, device), _boundaries(key_lengths, device)) if uniform else None,
    )


def joined(parts: Sequence[Segments]) -> Segments:
    """Of the parts' queries one after another, and likewise of their keys. Each part's queries see all of its keys."""
    first, buckets = parts[0], tuple(bucket for part in parts for bucket in part.buckets)
    queries = Selection(torch.cat([part.queries.indices for part in parts]), first.queries.among)
    keys = Selection(torch.cat([part.keys.indices for part in parts]), first.keys.among)
    lengths = np.repeat([(each.queries, each.keys) for each in buckets], [each.segments for each in buckets], 0)
    uniform = all(part.boundaries for part in parts) and all(
        each.pattern == first.buckets[0].pattern for each in buckets
    )
    device = queries.indices.device
    return Segments(
        buckets,
        queries,
        keys,
        first.shape,
        torch.cat([part.query_positions for part in parts]).unique(),
        np.concatenate([part.keys_per_query for part in parts]),
        (_boundaries(lengths[:, 0], device), _boundaries(lengths[:, 1], device)) if uniform else None,
    )


def _boundaries(lengths: np.ndarray, device: torch.device) -> Tensor:
    return torch.from_numpy(np.r_[0, lengths.cumsum()]).to(device, torch.int32)
