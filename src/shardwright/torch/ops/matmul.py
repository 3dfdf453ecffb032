"""Matrix products in all their spellings, the layers that are built of them, and linear algebra."""

from collections.abc import Hashable
from dataclasses import replace
from math import prod
from typing import Any, NamedTuple

import sympy
import torch
from torch import fx

from shardwright.core.graph import Work
from shardwright.torch.internals import arguments, tree_leaves
from shardwright.torch.kernels.matmul import is_large
from shardwright.torch.nodes import cast_to, ndim, op_name, set_argument, spec
from shardwright.torch.ops.cost_types import Cost, CostQuery, allocation_bytes, arithmetic, idle_flops, kernel_cost
from shardwright.torch.ops.factors import Factor, OpCall, all_but_last, trailing
from shardwright.torch.ops.registry import Trait, register
from shardwright.torch.ops.sharded_op import ShardedOp
from shardwright.torch.program import Product, facts

aten = torch.ops.aten


class Linear(NamedTuple):
    operand: fx.Node
    matrix: fx.Node
    bias: fx.Node | None
    transposed: bool  # the matrix has a row for each input


def _operands(node: Any) -> Linear:
    if op_name(node) in ("linear", "inner"):
        return Linear(node.args[0], node.args[1], arguments(node).get("bias"), transposed=False)
    if "add" in op_name(node):
        return Linear(node.args[1], node.args[2], node.args[0], transposed=True)
    return Linear(node.args[0], node.args[1], None, transposed=True)


def _is_unscaled(node: fx.Node) -> bool:
    return arguments(node).get("alpha", 1) == arguments(node).get("beta", 1) == 1


def linear_layer(node: fx.Node) -> Linear | None:
    """The op's operands, if it is a linear layer in any spelling."""
    if op_name(node) not in ("linear", "addmm", "matmul", "mm") or not _is_unscaled(node):
        return None
    operand, matrix, bias, _ = layer = _operands(node)
    usual = ndim(matrix) == 2 <= ndim(operand) and spec(node).dtype.is_floating_point and operand is not matrix
    return layer if usual and (bias is None or spec(bias).shape == spec(node).shape[-1:]) else None


def _matmul(call: OpCall) -> list[Factor]:
    left, right, bias, transposed = _operands(call.node)
    if not ndim(left) or not ndim(right) or (ndim(right) > 2 and not transposed):  # which only `inner` allows
        return []
    rows, columns = (["row"] if ndim(left) > 1 else []), (["column"] if ndim(right) > 1 else [])
    batch = range(ndim(call.node) - len(rows) - len(columns))
    result, inner = [*batch, *rows, *columns], ["inner", *columns] if transposed else [*columns, "inner"]
    terms = trailing([left], [*batch, *rows, "inner"]) + trailing([right], [*batch, *inner]) + trailing([bias], result)
    separable = bias is None or (call.name != "baddbmm" and _is_unscaled(call.node))
    return call.factors(terms, result, {"inner": {"bias": bias, "shardable": separable}})


def bias_after_sum(op: ShardedOp, trailing_dims: int = 0) -> fx.Node:
    """Takes the bias out of a product whose terms the ranks share. In the result, `trailing_dims` follow the bias's."""
    local = op.local
    if op.strategy.added is None:
        return op.completed()
    if op_name(local) == "addmm":
        bias, local.target, local.args, local.kwargs = local.args[0], aten.mm.default, local.args[1:3], {}
    else:
        bias = arguments(local)["bias"]
        set_argument(local, "bias", None)
    total, bias = op.completed(), cast_to(bias, spec(op.whole).dtype, facts(op.whole))
    if trailing_dims:
        ones = (sympy.S.One,) * trailing_dims
        column = spec(bias)._replace(shape=spec(bias).shape + ones, strides=spec(bias).strides + ones)
        bias = op.add(aten.reshape.default, bias, list(map(int, column.shape)), spec=column, view=True)
    return op.add(aten.add.Tensor, total, bias)


def by_autograd(node: fx.Node, weight: fx.Node) -> Product:
    """A weight gradient that is deferred by asking autograd twice."""
    return Product("other", None, weight, None)


def _weight_product(node: fx.Node, weight: fx.Node) -> Product:
    layer = linear_layer(node)
    if not layer or layer.matrix is not weight or facts(node).mode.autocast:
        return by_autograd(node, weight)
    if layer.bias is not None and not facts(layer.bias).parameter:
        return by_autograd(node, weight)
    return Product("matmul" if layer.transposed else "linear", layer.operand, weight, layer.bias)


def _kept_cast(node: fx.Node) -> tuple[fx.Node, torch.dtype] | None:
    product = facts(node).product
    return (product.weight, spec(node).dtype) if product and product.kind != "other" else None


