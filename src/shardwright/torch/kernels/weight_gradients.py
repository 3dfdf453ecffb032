"""Products with a weight, whose backward pass comes in two parts: the input's gradient now, the weight's when we like.

A matrix's or a table's gradient is also added straight into `.grad`. Autograd would first make a tensor of the weight's
size for each microbatch, which takes as long as the product itself when microbatches are small.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from shardwright.torch.internals import has_gradient_hooks, is_plain_parameter
from shardwright.torch.kernels import matmul


class Context(NamedTuple):
    """What a stage's code needs besides its inputs."""

    postpone: Callable[[Callable[[], None]], None]  # takes the work on a weight's gradient
    anchor: Tensor  # requires a gradient and never gets one, so that autograd visits an op whose weight it cannot see
    new_gradient: Callable[[Tensor], Tensor]  # for a new gradient
    generators: tuple[torch.Generator, ...]
    autocast: Callable[[], AbstractContextManager[Any]]  # the caller's
    casts: dict[tuple[int, torch.dtype], Tensor]  # weights in a lower precision, made once a step
    added: Callable[[Tensor], object] = id  # hears of each weight whose gradient has just been added to
    before_segment: Callable[[Sequence[Any]], object] = id  # hears of the sources that are about to be computed with
    loss_weight: float | None = 1.0  # the gradient that the loss will get; None if this pass will have no backward pass
    while_waiting: Callable[[], object] = object  # does postponed work, while a gradient's collective is under way
    replaying: bool = False  # this forward pass runs only to restore what the backward pass needs


def linear(
    context: Context,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    transposed: bool,
    dtype: torch.dtype,
    like_torch: bool,
    is_unread: bool = False,
) -> Tensor:
    """`weight` has a row for each output, or for each input if it is `transposed`. Autocast has chosen `dtype`.

    If the backward pass never reads the result, a replay gets zeros for it.
    """
    if adds_own_gradient(weight, bias):
        rest = context, weight, bias, transposed, like_torch
        return _Linear.apply(x.to(dtype), context.anchor, rest, is_unread and context.replaying)
    return matmul.frozen_linear(x, weight, bias, transposed, like_torch)


def lookup(context: Context, indices: Tensor, table: Tensor, padding: int) -> Tensor:
    if _is_ours(table):
        return _Lookup.apply(indices, context.anchor, (context, table, padding))
    return torch.embedding(table, indices, padding)


