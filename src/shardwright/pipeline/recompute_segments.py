"""Activation checkpointing. A stage runs as segments, and a recomputed one keeps only its inputs."""

from bisect import bisect_right
from collections.abc import Collection, Sequence
from itertools import groupby
from typing import NamedTuple

from shardwright.core.graph import Graph
from shardwright.pipeline.stage_contents import operands, with_rematerialized

Runs = tuple[int, ...]
"""The number of blocks in each recomputed segment, from the start of a stage. The rest is one plain segment."""


class Segment(NamedTuple):
    ops: tuple[int, ...]  # with the rematerialized ones that it needs
    received: frozenset[int]
    results: frozenset[int]  # what later segments or other stages need
    recomputed: bool


def stage_blocks(graph: Graph, ops: Sequence[int], bounds: Sequence[int]) -> list[list[int]]:
    own = (index for index in ops if not graph.ops[index].rematerialized)
    return [list(block) for _, block in groupby(own, lambda index: bisect_right(bounds, index))]


def split_stage(
    graph: Graph, blocks: Sequence[Sequence[int]], results: Collection[int], runs: Runs, by_block: bool = False
) -> list[Segment]:
    """The runs may come from another capture of the model, with more or fewer blocks.

    With `by_block`, each block after the runs is a segment of its own, as FSDP needs.
    """
    groups, start = [], 0
    for position, length in enumerate((*runs, *([1] * len(blocks) if by_block else [len(blocks)]))):
        if own := [index for block in blocks[start : start + length] for index in block]:
            groups.append((own, position < len(runs)))
        start += length
    segments: list[Segment] = []
    wanted = set(results)
    for own, recomputed in reversed(groups):
        ops = with_rematerialized(graph, own)
        received = frozenset(operands(graph, ops))
        segments.append(Segment(ops, received, frozenset(wanted.intersection(own)), recomputed))
        wanted |= received
    return segments[::-1]


def longer_runs(blocks: int) -> list[Runs]:
    """Runs over that many blocks which keep fewer inputs than block by block, but hold more while replaying."""
    lengths = sorted({-(-blocks // parts) for parts in (1, 2, 4, 8, 16)} - {0, 1})
    return [tuple(min(length, blocks - start) for start in range(0, blocks, length)) for length in lengths]
