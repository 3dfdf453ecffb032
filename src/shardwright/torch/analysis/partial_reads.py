"""Ops that read only some tokens of an operand, chosen by the batch alone: slices, indices and products with a mask."""

from collections.abc import Callable, Collection
from math import prod
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor, fx

from shardwright.torch.internals import tree_leaves
from shardwright.torch.nodes import from_batch_alone, ndim, spec
from shardwright.torch.ops import OpCall, Trait, entry, has
from shardwright.torch.ops.indexing import is_mask
from shardwright.torch.program import ALL_ROWS, facts


class PartialRead(NamedTuple):
    """`flags(needed, shape, *arguments)` has a flag for each token that is read. `shape` is that of the tokens.

    `needed` has a flag for each token of the op's result, or is `None` if all of that is needed.
    """

    operand: fx.Node
    dims: int  # the tokens lie along so many first dimensions
    flags: Callable[..., Tensor]
    arguments: tuple[Any, ...]  # its nodes are known before the step
    result_dims: int | None = None  # the same for the result, if `flags` makes use of `needed`


def known_before_step(graph: fx.Graph) -> set[fx.Node]:
    """The nodes that a replica can compute from its batch before it has heard from the others."""
    found, plain = set[fx.Node](), from_batch_alone(graph)
    for node in graph.nodes:
        if node in plain and found.issuperset(node.all_input_nodes):
            kind, key = facts(node).source or (None, None)
            if kind not in ("total", "pattern") and not (kind == "size" and sympy.sympify(key).has(ALL_ROWS)):
                found.add(node)
    return found


def partial_read(call: OpCall, known: Collection[fx.Node], has_demand: bool) -> PartialRead | None:
    """Tokens have up to two dimensions, and a width at most. With `has_demand`, not all of the result is needed."""
    node = call.node
    if has(node, Trait.REARRANGES) and not has(node, Trait.KEEPS_ENTRIES):
        found = _subscript(call, has_demand)
    elif call.name in ("gather", "take_along_dim"):
        found = _gather(call)
    else:
        found = _assignment(call) if call.name == "index_put" else _masking(call, known)
    given: list[fx.Node] = []
    fx.map_arg(found.arguments if found else (), given.append)
    return found if found and found.operand not in known and all(each in known for each in given) else None


def every_token(needed: Tensor | None, shape: tuple[int, ...]) -> Tensor:
    return torch.ones(shape, dtype=torch.bool, device="cpu")


def labelled(needed: Tensor | None, shape: tuple[int, ...], target: Tensor, ignored: int) -> Tensor:
    """The `flags` of a cross entropy."""
    return target != ignored if needed is None else (target != ignored).flatten() & needed


def _subscript(call: OpCall, has_demand: bool) -> PartialRead | None:
    """Such as `hidden[:, :-1]`, `hidden[:, 0]` and `hidden[labelled]`. A matrix's rows may as well be examples."""
    node, rank, describe = call.node, ndim(call.first), entry(call.node).factors
    if rank not in (2, 3) or describe is None:
        return None
    has_width = any((f.dims[0], f.dims[-1]) == (rank - 1, ndim(node) - 1) and not f.starts for f in describe(call))
    width = (1,) if has_width else ()
    if rank - len(width) > 2 or (rank == 2 and not has_demand and not (has_width and has(node, Trait.LOOKUP))):
        return None
    given = node.target, node.args[1:], node.kwargs, width
    return PartialRead(call.first, rank - len(width), _picked, given, ndim(node) - len(width))


def _gather(call: OpCall) -> PartialRead | None:
    """Along the positions, as to pool each row's last token."""
    node, shape = call.node, spec(call.first).shape
    if len(shape) != 3 or call.named["dim"] not in (1, -2) or not shape[2].is_Integer:
        return None
    return PartialRead(call.first, 2, _picked, (node.target, node.args[1:], node.kwargs, (int(shape[2]),)))


def _assignment(call: OpCall) -> PartialRead | None:
    """Such as `log_probabilities[padding] = 0`."""
    mask, *others = call.named["indices"]
    overwrites = not call.named["accumulate"] and call.first is not call.named["values"]
    if others or not (overwrites and is_mask(mask) and ndim(mask) == 2 and ndim(call.first) <= 3):
        return None
    return PartialRead(call.first, 2, _unmasked, (mask, False))


def _masking(call: OpCall, known: Collection[fx.Node]) -> PartialRead | None:
    """A product with a mask, or a `where`."""
    args: list[Any] = [each if each in call.operands else None for each in call.args]
    if has(call.node, Trait.MULTIPLY):
        choices = [(args[0], args[1], True), (args[1], args[0], True)]
    elif call.name == "where" and len(args) == 3:
        choices = [(args[1], args[0], True), (args[2], args[0], False)]
    else:
        choices = [(args[0], args[1], False)] if call.name == "masked_fill" else []
    for tensor, mask, kept in choices:
        if tensor and mask in known and tensor not in known and args.count(tensor) == 1 and _is_integral(mask):
            is_whole = spec(tensor).shape == spec(call.node).shape
            if is_whole and ndim(mask) == ndim(tensor) <= 3:
                has_width = ndim(tensor) == 3 or (ndim(tensor) == 2 and spec(mask).shape[1] == 1)
                return PartialRead(tensor, ndim(tensor) - (1 if has_width else 0), _unmasked, (mask, kept))
    return None


def _is_integral(mask: fx.Node) -> bool:
    """Whether it comes from flags or whole numbers. Other factors are seldom zero."""
    if (tensor := facts(mask).spec) is None or not (tensor.dtype.is_floating_point or tensor.dtype.is_complex):
        return tensor is not None and bool(tensor.shape)
    keeps_zeros = has(mask, Trait.KEEPS_ENTRIES | Trait.REARRANGES | Trait.MULTIPLY | Trait.DIVIDE)
    return keeps_zeros and any(map(_is_integral, mask.all_input_nodes[: 2 if has(mask, Trait.MULTIPLY) else 1]))


def _picked(
    needed: Tensor | None, shape: tuple[int, ...], op: Any, args: Any, kwargs: Any, width: tuple[int, ...]
) -> Tensor:
    """Runs the op on the tokens' numbers."""
    device = next((each.device for each in (needed, *tree_leaves(args)) if torch.is_tensor(each)), "cpu")
    numbers = torch.arange(prod(shape), device=device)
    picked = op(numbers.view(*shape, *[1] * len(width)).expand(*shape, *width), *args, **kwargs).flatten()
    flags = torch.zeros_like(numbers, dtype=torch.bool)
    return flags.index_fill_(0, picked if needed is None else picked[needed], True)


def _unmasked(needed: None, shape: tuple[int, ...], mask: Tensor, kept: bool) -> Tensor:
    flags = mask.bool() if kept else ~mask.bool()
    return (flags.any(-1) if mask.ndim > len(shape) else flags).expand(shape)