def cast(context: Context, weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Like `weight.to(dtype)`, but all of a step's microbatches share the copy."""
    if _is_ours(weight):
        return _Cast.apply(context.anchor, (context, weight, cast_for_step(context, weight, dtype)))
    return weight.to(dtype)


def parted(op: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Defers the weight gradient of any other op, by asking autograd for it apart from the inputs' gradients."""

    def in_two_parts(context: Context, *args: Any, **kwargs: Any) -> Tensor:
        weights = [value for value in args if isinstance(value, nn.Parameter) and value.requires_grad]
        if not (weights and all(map(_is_ours, weights))):
            return op(*args, **kwargs)
        own = {at: value for at, value in enumerate(args) if isinstance(value, nn.Parameter)}

        def call(*others: Any) -> Tensor:
            return op(*(own.get(at, value) for at, value in enumerate(others)), **kwargs)

        others = [None if at in own else value for at, value in enumerate(args)]
        return _Parted.apply((context.postpone, call, list(set(weights))), context.anchor, *others)

    return in_two_parts


def adds_own_gradient(weight: Tensor, bias: Tensor | None) -> bool:
    """Whether a linear layer's gradients may go straight into `.grad`."""
    return _is_ours(weight) and (bias is None or not bias.requires_grad or _is_ours(bias))


def cast_for_step(context: Context, weight: Tensor, dtype: torch.dtype) -> Tensor:
    """The weight's values in that dtype. The copy of one that is being trained is kept until the step ends."""
    if not _is_ours(weight):
        return weight.detach().to(dtype)
    return _kept_cast(context, weight, dtype)


def forget_casts(context: Context, weights: Iterable[Tensor]) -> None:
    """Of weights that are being freed. A backward pass casts them again."""
    freed = set(map(id, weights))
    for key in [key for key in context.casts if key[0] in freed]:
        del context.casts[key]


def _kept_cast(context: Context, weight: Tensor, dtype: torch.dtype) -> Tensor:
    if (id(weight), dtype) not in context.casts:
        context.casts[id(weight), dtype] = weight.detach().to(dtype)
    return context.casts[id(weight), dtype]


def add_weight_gradients(
    context: Context, weight: Tensor, bias: Tensor | None, x: Tensor, gradient: Tensor, transposed: bool
) -> None:
    """Adds a linear layer's weight gradients, from its input and its result's gradient as matrices."""
    if weight.requires_grad:
        left, right = (x, gradient) if transposed else (gradient, x)
        if not x.dtype == weight.dtype == weight.grad_dtype:
            _gradient(context, weight).add_(left.t() @ right)
        elif weight.grad is None:
            weight.grad = matmul.add_product(context.new_gradient(weight), left.t(), right, overwrite=True)
        else:
            matmul.add_product(_gradient(context, weight), left.t(), right)
    if bias is not None and bias.requires_grad:
        _gradient(context, bias).add_(gradient.sum(0, dtype=bias.grad_dtype))


def _is_ours(weight: Tensor) -> bool:
    """A hook expects to see the gradient, so autograd keeps such a weight."""
    trains = torch.is_grad_enabled() and weight.requires_grad
    return trains and is_plain_parameter(weight) and not has_gradient_hooks(weight)


def _gradient(context: Context, weight: Tensor) -> Tensor:
    if weight.grad is None:
        # A gradient in a wider dtype lasts only for the step, so its memory is not kept for the next.
        is_wide = weight.grad_dtype != weight.dtype
        weight.grad = (
            torch.empty_like(weight, dtype=weight.grad_dtype) if is_wide else context.new_gradient(weight)
        ).zero_()
    elif weight.grad.is_sparse:
        weight.grad = weight.grad.to_dense()
    return weight.grad


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, anchor: Tensor, rest: Any, skips: bool) -> Tensor:
        context, weight, bias, transposed, like_torch = ctx.rest = rest
        ctx.save_for_backward(x)
        if skips:
            return x.new_zeros(*x.shape[:-1], weight.shape[1 if transposed else 0])
        matrix = _kept_cast(context, weight, x.dtype)
        return matmul.linear(x, matrix.t() if transposed else matrix, bias, like_torch)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        context, weight, bias, transposed, _ = ctx.rest
        x, rows = ctx.saved_tensors[0].detach(), gradient.flatten(0, -2)

        def add_to_weights() -> None:
            add_weight_gradients(context, weight, bias, x.flatten(0, -2), rows, transposed)
            context.added(weight)

        context.postpone(add_to_weights)
        if not ctx.needs_input_grad[0]:
            return None, None, None, None
        matrix = _kept_cast(context, weight, x.dtype)
        return matmul.linear(rows, matrix if transposed else matrix.t()).view(x.shape), None, None, None


class _Cast(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: Tensor, rest: Any) -> Tensor:
        ctx.rest = rest
        return rest[2].detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        context, weight, _ = ctx.rest
        _gradient(context, weight).add_(gradient)
        context.added(weight)
        return None, None


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, indices: Tensor, anchor: Tensor, rest: Any) -> Tensor:
        ctx.rest = rest
        ctx.save_for_backward(indices)
        return torch.embedding(rest[1], indices)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        context, table, padding = ctx.rest
        indices = ctx.saved_tensors[0].flatten()

        def add_to_table() -> None:
            rows = gradient.reshape(len(indices), table.shape[1]).to(table.grad_dtype)
            if padding >= 0:
                rows = rows.masked_fill((indices == padding).unsqueeze(1), 0)
            if table.is_cuda:  # each of these adds in a fixed order on its own platform only
                _gradient(context, table).index_put_((indices,), rows, accumulate=True)
            else:
                _gradient(context, table).index_add_(0, indices, rows)

        context.postpone(add_to_table)
        return None, None, None


class _Parted(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rest: Any, anchor: Tensor, *args: Any) -> Tensor:
        postpone, call, weights = rest
        wanted = ctx.needs_input_grad[2:]
        leaves = [
            value.detach().requires_grad_() if wants else value for value, wants in zip(args, wanted, strict=True)
        ]
        with torch.enable_grad():
            result = call(*leaves)
        inputs = [leaf for leaf, wants in zip(leaves, wanted, strict=True) if wants]
        ctx.inner = [(postpone, weights, inputs, get_gradient_edge(result))]
        return result.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        postpone, weights, inputs, edge = ctx.inner.pop()
        found = iter(torch.autograd.grad([edge], inputs, [gradient], retain_graph=True) if inputs else ())
        postpone(lambda: torch.autograd.backward([edge], [gradient], inputs=weights))
        return tuple(next(found) if wants and at > 1 else None for at, wants in enumerate(ctx.needs_input_grad))
