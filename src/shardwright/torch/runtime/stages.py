"""Cuts a captured program into the functions that one rank runs."""

import zlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from shardwright.core.errors import InputError
from shardwright.core.names import abridge
from shardwright.core.plan import Plan
from shardwright.pipeline.anchors import assign
from shardwright.pipeline.partition import partition
from shardwright.torch.internals import may_return_view
from shardwright.torch.program import Program, Source, Spec, facts


class Function(NamedTuple):
    """`run(*sources, *received)` returns the results that were asked for."""

    run: Callable[..., tuple[Any, ...]]
    sources: tuple[Source, ...]


class Crossing(NamedTuple):
    """A tensor that goes from one stage to another."""

    op: int
    spec: Spec
    differentiable: bool
    memory_order: tuple[int, ...]  # it travels in this order of dimensions, so it needs no copy and keeps its layout


class LocalStage(NamedTuple):
    function: Function
    received: tuple[int, ...]
    results: tuple[int, ...]


class Pipeline:
    """One program under one plan, as one rank sees it."""

    def __init__(self, program: Program, plan: Plan, rank: int) -> None:
        self.program = program
        graph = program.graph
        assignment = assign(graph, [stage.modules for stage in plan.stages])
        split = partition(graph, assignment, len(plan.stages))
        self.edges = split.edges
        self.crossings = {pair: tuple(map(self._crossing, ops)) for pair, ops in split.crossings.items()}
        self.trained = frozenset(name for name, parameter in graph.parameters.items() if parameter.trained)
        self.updaters: dict[str, int] = {}  # the rank that changes each buffer
        self.stages: dict[int, LocalStage] = {}
        for index, (stage, ops) in enumerate(zip(plan.stages, split.ops, strict=True)):
            held = {name for other in plan.stages if other.device == stage.device for name in other.parameters}
            strays = [name for op in ops for name in graph.ops[op].parameters if name not in held]
            if strays:
                raise InputError(
                    f"For this batch stage {index} uses {abridge(strays)}, which the plan did not put on device "
                    f"{stage.device}. Plan again, with this loss and an example that has the same arguments."
                )
            self.updaters.update((name, stage.device) for op in ops for name in graph.ops[op].updates)
            if stage.device == rank:
                received = sorted({op for (_, to), values in split.crossings.items() if to == index for op in values})
                results = {op for (source, _), values in split.crossings.items() if source == index for op in values}
                ordered = sorted(results | ({graph.loss} & set(ops)))
                function = self._function(ops, received, ordered)
                self.stages[index] = LocalStage(function, tuple(received), tuple(ordered))
        self.digest = zlib.crc32(repr(([op.kind for op in graph.ops], split.crossings, sorted(self.trained))).encode())
        self._from_batch: dict[fx.Node, Function] = {}

    def from_batch(self, node: fx.Node) -> Function:
        """Computes a node that needs no parameter."""
        if node not in self._from_batch:
            result = self.program.nodes.index(node)
            needed = {result}
            for op in range(result, -1, -1):
                needed.update(self.program.graph.ops[op].inputs if op in needed else ())
            self._from_batch[node] = self._function(sorted(needed), [], [result])
        return self._from_batch[node]

    def _crossing(self, op: int) -> Crossing:
        spec = facts(self.program.nodes[op]).spec
        assert spec is not None
        strides = self.program.signature.traced.shape(spec.strides)
        order = sorted(range(len(strides)), key=lambda dim: -strides[dim]) if all(strides) else range(len(strides))
        return Crossing(op, spec, self.program.graph.ops[op].differentiable, tuple(order))

    def _function(self, ops: Sequence[int], received: Sequence[int], results: Sequence[int]) -> Function:
        """Generates straight-line Python that drops each tensor after its last use."""
        nodes = [self.program.nodes[op] for op in ops]
        sources = {
            operand: source for node in nodes for operand in node.all_input_nodes if (source := facts(operand).source)
        }
        graph = fx.Graph()
        inputs = [*sources, *(self.program.nodes[op] for op in received)]
        copies = {node: graph.placeholder(f"input_{position}") for position, node in enumerate(inputs)}
        outside = set(inputs)
        for node in nodes:
            args: Any
            args, kwargs = fx.map_arg((node.args, node.kwargs), copies.__getitem__)
            if facts(node).in_place and not _is_spare(node.all_input_nodes[0], outside):
                args = (graph.call_function(torch.ops.aten.clone.default, args[:1]), *args[1:])
            copies[node] = graph.call_function(facts(node).mode.apply(node.target), args, kwargs)  # type: ignore[arg-type]
        graph.output(tuple(copies[self.program.nodes[op]] for op in results))
        return Function(fx.GraphModule(torch.nn.Module(), graph).forward, tuple(sources.values()))


def _is_spare(node: fx.Node, outside: set[fx.Node]) -> bool:
    """Whether a tensor has memory of its own that only one op will ever look at."""
    return node not in outside and len(node.users) == 1 and not facts(node).view and not may_return_view(node.target)
