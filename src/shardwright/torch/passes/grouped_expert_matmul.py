"""Runs the 16-bit products of a mixture's experts through torch's grouped product, on weights cast once a step."""

from functools import partial

import torch
from torch import fx

from shardwright.torch.kernels import weight_gradients
from shardwright.torch.nodes import add, op_name, operations, spec
from shardwright.torch.ops import Trait, has
from shardwright.torch.passes.rewriting import PassContext, copy_graph, with_graph
from shardwright.torch.program import Mode, Program, facts

aten = torch.ops.aten
ALIGNMENT = 8  # torch's grouped product needs rows of a multiple of 16 bytes


def group_experts(program: Program, context: PassContext) -> Program:
    if not any(map(_is_16_bit_product, program.nodes)):
        return program
    graph = copy_graph(program)
    for node in filter(_is_16_bit_product, operations(graph)):
        weights = node.all_input_nodes[1]
        if _has_grouped_product(weights):
            node.target = aten._grouped_mm.default
        if op_name(weights) == "to" and facts(weights).mode == Mode():
            _cast_once_a_step(program, weights)
    return with_graph(program, graph)


def _is_16_bit_product(node: fx.Node) -> bool:
    return has(node, Trait.GROUPED_MATMUL) and spec(node).dtype.itemsize == 2


def _has_grouped_product(weights: fx.Node) -> bool:
    shape, _, dtype, device = spec(weights)
    has_kernel = device.type == "cpu" or torch.cuda.get_device_capability(device) >= (8, 0)
    return has_kernel and dtype == torch.bfloat16 and all(size % ALIGNMENT == 0 for size in shape[1:])


def _cast_once_a_step(program: Program, cast: fx.Node) -> None:
    """Casts the parameter itself, and not the view of it that the product takes."""
    view, dtype = cast.all_input_nodes[0], spec(cast).dtype
    is_view = has(view, Trait.PERMUTE | Trait.EXPAND) and facts(view).mode == Mode()
    parameter = view.all_input_nodes[0] if is_view else view
    if (name := facts(parameter).parameter) is None or not program.graph.parameters[name].trained:
        return
    with cast.graph.inserting_before(cast):
        kept = spec(parameter)._replace(dtype=dtype)
        new = partial(add, cast.graph, like=facts(cast), view=True)
        result = new(weight_gradients.cast, (parameter, dtype), spec=kept, kernel="with context")
        if is_view:
            viewed = spec(view)._replace(dtype=dtype)
            result = new(view.target, (result, *view.args[1:]), kwargs=view.kwargs, spec=viewed)
    cast.replace_all_uses_with(result)
