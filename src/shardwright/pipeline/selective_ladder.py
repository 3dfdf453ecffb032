"""Ranks what a block can recompute by the time that it takes for each byte that it frees.

At any price for a byte, the best set of ops to run again is a minimum cut, and the sets grow with the price. They are
the rungs of the block's ladder. It ends where recomputing the whole block is the better buy.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise
from math import inf
from typing import NamedTuple

from shardwright.core.cluster import Device
from shardwright.core.graph import Graph, Work
from shardwright.cost.time import work_s
from shardwright.pipeline.min_cut import best_closure
from shardwright.pipeline.recomputable_ops import CAST, RecomputableOps

LEAST_GAIN = 0.005  # a rung must save this share of the block's forward pass, against the mix of its neighbours


class Rung(NamedTuple):
    names: tuple[str, ...]  # of all the ops that run again at this height
    time_s: float  # this and the next are what it adds to the rung below
    freed_bytes: int


class Ladder(NamedTuple):
    rungs: tuple[Rung, ...]
    whole: Rung  # what recomputing the whole block adds to the last of them


class _Choice(NamedTuple):
    """Something that may run again. Choices refer to each other by position."""

    name: str
    time_s: float
    freed_bytes: int  # that the backward pass needs of it
    implies: int | None = None


class _Operand(NamedTuple):
    """A value that no backward pass needs. It must be kept if one of its readers runs again, and its maker does not."""

    size_bytes: int
    maker: int | None
    readers: tuple[int, ...]


class _Point(NamedTuple):
    chosen: frozenset[int]
    time_s: float
    freed_bytes: int


def saves_cast(graph: Graph, index: int) -> bool:
    """Whether all that the op saves is a copy of its input in half the precision, as a linear layer under autocast."""
    op = graph.ops[index]
    input_bytes = [graph.ops[value].result_bytes for value in op.inputs]
    return op.defers and not op.saves and input_bytes == [2 * op.saved_bytes]


def cast_s(graph: Graph, index: int, device: Device) -> float:
    return work_s(Work(0, 3 * graph.ops[index].saved_bytes, 1), device)


def block_ladder(recomputable: RecomputableOps, block: int, forward_s: Sequence[float], device: Device) -> Ladder:
    """`forward_s` has the time of each of the graph's ops."""
    graph, ops = recomputable.graph, recomputable.ops_of(block)
    owner: dict[int, int] = {}  # of the memory that the block allocates
    for index in ops:
        op = graph.ops[index]
        if not op.view:
            owner[index] = index
        elif op.inputs and op.inputs[0] in owner:
            owner[index] = owner[op.inputs[0]]
    saved = {owner[value] for index in ops for value in graph.ops[index].saves if value in owner}

    def needed_bytes(indices: Sequence[int]) -> int:
        return sum(graph.ops[at].saved_bytes + (graph.ops[at].result_bytes if at in saved else 0) for at in indices)

    choices: list[_Choice] = []
    maker: dict[int, int] = {}
    readers: dict[int, set[int]] = defaultdict(set)

    def add(choice: _Choice, indices: Sequence[int]) -> None:
        for value in (value for index in indices for value in graph.ops[index].inputs):
            if value in owner and owner[value] not in saved:
                readers[owner[value]].add(len(choices))
        choices.append(choice)

    for name, group in recomputable.groups(block).items():
        choice = _Choice(name, sum(forward_s[index] for index in group), needed_bytes(group))
        if saves_cast(graph, group[0]):
            cast = _Choice(name + CAST, cast_s(graph, group[0], device), graph.ops[group[0]].saved_bytes)
            choice = _Choice(name, choice.time_s - cast.time_s, choice.freed_bytes - cast.freed_bytes, len(choices))
            add(cast, group[:1])
        maker |= dict.fromkeys(group, len(choices))
        add(choice, group)
    operands = [_Operand(graph.ops[at].result_bytes, maker.get(at), tuple(own)) for at, own in readers.items()]
    unread = recomputable.unread_layers(ops)
    whole_s = sum(forward_s[index] for index in ops if index not in unread)
    return _ladder(tuple(choices), tuple(operands), whole_s, needed_bytes(ops))


@lru_cache(maxsize=256)  # blocks repeat, within a model and from mesh to mesh
def _ladder(choices: tuple[_Choice, ...], operands: tuple[_Operand, ...], whole_s: float, whole_bytes: int) -> Ladder:
    edges = [(at, choice.implies, inf) for at, choice in enumerate(choices) if choice.implies is not None]
    for at, operand in enumerate(operands, len(choices)):
        edges += [(reader, at, inf) for reader in operand.readers]
        edges += [] if operand.maker is None else [(at, operand.maker, operand.size_bytes)]
    unmade = [-operand.size_bytes if operand.maker is None else 0 for operand in operands]

    def best_at(s_per_byte: float) -> _Point:
        values = [choice.freed_bytes - choice.time_s / s_per_byte for choice in choices]
        chosen = frozenset(at for at in best_closure([*values, *unmade], edges) if at < len(choices))
        kept = (each for each in operands if each.maker not in chosen and not chosen.isdisjoint(each.readers))
        freed_bytes = sum(choices[at].freed_bytes for at in chosen) - sum(each.size_bytes for each in kept)
        return _Point(chosen, sum(choices[at].time_s for at in chosen), freed_bytes)

    def between(low: _Point, high: _Point) -> list[_Point]:
        """The corners of the lower convex hull."""
        if high.freed_bytes <= low.freed_bytes or high.time_s - low.time_s <= LEAST_GAIN * whole_s:
            return []
        s_per_byte = (high.time_s - low.time_s) / (high.freed_bytes - low.freed_bytes)
        point = best_at(s_per_byte)
        gain_s = low.time_s + (point.freed_bytes - low.freed_bytes) * s_per_byte - point.time_s
        return [*between(low, point), point, *between(point, high)] if gain_s > LEAST_GAIN * whole_s else []

    def names(point: _Point) -> tuple[str, ...]:
        return tuple(choices[at].name for at in sorted(point.chosen - {choices[at].implies for at in point.chosen}))

    ends = _Point(frozenset(), 0.0, 0), _Point(frozenset(), whole_s, whole_bytes)
    steps = pairwise([ends[0], *between(*ends), ends[1]])
    *rungs, whole = (Rung(names(to), to.time_s - at.time_s, to.freed_bytes - at.freed_bytes) for at, to in steps)
    return Ladder(tuple(rungs), whole)


class RecomputeCurve(NamedTuple):
    """The least share of a model's forward pass that frees each share of what recomputation can free."""

    freed: tuple[float, ...]
    time: tuple[float, ...]

    @staticmethod
    def of(ladders: Sequence[Ladder]) -> "RecomputeCurve":
        steps = [rung for ladder in ladders for rung in (*ladder.rungs, ladder.whole) if rung.freed_bytes > 0]
        whole_s = sum(rung.time_s for ladder in ladders for rung in (*ladder.rungs, ladder.whole))
        whole_bytes = sum(rung.freed_bytes for rung in steps)
        if not (whole_s and any(ladder.rungs for ladder in ladders)):
            return RecomputeCurve((0.0, 1.0), (0.0, 1.0))
        freed, time = [0.0], [0.0]
        for rung in sorted(steps, key=lambda rung: rung.time_s / rung.freed_bytes):
            freed.append(freed[-1] + rung.freed_bytes / whole_bytes)
            time.append(time[-1] + rung.time_s / whole_s)
        return RecomputeCurve(tuple(freed), tuple(time))
