"""Makes the graph of a whole model from that of one whose stacks of equal layers were cut short.

Of each stack, the first layer and the last may differ from the rest. Two between them show what repeats.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache

from shardwright.core.graph import Call, Graph, Op

KEPT_LAYERS = 4


class NotRepeatingError(Exception):
    """The model treats its layers differently, so all of it must be captured."""


def repeated(graph: Graph, stacks: Mapping[str, int]) -> Graph:
    """`stacks` has the real number of layers under each path. Parameters keep their order."""
    for path, layers in stacks.items():
        graph = _Stack(graph, path).grown(layers)
    return graph


class _Stack:
    def __init__(self, graph: Graph, path: str) -> None:
        self.graph, self.prefix = graph, f"{path}."
        self._calls = cache(self._moved_calls)
        starts: dict[int | None, int] = {}
        for index, op in enumerate(graph.ops):
            for call in op.calls if not op.rematerialized else ():
                starts.setdefault(self._layer(call.path), index)
        if not all(layer in starts for layer in range(KEPT_LAYERS)):
            raise NotRepeatingError
        self.second, self.third, self.last = starts[1], starts[2], starts[3]
        self.period = self.third - self.second
        if not 0 < self.period == self.last - self.third:
            raise NotRepeatingError
        self.pairs = list(zip(graph.ops[self.second : self.third], graph.ops[self.third : self.last], strict=True))

    def grown(self, layers: int) -> Graph:
        graph, extra = self.graph, layers - KEPT_LAYERS
        if any(_form(self._copy(*pair, -1)) != _form(pair[0]) for pair in self.pairs):
            raise NotRepeatingError
        middle = [self._copy(*pair, copy) for copy in range(1, extra + 1) for pair in self.pairs]
        tail = [self._after(index, extra) for index in range(self.last, len(graph.ops))]
        names = self._names(list(graph.parameters), extra)
        return replace(
            graph,
            ops=(*graph.ops[: self.last], *middle, *tail),
            loss=self._shifted(graph.loss, extra),
            parameters={name: graph.parameters[like] for name, like in names.items()},
            modules=tuple(self._names(list(graph.modules), extra)),
            shards={name: graph.shards[like] for name, like in names.items() if like in graph.shards},
        )

    def _copy(self, before: Op, op: Op, layers: int) -> Op:
        """The op of the third layer, so many further on. What the second layer's also uses is the same for all."""

        def moved(earlier: tuple[int, ...], indices: tuple[int, ...]) -> tuple[int, ...]:
            return tuple(index if index in earlier else index + layers * self.period for index in indices)

        shared = (*before.inputs, *before.saves) if min(op.inputs, default=self.second) < self.second else ()
        shared = tuple(index for index in shared if index < self.second)
        return self._renamed(op, layers, inputs=moved(shared, op.inputs), saves=moved(shared, op.saves))

    def _after(self, index: int, extra: int) -> Op:
        op, beyond = self.graph.ops[index], index >= self.last + self.period
        if any(self.second <= operand < (self.last if beyond else self.third) for operand in op.inputs):
            raise NotRepeatingError  # it collects something from every layer, or from a particular one

        def moved(indices: tuple[int, ...]) -> tuple[int, ...]:
            return tuple(self._shifted(each, extra) for each in indices)

        if any(self._layer(call.path) not in (None, KEPT_LAYERS - 1) for call in op.calls if not op.rematerialized):
            raise NotRepeatingError  # the stack runs again
        return self._renamed(op, extra, inputs=moved(op.inputs), saves=moved(op.saves))

    def _shifted(self, index: int, extra: int) -> int:
        return index + extra * self.period if index >= self.third else index

    def _renamed(self, op: Op, layers: int, inputs: tuple[int, ...], saves: tuple[int, ...]) -> Op:
        return replace(
            op,
            calls=self._calls(op.calls, layers),
            parameters=tuple(self._name(name, layers) for name in op.parameters),
            updates=tuple(self._name(name, layers) for name in op.updates),
            inputs=inputs,
            saves=saves,
        )

    def _moved_calls(self, calls: tuple[Call, ...], layers: int) -> tuple[Call, ...]:
        """What every layer makes alike from the batch alone is known by the first layer's call."""
        return tuple(Call(self._name(path, layers if self._layer(path) else 0), at) for path, at in calls)

    def _names(self, names: list[str], extra: int) -> dict[str, str]:
        """All the names of the grown model, each with the one that stands for it."""
        third = [name for name in names if self._layer(name) == 2]
        result = {}
        for name in names:
            result[self._name(name, extra if self._layer(name) == 3 else 0)] = name
            if name == third[-1]:
                result |= {self._name(like, copy): like for copy in range(1, extra + 1) for like in third}
        return result

    def _layer(self, name: str) -> int | None:
        return int(name[len(self.prefix) :].partition(".")[0]) if name.startswith(self.prefix) else None

    def _name(self, name: str, layers: int) -> str:
        return renumbered(name, self.prefix[:-1], layers)


def renumbered(name: str, stack: str, layers: int) -> str:
    """The same name so many layers further on, if it is in the stack."""
    if not name.startswith(f"{stack}."):
        return name
    layer, dot, rest = name[len(stack) + 1 :].partition(".")
    return f"{stack}.{int(layer) + layers}{dot}{rest}"


def _form(op: Op) -> tuple[object, ...]:
    return (
        op.kind,
        op.calls,
        op.inputs,
        op.parameters,
        op.updates,
        op.rematerialized,
        op.differentiable,
        op.result_bytes,
    )
