"""Finds the ops whose weight gradient is worth computing apart from their input gradient."""

from collections.abc import Collection
from typing import Any

import torch
from torch import fx

from shardwright.torch.capture.nodes import op_name, spec
from shardwright.torch.internals import arguments
from shardwright.torch.program import Product, facts

_OTHERS = ("linear", "addmm", "matmul", "mm", "bmm", "conv", "_grouped_mm")


def find_product(node: fx.Node, trained: Collection[str]) -> Product | None:
    """For an op that a gradient passes through."""

    def parameter(value: Any) -> str | None:
        return facts(value).parameter if isinstance(value, fx.Node) else None

    known, name, named = facts(node), op_name(node), arguments(node)
    args: Any = node.args
    weights = [value for value in args if parameter(value) in trained and len(spec(value).shape) > 1]
    if len(weights) != 1 or known.spec is None or known.in_place or known.updates or known.mode.no_grad:
        return None
    weight, dtype = weights[0], known.spec.dtype
    if name == "embedding":
        # Adding row by row into a 16-bit gradient would round more than torch does.
        usual = dtype in (torch.float32, torch.float64) and not (named["sparse"] or named["scale_grad_by_freq"])
        return Product("lookup", named["indices"], weight, named["padding_idx"]) if usual else None
    operand = bias = None
    if name == "linear" and named["weight"] is weight:
        operand, bias = named["input"], named["bias"]
    elif name == "addmm" and named["mat2"] is weight and named["beta"] == named["alpha"] == 1:
        operand, bias = named["mat1"], named["self"]
    elif name in ("matmul", "mm") and node.args[1] is weight:
        operand = node.all_input_nodes[0]
    if (
        operand is not None
        and dtype.is_floating_point
        and len(spec(weight).shape) == 2 <= len(spec(operand).shape)
        and (bias is None or (parameter(bias) and spec(bias).shape == known.spec.shape[-1:]))
        and not known.mode.autocast
    ):
        return Product("linear" if name == "linear" else "matmul", operand, weight, bias)
    return Product("other", None, weight, None) if name.startswith(_OTHERS) else None
