"""A linear layer and the cross entropy of its logits, for a few tokens at a time.

The loss's gradient with respect to each token's loss is usually known beforehand: it is one over the number of labels.
A chunk's gradients are then computed while its logits are at hand, in the forward pass, and nothing is computed twice.
Otherwise the backward pass computes the logits again.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from shardwright.core.placement import REPLICATE, Shard
from shardwright.torch.collectives import AxisGroup
from shardwright.torch.kernels import matmul, vocabulary
from shardwright.torch.kernels.fp32_accumulation import keep_gradient_in, summing_dtype
from shardwright.torch.kernels.packing import Selection
from shardwright.torch.kernels.weight_gradients import Context, add_weight_gradients, adds_own_gradient, cast_for_step

FEWEST_TOKENS, MOST_TOKENS = 256, 2048


def tokens_per_chunk(width: int) -> int:
    """A chunk's logits are about the size of the weight. Each chunk reads the weight and adds to all of its gradient,
    so with much smaller chunks the products would wait for memory."""
    return min(max(width, FEWEST_TOKENS), MOST_TOKENS)


@dataclass(frozen=True, eq=False)
class ChunkedLoss:
    """What is constant about one such loss. Under tensor parallelism, each rank has a stretch of the classes."""

    transposed: bool  # the weight has a row for each input, and not for each class
    ignore_index: int
    smoothing: float
    stretch: tuple[int, int, int]  # where this rank's classes start and stop, and how many there are in all
    transform: Callable[..., Tensor] | None  # of the logits, entry by entry, such as a scale or a soft cap
    token_gradients: Callable[..., Tensor] | None  # of the program's loss with respect to this op's result, if known
    tp_group: AxisGroup = field(default_factory=lambda: AxisGroup(1))

    def on_packed_tokens(self) -> "ChunkedLoss":
        """The same loss of a selection of the tokens, which it takes as the first of its `sources`."""
        if (of_all := self.token_gradients) is None:
            return self

        def token_gradients(tokens: int, selection: Selection, *sources: Any) -> Tensor:
            return of_all(selection.among, *sources)[selection.indices]

        return replace(self, token_gradients=token_gradients)

    def shared_among(self, ranks: int) -> "ChunkedLoss":
        """The same loss on each of so many ranks, which will sum their gradients."""
        of_all = self.token_gradients
        return replace(self, token_gradients=of_all and (lambda *arguments: of_all(*arguments) / ranks))

    def linear_cross_entropy(
        self,
        context: Context,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        target: Tensor,
        class_weights: Tensor | None,
        operands: Sequence[Any],
        sources: Sequence[Any],
    ) -> Tensor:
        """Each token's loss. `operands` are further arguments of `transform`, and `sources` of `token_gradients`."""
        upstream = None
        if self.token_gradients and context.loss_weight is not None and torch.is_grad_enabled():
            upstream = self.token_gradients(len(target), *sources) * context.loss_weight
        call = _Call(self, context, target, class_weights, upstream, cast_for_step(context, weight, hidden.dtype))
        # Autograd must not see a weight whose gradient we add to ourselves, or it would make one of zeros.
        own = adds_own_gradient(weight, bias)
        tracked, untracked = ((None, None), (weight, bias)) if own else ((weight, bias), None)
        return _LinearCrossEntropy.apply((call, untracked), context.anchor, hidden, *tracked, *operands)


class _Call(NamedTuple):
    loss: ChunkedLoss
    context: Context
    target: Tensor
    class_weights: Tensor | None
    upstream: Tensor | None  # the gradient that the result will get
    matrix: Tensor  # the weight, in the dtype of the products


class _LinearCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rest: Any, anchor: Tensor, *inputs: Any) -> Tensor:
        call, parameters = ctx.rest = rest
        losses, ctx.gradients = _run(call, parameters, inputs, ctx.needs_input_grad[2:])
        if call.upstream is None:
            ctx.numbers = [None if torch.is_tensor(value) else value for value in inputs]
            ctx.save_for_backward(*(value if torch.is_tensor(value) else None for value in inputs))
        return losses

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        (call, parameters), gradients = ctx.rest, ctx.gradients
        del ctx.rest, ctx.gradients
        if call.upstream is None:
            inputs = [n if tensor is None else tensor for tensor, n in zip(ctx.saved_tensors, ctx.numbers, strict=True)]
            gradients = _run(call._replace(upstream=gradient), parameters, inputs, ctx.needs_input_grad[2:])[1]
        if parameters:
            call.context.added(parameters[0])
        return None, None, *gradients


