"""Arguments on which a call shows that it mixes examples, although the user's example has not made it do so."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from shardwright.torch.capture.opaque.kernel_log import KernelLog
from shardwright.torch.capture.opaque.probe_batches import PROBE_ROWS

_MOST_COMPARED = 3  # values that are tried in one argument


def unusual_arguments(
    given: Sequence[Tensor], row_dims: Sequence[int | None], log: KernelLog
) -> Iterator[list[Tensor]]:
    """First all positions are alike, which overfills an expert. Then one example differs in what Python reads."""
    if log.reads_values or log.makes_masks:
        yield [each if dim is None else _all_alike(each) for each, dim in zip(given, row_dims, strict=True)]
    for at in sorted(log.arguments_read):
        for tensor in _with_other_first_example(given[at], log.ignored.get(at, [])) if row_dims[at] == 0 else ():
            if not torch.equal(tensor, given[at]):
                yield [*given[:at], tensor, *given[at + 1 :]]


def _all_alike(tensor: Tensor) -> Tensor:
    """Each vector of floats is the first one, and so is each integer."""
    first = tensor.detach()[(0,) * (tensor.ndim - (tensor.is_floating_point() and tensor.ndim > 1))]
    return first.expand_as(tensor).clone(memory_format=torch.contiguous_format)


def _with_other_first_example(tensor: Tensor, compared: Sequence[int]) -> Iterator[Tensor]:
    """It gets the values that the call looks for, and the extremes: a row with more padding and a full one, say."""
    entries, largest = tensor.numel() // PROBE_ROWS, int(tensor.max())
    changes = [(entries // 2, value) for value in (*compared[:_MOST_COMPARED], 0)] + [(0, largest)]
    if entries == 1:  # such as a length, or the number of a task
        changes.append((0, largest - 1 if largest > 0 else 1))
    for start, value in dict.fromkeys(changes):
        changed = tensor.clone(memory_format=torch.contiguous_format)
        changed.view(-1)[start:entries] = torch.tensor(value).to(tensor.dtype)
        yield changed
