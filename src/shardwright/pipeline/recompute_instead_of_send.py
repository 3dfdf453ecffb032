"""Values that are cheaper to make again than to send, although they come from parameters.

A position bias is the usual one: a small table, spread over every pair of tokens, and used by every block. Each device
gets a copy of the table, and the copies' gradients are summed like those of any tie.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace

from shardwright.core.cluster import Cluster
from shardwright.core.graph import Graph
from shardwright.cost.time import transfer_s, work_s
from shardwright.pipeline.cuts import block_cuts
from shardwright.pipeline.stage_contents import with_rematerialized


def choose_copies(graph: Graph, cluster: Cluster) -> tuple[str, ...]:
    """The parameters behind each value that several blocks use, if they are smaller than it and it is cheap to make."""
    if cluster.size == 1:
        return ()
    cuts = block_cuts(graph, 2)
    blocks: dict[int, set[int]] = defaultdict(set)
    for index, op in enumerate(graph.ops):
        for operand in op.inputs:
            blocks[operand].add(bisect_right(cuts, index))
    largest = max(op.result_bytes for op in graph.ops)
    behind: list[frozenset[str] | None] = []  # None where a value cannot be made again, or its parameters are too large

    def size_bytes(names: Collection[str]) -> int:
        return sum(graph.parameters[name].size_bytes for name in names)

    chosen: set[str] = set()
    for index, op in enumerate(graph.ops):
        known = [names for operand in op.inputs if (names := behind[operand]) is not None]
        names = frozenset(op.parameters).union(*known) if op.repeatable and len(known) == len(op.inputs) else None
        behind.append(names if names is not None and size_bytes(names) < largest else None)
        if names and len(blocks[index]) > 1 and 2 * size_bytes(names) < op.result_bytes and not names <= chosen:
            copying = with_copies(graph, names)
            ops = (graph.ops[i] for i in with_rematerialized(copying, [index]))
            making_s = sum(work_s(work, cluster.device(0)) for op in ops if op.differentiable for work in op.passes)
            if making_s < 2 * transfer_s(op.result_bytes, 1, cluster.link(0, cluster.size - 1)):
                chosen |= names
    return tuple(name for name in graph.parameters if name in chosen)


def with_copies(graph: Graph, names: Collection[str]) -> Graph:
    """Marks as rematerialized what needs only these parameters and the batch."""
    if not names:
        return graph
    ops = list(graph.ops)
    for index, op in enumerate(ops):
        at_hand = all(name in names for name in op.parameters) and all(ops[i].rematerialized for i in op.inputs)
        if at_hand and op.repeatable and not op.rematerialized and index != graph.loss:
            ops[index] = replace(op, rematerialized=True)
    return replace(graph, ops=tuple(ops), copied=tuple(names))
