"""How a tensor lies along one axis of a mesh, and the collective that takes it from one placement to another."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from shardwright.core.errors import InputError

CollectiveKind = Literal["all-reduce", "all-gather", "reduce-scatter", "all-to-all", "permute", "broadcast"]


@dataclass(frozen=True)
class Replicate:
    """Every rank has the whole tensor."""


@dataclass(frozen=True)
class Partial:
    """The tensor is the sum of what the ranks have."""


@dataclass(frozen=True)
class Shard:
    """The `segments` repeat until they fill `dim`, and each rank has its part of each.

    A plain shard has one segment of the dimension's size. Fused q, k and v have three, or one of a third of that size.
    """

    dim: int
    segments: tuple[int, ...]

    def __post_init__(self) -> None:
        if self.dim < 0 or min(self.segments, default=0) < 1:
            raise InputError("A split needs a dimension from 0 up, and segments of 1 or more.")

    def is_plain(self, shape: Sequence[int]) -> bool:
        return self.segments == (shape[self.dim],)

    def spans(self, size: int, rank: int, ranks: int) -> list[range]:
        """What one rank has of a dimension of that size. As in `torch.chunk`, the last parts may be shorter."""
        spans, start = [], 0
        for segment in self.segments * (size // sum(self.segments)):
            each = -(-segment // ranks)
            spans.append(range(start + min(rank * each, segment), start + min((rank + 1) * each, segment)))
            start += segment
        return spans

    def local_shape(self, shape: Sequence[int], rank: int, ranks: int) -> tuple[int, ...]:
        size = sum(map(len, self.spans(shape[self.dim], rank, ranks)))
        return (*shape[: self.dim], size, *shape[self.dim + 1 :])


Placement = Replicate | Shard | Partial
REPLICATE, PARTIAL = Replicate(), Partial()


def collective_between(source: Placement, target: Placement) -> CollectiveKind | None:
    """`None` if each rank already has all that it needs."""
    if source in (target, REPLICATE):
        return None
    if source == PARTIAL:
        return "all-reduce" if target == REPLICATE else "reduce-scatter"
    if isinstance(source, Shard) and isinstance(target, Shard) and source.dim != target.dim:
        return "all-to-all"
    return "all-gather"


def gradient_placement(placement: Placement) -> Placement:
    """Where a tensor's gradient lies. Each term of a sum has the sum's whole gradient."""
    return REPLICATE if placement == PARTIAL else placement


class Redistribution(NamedTuple):
    """A tensor's move to another placement in the forward pass, and its gradient's move back in the backward pass."""

    source: Placement
    target: Placement
    partial_gradient: bool = False  # each rank uses the result on its own shards, and finds one term of the gradient

    @property
    def backward(self) -> "Redistribution":
        arriving = PARTIAL if self.partial_gradient else gradient_placement(self.target)
        return Redistribution(arriving, gradient_placement(self.source))

    @property
    def collective(self) -> CollectiveKind | None:
        return collective_between(self.source, self.target)
