"""Deals out a microbatch's packed tokens among the ranks of a context-parallel group.

Every rank has the whole batch, so each works out what all the others hold and need without a message.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from sympy import Symbol

from shardwright.torch.collectives import AxisGroup
from shardwright.torch.kernels.packing import Selection
from shardwright.torch.kernels.segments import Segments, Visibility, find_segments, joined
from shardwright.torch.kernels.token_exchange import Route

Places = np.ndarray  # of tokens among all, counted row by row


class GatheredAttention(NamedTuple):
    """Each rank keeps its queries, and fetches the keys that they see."""

    pairs: Symbol
    queries: Symbol
    keys: Symbol
    fetched: Symbol  # a rank's keys: those of each of its chunks of queries in turn


class OwnPart(NamedTuple):
    selected: dict[Symbol, Selection | Segments]
    counts: dict[Symbol, int]
    routes: dict[tuple[Symbol, Symbol], Route]


@dataclass(frozen=True, eq=False)
class TokenOwnership:
    group: AxisGroup
    own: Mapping[Symbol, Symbol]  # for each set of tokens, and of a gathered attention's pairs: a rank's part of it
    gathered: Sequence[GatheredAttention]
    routes: list[tuple[Symbol, Symbol]] = field(default_factory=list)  # a set that is dealt out, and what a rank needs

    @property
    def origins(self) -> dict[Symbol, Symbol]:
        """The whole set that each of a rank's sets is drawn from."""
        return {own: whole for whole, own in self.own.items()} | {each.fetched: each.keys for each in self.gathered}

    def find(
        self, live: Mapping[Symbol, np.ndarray], visible: Mapping[Symbol, Visibility], device: torch.device
    ) -> OwnPart:
        """`live` has a flag for each token of each set, and `visible` is by the symbol of the pairs."""
        part, ranks, rank = OwnPart({}, {}, {}), range(self.group.size), self.group.rank
        chunks = {symbol: self._chunks(symbol, np.flatnonzero(flags), visible) for symbol, flags in live.items()}
        places = {symbol: [np.flatnonzero(flags)] * len(ranks) for symbol, flags in live.items()}  # on each rank
        for symbol, flags in live.items():
            own = places[self.own[symbol]] = [np.concatenate(each) for each in chunks[symbol]]
            part.selected[self.own[symbol]] = Selection(torch.from_numpy(own[rank]).to(device), len(flags))
            part.counts[self.own[symbol]] = len(own[rank])
        for pairs, queries, keys, fetched in self.gathered:
            asking = [[_flags(chunk, len(live[queries])) for chunk in own] for own in chunks[queries]]
            seen = [[visible[pairs].keys_of(flags) & live[keys] for flags in own] for own in asking]
            places[fetched] = [np.concatenate([np.flatnonzero(flags) for flags in own]) for own in seen]
            ends = zip(asking[rank], seen[rank], strict=True)
            segments = part.selected[self.own[pairs]] = joined(
                [find_segments(visible[pairs], *e, device) for e in ends]
            )
            part.counts[self.own[pairs]] = int(segments.keys_per_query.sum())
            part.counts[fetched] = len(places[fetched][rank])
        for dealt, needed in self.routes:
            part.routes[dealt, needed] = _route(places[self.own[dealt]], places[needed], len(live[dealt]), rank, device)
        return part

    def _chunks(self, symbol: Symbol, tokens: Places, visible: Mapping[Symbol, Visibility]) -> list[list[Places]]:
        """Each rank's, in order. Later queries see more keys, so the costliest chunk goes with the cheapest."""
        ranks = self.group.size
        spans = [visible[each.pairs].spans(tokens) for each in self.gathered if each.queries == symbol]
        if not spans or len(tokens) < 2 * ranks:
            return [[chunk] for chunk in np.array_split(tokens, ranks)]
        chunks, keys = np.array_split(tokens, 2 * ranks), np.sum([stop - start for start, stop in spans], 0)
        by_cost = np.argsort([own.sum() for own in np.array_split(keys, 2 * ranks)], kind="stable")
        return [[chunks[at] for at in sorted((by_cost[rank], by_cost[-1 - rank]))] for rank in range(ranks)]


def _route(held: Sequence[Places], needed: Sequence[Places], among: int, rank: int, device: torch.device) -> Route:
    """Each rank holds its tokens in ascending order. One that a rank needs twice travels once."""
    sent = [np.flatnonzero(_flags(theirs, among)[held[rank]]) for theirs in needed]
    wanted = _flags(needed[rank], among)
    received = [theirs[wanted[theirs]] for theirs in held]
    arrivals, row_of = np.concatenate(received), np.empty(among, np.int64)
    row_of[arrivals] = np.arange(len(arrivals))

    def indices(rows: np.ndarray, count: int) -> torch.Tensor | None:
        return None if np.array_equal(rows, np.arange(count)) else torch.from_numpy(rows).to(device)

    counts = [len(each) for each in sent], [len(each) for each in received]
    return Route(indices(np.concatenate(sent), len(held[rank])), *counts, indices(row_of[needed[rank]], len(arrivals)))


def _flags(places: Places, among: int) -> np.ndarray:
    flags = np.zeros(among, bool)
    flags[places] = True
    return flags
