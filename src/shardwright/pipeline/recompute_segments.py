"""Activation checkpointing. A stage runs as segments, each plain, selective, or recomputed whole from its inputs."""

from bisect import bisect_right
from collections.abc import Collection, Iterable, Sequence
from itertools import chain, groupby
from typing import NamedTuple

from shardwright.core.graph import Graph
from shardwright.core.plan import SelectiveRun, Stage
from shardwright.pipeline.recomputable_ops import RecomputableOps, Selection

Runs = tuple[int, ...]
"""The number of blocks in each segment that is recomputed whole, from the start of a stage."""


class Checkpointing(NamedTuple):
    """What a stage recomputes. It is false if that is nothing."""

    runs: Runs = ()
    selective: tuple[SelectiveRun, ...] = ()  # the blocks in `runs` are recomputed whole whatever this says

    @staticmethod
    def of(stage: Stage) -> "Checkpointing":
        return Checkpointing(stage.recompute, stage.selective)

    @staticmethod
    def by_block(runs: Runs, names: Sequence[tuple[str, ...]]) -> "Checkpointing":
        """From the ops that each of the stage's blocks runs again, unless it is in the runs."""
        first, selective = sum(runs), []
        for ops, blocks in groupby(names[first:]):
            count = len(list(blocks))
            selective += [SelectiveRun(first, count, ops)] if ops else []
            first += count
        return Checkpointing(runs, tuple(selective))

    def names_at(self, block: int) -> tuple[str, ...]:
        return next((run.ops for run in self.selective if 0 <= block - run.first < run.blocks), ())

    def __bool__(self) -> bool:
        return bool(self.runs or self.selective)


class Segment(NamedTuple):
    ops: tuple[int, ...]  # with the rematerialized ones that it needs
    received: frozenset[int]
    results: frozenset[int]  # what later segments or other stages need
    recomputed: bool  # its backward pass runs some or all of its ops again
    selection: Selection | None = None  # which, if not all

    @property
    def recomputed_whole(self) -> bool:
        return self.recomputed and self.selection is None


def stage_blocks(graph: Graph, ops: Sequence[int], bounds: Sequence[int]) -> list[list[int]]:
    own = (index for index in ops if not graph.ops[index].rematerialized)
    return [list(block) for _, block in groupby(own, lambda index: bisect_right(bounds, index))]


def split_stage(
    recomputable: RecomputableOps,
    blocks: Sequence[Sequence[int]],
    results: Collection[int],
    checkpointing: Checkpointing,
    by_block: bool = False,
) -> list[Segment]:
    """The checkpointing may come from another capture of the model, with more or fewer blocks.

    A selective block is a segment of its own. With `by_block` so is a plain one, as FSDP needs.
    """
    segments, wanted = [], set(results)
    for start, stop, whole in reversed(list(_spans(len(blocks), checkpointing, by_block))):
        own = tuple(chain.from_iterable(blocks[start:stop]))
        ops, received = recomputable.with_operands(own)
        whole = whole and recomputable.unreplayable.isdisjoint(own)
        segment = Segment(ops, received, frozenset(wanted.intersection(own)), whole)
        if not whole and (names := checkpointing.names_at(start)):
            selection = recomputable.select(recomputable.block_of(own[0]), names, ops)
            segment = segment._replace(recomputed=True, selection=selection) if any(selection) else segment
        segments.append(segment)
        wanted |= segment.received
    return segments[::-1]


def _spans(blocks: int, checkpointing: Checkpointing, by_block: bool) -> Iterable[tuple[int, int, bool]]:
    """Each segment's first block, the one after its last, and whether it is recomputed whole."""
    start = 0
    for length in checkpointing.runs:
        if start < blocks:
            yield start, start + length, True
        start += length
    for alone, group in groupby(range(start, blocks), lambda block: by_block or bool(checkpointing.names_at(block))):
        own = list(group)
        yield from ((block, block + 1, False) for block in own) if alone else [(own[0], own[-1] + 1, False)]


def longer_runs(blocks: int) -> list[Runs]:
    """Runs over that many blocks which keep fewer inputs than block by block, but hold more while replaying."""
    lengths = sorted({-(-blocks // parts) for parts in (1, 2, 4, 8, 16)} - {0, 1})
    return [tuple(min(length, blocks - start) for start in range(0, blocks, length)) for length in lengths]
