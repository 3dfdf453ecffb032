"""Removes ops that do nothing, and dependencies that are only on a tensor's shape or dtype."""

from typing import Any

import torch
from torch import fx

from shardwright.torch.internals import arguments
from shardwright.torch.nodes import (
    add,
    from_batch_alone,
    is_custom,
    is_random,
    op_name,
    operations,
    prune,
    size_argument,
    spec,
)
from shardwright.torch.program import Mode, Sizes, facts

aten = torch.ops.aten

_FACTORIES = {
    "empty": aten.empty.memory_format,
    "zeros": aten.zeros.default,
    "ones": aten.ones.default,
    "full": aten.full.default,
    "rand": aten.rand.default,
    "randn": aten.randn.default,
}


def simplify(graph: fx.Graph, sizes: Sizes) -> None:
    for node in operations(graph):
        if op_name(node) == "cat":
            _drop_empty_operands(node)
        if facts(node).spec and node.args and isinstance(node.args[0], fx.Node) and not facts(node).updates:
            with graph.inserting_before(node):
                simpler = _simpler(graph, node, node.args[0], sizes)
            if simpler is not None:
                node.replace_all_uses_with(simpler)
    prune(graph)
    _share_repeats(graph)
    prune(graph)


def _simpler(graph: fx.Graph, node: fx.Node, first: fx.Node, sizes: Sizes) -> fx.Node | None:
    known, name, before = facts(node), op_name(node), facts(first).spec
    after = known.spec
    if before is None or after is None or is_custom(node):
        return None
    if "dropout" in name and not is_random(node):
        return first
    if known.view and name in ("to", "type_as"):
        return first
    if name == "slice" and before.shape == after.shape:
        return add(graph, aten.detach.default, (first,), known, view=True) if known.mode.no_grad else first
    _normalize(node)
    return _with_own_sizes(graph, node, first, sizes)


def _normalize(node: Any) -> None:
    """Gives an op a spelling that holds at any size, and that reads no other tensor's dtype."""
    known, name, first = facts(node), op_name(node), node.args[0]
    before, after = spec(first), spec(node)
    if name == "contiguous" and known.view:
        known.mode = Mode()  # it returned its argument, whose gradient flows on even from under no_grad
    if name == "view" and node.target is aten.view.default:
        node.target = aten.reshape.default  # strides may differ at other sizes, and after a transfer
    if name == "squeeze":  # a microbatch of one row must keep its batch dimension
        asked = arguments(node).get("dim", range(len(before.shape)))
        dims = [
            dim for dim in ([asked] if isinstance(asked, int) else asked) if before.shape and before.shape[dim] == 1
        ]
        node.target, node.args, node.kwargs = aten.squeeze.dims, (first, dims), {}
    if name == "type_as" or node.target is aten.to.other:
        node.target, node.args, node.kwargs = aten.to.device, (first, after.device, after.dtype), {}


def _with_own_sizes(graph: fx.Graph, node: fx.Node, first: fx.Node, sizes: Sizes) -> fx.Node | None:
    """Writes out the sizes that an op takes from another tensor. Returns a new op, if that needs one."""
    known, name, after = facts(node), op_name(node), spec(node)
    if not sizes.knows(after.shape):
        return None

    def shape() -> list[Any]:
        return [size_argument(graph, size) for size in after.shape]

    if name in ("expand_as", "view_as", "reshape_as"):
        node.target = aten.expand.default if name == "expand_as" else aten.reshape.default
        node.args, node.kwargs = (first, shape()), {}
    factory = name.removeprefix("new_").removesuffix("_like")
    if factory != name and factory in _FACTORIES:
        fill = (arguments(node)["fill_value"],) if factory == "full" else ()
        return add(graph, _FACTORIES[factory], (shape(), *fill), known, {"dtype": after.dtype, "device": after.device})
    return None


def _drop_empty_operands(cat: fx.Node) -> None:
    """A key-value cache starts with an empty vector, which has no rows, and so would look like a mixing of examples."""
    tensors: Any = cat.args[0]
    kept = [tensor for tensor in tensors if spec(tensor).shape != (0,)]
    if any(spec(tensor).dtype == spec(cat).dtype for tensor in kept):
        cat.update_arg(0, kept)


def _share_repeats(graph: fx.Graph) -> None:
    """Masks and positions that the model works out twice become one node, so it is plain that they are equal."""
    repeatable = from_batch_alone(graph)
    first: dict[Any, fx.Node] = {}
    for node in [node for node in graph.nodes if node in repeatable]:
        source = facts(node).source
        if source is None or source.kind == "size":
            key = source or (node.target, repr((node.args, node.kwargs)), facts(node).mode)
            if first.setdefault(key, node) is not node:
                node.replace_all_uses_with(first[key])
