"""The framework-free `Graph` of a captured program, without costs."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from math import prod
from typing import Any

import torch
from torch import fx, nn

from shardwright.core.errors import CaptureError
from shardwright.core.graph import Call, Graph, Op, Parameter
from shardwright.core.names import abridge
from shardwright.torch.capture.nodes import (
    from_batch_alone,
    is_fusible,
    is_repeatable,
    op_name,
    operations,
    spec,
    where,
)
from shardwright.torch.capture.products import find_product
from shardwright.torch.model_state import Slot
from shardwright.torch.program import Mixing, Signature, facts


def describe(
    graph: fx.Graph,
    model: nn.Module,
    slots: Mapping[str, Slot],
    trained: Collection[str],
    signature: Signature,
    mixing: Mixing | None,
) -> tuple[tuple[fx.Node, ...], Graph]:
    nodes, ops, loss = describe_ops(graph, trained, signature)
    casts = {  # the runtime keeps these for the length of a step
        source.key: spec(node).dtype.itemsize
        for node in nodes
        if (product := facts(node).product) and product.kind in ("linear", "matmul")
        if spec(product.weight).dtype != spec(node).dtype and (source := facts(product.weight).source)
    }
    parameters = {
        name: Parameter(
            tuple(slot.get().shape),
            slot.get().numel() * slot.get().itemsize,
            name in trained,
            tuple(p.path for p in slot.places[1:]),
            cast_bytes=slot.get().numel() * casts.get(name, 0),
        )
        for name, slot in slots.items()
        if slot.kind == "parameter"
    }
    rows = [tensor for tensor, batched in zip(signature.inputs, signature.batched, strict=True) if batched]
    texts = [row for row in rows if len(row.shape) == 2 and row.dtype in (torch.int32, torch.int64)]
    modules = {path: module for path, module in model.named_modules(remove_duplicate=False) if path}
    first_path = {id(module): path for path, module in model.named_modules()}
    return nodes, Graph(
        ops,
        loss,
        parameters,
        modules=tuple(modules),
        module_aliases={path: first for path, each in modules.items() if (first := first_path[id(each)]) != path},
        buffer_bytes=sum(slot.get().nbytes for slot in slots.values() if slot.kind != "parameter"),
        example_bytes=sum(prod(signature.traced.shape(row.shape[1:])) * row.dtype.itemsize for row in rows),
        example_tokens=max((prod(signature.traced.shape(row.shape[1:])) for row in texts), default=0),
        mixing=mixing.cause if mixing else None,
        unpooled=next((where(node) for node in nodes if facts(node).pools == "other"), None),
    )


def describe_ops(
    graph: fx.Graph, trained: Collection[str], signature: Signature
) -> tuple[tuple[fx.Node, ...], tuple[Op, ...], int]:
    """The nodes, the op that describes each, and which of them is the loss."""
    nodes, plain = operations(graph), from_batch_alone(graph)
    loss = graph.output_node().all_input_nodes[0]
    if loss in plain or loss.op == "placeholder":
        raise CaptureError("The loss does not come from the model's parameters, so there is nothing to split.")
    index = {node: position for position, node in enumerate(nodes)}
    differentiable = _differentiable(graph, loss, trained)
    lost = set(trained).difference(source.key for node in differentiable if (source := facts(node).source))
    if lost:
        raise CaptureError(f"Cannot capture the model: the trace loses the gradient of {abridge(sorted(lost))}.")
    strided = _read_by_strides(nodes)
    ops = []
    for node, calls in zip(nodes, _calls(nodes), strict=True):
        known = facts(node)
        known.product = find_product(node, trained) if node in differentiable else None
        ops.append(
            Op(
                op_name(node),
                calls,
                inputs=tuple(index[operand] for operand in node.all_input_nodes if operand in index),
                parameters=_sources(node, "parameter"),
                updates=known.updates,
                repeatable=is_repeatable(node),
                rematerialized=node in plain,
                sendable=known.spec is not None and signature.traced.knows(known.spec.shape) and node not in strided,
                differentiable=node in differentiable,
                defers=known.product is not None,
                reads_batch=bool(_sources(node, "input")),
                fusible=not known.redistribute and (known.view or is_fusible(node)),
                view=known.view,
            )
        )
    return tuple(nodes), tuple(ops), index[loss]


def _sources(node: fx.Node, kind: str) -> tuple[Any, ...]:
    sources = (facts(operand).source for operand in node.all_input_nodes)
    return tuple(source.key for source in sources if source and source.kind == kind)


def _calls(nodes: Sequence[fx.Node]) -> list[tuple[Call, ...]]:
    """Where a module is more than one op on its parameters, each use of a parameter counts as a call too."""
    contents: dict[tuple[Call, ...], int] = defaultdict(int)
    for node in nodes:
        calls = facts(node).calls
        contents[calls] += bool(_sources(node, "parameter"))
        for depth in range(len(calls)):
            contents[calls[:depth]] += 1
    uses: Counter[str] = Counter()
    result = []
    for node in nodes:
        calls, names = facts(node).calls, _sources(node, "parameter")
        uses.update(names)
        apart = names and (not calls or contents[calls] > 1)
        result.append((*calls, Call(names[0], uses[names[0]])) if apart else calls)
    return result


def _differentiable(graph: fx.Graph, loss: fx.Node, trained: Collection[str]) -> set[fx.Node]:
    """The nodes that a gradient may pass through. One too many only costs a transfer of zeros."""
    passes_to: dict[fx.Node, list[fx.Node]] = {}
    for node in graph.nodes:
        if node.op == "output":
            continue
        known = facts(node)
        if known.parameter in trained:
            passes_to[node] = []
        inexact = known.spec is None or known.spec.dtype.is_floating_point or known.spec.dtype.is_complex
        operands = node.all_input_nodes[: int(known.in_place)] if known.mode.no_grad else node.all_input_nodes
        operands = [operand for operand in operands if operand in passes_to]
        if operands and inexact and op_name(node) != "detach":
            passes_to[node] = operands
    found = {loss} & passes_to.keys()
    for node in reversed(passes_to):
        if node in found:
            found.update(passes_to[node])
    return found


def _read_by_strides(nodes: Sequence[fx.Node]) -> set[fx.Node]:
    """`as_strided` sees the memory behind a view, which a transfer would not bring along."""
    found: set[fx.Node] = set()
    for node in reversed(nodes):
        if op_name(node).startswith("as_strided") or (node in found and facts(node).view):
            found.add(node.all_input_nodes[0])
    return found
