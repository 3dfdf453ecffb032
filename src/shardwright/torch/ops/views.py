"""Ops that move entries without changing them: reshapes, permutations, slices, concatenation, repetition, padding."""

from itertools import accumulate, pairwise, product
from math import prod
from typing import Any

import sympy
import torch
from torch import fx

from shardwright.torch.internals import arguments
from shardwright.torch.nodes import ndim, op_name, size_argument, spec, symbolic
from shardwright.torch.ops.factors import WHOLE, Factor, OpCall, all_but, all_but_last, broadcasting, trailing
from shardwright.torch.ops.registry import Trait, has, register
from shardwright.torch.ops.sharded_op import ShardedOp
from shardwright.torch.program import Sizes

aten, ZERO, ONE = torch.ops.aten, sympy.S.Zero, sympy.S.One
_STACKED_ALONG = {"vstack": 0, "hstack": 1, "column_stack": 1, "dstack": 2}


def _reshape(call: OpCall) -> list[Factor]:
    """Two dimensions go together wherever they overlap in the flattened tensor."""
    before, after = spec(call.first), spec(call.node)
    if before.dtype != after.dtype:
        return [factor._replace(shardable=False) for factor in all_but_last(1)(call)]
    old_sizes, new_sizes = call.sizes.shape(before.shape), call.sizes.shape(after.shape)
    writable = len(call.operands) == 1 and sum(not call.known.knows([size]) for size in after.shape) < 2
    shaped_like = len(call.operands) - 1  # as by `view_as`
    factors = []
    for old, new in product(range(len(old_sizes)), range(len(new_sizes))):
        old_stride, new_stride = prod(old_sizes[old + 1 :]), prod(new_sizes[new + 1 :])
        if max(old_stride, new_stride) < min(old_stride * old_sizes[old], new_stride * new_sizes[new]):
            old_scale, new_scale = sympy.Mul(*before.shape[old + 1 :]), sympy.Mul(*after.shape[new + 1 :])
            dims, scales = (old, *[new] * shaped_like, new), (old_scale, *[new_scale] * shaped_like, new_scale)
            factors.append(Factor(dims, scales, shardable=writable))
    return factors


def _expand(call: OpCall) -> list[Factor]:
    """A size that depends on values could not be written anew for a shard."""
    return [factor._replace(shardable=call.known.knows(spec(call.node).shape)) for factor in broadcasting(call)]


def _local_shape(op: ShardedOp) -> fx.Node:
    local = op.local
    with local.graph.inserting_before(local):
        shape = [size_argument(local.graph, size) if op.known.knows([size]) else -1 for size in spec(local).shape]
    local.target = aten.reshape.default if has(local, Trait.RESHAPE) else aten.expand.default
    local.args, local.kwargs = (local.args[0], shape), {}
    return local


def _permute(call: OpCall) -> list[Factor]:
    probe = torch.empty(tuple(range(2, ndim(call.first) + 2)), device="meta")  # its sizes serve as labels
    order = call.node.target(probe, *call.args[1:], **call.node.kwargs).shape  # type: ignore[operator]
    return call.factors([(call.first, probe.shape)], order)


