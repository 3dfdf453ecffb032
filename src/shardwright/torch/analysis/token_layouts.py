"""Where the tokens lie in a tensor, and whether an op treats each of them on its own."""

from collections.abc import Iterable, Sequence
from functools import cache
from typing import NamedTuple

import sympy
import torch
from torch import fx

from shardwright.torch.nodes import is_random, ndim, spec
from shardwright.torch.ops import OpCall, Trait, entry, has
from shardwright.torch.program import facts

ONE, SLICE = sympy.S.One, torch.ops.aten.slice.Tensor
Shape = tuple[sympy.Expr, ...]


class Axis(NamedTuple):
    """Entry `i` along `dim` has the coordinate `i // stride % size`."""

    dim: int
    stride: sympy.Expr
    size: sympy.Expr


TokenLayout = tuple[Axis, ...]
"""The coordinates that number the tokens, the most significant first. Usually they are the row and the position."""


def along(shape: Sequence[sympy.Expr], dims: Iterable[int]) -> TokenLayout:
    return simplified(Axis(dim, ONE, shape[dim]) for dim in dims)


def simplified(axes: Iterable[Axis]) -> TokenLayout:
    """Equal layouts become equal tuples."""
    result: list[Axis] = []
    for axis in axes:
        if result and result[-1].dim == axis.dim and ratio(result[-1].stride, axis.stride * axis.size) == 1:
            result[-1] = axis._replace(size=axis.size * result[-1].size)
        elif axis.size != 1:
            result.append(axis)
    return tuple(result)


def count(layout: TokenLayout) -> sympy.Expr:
    return sympy.Mul(*(axis.size for axis in layout))


def packed_shape(shape: Shape, layout: TokenLayout, tokens: sympy.Symbol) -> Shape:
    """The last axis has all the `tokens`, and the others have size 1. The tensor may be broadcast along any of them."""
    sizes = list(shape)
    for dim in {axis.dim for axis in layout}:
        sizes[dim] = ONE if shape[dim] == 1 else _rest(shape[dim], count(tuple(a for a in layout if a.dim == dim)))
    sizes[layout[-1].dim] *= tokens
    return tuple(sizes)


def packed_stride(layout: TokenLayout) -> sympy.Expr:
    """Of the tokens along their dimension, once they are packed."""
    last = layout[-1]
    within = [axis for axis in layout[:-1] if axis.dim == last.dim and ratio(last.stride, axis.stride * axis.size)]
    return _rest(last.stride, count(tuple(within)))


def spans(tensor: fx.Node, rank: int, layout: TokenLayout) -> list[bool]:
    """For each axis, whether an operand that is broadcast to that rank varies along it."""
    shape = (ONE,) * (rank - ndim(tensor)) + spec(tensor).shape
    return [shape[axis.dim] != 1 for axis in layout]


def operand_layouts(call: OpCall, layout: TokenLayout) -> dict[fx.Node, TokenLayout] | None:
    """From the result's layout, those of the operands that have tokens. `None` unless the op keeps the tokens apart.

    An operand of an elementwise op may lack some of the axes. Its layout then counts dimensions as the result does.
    """
    node, result = call.node, spec(call.results[0])
    # These read memory by strides, or draw one number for many entries.
    if call.name.startswith("as_strided") or (is_random(node) and has(node, Trait.UNSHARDED)):
        return None
    if has(node, Trait.RESHAPE):
        source = spec(call.first)
        before = _before_reshape(source.shape, result.shape, layout) if source.dtype == result.dtype else None
        return None if before is None else {call.first: before}
    if has(node, Trait.ELEMENTWISE):
        found = {each: spans(each, len(result.shape), layout) for each in call.operands}
        fills_its_dim = ratio(result.shape[layout[-1].dim], layout[-1].size) == 1
        can_gather = fills_its_dim or all(own[-1] for own in found.values() if any(own))
        return {each: layout for each, own in found.items() if any(own)} or None if can_gather else None
    if (views := facts(node).through) is not None:  # a write into slices of other dimensions, as of a key's two parts
        cut = [
            args[0] % len(result.shape) if view is SLICE and args else None
            for view, (args, _) in zip(views, call.args[2], strict=True)
        ]
        apart = None not in cut and not any(axis.dim in cut for axis in layout) and len(call.operands) == 2
        return (
            dict.fromkeys(call.operands, layout)
            if apart and spec(call.args[1]).shape[:-1] == result.shape[:-1]
            else None
        )
    describe = entry(node).factors
    plain = [f for f in (describe(call) if describe else ()) if not (f.scales or f.starts or f.groups or f.vocabulary)]
    factors = [next((factor for factor in plain if factor.dims[-1] == axis.dim), None) for axis in layout]
    layouts = {}
    for at, operand in enumerate(call.operands):
        dims = [factor.dims[at] for factor in factors if factor]
        if len(dims) < len(layout) or len({dim is None for dim in dims}) > 1:
            return None
        pairs = [(axis, dim) for axis, dim in zip(layout, dims, strict=True) if dim is not None]
        sizes = [(spec(operand).shape[dim], result.shape[axis.dim]) for axis, dim in pairs]
        if any(ratio(own, its) != 1 for own, its in sizes):  # it is tiled, or only its start is used
            return None
        if pairs:
            layouts[operand] = tuple(axis._replace(dim=dim) for axis, dim in pairs)
    return layouts or None


@cache
def _before_reshape(before: Shape, after: Shape, layout: TokenLayout) -> TokenLayout | None:
    """Each axis is a range of strides in the flattened tensor, which may run over several dimensions."""
    flat = simplified(Axis(0, axis.stride * sympy.Mul(*after[axis.dim + 1 :]), axis.size) for axis in layout)
    axes: list[Axis] = []
    for _, stride, size in flat:
        pieces = []
        for dim in reversed(range(len(before))):
            within = ratio(stride, sympy.Mul(*before[dim + 1 :]))
            room = None if within is None else ratio(before[dim], within)
            if size == 1 or within is None or room is None or room == 1:
                continue
            taken = size if ratio(room, size) else room
            if not (rest := ratio(size, taken)):
                return None
            pieces.append(Axis(dim, within, taken))
            stride, size = stride * taken, rest
        if size != 1:
            return None
        axes += reversed(pieces)
    return simplified(axes)


@cache
def ratio(size: sympy.Expr, part: sympy.Expr) -> sympy.Expr | None:
    """`None` unless it is a whole number at any sizes."""
    ratio = size / part if (size / part).is_integer else sympy.cancel(size / part)
    return sympy.factor(ratio) if part != 0 and ratio.is_integer and ratio != 0 else None


def _rest(size: sympy.Expr, part: sympy.Expr) -> sympy.Expr:
    """Two sizes that broadcasting holds equal may be spelt differently, so this can be a fraction in form."""
    return ratio(size, part) or size / part
