"""Torch's loss functions, and the op that the chunked-loss pass makes of a linear layer and its cross entropy."""

from dataclasses import replace
from math import prod
from typing import Any

import sympy
import torch
from torch import fx

from shardwright.core.graph import Work
from shardwright.core.placement import REPLICATE, Redistribution, Shard
from shardwright.cost.processors import ENTRY_FLOPS
from shardwright.cost.time import collective_s
from shardwright.torch.internals import arguments
from shardwright.torch.kernels import vocabulary
from shardwright.torch.kernels.cross_entropy import ChunkedLoss, tokens_per_chunk
from shardwright.torch.nodes import contiguous, ndim, spec
from shardwright.torch.ops.cost_types import Cost, CostQuery, allocation_bytes, arithmetic
from shardwright.torch.ops.factors import WHOLE, Factor, OpCall, broadcasting, no_factors, trailing
from shardwright.torch.ops.registry import Trait, register
from shardwright.torch.ops.sharded_op import ShardedOp

CHUNK_KERNELS = 35  # for each chunk of a loss. Most of them work on a few numbers for each token.
TRANSFORM_PASSES = 4  # over a chunk of logits, to scale or cap them


def count_labels(target: torch.Tensor, weight: torch.Tensor | None, ignore_index: int) -> torch.Tensor:
    """What cross entropy divides by."""
    counted = target != ignore_index
    if weight is None:
        return counted.sum()
    return weight[target.where(counted, 0)].where(counted, 0).sum(dtype=torch.float64)


def _elementwise_loss(call: OpCall) -> list[Factor]:
    return [factor._replace(shardable=not call.named["reduction"]) for factor in broadcasting(call)]


def _vector_loss(call: OpCall) -> list[Factor]:
    """A loss or a distance for each vector along the last dimension. Its target may have one number for each."""
    labels = range(max(map(ndim, call.operands)) - 1)
    vectors = [each for each in call.operands if each is not call.named.get("weight")]
    targets = [(each, labels) for each in vectors if each is call.named.get("target")]
    others = [each for each in vectors if each is not call.named.get("target")]
    return call.factors([*trailing(others, [*labels, None]), *targets], labels)


def _class_loss(call: OpCall) -> list[Factor]:
    """The classes are the second dimension. Only a plain cross entropy can be sharded, and only by classes."""
    logits, target, named = call.first, call.named["target"], call.named
    if ndim(logits) < 2:
        return []
    soft, places = spec(target).dtype.is_floating_point, range(ndim(logits) - 1)
    plain = call.name == "cross_entropy_loss" and not (soft or named["weight"] or named["label_smoothing"])
    labels = [0, "class" if plain else None, *places[1:]]
    by_class = {"vocabulary": True, "shardable": bool(spec(logits).shape[1].is_Integer)}
    options: dict[Any, Any] = {"class": by_class, **dict.fromkeys(places, WHOLE)}
    return call.factors([(logits, labels), (target, labels if soft else places)], places, options)


def _local_cross_entropy(op: ShardedOp) -> fx.Node:
    """The ranks gather two numbers for each token, and never the logits."""
    named, ranks, result = arguments(op.local), op.tp_group.size, spec(op.whole)
    target, ignored = named["target"], named["ignore_index"]
    own, everyone = (contiguous((*map(sympy.Integer, (n, 2)), *spec(target).shape), result) for n in (1, ranks))
    stretch = op.stretch(op.whole.args[0])
    statistics = op.add(vocabulary.class_statistics, named["self"], target, stretch, ignored, result.dtype, spec=own)
    gathered = op.redistribute(statistics, Redistribution(Shard(0, (ranks,)), REPLICATE), everyone)
    return op.add(vocabulary.joined_cross_entropy, gathered, target, ignored, named["reduction"])


def _constants(node: Any) -> ChunkedLoss:
    return node.target.__self__


def _fused_loss(call: OpCall) -> list[Factor]:
    """The class weights stay whole."""
    hidden, weight, bias, target, class_weights, operands, sources = call.args
    matrix = [None, "class"] if _constants(call.node).transposed else ["class"]
    terms = [(weight, matrix), (hidden, ["token"]), (target, ["token"])]
    terms += [(each, ["class"]) for each in (bias, *operands)] + [(each, []) for each in (class_weights, *sources)]
    return call.factors(terms, ["token"], {"class": {"vocabulary": True}, "token": WHOLE})


def _local_fused_loss(op: ShardedOp) -> fx.Node:
    """The kernel exchanges what it needs by itself."""
    own = replace(_constants(op.whole), stretch=op.stretch(op.whole.args[1]), tp_group=op.tp_group)
    op.local.target = own.linear_cross_entropy
    return op.local


