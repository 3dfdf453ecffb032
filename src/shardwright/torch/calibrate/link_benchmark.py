"""Measures links by sending tensors there and back, with the calls and the backend that the runtime uses."""

from collections.abc import Sequence
from statistics import median

import torch
import torch.distributed as dist

from shardwright.core.cluster import Link
from shardwright.cost.calibration import link_of
from shardwright.torch.calibrate.device_benchmark import time_s
from shardwright.torch.runtime.rank_coordination import Ranks

LARGEST_BYTES = {"gloo": 2**24, "nccl": 2**28}
LONG_TRIP_S = 0.03  # a slow link gets smaller messages
ROUNDS = 5
Pairs = Sequence[tuple[int, int]]


def pairs_within(nodes: Sequence[Sequence[int]]) -> list[Pairs]:
    """Pairs each rank with both of its neighbours in the node, in two turns."""
    return [[pair for node in nodes for pair in zip(node[at::2], node[at + 1 :: 2], strict=False)] for at in (0, 1)]


def pairs_between(nodes: Sequence[Sequence[int]]) -> list[Pairs]:
    """All of a node's ranks send at once, because the cluster's figure is one device's share of the way out."""
    neighbours = (zip(nodes[at::2], nodes[at + 1 :: 2], strict=False) for at in (0, 1))
    return [[pair for one, other in turn for pair in zip(one, other, strict=False)] for turn in neighbours]


def measure_link(turns: Sequence[Pairs], ranks: Ranks) -> Link | None:
    """Returns the slowest pair's link, which limits a ring or a pipeline. Every rank must call this."""
    links = [_measure_turn(pairs, ranks) for pairs in turns if pairs]
    if not links:
        return None
    return Link(min(link.bytes_per_s for link in links), max(link.latency_s for link in links))


def _measure_turn(pairs: Pairs, ranks: Ranks) -> Link:
    small_s, size_bytes = _one_way_s(pairs, 4, 20, ranks), 2**20
    while (large_s := _one_way_s(pairs, size_bytes, 2, ranks)) < LONG_TRIP_S:
        if size_bytes >= LARGEST_BYTES[ranks.backend]:
            break
        size_bytes *= 4
    return link_of(small_s, large_s, size_bytes)


def _one_way_s(pairs: Pairs, size_bytes: int, trips: int, ranks: Ranks) -> float:
    """A message's time. It is the same on every rank, so that all choose the same next size."""
    calls = [(call, other) for one, other in pairs if one == ranks.rank for call in (dist.isend, dist.irecv)]
    calls += [(call, one) for one, other in pairs if other == ranks.rank for call in (dist.irecv, dist.isend)]
    message = torch.zeros(size_bytes, dtype=torch.uint8, device=ranks.wire)

    def trip() -> None:
        for call, peer in calls:
            for request in ranks.post(call, [message], peer):
                request.wait()

    trip()  # connects
    times_s = []
    for _ in range(ROUNDS):
        ranks.gather([0])
        times_s.append(time_s(trip, trips, ranks.wire) / 2)
    return float(ranks.gather([median(times_s)]).max())
