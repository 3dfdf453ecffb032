"""Attention masks that depend on the batch alone, and what they let through.

A traced model always builds a dense mask, since a trace cannot see that the batch has no padding. The flash kernel
takes no mask, and with one no kernel skips the scores above the diagonal.
"""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardwright.torch.internals import has_values
from shardwright.torch.kernels.segments import Pattern, Segments, Visibility
from shardwright.torch.program import Source

ValueOf = Callable[[Source], Any]

QUERIES_PER_BLOCK, ENTRIES_PER_BLOCK = 256, 2**24  # the most of a mask that is built at once to classify it
ESTIMATED_QUERIES = 512  # of each row, for a plan
REMEMBERED_VALUES = 2**20
HIDING_BIAS = -1e9  # the softmax of a score that is so far below another is exactly zero
ROW_ALIGNMENT = 16  # unless a mask's rows are aligned, CUDA's kernels pad a copy of it in every layer


class Mask:
    """A mask that depends on the batch alone, in a form that can be built for a few queries at a time.

    `terms(*sources)` returns the mask's shape, and then tensors that are mostly one value for each query or each key.
    `combine(queries, keys, *terms)` broadcasts those into the mask, for the queries and keys at those positions.
    """

    def __init__(
        self,
        sources: Sequence[Source],
        terms: Callable[..., Any],
        combine: Callable[..., Tensor],
        device: torch.device,
    ) -> None:
        self.sources, self.terms, self.combine, self.device = sources, terms, combine, device
        self._latest: tuple[list[Any], Pattern] | None = None  # unpadded batches give the same sources again and again

    def pattern(self, value_of: ValueOf, estimate: bool = False) -> Pattern:
        """On a GPU this waits for the device, so it belongs before a step. An `estimate` looks at a few queries."""
        sources = [value_of(source) for source in self.sources]
        tensors = [value for value in sources if torch.is_tensor(value)]
        if not all(map(has_values, tensors)):
            return "dense"
        if self._latest and all(map(_equal, sources, self._latest[0])):
            return self._latest[1]
        pattern = self._classify(sources, estimate)
        if pattern != "dense" and not estimate and sum(tensor.numel() for tensor in tensors) <= REMEMBERED_VALUES:
            self._latest = [value.clone() if torch.is_tensor(value) else value for value in sources], pattern
        return pattern

    def visibility(self, value_of: ValueOf, shape: tuple[int, int, int], estimate: bool = False) -> Visibility:
        """`shape` has the numbers of rows, queries and keys."""
        sources, pattern = [value_of(source) for source in self.sources], self.pattern(value_of, estimate)
        if pattern != "dense" or not all(has_values(value) for value in sources if torch.is_tensor(value)):
            return Visibility.of(pattern, *shape)
        (rows, queries, keys), (own_shape, *terms) = shape, self.terms(*sources)
        step = -(-own_shape[-2] // ESTIMATED_QUERIES) if estimate else 1
        starts = range(0, own_shape[-2], reach := step * self._queries_per_block(own_shape))
        blocks = (self._rows(slice(start, start + reach, step), own_shape, terms) for start in starts)
        lengths = (len(range(start, min(start + reach, own_shape[-2]), step)) for start in starts)
        parts = [
            _let_through(_by_row(block, rows), length, keys) for block, length in zip(blocks, lengths, strict=True)
        ]
        spans = torch.cat([spans.expand(-1, rows, -1) for spans, _ in parts], -1).cpu().numpy().astype(np.int64)
        if step > 1:
            return _filled_in(spans, step, queries, keys)
        seen = torch.stack([seen.expand(rows, keys) for _, seen in parts]).amax(0).bool().cpu().numpy()
        first, last, count = np.broadcast_to(spans, (3, rows, queries)).copy()
        return Visibility(first, last, count, seen)

    def attention_bias(self, pattern: Pattern, dtype: torch.dtype, *sources: Any) -> Tensor | None:
        """A dense mask as the kernels take it, so that all layers share one. Each would convert and save its own."""
        if pattern != "dense":
            return None
        shape, *terms = self.terms(*sources)
        return _as_bias(self._rows(slice(None), shape, terms), shape[-1], dtype).expand(shape)

    def segment_biases(self, segments: Segments, dtype: torch.dtype, *sources: Any) -> list[Tensor | None] | None:
        """The same for each bucket of packed tokens."""
        if not segments.needs_mask:
            return None
        (rows, queries, keys), (shape, *terms) = segments.shape, self.terms(*sources)
        needed = segments.query_positions if shape[-2] > 1 else slice(None)
        mask = _by_row(self._rows(needed, shape, terms), rows).expand(rows, -1, -1, keys)

        def block(column: Tensor, row: Tensor) -> Tensor:
            varies = isinstance(needed, Tensor) and mask.shape[2] > 1
            own_queries = torch.searchsorted(needed, column % queries) if varies else 0  # type: ignore[arg-type]
            return mask[column[:, :1] // queries, :, own_queries, row % keys].movedim(-1, 1)

        return _dense_biases(segments, dtype, block)

    def _queries_per_block(self, shape: Sequence[int]) -> int:
        entries = ENTRIES_PER_BLOCK // (16 if self.device.type == "cpu" else 1)  # so that they stay in the cache
        return min(max(entries // max(prod(shape[:-2]) * shape[-1], 1), 2), QUERIES_PER_BLOCK)

    def _classify(self, sources: Sequence[Any], estimate: bool) -> Pattern:
        """A block has every so-manyth query. The first has the last query, which shows any padding or window."""
        shape, *terms = self.terms(*sources)
        queries, keys = (torch.arange(length, device=self.device) for length in shape[-2:])
        blocks = -(-len(queries) // self._queries_per_block(shape))
        possible = torch.ones(2, dtype=torch.bool, device=self.device)
        for number in range(1 if estimate else blocks):
            block = slice((len(queries) - 1 - number) % blocks, None, blocks)
            seen, hidden = _seen_and_hidden(self._rows(block, shape, terms))
            causal = torch.where(keys <= queries[block, None], seen, hidden)
            possible &= torch.stack([seen.all(), causal.all()])
            if number == 0 and not possible.any():
                return "dense"
        full, causal = possible.tolist()
        # A mask with one row stands for every query.
        return "full" if full else "causal" if causal and len(queries) > 1 else "dense"

    def _rows(self, block: slice | Tensor, shape: Sequence[int], terms: Sequence[Any]) -> Tensor:
        """The mask of those queries. It is not expanded along any dimension that it does not vary in."""
        queries, keys = (torch.arange(length, device=self.device) for length in shape[-2:])
        by_query = (term[..., block, :] if _varies_by_query(term) else term for term in terms)
        return self.combine(queries[block, None], keys, *by_query)


def causal_biases(segments: Segments, dtype: torch.dtype) -> list[Tensor | None] | None:
    """Where the packed queries are not the same tokens as the packed keys, `is_causal` would mean something else."""
    _, queries, keys = segments.shape
    return (
        _dense_biases(segments, dtype, lambda column, row: (row % keys <= column % queries).unsqueeze(1))
        if segments.needs_mask
        else None
    )


def _dense_biases(segments: Segments, dtype: torch.dtype, block: Callable[..., Tensor]) -> list[Tensor | None]:
    buckets = zip(segments.buckets, segments.positions(), strict=True)
    return [_as_bias(block(*places), each.keys, dtype) if each.pattern == "dense" else None for each, places in buckets]


def _varies_by_query(term: Any) -> bool:
    return torch.is_tensor(term) and term.ndim > 1 and term.shape[-2] > 1


def _by_row(mask: Tensor, rows: int) -> Tensor:
    """With rows, heads, queries and keys. A mask of three dimensions has its rows and heads along the first."""
    return mask.unflatten(0, (min(rows, len(mask)), -1)) if mask.ndim == 3 else mask


def _seen_and_hidden(mask: Tensor) -> tuple[Tensor, Tensor]:
    """An entry of an additive mask may be neither. If a query's are all equally low, it sees every key."""
    if mask.dtype == torch.bool:
        return mask, ~mask
    below_highest = mask - mask.amax(-1, keepdim=True)
    return mask == 0, (mask == -torch.inf) | (below_highest <= max(HIDING_BIAS, torch.finfo(mask.dtype).min))


def _let_through(mask: Tensor, queries: int, keys: int) -> tuple[Tensor, Tensor]:
    """The fields of `Visibility` for a block of queries: the first three as one tensor, and `seen`."""
    seen, hidden = (flags.view(torch.uint8).expand(-1, -1, -1, keys) for flags in _seen_and_hidden(mask))
    plain, visible = (seen[:, 0], 1 - hidden[:, 0]) if mask.shape[1] == 1 else (seen.amin(1), 1 - hidden.amin(1))
    dtype = torch.int16 if keys < 2**15 else torch.int32
    numbers, flags = torch.arange(1, keys + 1, dtype=dtype, device=mask.device), visible.to(dtype)
    first, last = keys - (flags * numbers.flip(0)).amax(-1), (flags * numbers).amax(-1) - 1
    count = torch.where((visible - plain).amax(-1) > 0, -1, flags.sum(-1, dtype=dtype))
    return torch.stack([first, last, count]).expand(-1, -1, queries), visible.amax(1)


def _filled_in(spans: np.ndarray, step: int, queries: int, keys: int) -> Visibility:
    """From every so-manyth query. One between them is like the one before, unless the next one's keys have begun."""
    positions = np.arange(queries)
    before = positions // step
    after = np.minimum(before + 1, spans.shape[-1] - 1)
    slides = (spans[:2, :, after] - spans[:2, :, before] == step).all(0)  # as a window does
    has_begun = (spans[0][:, after] <= positions) & (spans[0][:, after] > before * step) & ~slides
    like = np.where(has_begun, after, before)
    first, last, count = np.take_along_axis(spans, like[None], -1)
    further = np.where(last == like * step, positions - like * step, 0)  # a causal query sees up to itself
    first, counts = np.where(slides, first + further, first), np.where(slides | (count < 0), count, count + further)
    return Visibility(first, (last + further).clip(max=keys - 1), counts, np.ones((len(first), keys), bool))


def _as_bias(mask: Tensor, keys: int, dtype: torch.dtype) -> Tensor:
    padded = (*mask.shape[:-1], -(-keys // ROW_ALIGNMENT) * ROW_ALIGNMENT)
    bias = torch.empty(padded, dtype=dtype, device=mask.device)[..., :keys]
    return bias.fill_(-torch.inf).masked_fill_(mask, 0) if mask.dtype == torch.bool else bias.copy_(mask)


def _equal(one: Any, other: Any) -> bool:
    return torch.equal(one, other) if torch.is_tensor(one) else one == other
