"""Where a graph can be cut. A cut is the index of the first op after it."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import accumulate, pairwise

from shardwright.core.graph import Call, Graph
from shardwright.pipeline.stage_contents import Assignment


def possible_cuts(graph: Graph) -> list[int]:
    """Wherever a call begins, at any depth, unless something that cannot be sent would cross."""
    return _possible(graph, _spans(graph))


def _possible(graph: Graph, spans: dict[Call, tuple[int, int]]) -> list[int]:
    barriers = [0] * (len(graph.ops) + 1)  # +1 where a span that must stay whole opens, -1 after it
    first_use: dict[str, int] = {}
    for index, op in enumerate(graph.ops):
        unsendable = [i for i in op.inputs if not (graph.ops[i].sendable or graph.ops[i].rematerialized)]
        for start in (*unsendable, *(first_use.setdefault(name, index) for name in op.updates)):
            barriers[start + 1] += 1
            barriers[index + 1] -= 1
    blocked = list(accumulate(barriers))
    first = next((index for index, op in enumerate(graph.ops) if not op.rematerialized), 0)
    return sorted({start for start, _ in spans.values() if start > first and not blocked[start]})


def block_cuts(graph: Graph, stages: int) -> list[int]:
    """The cuts between whole blocks: the outermost numbered modules, or smaller ones if those are too few."""
    return _blocks(graph, stages)[0]


def block_bounds(graph: Graph) -> list[int]:
    """The cuts between blocks, and those that set apart what comes before and after them: an embedding, a head."""
    cuts, ends = _blocks(graph, 2)
    return sorted({*cuts, *ends})


def _blocks(graph: Graph, stages: int) -> tuple[list[int], list[int]]:
    spans = _spans(graph)
    possible = _possible(graph, spans)
    depth = {call: level for calls in {op.calls for op in graph.ops} for level, call in enumerate(calls)}
    allowed = set(possible)
    openings = sorted((start, depth[call]) for call, (start, _) in spans.items() if start in allowed)
    with_parameters = {op.calls for op in graph.ops if op.parameters and op.calls and not op.rematerialized}
    numbered = [[call for call in calls if call.path.rpartition(".")[2].isdigit()] for calls in with_parameters]
    levels = [
        {calls[min(level, len(calls) - 1)] for calls in numbered if calls}
        for level in range(max(map(len, numbered), default=0))
    ]
    for blocks in (*levels, {calls[-1] for calls in with_parameters}):
        cuts, extents = [], sorted(spans[block] for block in blocks)
        for (_, end), (start, _) in pairwise(extents):
            # What stands between two blocks, such as a decoder's embedding, goes with its own part of the model.
            between = openings[bisect_left(openings, (end + 1, 0)) : bisect_left(openings, (start + 1, 0))]
            cuts += [-min((level, -at) for at, level in between)[1]] if between else []
        if len(cuts) + 1 >= stages:
            break
    if not extents:
        return [], []
    first, after = bisect_right(possible, extents[0][0]), bisect_right(possible, max(end for _, end in extents))
    return cuts, possible[max(first - 1, 0) : first] + possible[after : after + 1]


def assign_contiguous(graph: Graph, cuts: Sequence[int]) -> Assignment:
    return tuple(None if op.rematerialized else bisect_right(cuts, index) for index, op in enumerate(graph.ops))


def _spans(graph: Graph) -> dict[Call, tuple[int, int]]:
    """The first and the last op of each call, rematerialized ones aside."""
    spans: dict[Call, tuple[int, int]] = {}
    for index, op in enumerate(graph.ops):
        if not op.rematerialized:
            for call in op.calls:
                spans[call] = (spans.get(call, (index,))[0], index)
    return spans
