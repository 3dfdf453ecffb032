"""What the passes share: their context, a copy of a program's graph to edit, and parts of a graph as functions."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import sympy
import torch
from torch import fx

from shardwright.core.placement import Shard
from shardwright.torch.analysis.sharding_strategies import Related
from shardwright.torch.capture.program_to_graph import describe
from shardwright.torch.collectives import AxisGroup
from shardwright.torch.nodes import ancestors, prune
from shardwright.torch.ops import Trait, has
from shardwright.torch.program import Program, Source, facts


@dataclass(frozen=True)
class PassContext:
    """What the plan says about the rank that a program is rewritten for."""

    tp_group: AxisGroup = field(default_factory=AxisGroup)
    shards: Mapping[str, Shard] = field(default_factory=dict)  # of the parameters that the group shards
    related: Related | None = None  # the relations that the shards were chosen for, if they are at hand
    unpad: bool = True


def copy_graph(program: Program) -> fx.Graph:
    """For a pass to edit. The program stays as it is."""
    graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    for node in program.fx_graph.nodes:
        copies[node] = copy_node(graph, node, copies.__getitem__)
    return graph


def copy_node(graph: fx.Graph, node: fx.Node, operand: Callable[[fx.Node], fx.Node]) -> fx.Node:
    copy = graph.node_copy(node, operand)
    copy.meta = {} if node.op == "output" else {"facts": replace(facts(node))}
    return copy


def with_graph(program: Program, graph: fx.Graph, **changes: Any) -> Program:
    """The program that an edited graph makes. Unused ops are dropped, and its description is derived anew."""
    prune(graph)
    nodes, description = describe(graph, program.graph, program.signature)
    return replace(program, nodes=nodes, graph=description, **changes)


class Subgraph:
    """Builds a function out of some of a graph's ops. It takes `leading` arguments, and then the `inputs`.

    An operand that has not been copied or given a value becomes one of the inputs.
    """

    def __init__(self, leading: int = 0) -> None:
        self.graph = fx.Graph()
        self.leading = [self.graph.placeholder(f"leading_{position}") for position in range(leading)]
        self.inputs: list[fx.Node] = []
        self.sources: list[Any] = []  # where the value of each argument after the leading ones comes from
        self.values: dict[fx.Node, Any] = {}

    def value(self, node: fx.Node) -> Any:
        if node not in self.values:
            self.values[node] = self._argument(facts(node).source)
            self.inputs.append(node)
        return self.values[node]

    def size(self, size: sympy.Expr) -> int | fx.Node:
        """One of the `sources`, which no node stands for."""
        return int(size) if size.is_Integer else self._argument(Source("size", size))

    def _argument(self, source: Source | None) -> fx.Node:
        placeholders = self.graph.find_nodes(op="placeholder")
        self.sources.append(source)
        with self.graph.inserting_after(placeholders[-1]) if placeholders else self.graph.inserting_before(None):
            return self.graph.placeholder(f"input_{len(self.sources)}")

    def call(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> fx.Node:
        return self.graph.call_function(function, args, kwargs)

    def copy(self, node: Any) -> None:
        known = facts(node)
        args: Any
        args, kwargs = fx.map_arg((node.args, node.kwargs), self.value)
        if known.in_place:
            args = (self.call(_room_for_result, *(args if has(node, Trait.ELEMENTWISE) else args[:1])), *args[1:])
        self.values[node] = self.call(known.mode.apply(node.target), *args, **kwargs)

    def copy_with_ancestors(self, nodes: Collection[fx.Node]) -> None:
        """Only sources remain as inputs."""
        for node in sorted(ancestors(nodes)):
            if node.op == "call_function" and node not in self.values:
                self.copy(node)

    def finish(self, result: Any) -> Callable[..., Any]:
        return self._returning(fx.map_arg(result, self.value))

    def finish_with(self, function: Callable[..., Any], *args: Any) -> Callable[..., Any]:
        """It returns the result of one more call, on values of its own."""
        return self._returning(self.call(function, *args))

    def _returning(self, result: Any) -> Callable[..., Any]:
        self.graph.output(result)
        return fx.GraphModule(torch.nn.Module(), self.graph).forward


def _room_for_result(first: torch.Tensor, *others: Any) -> torch.Tensor:
    """A copy for an in-place op to overwrite. One that stands for an expanded tensor grows to the result's shape."""
    shapes = [other.shape for other in others if torch.is_tensor(other)]
    return first.expand(torch.broadcast_shapes(first.shape, *shapes)).clone()
