"""A batch of keyword arguments, and how its rows are cut."""

import zlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from shardwright.core.errors import InputError
from shardwright.torch.internals import TreeSpec, tree_flatten, tree_leaves, tree_unflatten
from shardwright.torch.model_state import SCALARS, checksum


def has_examples(keywords: Mapping[str, Any]) -> bool:
    """A replica's share of a batch may have none."""
    return any(torch.is_tensor(leaf) and leaf.ndim and leaf.numel() for leaf in tree_leaves(dict(keywords)))


@dataclass(frozen=True)
class Batch:
    """Keyword arguments, as their tensors and everything else. The examples lie along the first dimension."""

    tensors: tuple[torch.Tensor, ...]
    rows: int
    layout: tuple[TreeSpec, tuple[Any, ...]]  # the other leaves, with `...` in place of each tensor

    @staticmethod
    def of(keywords: Mapping[str, Any]) -> "Batch":
        leaves, tree = tree_flatten(dict(keywords))
        for leaf in leaves:
            if not isinstance(leaf, (torch.Tensor, *SCALARS)):
                raise InputError(
                    f"The batch holds a {type(leaf).__name__}. Pass tensors, numbers and strings, "
                    "or lists and dicts of them."
                )
            if isinstance(leaf, torch.Tensor) and leaf.layout != torch.strided:
                raise InputError(
                    f"The batch holds a {leaf.layout} tensor, which cannot be cut into rows. Pass its indices and "
                    "values, and put them together in the loss."
                )
        tensors = tuple(leaf for leaf in leaves if isinstance(leaf, torch.Tensor))
        lengths = Counter(len(tensor) for tensor in tensors if tensor.ndim)
        rows = max(lengths, key=lambda length: (lengths[length], length > 1), default=0)
        if not rows:
            raise InputError("The batch is empty: it needs a tensor with the examples along its first dimension.")
        return Batch(tensors, rows, (tree, tuple(... if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves)))

    @property
    def may_be_batched(self) -> list[bool]:
        return [tensor.ndim > 0 and len(tensor) == self.rows for tensor in self.tensors]

    def digest(self, values: int | None = None) -> int:
        """Of the layout, the shapes, and all of each tensor's values or about so many."""
        sums = [(t.shape, checksum(t.flatten()[:: t.numel() // values | 1] if values else t)) for t in self.tensors]
        return zlib.crc32(repr((self.layout, sums)).encode())

    def keywords(self, tensors: Sequence[torch.Tensor] | None = None) -> dict[str, Any]:
        tree, leaves = self.layout
        remaining = iter(self.tensors if tensors is None else tensors)
        return tree_unflatten([next(remaining) if leaf is ... else leaf for leaf in leaves], tree)

    def to(self, device: torch.device) -> "Batch":
        return replace(self, tensors=tuple(tensor.to(device).contiguous() for tensor in self.tensors))

    def split(self, rows: int, batched: Sequence[bool]) -> list["Batch"]:
        return [self.picked(range(self.rows)[start : start + rows], batched) for start in range(0, self.rows, rows)]

    def resized(self, rows: int, batched: Sequence[bool]) -> "Batch":
        """The first `rows` examples, repeated if there are too few."""
        return self.picked([row % self.rows for row in range(rows)], batched)

    def picked(self, rows: Sequence[int], batched: Sequence[bool]) -> "Batch":
        """Consecutive rows are not copied."""
        run = slice(rows[0], rows[0] + len(rows))
        index = run if list(rows) == list(range(self.rows)[run]) else list(rows)
        tensors = tuple(tensor[index] if b else tensor for tensor, b in zip(self.tensors, batched, strict=True))
        return replace(self, tensors=tensors, rows=len(rows))