def _piece_bounds(node: Any, known: Sizes) -> list[sympy.Expr] | None:
    """Where each result of a slice or a split begins, and then where the last ends. `None` if that is not known."""
    name, named = op_name(node), arguments(node)
    size = spec(node.args[0]).shape[named["dim"]]
    given = symbolic([named["start"] or 0] if "start" in named else node.args[1])
    if given is None or named.get("step", 1) != 1 or not known.knows([size, *given]):
        return None

    def position(at: sympy.Expr) -> sympy.Expr:
        at = at + size if known[at] < 0 else at
        return ZERO if known[at] < 0 else size if known[at] > known[size] else at

    if "start" in named:
        return [position(given[0]), position(given[0]) + spec(node).shape[named["dim"]]]
    if isinstance(node.args[1], list | tuple):
        return [ZERO, *map(position, given), size] if name == "tensor_split" else list(accumulate(given, initial=ZERO))
    [number] = given
    if name == "tensor_split":
        return [at * (size // number) + min(at, known[size] % known[number]) for at in range(known[number] + 1)]
    each = (size + number - 1) // number if "chunk" in name else number
    return [*(at * each for at in range(-(-known[size] // max(known[each], 1)))), size]


def _cut(call: OpCall) -> list[Factor]:
    dim, bounds = call.named["dim"] % ndim(call.first), _piece_bounds(call.node, call.known)
    if not bounds or len(bounds) < 2 or len(call.operands) > 1:
        return call.changing([dim])
    starts = [bounds[0 if result is call.node else result.args[1]] for result in call.results]  # type: ignore[index]
    fixed = all(bound.is_Integer for bound in bounds)
    return [*call.changing([dim]), Factor((dim,) * (1 + len(starts)), starts=(ZERO, *starts), shardable=fixed)]


def _local_pieces(op: ShardedOp) -> fx.Node:
    local, named = op.local, arguments(op.local)
    if op.strategy.starts:
        bounds = [int(bound) // op.tp_group.size for bound in _piece_bounds(op.whole, op.known) or ()]
        if "start" in named:
            local.target, local.args = aten.slice.Tensor, (local.args[0], named["dim"], *bounds)
        else:
            lengths = [stop - start for start, stop in pairwise(bounds)]
            local.target, local.args = aten.split_with_sizes.default, (local.args[0], lengths, named["dim"])
        local.kwargs = {}
    return local


def _concatenate(call: OpCall) -> list[Factor]:
    tensors, rank = call.named["tensors"], ndim(call.node)
    dim = _STACKED_ALONG.get(call.name, call.named.get("dim", 0)) % rank
    if any(ndim(tensor) != rank for tensor in tensors):
        return []
    labels = all_but([dim], rank)
    starts = dict(zip(tensors, accumulate((spec(each).shape[dim] for each in tensors), initial=ZERO), strict=False))
    joined = Factor((dim,) * (len(starts) + 1), starts=(*starts.values(), ZERO), shardable=len(starts) == len(tensors))
    return [*call.factors([(tensor, labels) for tensor in tensors], labels), joined]


def _stack(call: OpCall) -> list[Factor]:
    labels = all_but([call.named["dim"] % ndim(call.node)], ndim(call.node))
    return call.factors([(each, [dim for dim in labels if dim is not None]) for each in call.operands], labels)


def _tile(call: OpCall) -> list[Factor]:
    repeats, labels = call.args[1], range(ndim(call.node))
    repeated = [dim for dim, times in zip(reversed(labels), reversed(repeats), strict=False) if times != 1]
    return call.factors(trailing([call.first], labels), labels, dict.fromkeys(repeated, WHOLE))


def _repeat_interleave(call: OpCall) -> list[Factor]:
    repeats, labels = symbolic(call.named["repeats"]), range(ndim(call.first))
    if len(dims := call.dims(len(labels))) != 1 or "self" not in call.named:
        return []
    if repeats is None:
        return call.changing(dims)
    options = {"scales": (*repeats, ONE), "shardable": call.named["output_size"] is None}
    return call.factors([(call.first, labels)], labels, dict.fromkeys(dims, options))


def _pad(call: OpCall) -> list[Factor]:
    return call.changing(-1 - at // 2 for at, amount in enumerate(call.named["pad"]) if amount != 0)


def _as_strided(call: OpCall) -> list[Factor]:
    """The first dimension passes through if it keeps its stride, and the others stay within one of its entries."""
    (shape, strides, *_), (new_shape, new_strides, *_) = spec(call.first), spec(call.node)
    if not shape or (shape[:1], strides[:1]) != (new_shape[:1], new_strides[:1]) or call.named["storage_offset"]:
        return []
    reach = sum((size - 1) * stride for size, stride in zip(new_shape[1:], new_strides[1:], strict=True))
    inner = call.sizes[sympy.Mul(*shape[1:])]
    return call.keeping([0]) if call.sizes[sympy.sympify(reach)] < inner == call.sizes[strides[0]] else []


def _write_through(call: OpCall) -> list[Factor]:
    """A write into a view, whose dimensions are recognised by their strides.

    Where the view starts is not known. So a dimension must be all of the base's, or so short that it cannot matter.
    """
    base, window = (spec(tensor) for tensor in call.args[:2])
    factors = []
    for old, new in product(range(len(base.shape)), range(len(window.shape))):
        fits = window.shape[new] == base.shape[old] or window.shape[new].is_Symbol
        if len(call.operands) == 2 and base.strides[old] == window.strides[new] and fits:
            factors.append(Factor((old, new, old), starts=(ZERO,) * 3))
    return factors


_VIEW = Trait.REARRANGES | Trait.LINEAR
_RESHAPE = Trait.RESHAPE | _VIEW
register("view flatten unflatten ravel squeeze unsqueeze view_as reshape_as", _reshape, _RESHAPE, _local_shape)
register("reshape", _reshape, _RESHAPE | Trait.FUSIBLE, _local_shape)
register("_unsafe_view", _reshape, _RESHAPE | Trait.NO_TRAFFIC, _local_shape)
register("expand broadcast_to", _expand, Trait.EXPAND | Trait.REPEATS, _local_shape)
register("transpose t permute movedim moveaxis swapaxes swapdims mT numpy_T", _permute, Trait.PERMUTE | _VIEW)
register("mH adjoint matrix_H", _permute)
register("atleast_1d.default atleast_2d.default atleast_3d.default", _reshape, Trait.UNSHARDED)
register("slice narrow", _cut, _VIEW, _local_pieces)
register("split chunk split_with_sizes tensor_split unsafe_split unsafe_chunk", _cut, localize=_local_pieces)
register("narrow_copy", _cut, Trait.UNSHARDED)
register("hsplit fliplr", lambda call: call.changing([1]))
register("dsplit", lambda call: call.changing([2]))
register("cat", _concatenate, Trait.FUSIBLE)
register("concat concatenate vstack hstack column_stack dstack", _concatenate)
register("stack", _stack)
register("repeat tile", _tile, Trait.REPEATS)
register("repeat_interleave", _repeat_interleave)
register("pad constant_pad_nd", _pad)
register("unfold", lambda call: call.changing([call.named["dimension"]]))
register("tril triu", all_but_last(2))
register("view_as_real", all_but_last(0))
register("view_as_complex", all_but_last(1))
register("as_strided", _as_strided, Trait.UNSHARDED)
register("write_through", _write_through, Trait.UNSHARDED)