def _linear_cost(query: CostQuery) -> Cost | None:
    """The cost of the runtime's own linear layer, which adds straight into the weight's gradient."""
    product, result = facts(query.node).product, query.result
    if product is None or product.operand is None:
        return None
    operand, weight = query.values[product.operand], query.values[product.weight]
    flops, dtype = 2 * prod(result.shape) * operand.shape[-1], arithmetic(result.dtype)
    cast_bytes, matrix_bytes = (prod(each.shape) * result.dtype.itemsize for each in (operand, weight))
    casts, narrow = operand.dtype != result.dtype, result.dtype.itemsize < 4
    gradient_bytes = prod(weight.shape) * max(weight.dtype.itemsize, 4)  # a 16-bit product is added to it afterwards
    moved_bytes = cast_bytes + matrix_bytes + result.size_bytes + (operand.size_bytes + cast_bytes if casts else 0)
    bias_bytes, bias_kernels = (0, 0) if product.extra is None else (result.size_bytes, 2)
    tokens, inputs, outputs = prod(result.shape[:-1]), operand.shape[-1], result.shape[-1]

    is_fastest = query.platform == "cpu" and is_large(tokens, tokens, inputs, outputs)

    def work(kernels: int, sides: tuple[int, int, int], new_bytes: int = 0, like_torch: bool = False) -> Work:
        idle = 0 if is_fastest and not like_torch else idle_flops(query.platform, *sides)
        return Work(flops, moved_bytes + allocation_bytes(query.platform, new_bytes), kernels, dtype, idle_flops=idle)

    return Cost(
        work(3, (tokens, inputs, outputs), result.size_bytes, query.like_torch),
        work(3, (tokens, outputs, inputs), operand.size_bytes) if operand.differentiable else Work(kernels=2),
        () if casts else (list(query.values).index(product.operand),),
        saved_bytes=cast_bytes if casts else 0,
        scratch_bytes=max(operand.size_bytes if operand.differentiable else 0, matrix_bytes if narrow else 0),
        weight=replace(
            work(2 + bias_kernels, (outputs, tokens, inputs)),
            moved_bytes=moved_bytes + gradient_bytes * (3 if narrow else 1) + bias_bytes,
        ),
    )


def _inner_size(call: OpCall) -> sympy.Expr:
    return sympy.Mul(*spec(_operands(call.node).operand).shape[-1:])


def _einsum_labels(call: OpCall) -> tuple[list[tuple[fx.Node, list[Hashable]]], list[Hashable]]:
    """The labels of each operand, and those of the result."""
    left, arrow, right = call.named["equation"].replace(" ", "").partition("->")
    if not arrow:
        right = "..." + "".join(sorted(letter for letter in left if letter.isalpha() and left.count(letter) == 1))

    def labels(term: str, tensor: fx.Node) -> list[Hashable]:
        before, dots, after = term.partition("...")
        return [*before, *range(len(before) + len(after) - ndim(tensor) if dots else 0, 0), *after]

    pairs = zip(left.split(","), call.named["tensors"], strict=True)
    return [(tensor, labels(term, tensor)) for term, tensor in pairs], labels(right, call.node)


def batched_product(einsum: OpCall) -> bool | None:
    """Whether an einsum that is a batch of matrix products has its right operand transposed. `None` for any other."""
    terms, result = _einsum_labels(einsum)
    if (
        len(terms) != 2
        or len(result) < 3
        or any(len(set(own)) != len(result) for own in (result, *(t[1] for t in terms)))
    ):
        return None
    (_, left), (_, right), (*batch, row, column) = *terms, result
    inner, sizes = left[-1], [spec(tensor).shape[own.index(left[-1])] for tensor, own in terms if left[-1] in own]
    if left != [*batch, row, inner] or inner == column or len(sizes) != 2 or (sizes[0] == 1) != (sizes[1] == 1):
        return None
    return {(*batch, inner, column): False, (*batch, column, inner): True}.get(tuple(right))


def _einsum_terms(call: OpCall) -> sympy.Expr:
    terms, result = _einsum_labels(call)
    sizes = {label: size for t, own in terms for label, size in zip(own, spec(t).shape, strict=True) if size != 1}
    return sympy.Mul(*(size for label, size in sizes.items() if label not in result)) if terms[1:] else sympy.S.Zero


def _tensordot(call: OpCall) -> list[Factor]:
    terms, result = [], []
    for side, (tensor, dims) in enumerate(zip(call.args[:2], call.args[2:4], strict=True)):
        summed = {dim % ndim(tensor): at for at, dim in enumerate(dims)}
        terms.append((tensor, [summed.get(dim, (side, dim)) for dim in range(ndim(tensor))]))
        result += [(side, dim) for dim in range(ndim(tensor)) if dim not in summed]
    return call.factors(terms, result)


