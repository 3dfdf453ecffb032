"""Finds attention that a model writes out, and the part of its scores that comes from the batch alone."""

from collections.abc import Collection
from typing import Any

import torch
from torch import fx

from shardwright.torch.internals import arguments, tree_leaves
from shardwright.torch.nodes import ndim, op_name, spec
from shardwright.torch.ops import Trait, entry, has
from shardwright.torch.program import facts

LARGEST_FACTOR = 1e4
_FILLS = "masked_fill", "where", "index_put", "scatter", "index_fill", "log"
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


class _MayHideKeysError(Exception):
    """A part of the scores that we cannot work out beforehand may be as low as a mask."""


def mask_term(scores: fx.Node, plain: Collection[fx.Node]) -> Term | None:
    """The scores with zero in place of the products and biases, which are small beside what hides a key.

    `None` if nothing is known to be hidden. That is so if there may be a further mask: where it hides all the keys
    that the first one shows, the others count after all.
    """
    try:
        return _term(scores, plain)
    except _MayHideKeysError:
        return None


def _term(scores: Any, plain: Collection[fx.Node]) -> Term | None:
    if not isinstance(scores, fx.Node):
        return float(scores) or None
    if scores in plain:
        return scores if facts(scores).spec else None
    is_float = scores.op == "call_function" and facts(scores).spec and spec(scores).dtype.is_floating_point
    name, args = op_name(scores) if is_float else "", scores.args
    if name in ("add", "sub") and arguments(scores)["alpha"] == 1:
        left, right = (_term(each, plain) for each in args[:2])
        return (torch.add if name == "add" else torch.sub, left or 0.0, right) if right else left
    if name in ("masked_fill", "where") and len(args) == 3:
        condition, *choices = (args[1], args[2], args[0]) if name == "masked_fill" else args
        if condition in plain:
            return torch.where, condition, *(_term(each, plain) or 0.0 for each in choices)
    if name and has(scores, Trait.MULTIPLY | Trait.DIVIDE) and _is_moderate(args[1]) and not scores.kwargs:
        term = _term(args[0], plain)
        return (torch.mul if has(scores, Trait.MULTIPLY) else torch.div, term, args[1]) if term else None
    if name and has(scores, Trait.COPY | Trait.EXPAND):
        return _term(args[0], plain)
    _require_no_mask(scores, plain)
    return None


def _require_no_mask(scores: fx.Node, plain: Collection[fx.Node]) -> None:
    """Back to the products and the tables that they come from, they have no fill, and nothing from the batch."""
    pending, seen = [scores], {scores}
    while pending:
        node = pending.pop()
        tensors = [each for each in node.all_input_nodes if facts(each).spec or each.op == "call_function"]
        if entry(node).terms:  # of a product, only what is added to it
            tensors = tensors[:1] if "add" in op_name(node) else []
        tensors = tensors[:1] if has(node, Trait.LOOKUP) else tensors
        numbers = [each for each in tree_leaves((node.args, node.kwargs)) if isinstance(each, float)]
        numbers += [each for each in node.args if isinstance(each, int)] if has(node, Trait.ELEMENTWISE) else []
        from_batch = any(each in plain and facts(each).spec and ndim(each) for each in tensors)
        if from_batch or op_name(node) in _FILLS or not all(map(_is_moderate, numbers)):
            raise _MayHideKeysError
        pending += [each for each in tensors if each not in seen and each not in plain]
        seen.update(tensors)


def _is_moderate(number: Any) -> bool:
    return isinstance(number, int | float) and abs(number) < LARGEST_FACTOR
