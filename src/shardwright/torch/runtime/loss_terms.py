"""A step on several batches that each have a loss of their own, as under gradient accumulation with DDP.

They share one schedule. A row that moves to another replica still counts in its own batch's loss.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, NamedTuple

import torch

from shardwright.core.errors import InputError
from shardwright.torch.batch import Batch
from shardwright.torch.internals import tree_map
from shardwright.torch.runtime.microbatches import CutBatch, Microbatch, Microbatcher, Term, on_host
from shardwright.torch.runtime.outputs import Made, own_outputs
from shardwright.torch.runtime.rank_coordination import Ranks

Parcel = list[tuple[Term, Mapping[str, Any], list[int]]]  # whole batches, each with the rows to run


class Terms(NamedTuple):
    """A replica's batches. The step's loss is `weight` times the sum of all the replicas' losses."""

    batches: Mapping[Term, Mapping[str, Any]]
    weight: float


@dataclass(frozen=True)
class CutTerms:
    """It stands in for a `CutBatch` that shares no count with other replicas. Its rows are those of all the terms."""

    terms: dict[Term, CutBatch]
    weight: float
    may_move: bool = True
    labels: Sequence[float] = ()
    needs_all_rows = False

    @property
    def whole(self) -> Microbatch:
        return next(iter(self.terms.values())).whole

    @property
    def all_microbatches(self) -> list[Microbatch]:
        return [microbatch for cut in self.terms.values() for microbatch in cut.microbatches]

    @property
    def row_times_s(self) -> tuple[float, ...]:
        times_s = [cut.row_times_s for cut in self.terms.values()]
        return sum(times_s, ()) if self.may_move and all(times_s) else ()

    def as_one_term(self) -> "CutTerms":
        return self

    def pools(self) -> tuple[()]:
        return ()

    def weighed(self, *_: object) -> list[Microbatch]:
        return [
            replace(each, weight=each.weight * self.weight, term=term)
            for term, cut in self.terms.items()
            for each in cut.weighed(cut.whole.batch.rows, 0)
        ]

    def parcel(self, moved: Collection[int]) -> Parcel:
        own = self._by_term(moved)
        return [
            (term, tree_map(on_host, cut.whole.batch.keywords()), own[term])
            for term, cut in self.terms.items()
            if own[term]
        ]

    def after_moves(
        self, microbatcher: Microbatcher, gone: Collection[int], parcel: Parcel | None, *_: object
    ) -> "CutTerms":
        terms, own = {}, self._by_term(gone)
        for term, cut in self.terms.items():
            if rows := [row for row in range(cut.whole.batch.rows) if row not in own[term]]:
                terms[term] = microbatcher.cut_by_work(cut.whole, rows) if own[term] else cut
        for term, keywords, rows in parcel or ():
            whole = microbatcher.as_whole(Batch.of(keywords).to(self.whole.batch.tensors[0].device))
            terms[term] = microbatcher.cut_by_work(whole.with_packing(), rows)
        return replace(self, terms=terms, may_move=False)

    def _by_term(self, rows: Collection[int]) -> dict[Term, list[int]]:
        counts = [cut.whole.batch.rows for cut in self.terms.values()]
        return {
            term: [row for row in range(count) if start + row in rows]
            for term, start, count in zip(self.terms, accumulate(counts, initial=0), counts, strict=False)
        }


class _Piece(NamedTuple):
    """What one microbatch has made of an output."""

    term: Term
    name: str
    rows: Sequence[int]
    tensor: torch.Tensor


def joined_by_term(ranks: Ranks, microbatches: Sequence[Microbatch], made: Made) -> dict[Term, dict[str, torch.Tensor]]:
    """The outputs for this rank's own terms, whichever ranks have run their rows."""
    pieces: dict[int, list[_Piece]] = defaultdict(list)
    for microbatch, name, tensor in own_outputs(ranks, microbatches, made):
        term = microbatch.term
        assert term is not None
        if term.rank % len(ranks.stage_ranks) == ranks.stage_ranks.index(ranks.rank):
            pieces[term.rank].append(_Piece(term, name, microbatch.rows, tensor.detach()))
    own = pieces.pop(ranks.rank, [])
    for source, targets in enumerate(ranks.share(sorted(pieces))):
        for target in targets:
            if ranks.rank == source:
                ranks.send(tree_map(on_host, pieces[target]), target)
            elif ranks.rank == target:
                own += ranks.receive(source)
    by_output: dict[Term, dict[str, list[_Piece]]] = defaultdict(lambda: defaultdict(list))
    for piece in own:
        by_output[piece.term][piece.name].append(piece)
    return {term: {name: _joined(its) for name, its in named.items()} for term, named in by_output.items()}


def _joined(pieces: Sequence[_Piece]) -> torch.Tensor:
    """A number is the sum of its pieces. Anything else has a stretch of its first dimension for each row."""
    tensors = [piece.tensor.to(pieces[0].tensor.device) for piece in pieces]
    rows = [row for piece in pieces for row in piece.rows]
    if not tensors[0].ndim:
        return torch.stack(tensors).sum(dtype=tensors[0].dtype)
    if len(pieces) == 1 and rows == sorted(rows):
        return tensors[0]
    if len({(len(each) / len(piece.rows), each.shape[1:]) for each, piece in zip(tensors, pieces, strict=True)}) > 1:
        raise InputError("An output of the model has no row for each example, so microbatches cannot be joined.")
    order = sorted(range(len(rows)), key=rows.__getitem__)
    return torch.cat(tensors).unflatten(0, (len(rows), -1))[order].flatten(0, 1)
