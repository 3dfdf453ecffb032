"""What the passes share: their context, a copy of a program's graph to edit, and parts of a graph as functions."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import sympy
import torch
from torch import fx

from shardwright.core.graph import CpAttention
from shardwright.core.placement import Shard
from shardwright.torch.analysis.sharding_strategies import Related
from shardwright.torch.capture.program_to_graph import describe
from shardwright.torch.collectives import AxisGroup
from shardwright.torch.nodes import ancestors, is_random, prune, size_argument
from shardwright.torch.ops import Trait, has
from shardwright.torch.program import Program, Source, facts


@dataclass(frozen=True)
class PassContext:
    """What the plan says about the rank that a program is rewritten for."""

    tp_group: AxisGroup = field(default_factory=AxisGroup)
    shards: Mapping[str, Shard] = field(default_factory=dict)  # of the parameters that the group shards
    related: Related | None = None  # the relations that the shards were chosen for, if they are at hand
    unpad: bool = True
    cp_group: AxisGroup = field(default_factory=AxisGroup)
    cp_attention: CpAttention | None = None
    ep_group: AxisGroup = field(default_factory=AxisGroup)
    experts: Collection[str] = ()  # the parameters that it shares out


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


def draw_apart(node: fx.Node, group: AxisGroup) -> None:
    """For an op that each rank of the group runs on other values, and so with random numbers of its own."""
    if is_random(node):
        inner = facts(node).random_per_rank or AxisGroup()
        facts(node).random_per_rank = AxisGroup(group.size * inner.size, group.rank * inner.size + inner.rank)


class Resizer:
    """Puts other lengths in the place of some symbols."""

    def __init__(self, graph: fx.Graph, lengths: Mapping[sympy.Symbol, sympy.Expr]) -> None:
        self.resized = cache(lambda size: sympy.sympify(size).xreplace(lengths))
        self.size: Callable[[sympy.Expr], Any] = cache(lambda size: size_argument(graph, self.resized(size)))

    def resize(self, node: fx.Node) -> bool:
        """The op's result and its arguments. Returns whether any of its results has changed."""
        for operand in node.all_input_nodes:
            source = facts(operand).source
            if source and source.kind == "size" and self.resized(source.key) != source.key:
                node.replace_input_with(operand, self.size(source.key))
        if (before := facts(node).spec) is None:
            return any(self.resized(size) != size for user in node.users for size in (facts(user).spec or ((),))[0])
        shape, strides = (tuple(map(self.resized, sizes)) for sizes in before[:2])
        facts(node).spec = before._replace(shape=shape, strides=strides)
        return shape != before.shape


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
