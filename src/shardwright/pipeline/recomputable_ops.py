"""The ops of a block that selective checkpointing may run again, under names that outlast a capture.

A name is the op's module with `*` for each number, its kind, and its occurrence in the block if that is not the first:
`model.layers.*.mlp:mul` or `h.*:add@2`. So blocks that repeat share their names.
"""

from bisect import bisect_right
from collections import Counter
from collections.abc import Collection, Sequence
from functools import cache
from typing import NamedTuple

from shardwright.core.graph import Graph
from shardwright.core.names import starred
from shardwright.pipeline.stage_contents import operands, with_rematerialized

REMATERIALIZED = "masks and positions"  # all that a block makes of the batch alone, which varies most between captures
CAST = " input"  # after a linear layer's name: the copy of its input that autocast makes


class Selection(NamedTuple):
    """What a segment computes again in its backward pass. Nothing that these ops allocate is kept."""

    ops: frozenset[int] = frozenset()
    casts: frozenset[int] = frozenset()  # linear layers that do not run again, but cast their input again


class RecomputableOps:
    """`collectives` are the ops that talk to other ranks, which never run again. A search repeats its questions."""

    def __init__(self, graph: Graph, bounds: Sequence[int], collectives: Collection[int]) -> None:
        self.graph, self.bounds, self._collectives = graph, bounds, collectives
        self.groups, self._starred = cache(self._groups), cache(starred)
        self.select, self.with_operands = cache(self._select), cache(self._with_operands)
        self.unread_layers = cache(self._unread_layers)
        self.unreplayable = frozenset(index for index, op in enumerate(graph.ops) if not op.replayable)

    def block_of(self, op: int) -> int:
        return bisect_right(self.bounds, op)

    def ops_of(self, block: int) -> tuple[int, ...]:
        start, stop = (0, *self.bounds, len(self.graph.ops))[block : block + 2]
        return with_rematerialized(
            self.graph, [at for at in range(start, stop) if not self.graph.ops[at].rematerialized]
        )

    def _with_operands(self, own: tuple[int, ...]) -> tuple[tuple[int, ...], frozenset[int]]:
        """The ops with the rematerialized ones that they need, and what they all need from others."""
        ops = with_rematerialized(self.graph, own)
        return ops, frozenset(operands(self.graph, ops))

    def _unread_layers(self, ops: tuple[int, ...]) -> frozenset[int]:
        """The linear layers whose results no backward pass among these ops depends on, such as a block's last.

        When the ops run again, those layers only keep their inputs, and multiply nothing.
        """
        read: set[int] = set()
        for index in reversed(ops):
            if (op := self.graph.ops[index]).reads_values or index in read:
                read.update(op.inputs)
        return frozenset(index for index in ops if self.graph.ops[index].linear_layer) - read

    def _select(self, block: int, names: tuple[str, ...], ops: tuple[int, ...]) -> Selection:
        """Among these of the block's `ops`. A name that this capture lacks is ignored."""
        groups = self.groups(block)
        again = frozenset(index for name in names for index in groups.get(name, ())).intersection(ops)
        layers = (groups.get(name.removesuffix(CAST), ())[:1] for name in names if name.endswith(CAST))
        casts = frozenset(index for layer in layers for index in layer if self.graph.ops[index].defers)
        return Selection(again, casts.intersection(ops) - again)

    def _groups(self, block: int) -> dict[str, tuple[int, ...]]:
        """Each op with its several results and the views of those, since memory is kept or dropped as a whole."""
        name_of: dict[int, str] = {}
        groups: dict[str, list[int]] = {}
        seen: Counter[str] = Counter()
        barred = set()
        for index in self.ops_of(block):
            op = self.graph.ops[index]
            if op.rematerialized:
                name = REMATERIALIZED
            elif op.view or op.kind == "getitem":
                if not op.inputs or op.inputs[0] not in name_of:
                    continue
                name = name_of[op.inputs[0]]
            else:
                seen[name := f"{self._starred(op.module)}:{op.kind}"] += 1
                name = name if seen[name] == 1 else f"{name}@{seen[name]}"
            name_of[index] = name
            groups.setdefault(name, []).append(index)
            if not op.repeatable or op.fused_loss or index in self._collectives:
                barred.add(name)
        return {name: tuple(ops) for name, ops in groups.items() if name not in barred}