def _run(
    call: _Call, parameters: tuple[Tensor, Tensor | None] | None, inputs: Sequence[Any], wanted: Sequence[bool]
) -> tuple[Tensor, list[Tensor | None]]:
    """The tokens' losses and, if `call.upstream` is known, the gradients of the `inputs` that are `wanted`."""
    loss, context, _, _, upstream, matrix = call
    trains = upstream is not None
    leaves = [_leaf(value, wants and trains) for value, wants in zip(inputs, wanted, strict=True)]
    hidden, weight, bias, *operands = leaves
    for leaf in filter(torch.is_tensor, leaves[1:]):  # each chunk adds to their gradients
        keep_gradient_in(leaf, summing_dtype(leaf))
    weight, bias = parameters or (weight, bias)
    matrix = matrix.t() if loss.transposed else matrix
    softmax = _Softmax(call, torch.promote_types(hidden.dtype, torch.float32))
    tokens = tokens_per_chunk(hidden.shape[1])
    in_place = loss.transform is None and hidden.dtype == softmax.dtype
    work_buffer = hidden.new_empty(0 if in_place else min(tokens, len(hidden)), len(matrix), dtype=softmax.dtype)
    losses = hidden.new_empty(len(hidden), dtype=softmax.dtype)
    if hidden.requires_grad:
        hidden.grad = torch.empty_like(hidden, memory_format=torch.contiguous_format)

    def run_chunk(chunk: slice) -> None:
        rows = hidden[chunk]
        raw = matmul.linear(rows, matrix, None if bias is None else bias.to(rows.dtype))
        work = raw if in_place else work_buffer[: len(rows)]
        logits = before = raw
        if loss.transform:
            with torch.set_grad_enabled(trains), context.autocast():
                logits = loss.transform(before := raw.detach().requires_grad_(trains), *operands)
        losses[chunk] = softmax.run(chunk, logits.detach(), work)
        if not trains:
            return
        if loss.transform:
            logits.backward(work.to(logits.dtype))
        gradient: Any = before.grad if loss.transform else raw if in_place else raw.copy_(work)
        if hidden.requires_grad:
            hidden.grad[chunk] = matmul.linear(gradient, matrix.t())
        add_weight_gradients(context, weight, bias, rows, gradient, loss.transposed)

    with torch.no_grad(), torch.autocast(hidden.device.type, enabled=False):
        for start in range(0, len(hidden) or 1, tokens):  # without tokens, the gradients are zeros
            run_chunk(slice(start, start + tokens))
    return losses, [leaf.grad if torch.is_tensor(leaf) else None for leaf in leaves]


def _leaf(value: Any, requires_grad: bool) -> Any:
    return nn.Parameter(value.detach(), requires_grad) if torch.is_tensor(value) else value


class _Softmax:
    """The cross entropy of a chunk of logits.

    With class weights `w`, smoothing `e` and `n` classes, a token's soft target is `(1 - e) * w[target]` on its target
    plus `e * w / n` on every class. Its loss is `sum(soft target) * logsumexp(logits) - soft target . logits`.
    """

    def __init__(self, call: _Call, dtype: torch.dtype) -> None:
        loss, target = call.loss, call.target.long()
        start, stop, classes = loss.stretch
        self.dtype, self.tp_group = dtype, loss.tp_group
        self.ignored = target == loss.ignore_index
        absent = self.ignored | vocabulary.elsewhere(target, *loss.stretch)
        self.own_target = vocabulary.own_tokens(target, absent, start).unsqueeze(1)
        weights = target.new_ones(classes, dtype=dtype) if call.class_weights is None else call.class_weights.to(dtype)
        on_target = (1 - loss.smoothing) * weights[target.masked_fill(self.ignored, 0)]
        self.on_own_target = on_target.masked_fill(absent, 0)
        self.on_each_class = weights[start:stop] * (loss.smoothing / classes) if loss.smoothing else None
        self.mass = on_target + weights.sum() * (loss.smoothing / classes) if loss.smoothing else on_target
        self.upstream = None if call.upstream is None else call.upstream.masked_fill(self.ignored, 0).to(dtype)

    def run(self, chunk: slice, logits: Tensor, work: Tensor) -> Tensor:
        """Returns the losses. If the upstream gradient is known, it leaves the logits' gradient in `work`."""
        target, on_target = self.own_target[chunk], self.on_own_target[chunk]
        # Each token's few numbers are doubles, since the loss of a confident token is a small difference of large ones.
        dot = torch.where(on_target != 0, logits.gather(1, target).squeeze(1).double() * on_target, 0)
        largest = logits.amax(1).to(self.dtype).clamp_min(torch.finfo(self.dtype).min)  # a rank's may all be masked
        torch.sub(logits, largest.unsqueeze(1), out=work)
        if self.on_each_class is not None:
            dot += work @ self.on_each_class + largest.double() * self.on_each_class.sum()
        log_sum = work.exp_().sum(1).double().log() + largest
        if (parts := self.tp_group.size) > 1:
            everyone = self.tp_group.redistribute(
                torch.stack([log_sum, dot])[None], Shard(0, (parts,)), REPLICATE, parts
            )
            log_sum, dot = everyone[:, 0].logsumexp(0), everyone[:, 1].sum(0)
        if self.upstream is not None:
            upstream = self.upstream[chunk]
            work.mul_(((largest - log_sum).exp() * self.mass[chunk] * upstream).to(self.dtype).unsqueeze(1))
            work.scatter_add_(1, target, (-upstream * on_target).unsqueeze(1))
            if self.on_each_class is not None:
                work.addr_(upstream, self.on_each_class, alpha=-1)
        return (self.mass[chunk] * log_sum - dot).masked_fill(self.ignored[chunk], 0)
