"""Where a graph can be cut. A cut is the index of the first op after it."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate, pairwise

from shardwright.core.graph import Call, Graph
from shardwright.pipeline.partition import Assignment


def possible_cuts(graph: Graph) -> list[int]:
    """Wherever a call begins, at any depth, unless something that cannot be sent would cross."""
    barriers = [0] * (len(graph.ops) + 1)  # +1 where a span that must stay whole opens, -1 after it
    first_use: dict[str, int] = {}
    for index, op in enumerate(graph.ops):
        unsendable = [i for i in op.inputs if not (graph.ops[i].sendable or graph.ops[i].recomputable)]
        for start in (*unsendable, *(first_use.setdefault(name, index) for name in op.updates)):
            barriers[start + 1] += 1
            barriers[index + 1] -= 1
    blocked = list(accumulate(barriers))
    first = next((index for index, op in enumerate(graph.ops) if not op.recomputable), 0)
    return sorted({start for start, _ in _spans(graph).values() if start > first and not blocked[start]})


def block_cuts(graph: Graph, stages: int) -> list[int]:
    """The cuts between whole blocks: the outermost numbered modules, or smaller ones if those are too few."""
    spans, possible = _spans(graph), set(possible_cuts(graph))
    depth = {call: level for op in graph.ops for level, call in enumerate(op.calls)}
    openings = sorted((start, depth[call]) for call, (start, _) in spans.items() if start in possible)
    weighty = [op.calls for op in graph.ops if op.parameters and op.calls]
    numbered = [[call for call in calls if call.path.rpartition(".")[2].isdigit()] for calls in weighty]
    levels = [
        {calls[min(level, len(calls) - 1)] for calls in numbered if calls}
        for level in range(max(map(len, numbered), default=0))
    ]
    cuts: list[int] = []
    for blocks in (*levels, {calls[-1] for calls in weighty}):
        cuts = []
        for (_, end), (start, _) in pairwise(sorted(spans[block] for block in blocks)):
            # What stands between two blocks, such as a decoder's embedding, goes with its own part of the model.
            between = [(level, -at) for at, level in openings if end < at <= start]
            cuts += [-min(between)[1]] if between else []
        if len(cuts) + 1 >= stages:
            break
    return cuts


def assign_contiguous(graph: Graph, cuts: Sequence[int]) -> Assignment:
    return tuple(None if op.recomputable else bisect_right(cuts, index) for index, op in enumerate(graph.ops))


def _spans(graph: Graph) -> dict[Call, tuple[int, int]]:
    """The first and the last op of each call, recomputable ones aside."""
    spans: dict[Call, tuple[int, int]] = {}
    for index, op in enumerate(graph.ops):
        if not op.recomputable:
            for call in op.calls:
                spans[call] = (spans.get(call, (index,))[0], index)
    return spans
