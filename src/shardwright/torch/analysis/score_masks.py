"""Finds attention that a model writes out, and the part of its scores that comes from the batch alone."""

from collections.abc import Collection
from typing import Any

import torch
from torch import fx

from shardwright.torch.internals import arguments
from shardwright.torch.nodes import ndim, op_name, spec
from shardwright.torch.ops import Trait, has
from shardwright.torch.program import facts

Term = Any
"""A number, a node that depends on the batch alone, or a tuple of a function and the terms that it takes."""


def softmax_behind(product: fx.Node, plain: Collection[fx.Node]) -> fx.Node | None:
    """The softmax over keys that the left operand of a batched product comes from, by steps that keep its zeros."""
    if op_name(product) not in ("matmul", "bmm") or len(product.all_input_nodes) != 2 or ndim(product) not in (3, 4):
        return None
    weights = product.all_input_nodes[0]
    shape = spec(weights).shape
    while weights.op == "call_function" and facts(weights).spec and spec(weights).shape == shape:
        name, named = op_name(weights), arguments(weights)
        if name == "softmax":
            return weights if named["dim"] % len(shape) == len(shape) - 1 else None
        if has(weights, Trait.MULTIPLY):
            weights = next((each for each in weights.all_input_nodes if each not in plain), weights.all_input_nodes[0])
        elif has(weights, Trait.COPY | Trait.RESHAPE) or name in ("dropout", "nan_to_num"):
            weights = weights.all_input_nodes[0]
        elif name == "masked_fill" and named["value"] == 0:
            weights = named["self"]
        else:
            return None
    return None


def mask_term(scores: Any, plain: Collection[fx.Node]) -> Term | None:
    """The scores with zero in place of all that comes from the weights, which is small beside what hides a key."""
    if not isinstance(scores, fx.Node):
        return float(scores) or None
    if scores in plain:
        return scores if facts(scores).spec else None
    if scores.op != "call_function" or not facts(scores).spec or not spec(scores).dtype.is_floating_point:
        return None
    name, args = op_name(scores), scores.args
    if name == "add" and arguments(scores)["alpha"] == 1:
        terms = [term for each in args[:2] if (term := mask_term(each, plain))]
        return (torch.add, *terms) if len(terms) == 2 else next(iter(terms), None)
    if name in ("masked_fill", "where") and len(args) == 3:
        condition, *choices = (args[1], args[2], args[0]) if name == "masked_fill" else args
        return (
            (torch.where, condition, *(mask_term(each, plain) or 0.0 for each in choices))
            if condition in plain
            else None
        )
    if has(scores, Trait.MULTIPLY | Trait.DIVIDE) and isinstance(args[1], int | float) and not scores.kwargs:
        term = mask_term(args[0], plain)
        return (torch.mul if has(scores, Trait.MULTIPLY) else torch.div, term, args[1]) if term else None
    return mask_term(args[0], plain) if has(scores, Trait.COPY | Trait.EXPAND) else None
