"""Small variants of a batch. Running on them shows how an opaque call's results follow its arguments."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from shardwright.torch.batch import Batch
from shardwright.torch.internals import has_values
from shardwright.torch.program import Lengths

PROBE_ROWS = 3
SHORT_LENGTH = 23  # as a prime, it is no product of other sizes
_ADDED_POSITIONS = 5


def probe_batches(batch: Batch, lengths: Lengths) -> Iterator[Batch]:
    """From the most telling to the least. A model may refuse any, as when cutting a row drops an image's tokens."""
    integers = {
        (at, 1) for at, tensor in enumerate(batch.tensors) if tensor.ndim > 1 and not tensor.is_floating_point()
    }
    varying = {(at, dim) for at, dim in {*integers, *lengths} if dim and batch.tensors[at].shape[dim] > 1}
    sizes = sorted({batch.tensors[at].shape[dim] for at, dim in varying})
    shorter = {size: min(SHORT_LENGTH + 6 * number, max(size * 3 // 4, 2)) for number, size in enumerate(sizes)}
    longest = {size: size + _ADDED_POSITIONS for size in sizes[-1:]}
    few_rows = batch.resized(PROBE_ROWS, batch.may_be_batched)
    for base, resizing in (few_rows, shorter), (few_rows, longest), (few_rows, {}), (batch, longest):
        tensors = list(base.tensors)
        for at, dim in varying:
            if (size := tensors[at].shape[dim]) in resizing:
                positions = torch.arange(resizing[size], device=tensors[at].device).clamp(max=size - 1)
                tensors[at] = tensors[at].index_select(dim, positions)
        yield replace(base, tensors=tuple(_padded(each) if resizing and _is_mask(each) else each for each in tensors))


def with_other_padding(batch: Batch) -> Batch | None:
    """With none if it has some, and with some if it has none. `None` if it has no mask."""
    masks = {at: each for at, each in enumerate(batch.tensors) if has_values(each) and _is_mask(each)}
    change = _padded if all(mask.all() for mask in masks.values()) else torch.ones_like
    tensors = (change(each) if at in masks else each for at, each in enumerate(batch.tensors))
    return replace(batch, tensors=tuple(tensors)) if masks else None


def _is_mask(tensor: Tensor) -> bool:
    """Of the usual kind: zeros and ones, with a one at the start or the end of each row."""
    if tensor.ndim != 2 or tensor.shape[1] <= PROBE_ROWS + 1 or tensor.is_floating_point():
        return False
    return bool(((tensor == 0) | (tensor == 1)).all() and (tensor[:, 0] + tensor[:, -1]).all())


def _padded(mask: Tensor) -> Tensor:
    """No row is full and they differ, so that a size which counts tokens is not taken for one that counts positions."""
    rows, length = mask.shape
    ends = length - 1 - torch.arange(rows, device=mask.device)[:, None] % PROBE_ROWS
    padded = mask * (torch.arange(length, device=mask.device) < ends)
    return padded if padded.any(1).all() else mask
