"""The collectives that a change of placements takes, and their price. Torch and JAX predictions both use these."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple, TypeVar

from shardwright.core.check_findings import Traffic
from shardwright.core.placement import REPLICATE, CollectiveKind, Placement, Shard, collective_between
from shardwright.cost.time import ring_bytes

Axis = TypeVar("Axis")  # a mesh axis, or for XLA a factor of one

# Those that shrink a device's tensor come first and those that grow it last, which sends the fewest bytes.
_ORDER: tuple[CollectiveKind, ...] = ("reduce-scatter", "all-reduce", "all-to-all", "all-gather")


class Collective(NamedTuple):
    kind: CollectiveKind
    size_bytes: int  # of the unsharded tensor that these ranks have together
    ranks: int
    repeats: int = 1


def redistribute(
    source: Mapping[Axis, Placement], target: Mapping[Axis, Placement], degree: Callable[..., int], size_bytes: int
) -> list[Collective]:
    """The collectives between two placements of a tensor. Mesh axes that need the same kind share one.

    The tensor is replicated along any axis that is absent, and `degree(*axes)` is the number of ranks along some.
    """
    current, collectives = dict(source), []
    for kind in _ORDER:
        axes = [axis for axis in source if collective_between(source[axis], target.get(axis, REPLICATE)) == kind]
        if degree(*axes) > 1:
            shards = degree(*(axis for axis in source if axis not in axes and isinstance(current[axis], Shard)))
            collectives.append(Collective(kind, size_bytes // shards, degree(*axes)))
        current |= {axis: target.get(axis, REPLICATE) for axis in axes}
    return collectives


def total_traffic(collectives: Iterable[Collective]) -> Traffic:
    counts: Counter[str] = Counter()
    sent_bytes = 0.0
    for kind, size_bytes, ranks, repeats in collectives:
        counts[kind] += repeats
        sent_bytes += repeats * ring_bytes(kind, size_bytes, ranks)
    return Traffic(dict(sorted(counts.items())), round(sent_bytes))
