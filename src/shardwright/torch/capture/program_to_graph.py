"""The framework-free `Graph` of a captured program, without costs."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from math import prod
from typing import Any

import torch
from torch import fx, nn

from shardwright.core.errors import CaptureError
from shardwright.core.graph import Call, Graph, Op, Parameter
from shardwright.core.names import abridge
from shardwright.core.placement import Shard
from shardwright.torch.capture.untraceable import UntraceableError
from shardwright.torch.model_state import Slot
from shardwright.torch.nodes import from_batch_alone, is_repeatable, ndim, op_name, operations, spec, where
from shardwright.torch.ops import Trait, entry, has
from shardwright.torch.ops.matmul import linear_layer
from shardwright.torch.program import Product, Signature, facts, results

_IGNORES_VALUES = Trait.KEEPS_ENTRIES | Trait.CONSTANT_GRADIENT


def describe_model(
    model: nn.Module, slots: Mapping[str, Slot], trained: Collection[str], signature: Signature
) -> Graph:
    """What no pass changes. It has no ops yet."""
    parameters = {
        name: Parameter(
            tuple(slot.get().shape),
            slot.get().numel() * slot.get().itemsize,
            name in trained,
            tuple(p.path for p in slot.places[1:]),
        )
        for name, slot in slots.items()
        if slot.kind == "parameter"
    }
    rows = [tensor for tensor, batched in zip(signature.inputs, signature.batched, strict=True) if batched]
    texts = [row for row in rows if len(row.shape) == 2 and row.dtype in (torch.int32, torch.int64)]
    modules = {path: module for path, module in model.named_modules(remove_duplicate=False) if path}
    first_path = {id(module): path for path, module in model.named_modules()}
    return Graph(
        ops=(),
        loss=0,
        parameters=parameters,
        modules=tuple(modules),
        module_aliases={path: first for path, each in modules.items() if (first := first_path[id(each)]) != path},
        buffer_bytes=sum(slot.get().nbytes for slot in slots.values() if slot.kind != "parameter"),
        example_bytes=sum(prod(signature.traced.shape(row.shape[1:])) * row.dtype.itemsize for row in rows),
        example_tokens=max((prod(signature.traced.shape(row.shape[1:])) for row in texts), default=0),
    )


def describe(graph: fx.Graph, model: Graph, signature: Signature) -> tuple[tuple[fx.Node, ...], Graph]:
    """The graph's ops, and an earlier description of the `model` with all that follows from the graph derived anew."""
    nodes, (loss, _, mixing, *_) = operations(graph), results(graph)
    trained = {name for name, parameter in model.parameters.items() if parameter.trained}
    ops, casts = _ops(graph, nodes, trained, signature), _kept_casts(nodes, trained)
    held = {facts(node).parameter: node for node in graph.find_nodes(op="placeholder")}
    placed = {name: placement for name in model.parameters if (placement := facts(held[name]).placement)}
    return tuple(nodes), replace(
        model,
        ops=ops,
        loss=nodes.index(loss),
        parameters={name: _as_held(each, held[name], casts.get(name, 0)) for name, each in model.parameters.items()},
        mixing=mixing.cause if mixing else None,
        unpooled=next((where(node) for node in nodes if facts(node).pools == "other"), None),
        tp=max((group.size for group, _ in placed.values()), default=1),
        shards={name: placement for name, (_, placement) in placed.items() if isinstance(placement, Shard)},
    )


def _kept_casts(nodes: Sequence[fx.Node], trained: Collection[str]) -> dict[Any, int]:
    """The item size of each trained parameter's copy in another dtype, if a kernel keeps one for a whole step."""
    casts = [cast for node in nodes if (kept := entry(node).kept_cast) and (cast := kept(node))]
    casts = [(weight, dtype) for weight, dtype in casts if spec(weight).dtype != dtype]
    return {name: dtype.itemsize for weight, dtype in casts if (name := facts(weight).parameter) in trained}