def _grouped(call: OpCall) -> list[Factor]:
    tokens, weight = call.operands[:2]
    if (ndim(tokens), ndim(weight)) != (2, 3) or call.named.get("bias") is not None:
        return []
    return call.factors([(tokens, (None, "inner")), (weight, (None, "inner", "column"))], (None, "column"))


def _grouped_cost(query: CostQuery) -> Cost:
    """FlopCounterMode counts nothing for it."""
    tokens, weights = query.operands[:2]
    cost, experts = kernel_cost(query, 2 * prod(query.result.shape) * tokens.shape[-1]), prod(weights.shape[:-2])
    inner, columns = weights.shape[-2:]
    idle = idle_flops(query.platform, -(-tokens.shape[0] // experts), inner, columns, experts)
    forward = replace(cost.forward, idle_flops=idle)
    if facts(query.node).product:
        return replace(cost, forward=forward, backward=forward, weight=forward)
    backward = replace(cost.backward, idle_flops=2 * idle if query.differentiable else 0)
    return replace(cost, forward=forward, backward=backward)


def _recurrent(call: OpCall) -> list[Factor]:
    """The states have their batch dimension second, whatever the sequences have. Packed sequences have none."""
    if "batch_first" not in call.named:
        return []
    dims = dict.fromkeys([*call.operands, *call.results], 1) | dict.fromkeys(call.named["params"])
    sequences = [call.first, *(result for result in call.results if result.args[1] == 0)]
    return [Factor(tuple((dims | dict.fromkeys(sequences, 0 if call.named["batch_first"] else 1)).values()))]


def _recurrent_cell(call: OpCall) -> list[Factor]:
    return call.keeping([0], *tree_leaves(call.named["hx"]))


def _outer(call: OpCall) -> list[Factor]:
    return call.factors(zip(call.args, "ij", strict=True), "ij")


def _distances(call: OpCall) -> list[Factor]:
    batch = range(ndim(call.node) - 2)
    terms = trailing(call.args[:1], [*batch, "i", None]) + trailing(call.args[1:2], [*batch, "j", None])
    return call.factors(terms, [*batch, "i", "j"])


def _matrices(call: OpCall) -> list[Factor]:
    """A function of each matrix in a batch. A right-hand side of one rank less might be vectors or matrices."""
    if call.name in ("linalg_solve", "linalg_solve_ex") and ndim(call.args[1]) == ndim(call.first) - 1:
        return []
    batch = range(max(map(ndim, call.operands)) - 2)
    return call.factors(trailing(call.args[:2], [*batch, None, None]), batch)


_LAYER = {"terms": _inner_size, "product": _weight_product, "kept_cast": _kept_cast, "cost": _linear_cost}
_GROUPED = {"traits": Trait.GROUPED_MATMUL, "terms": _inner_size, "cost": _grouped_cost}
register("linear addmm matmul mm bmm", _matmul, Trait.BROADCASTS, bias_after_sum, **_LAYER)
register("baddbmm", _matmul, Trait.BROADCASTS, terms=_inner_size)
register("dot vdot mv inner linalg_matmul", _matmul, Trait.UNSHARDED, terms=_inner_size)
register("einsum", lambda call: call.factors(*_einsum_labels(call)), Trait.BROADCASTS, terms=_einsum_terms)
register("linalg_householder_product orgqr", all_but_last(2, "tau", "input2"), Trait.UNSHARDED)
register("_grouped_mm", _grouped, product=by_autograd, **_GROUPED)
register("transformers::grouped_mm_fallback", _grouped, **_GROUPED)
register("tensordot", _tensordot, Trait.UNSHARDED)
register("outer ger", _outer, Trait.UNSHARDED)
register("bilinear", all_but_last(1, "input2"), Trait.UNSHARDED)
register("_scaled_mm _scaled_mm_v2 _int_mm", all_but_last(1), Trait.UNSHARDED)
register("cdist", _distances, Trait.UNSHARDED | Trait.BROADCASTS)
register("lstm gru rnn_tanh rnn_relu", _recurrent, Trait.UNSHARDED)
register("lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell", _recurrent_cell, Trait.UNSHARDED)
register(
    "inverse cholesky det logdet slogdet matrix_exp matrix_power linalg_inv linalg_cholesky linalg_det linalg_slogdet "
    "linalg_matrix_exp linalg_matrix_power linalg_pinv linalg_qr linalg_svd linalg_svdvals linalg_eigh linalg_eigvalsh "
    "linalg_solve linalg_solve_triangular svd qr cholesky_solve cholesky_inverse triangular_solve pinverse geqrf "
    "linalg_cholesky_ex linalg_inv_ex linalg_solve_ex linalg_cond linalg_eig linalg_eigvals linalg_lu "
    "linalg_lu_factor linalg_lu_factor_ex linalg_ldl_factor linalg_ldl_factor_ex linalg_matrix_rank _lu_with_info",
    _matrices,
    Trait.UNSHARDED,
)
