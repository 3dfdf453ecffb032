"""Questions about the nodes of a captured graph, and edits to it, that capture, the ops and the passes share."""

import operator
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import sympy
import torch
from torch import fx

from shardwright.torch.internals import arguments
from shardwright.torch.kernels.attention import attention
from shardwright.torch.kernels.packed_attention import packed_attention
from shardwright.torch.program import Facts, Sizes, Source, Spec, facts
from shardwright.torch.source_lines import model_line


def op_name(node: fx.Node) -> str:
    """`add` for `aten.add.Tensor` and for `aten.add_.Tensor`. A custom operator keeps its namespace."""
    name = getattr(node.target, "__name__", "").split(".")[0]
    if is_custom(node):
        return f"{node.target.namespace}::{name}"  # type: ignore[union-attr]
    return name if name.endswith("__") else name.removesuffix("_")


def is_custom(node: fx.Node) -> bool:
    """Whether it is an operator that we cannot see into. It may be random without saying so."""
    return getattr(node.target, "namespace", "aten") != "aten"


def spec(node: fx.Node) -> Spec:
    found = facts(node).spec
    assert found is not None, f"{node} is not a tensor"
    return found


def ndim(node: fx.Node) -> int:
    return len(spec(node).shape)


def symbolic(argument: Any) -> list[sympy.Expr] | None:
    """An argument that is a size or a list of sizes, as expressions. `None` if it is anything else."""
    given = argument if isinstance(argument, list | tuple) else [argument]
    sources = [facts(each).source if isinstance(each, fx.Node) else Source("size", each) for each in given]
    sizes = [sympy.sympify(source.key) for source in sources if source and source.kind == "size"]
    return sizes if len(sizes) == len(given) else None


def where(node: fx.Node) -> str:
    known = facts(producer(node))
    if known.opaque:
        return f"the opaque call {known.opaque.description.partition(': ')[0]}"
    line = model_line([known.stack_trace], otherwise="")
    return (
        f"{op_name(node)} in {known.calls[-1].path if known.calls else 'the model or its loss'}{line and ', at '}{line}"
    )


def is_random(node: fx.Node) -> bool:
    if node.target in (attention, packed_attention):
        return bool(node.args[5])
    if torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ()):
        return False
    named = arguments(node)
    rates = ("p", "dropout") if "train" in named else ("dropout_p",)
    return named.get("train", named.get("training")) is not False and all(named.get(rate) != 0 for rate in rates)


def is_repeatable(node: fx.Node) -> bool:
    return not (facts(node).updates or is_random(node) or is_custom(node) or facts(node).opaque)


def operations(graph: fx.Graph) -> list[fx.Node]:
    return [node for node in graph.nodes if node.op == "call_function"]


def from_batch_alone(graph: fx.Graph) -> set[fx.Node]:
    """The nodes that any rank can compute at any time: they need no parameter, no randomness and no changing state."""
    found: set[fx.Node] = set()
    for node in graph.nodes:
        if node.op == "output":
            continue
        known = facts(node)
        own = known.parameter is None if known.source else is_repeatable(node)
        if own and found.issuperset(node.all_input_nodes):
            found.add(node)
    return found


def ancestors(nodes: Iterable[fx.Node]) -> set[fx.Node]:
    """The nodes and all that they depend on."""
    found, pending = set(), list(nodes)
    while pending:
        node = pending.pop()
        if node not in found:
            found.add(node)
            pending += node.all_input_nodes
    return found


def is_constant(node: fx.Node) -> bool:
    """Whether the node's value is the same in every step with these sizes."""
    sources = {other: facts(other).source for other in ancestors([node])}
    if any(is_random(other) or facts(other).opaque for other, source in sources.items() if not source):
        return False
    return not any(source.kind in ("input", "parameter") for source in sources.values() if source)


def producer(node: fx.Node) -> fx.Node:
    """For one of an op's several results, that op."""
    return node.all_input_nodes[0] if node.target is operator.getitem else node


def add(graph: fx.Graph, target: Any, args: tuple, like: Facts, kwargs: Any = None, **changes: Any) -> fx.Node:
    """A new op at the graph's insertion point, which belongs to the same module call as `like`."""
    node = graph.call_function(target, args, dict(kwargs or {}))
    node.meta["facts"] = replace(Facts(like.spec, None, like.calls, like.stack_trace), **changes)
    return node


def cast_to(tensor: fx.Node, dtype: torch.dtype, like: Facts) -> fx.Node:
    if spec(tensor).dtype == dtype:
        return tensor
    return add(tensor.graph, torch.ops.aten.to.dtype, (tensor, dtype), like, spec=spec(tensor)._replace(dtype=dtype))


def set_argument(node: fx.Node, name: str, value: Any) -> None:
    position = list(arguments(node)).index(name)
    if position < len(node.args):
        node.update_arg(position, value)
    else:
        node.update_kwarg(name, value)


def add_source(graph: fx.Graph, source: Source, tensor: Spec | None = None) -> fx.Node:
    with graph.inserting_before(None):
        node = graph.placeholder(source.kind)
    node.meta["facts"] = Facts(tensor, source)
    return node


def size_argument(graph: fx.Graph, size: sympy.Expr) -> int | fx.Node:
    """Every rank works out sizes from the batch, so they are never sent."""
    return int(size) if size.is_Integer else add_source(graph, Source("size", size))


def prune(graph: fx.Graph) -> None:
    """Drops the ops that affect neither an output nor the model's state."""
    for node in reversed(operations(graph)):
        if not (node.users or facts(node).updates or facts(node).opaque):
            graph.erase_node(node)


def resized(tensor: Spec, shape: Sequence[sympy.Expr], sizes: Sizes) -> Spec:
    """With that shape and no gaps, and with its dimensions in the same order in memory if it has one."""
    if not sizes.knows(tensor.strides) or not all(strides := sizes.shape(tensor.strides)):
        return contiguous(shape, tensor)
    return contiguous(shape, tensor, sorted(range(len(shape)), key=lambda at: -strides[at]))


def contiguous(shape: Sequence[sympy.Expr], like: Spec, order: Sequence[int] | None = None) -> Spec:
    """Without gaps, with its dimensions in that order in memory."""
    strides, stride = {}, sympy.Integer(1)
    for dim in reversed(range(len(shape)) if order is None else order):
        strides[dim], stride = stride, stride * shape[dim]
    return like._replace(shape=tuple(shape), strides=tuple(strides[dim] for dim in range(len(shape))))
