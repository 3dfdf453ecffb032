"""Runs the 16-bit products of a mixture's experts through torch's grouped product, on weights cast once a step."""

from functools import partial

import torch
from torch import fx

from shardwright.torch.capture.families import GROUPED_PRODUCTS, MOVES
from shardwright.torch.capture.nodes import add, op_name, spec
from shardwright.torch.kernels import weight_gradients
from shardwright.torch.passes.editing import Draft
from shardwright.torch.program import Mode, Program, facts

aten = torch.ops.aten
ALIGNMENT = 8  # torch's grouped product needs rows of a multiple of 16 bytes


def group_experts(program: Program) -> Program:
    calls = [node for node in program.nodes if op_name(node) in GROUPED_PRODUCTS and spec(node).dtype.itemsize == 2]
    if not calls:
        return program
    draft = Draft.copy_of(program)
    for node in map(draft.copies.__getitem__, calls):
        weights = node.all_input_nodes[1]
        if _has_grouped_product(weights):
            node.target = aten._grouped_mm.default
        if op_name(weights) == "to" and facts(weights).mode == Mode():
            _cast_once_a_step(draft, weights)
    return draft.finish()


def _has_grouped_product(weights: fx.Node) -> bool:
    shape, _, dtype, device = spec(weights)
    has_kernel = device.type == "cpu" or torch.cuda.get_device_capability(device) >= (8, 0)
    return has_kernel and dtype == torch.bfloat16 and all(size % ALIGNMENT == 0 for size in shape[1:])


def _cast_once_a_step(draft: Draft, cast: fx.Node) -> None:
    """Casts the parameter itself, and not the view of it that the product takes."""
    view, dtype = cast.all_input_nodes[0], spec(cast).dtype
    is_view = op_name(view) in MOVES and facts(view).mode == Mode()
    parameter = view.all_input_nodes[0] if is_view else view
    if facts(parameter).parameter not in draft.trained:
        return
    draft.keep_cast(parameter, dtype)
    with draft.graph.inserting_before(cast):
        kept = spec(parameter)._replace(dtype=dtype)
        new = partial(add, draft.graph, like=facts(cast), view=True)
        result = new(weight_gradients.cast, (parameter, dtype), spec=kept, kernel="with context")
        if is_view:
            viewed = spec(view)._replace(dtype=dtype)
            result = new(view.target, (result, *view.args[1:]), kwargs=view.kwargs, spec=viewed)
    draft.replace(cast, result)
