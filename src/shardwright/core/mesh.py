"""The device mesh: named axes, and the ranks along them. All arithmetic on ranks is here."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import product
from math import prod
from typing import NamedTuple, TypeVar

T = TypeVar("T")
Group = tuple[int, ...]  # ranks, in ascending order


class LayerAxes(NamedTuple):
    """The degrees that change what a rank computes within a layer. `ep` folds over `dp`, `cp` and `tp`."""

    tp: int = 1
    cp: int = 1
    ep: int = 1


class Mesh(Mapping[str, int]):
    """The size of each axis. Ranks are adjacent along the last one. An axis that the mesh lacks has size 1.

    A plan's axes are `pp`, `dp`, `cp` and `tp`, in that order, so the ranks that exchange the most are the closest.
    """

    def __init__(self, sizes: Mapping[str, int] = {}, /, **named_sizes: int) -> None:
        self._sizes = {**sizes, **named_sizes}
        self.size, self._hash = prod(self._sizes.values()), hash(frozenset(self._sizes.items()))
        self.pp, self.dp, self.cp, self.tp = map(self.degree, ("pp", "dp", "cp", "tp"))
        self.replicas = self.dp * self.cp  # of the model state. Ranks along `cp` share a batch, and sum gradients too

    def __getitem__(self, axis: str) -> int:
        return self._sizes[axis]

    def __iter__(self) -> Iterator[str]:
        return iter(self._sizes)

    def __len__(self) -> int:
        return len(self._sizes)

    def __hash__(self) -> int:
        return self._hash

    def __repr__(self) -> str:
        return repr(self._sizes)

    def degree(self, *axes: str) -> int:
        """The number of ranks along these axes together."""
        return prod(self._sizes.get(axis, 1) for axis in axes)

    def stride(self, axis: str) -> int:
        """How far apart the ranks of neighbours along the axis are."""
        axes = list(self._sizes)
        return self.degree(*axes[axes.index(axis) + 1 :]) if axis in axes else 1

    def coordinate(self, rank: int, axis: str) -> int:
        return rank // self.stride(axis) % self.degree(axis)

    def moved(self, rank: int, **coordinates: int) -> int:
        """The rank that has these coordinates, and those of `rank` along the other axes."""
        return rank + sum((at - self.coordinate(rank, axis)) * self.stride(axis) for axis, at in coordinates.items())

    def group(self, rank: int, *axes: str, **coordinates: Iterable[int]) -> Group:
        """The ranks that differ from `rank` anywhere along `axes`, and that lie at any of the given coordinates."""
        spans = {axis: range(self.degree(axis)) for axis in axes} | coordinates
        offsets = ([self.moved(rank, **{axis: at}) - rank for at in span] for axis, span in spans.items())
        return tuple(sorted(rank + sum(each) for each in product(*offsets)))

    def along(self, axis: str, by_rank: Sequence[T]) -> list[T]:
        """The items of the ranks that come first on every other axis."""
        return [by_rank[rank] for rank in self.group(0, axis)]

    def groups(self, *axes: str, **coordinates: Iterable[int]) -> list[Group]:
        """Every distinct `group` with those arguments, in one order on all ranks."""
        others = (axis for axis in self if axis not in axes and axis not in coordinates)
        return [self.group(first, *axes, **coordinates) for first in self.group(0, *others)]
