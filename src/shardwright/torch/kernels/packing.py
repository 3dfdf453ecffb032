"""Moves the entries that can reach the loss out of a padded tensor, and back into one."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Protocol

import torch
from torch import Tensor


class Selected(Protocol):
    """Some tokens of a batch, or some pairs of a query and a key."""

    @property
    def indices(self) -> Tensor:
        """Their places among all, counted row by row."""


@dataclass(frozen=True)
class Selection:
    indices: Tensor  # ascending, unless they are keys that a rank has fetched
    among: int


def pack(tensor: Tensor, selected: Selected, axes: Sequence[Sequence[int]], shape: Sequence[int]) -> Tensor:
    """The selected entries, as a tensor of that `shape`. Its last axis has all of them, and the others have size 1.

    Each of the `axes` is a dimension, a stride within it, and a size. The tensor may be broadcast along any of them.
    """
    tensor, places = _with_axes_apart(tensor[(None,) * (len(shape) - tensor.ndim)], axes)
    front, indices = tuple(range(len(axes))), selected.indices
    tensor, sizes = tensor.movedim(places, front), [size for _, _, size in axes]
    if list(tensor.shape[: len(axes)]) != sizes:
        own = [at for at in front if tensor.shape[at] > 1]
        terms = (indices // prod(sizes[at + 1 :]) % sizes[at] * prod(tensor.shape[at + 1 : len(axes)]) for at in own)
        indices = sum(terms, torch.zeros_like(indices))
    entries = tensor.flatten(0, len(axes) - 1).index_select(0, indices)
    return entries[(None,) * (len(axes) - 1)].movedim(front, places).reshape(shape)


def narrow_packed(
    tensor: Tensor, packed: Selection, wanted: Selection, dim: int, stride: int, shape: Sequence[int]
) -> Tensor:
    """A packed tensor without the tokens that are not `wanted`."""
    within = Selection(torch.searchsorted(packed.indices, wanted.indices), len(packed.indices))
    return pack(tensor, within, [(dim, stride, within.among)], shape)


def unpack(tensor: Tensor, selection: Selection, shape: Sequence[int]) -> Tensor:
    """With zeros for the other tokens. The tokens lie along the first dimensions."""
    entries = tensor.reshape(len(selection.indices), -1)
    return entries.new_zeros(selection.among, entries.shape[1]).index_copy_(0, selection.indices, entries).view(shape)


def _with_axes_apart(tensor: Tensor, axes: Sequence[Sequence[int]]) -> tuple[Tensor, tuple[int, ...]]:
    """A view in which each axis is a dimension of its own, and those dimensions."""
    shape, places = [], {}
    for dim, remaining in enumerate(tensor.shape):
        for at in sorted((at for at, axis in enumerate(axes) if axis[0] == dim), key=lambda at: -axes[at][1]):
            stride, size = axes[at][1:] if tensor.shape[dim] > 1 else (1, 1)
            shape += [remaining // (stride * size), size]
            places[at], remaining = len(shape) - 1, stride
        shape.append(remaining)
    return tensor.reshape(shape), tuple(places[at] for at in range(len(axes)))