def _fused_loss_cost(query: CostQuery) -> Cost:
    """The formula follows the steps of `kernels/cross_entropy.py`."""
    loss, (hidden, weight, *_), link = _constants(query.node), query.operands, query.links.get("tp")
    (tokens, width), itemsize = hidden.shape, hidden.dtype.itemsize
    classes, wide = prod(weight.shape) // width, max(itemsize, 4)
    chunks, chunk_logits = -(-tokens // tokens_per_chunk(width)), min(tokens, tokens_per_chunk(width)) * classes
    narrow, matrix_bytes = itemsize < wide, prod(weight.shape) * itemsize
    product_flops = 2 * tokens * width * classes
    product_bytes = hidden.size_bytes + chunks * matrix_bytes + tokens * classes * itemsize
    transforms = TRANSFORM_PASSES * itemsize if loss.transform else 0
    waiting_s = (
        chunks * collective_s("all-gather", 0, loss.tp_group.size, link) if link and loss.tp_group.size > 1 else 0.0
    )

    def work(products: int, bytes_per_logit: int, adding_bytes: int) -> Work:
        unfused_bytes = tokens * classes * bytes_per_logit + chunks * adding_bytes
        flops, moved_bytes, kernels = products * product_flops, products * product_bytes, chunks * CHUNK_KERNELS
        unfused_bytes += chunks * allocation_bytes(query.platform, chunk_logits * itemsize)
        idle = tokens * classes * ENTRY_FLOPS["exp"] if query.platform == "cpu" else 0
        return Work(flops, moved_bytes, kernels, arithmetic(hidden.dtype), None, waiting_s, unfused_bytes, idle)

    softmax_bytes = 2 * itemsize + 4 * wide + transforms  # the largest, the differences, their exponentials, the sum
    losses = work(1, softmax_bytes, 0)
    if not (hidden.differentiable or weight.differentiable):
        return Cost(losses)
    gradient_bytes = 2 * wide + (wide + itemsize if narrow else 0) + 2 * transforms
    adding_bytes = matrix_bytes + 2 * prod(weight.shape) * wide if narrow else matrix_bytes
    adding_bytes = adding_bytes if weight.differentiable else 0
    everything = work(
        1 + sum((hidden.differentiable, weight.differentiable)), softmax_bytes + gradient_bytes, adding_bytes
    )
    buffers = itemsize + (wide if narrow or loss.transform else 0) + transforms
    scratch_bytes = chunk_logits * buffers + (matrix_bytes if narrow and weight.differentiable else 0)
    if loss.token_gradients:
        held_bytes = hidden.size_bytes if hidden.differentiable else 0
        return Cost(everything, Work(kernels=2), saved_bytes=held_bytes, scratch_bytes=scratch_bytes)
    return Cost(losses, everything, (0,), 0, scratch_bytes + hidden.size_bytes, repeated_flops=product_flops)


_CLASS_LOSS = Trait.CLASS_LOSS | Trait.BROADCASTS
_ELEMENTWISE_LOSS = Trait.ELEMENTWISE_LOSS | Trait.BROADCASTS
register("mse_loss", _elementwise_loss, _ELEMENTWISE_LOSS | Trait.FUSIBLE)
register(
    "l1_loss smooth_l1_loss huber_loss kl_div binary_cross_entropy binary_cross_entropy_with_logits soft_margin_loss "
    "hinge_embedding_loss poisson_nll_loss margin_ranking_loss",
    _elementwise_loss,
    _ELEMENTWISE_LOSS,
)
register(
    "cosine_embedding_loss triplet_margin_loss multi_margin_loss multilabel_margin_loss pairwise_distance",
    _vector_loss,
    Trait.UNSHARDED,
)
register("cross_entropy_loss", _class_loss, _CLASS_LOSS | Trait.FUSIBLE, _local_cross_entropy)
register("nll_loss nll_loss_nd", _class_loss, _CLASS_LOSS)
register("nll_loss_forward", traits=Trait.LOOKUP)
register("count_labels", no_factors, Trait.BROADCASTS, pools="sum")
register(
    "linear_cross_entropy",
    _fused_loss,
    Trait.FUSED_LOSS | Trait.OWN_GRADIENT,
    _local_fused_loss,
    cost=_fused_loss_cost,
    terms=lambda call: sympy.Mul(*spec(call.args[1]).shape),
    kept_cast=lambda node: (node.args[1], spec(node.args[0]).dtype),
)