def _as_held(parameter: Parameter, node: fx.Node, cast_itemsize: int) -> Parameter:
    """No DTensor has a shard of several segments, so the user sees a second copy of that."""
    shape, (_, placement) = tuple(map(int, spec(node).shape)), facts(node).placement or (None, None)
    size_bytes = prod(shape) * spec(node).dtype.itemsize
    second_bytes = size_bytes if isinstance(placement, Shard) and len(placement.segments) > 1 else 0
    cast_bytes = prod(shape) * cast_itemsize + second_bytes
    narrow = spec(node).dtype == torch.float32 and {_dtype_used(node, user) for user in node.users} == {torch.bfloat16}
    return replace(parameter, shape=shape, size_bytes=size_bytes, cast_bytes=cast_bytes, only_in_bf16=narrow)


def _dtype_used(weight: fx.Node, user: fx.Node) -> torch.dtype:
    if (layer := linear_layer(user)) and layer.matrix is weight:
        return spec(user).dtype
    kept = entry(user).kept_cast
    cast = kept(user) if kept else None
    return cast[1] if cast and cast[0] is weight else spec(weight).dtype


def _ops(graph: fx.Graph, nodes: Sequence[fx.Node], trained: Collection[str], signature: Signature) -> tuple[Op, ...]:
    plain, loss = from_batch_alone(graph), results(graph).loss
    if loss in plain or loss.op == "placeholder":
        raise CaptureError("The loss does not come from the model's parameters, so there is nothing to split.")
    index = {node: position for position, node in enumerate(nodes)}
    differentiable = _differentiable(graph, loss, trained)
    lost = set(trained).difference(source.key for node in differentiable if (source := facts(node).source))
    if lost:
        raise UntraceableError(f"would lose the gradient of {abridge(sorted(lost))} in a trace", None)
    strided = _read_by_strides(nodes)
    ops = []
    for node, calls in zip(nodes, _calls(nodes), strict=True):
        known = facts(node)
        known.product = _product(node, trained) if node in differentiable else None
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
                linear_layer=known.product is not None and known.product.kind in ("linear", "matmul"),
                reads_values=bool(known.updates) or not (known.redistribute or has(node, _IGNORES_VALUES)),
                lookup=known.product is not None and known.product.kind == "lookup",
                reads_batch=bool(_sources(node, "input")),
                fused_loss=has(node, Trait.FUSED_LOSS),
                fusible=not known.redistribute and (known.view or has(node, Trait.FUSIBLE)),
                view=known.view,
                opaque=known.opaque.description if known.opaque else None,
                replayable=known.opaque is None or known.opaque.replayable,
            )
        )
    return tuple(ops)


def _product(node: fx.Node, trained: Collection[str]) -> Product | None:
    """If the op's weight gradient is worth computing apart from its input gradient."""
    known, product = facts(node), entry(node).product
    if product is None or known.in_place or known.updates or known.mode.no_grad:
        return None
    weights = [each for each in node.args if isinstance(each, fx.Node) and facts(each).parameter in trained]
    matrices = [weight for weight in weights if ndim(weight) > 1]
    return product(node, matrices[0]) if len(matrices) == 1 else None


def _sources(node: fx.Node, kind: str) -> tuple[Any, ...]:
    sources = (facts(operand).source for operand in node.all_input_nodes)
    return tuple(source.key for source in sources if source and source.kind == kind)


def _calls(nodes: Sequence[fx.Node]) -> list[tuple[Call, ...]]:
    """Where a module is more than one op on its parameters, each use of a parameter counts as a call too."""
    contents: dict[tuple[Call, ...], int] = defaultdict(int)
    for node in nodes:
        calls = facts(node).calls
        contents[calls] += 1 if _sources(node, "parameter") else 0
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
        operands = node.all_input_nodes[: 1 if known.in_place else 0] if known.mode.no_grad else node.all_input_nodes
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
