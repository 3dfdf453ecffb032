"""Torch's attention, and the kernels that the attention and unpadding passes put in its place."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod
from typing import Any

import sympy

from shardwright.core.graph import Work
from shardwright.cost.processors import ENTRY_FLOPS, idle_attention_flops, idle_cpu_flops, paging_bytes
from shardwright.torch.internals import arguments
from shardwright.torch.kernels.attention import attention, takes_grouped_heads
from shardwright.torch.kernels.packed_attention import (
    packed_attention,
    packed_scores,
    packed_softmax,
    takes_variable_lengths,
)
from shardwright.torch.nodes import is_random, ndim, spec
from shardwright.torch.ops.cost_types import Cost, CostQuery, SegmentCounts, kernel_cost
from shardwright.torch.ops.factors import WHOLE, Factor, OpCall, trailing
from shardwright.torch.ops.registry import Trait, register

MASK_KERNELS = 20  # to build a dense mask from positions and padding
BUCKET_KERNELS = 8  # the views that give a kernel its part of the packed operands
UNFUSED_KERNELS, UNFUSED_PASSES = 12, 6  # the second are over the scores
_TENSORS = "query", "key", "value", "attn_mask"


def _attention(call: OpCall) -> list[Factor]:
    """Queries pass through one by one, unless the op itself masks them by their positions."""
    query, key, value, mask = (call.named[name] for name in _TENSORS)
    batch = range(ndim(call.node) - 2)
    labels = [*batch, None if call.named["is_causal"] else "query", None]
    options: dict[Any, Any] = {"query": WHOLE}
    if call.named.get("enable_gqa"):
        heads = [call.sizes[spec(each).shape[-3]] for each in (query, key, value)]
        groups = sympy.gcd([count for count in heads if count > 1] or [1])
        options[batch[-1]] = {"groups": None if groups == heads[0] else int(groups)}
    terms = trailing([query, mask], labels) + trailing([key, value], [*batch, None, None])
    return call.factors(terms, labels, options)


def _attention_cost(query: CostQuery) -> Cost | None:
    node, values = query.node, query.values
    if node.target is attention:
        ends, causal = node.args[:4], values.get(node.args[4], node.args[4]) == "causal"
    else:
        ends, causal = list(map(arguments(node).get, _TENSORS)), arguments(node)["is_causal"]
    if _is_unfused(query, ends):
        return None
    scores = prod(values[ends[0]].shape[:-1]) * values[ends[1]].shape[-2]
    return (
        _fused_cost(query, ends, scores // 2, values[ends[1]].shape[-2]) if causal else _fused_cost(query, ends, scores)
    )


def _packed_attention_cost(query: CostQuery) -> Cost:
    """The results of several buckets are copied into one tensor, and so are their gradients."""
    ends, segments, result = query.node.args[:4], query.values[query.node.args[4]], query.result
    queries, keys, vectors, bias = map(query.values.get, ends)
    assert queries and keys and vectors
    scores, widths = queries.shape[1] * segments.pairs, (keys.shape[-1], vectors.shape[-1])
    if _is_unfused(query, ends):
        cost = _unfused_cost(query, ends, scores)
    else:
        skipped = 0 if bias else queries.shape[1] * segments.causal_pairs // 2
        if query.platform == "cpu" and keys.shape[2] > queries.shape[2]:  # it skips nothing within a rank's two chunks
            skipped -= skipped * queries.shape[2] // (2 * keys.shape[2])
        cost = _fused_cost(query, ends, scores - skipped, segments.pairs / queries.shape[2] if skipped else 0)
    one_call = query.platform == "cuda" and segments.has_boundaries
    if segments.buckets == 1 or (
        one_call and takes_variable_lengths(result.dtype, bool(bias), query.node.args[5], widths)
    ):
        return cost
    cost = _by_bucket(cost, segments, result.size_bytes, queries.size_bytes + keys.size_bytes + vectors.size_bytes)
    if -1 not in cost.saves:
        return cost
    return replace(cost, saves=cost.saves[:-1], saved_bytes=cost.saved_bytes + result.size_bytes)


def _is_unfused(query: CostQuery, ends: Sequence[Any]) -> bool:
    """The CPU's kernel has neither dropout nor a gradient for the mask."""
    mask = query.values.get(ends[3])
    return query.platform == "cpu" and (is_random(query.node) or bool(mask and mask.differentiable))


def _fused_cost(query: CostQuery, ends: Sequence[Any], scores: int, causal_keys: float = 0) -> Cost:
    """Two products forward and five backward. The scores are never stored. A causal one's rows have `causal_keys`."""
    node, values, result, differentiable, platform, *_ = query
    tensors = [values[end] for end in ends if values.get(end)]
    queries, keys, vectors, *masks = tensors
    flops, repeated_flops = 2 * scores * (queries.shape[-1] + result.shape[-1]), 2 * scores * queries.shape[-1]
    given = [tensor._replace(dtype=result.dtype) for tensor in tensors]  # as the kernel gets them
    grouped = node.target in (attention, packed_attention) and keys.shape[1] < queries.shape[1]
    if grouped and not takes_grouped_heads(platform, result.dtype, bool(masks), (keys.shape[-1], vectors.shape[-1])):
        given[1:3] = [tensor._replace(shape=(*queries.shape[:2], *tensor.shape[2:])) for tensor in given[1:3]]
    copied = [(old, new) for old, new in zip(tensors, given, strict=True) if old != new]
    copy_bytes = sum(new.size_bytes for _, new in copied)
    copying_bytes = copy_bytes + sum(old.size_bytes for old, _ in copied)

    def with_copying(work: Work) -> Work:
        idle = idle_attention_flops(work.flops, queries.shape[-1], causal_keys) if platform == "cpu" else 0
        kernels = work.kernels + len(copied)
        return replace(work, kernels=kernels, unfused_bytes=copying_bytes, idle_flops=idle, is_attention=True)

    cost = kernel_cost(query._replace(values=dict(enumerate(given))), flops)
    if not differentiable:
        return Cost(with_copying(cost.forward))
    kept = [list(values).index(end) for end, old, new in zip(ends, tensors, given, strict=False) if old == new]
    return Cost(
        with_copying(cost.forward),
        with_copying(replace(cost.backward, flops=cost.backward.flops + repeated_flops)),
        saves=(*kept, -1),
        saved_bytes=4 * prod(queries.shape[:-1]) + copy_bytes,  # each query's log-sum-exp
        scratch_bytes=cost.scratch_bytes,
        repeated_flops=repeated_flops,
    )


def _unfused_cost(query: CostQuery, ends: Sequence[Any], scores: int) -> Cost:
    """Torch works in fp32 on copies of the operands. It keeps the weights, and dropout's mask and result."""
    queries, keys, vectors = map(query.values.__getitem__, ends[:3])
    copy_bytes = 4 * (prod(queries.shape) + queries.shape[1] * keys.shape[2] * (keys.shape[3] + vectors.shape[3]))
    flops, kept = 2 * scores * (keys.shape[-1] + vectors.shape[-1]), 3 if is_random(query.node) else 1
    scores_bytes = 4 * scores * (UNFUSED_PASSES + 2 * kept) + (kept + 1) * paging_bytes(4 * scores)
    products = Work(flops, 3 * copy_bytes + scores_bytes, UNFUSED_KERNELS, idle_flops=idle_cpu_flops(flops))
    entry_flops = ENTRY_FLOPS["_softmax"] + is_random(query.node) * ENTRY_FLOPS["bernoulli"]
    forward = replace(products, idle_flops=products.idle_flops + scores * entry_flops)
    if not query.differentiable:
        return Cost(forward)
    saved_bytes, scratch_bytes = copy_bytes + 4 * scores * kept, copy_bytes + 8 * scores
    backward = replace(products, flops=2 * flops, idle_flops=2 * products.idle_flops)
    return Cost(forward, backward, saved_bytes=saved_bytes, scratch_bytes=scratch_bytes)


def _step_cost(query: CostQuery) -> Cost:
    """Of a product or the softmax of an attention that is written out."""
    *tensors, segments = query.operands
    own = query._replace(values=dict(enumerate(tensors)))
    if query.node.target is packed_softmax:
        cost = replace(kernel_cost(own), saves=(-1,) if query.differentiable else ())
    else:
        vectors = tensors[0] if query.node.target is packed_scores else tensors[1]
        cost = kernel_cost(own, 2 * prod(vectors.shape[:-2]) * segments.pairs * vectors.shape[-1])
    if segments.buckets == 1:
        return cost
    cost = _by_bucket(cost, segments, query.result.size_bytes, sum(tensor.size_bytes for tensor in tensors))
    return replace(cost, saves=(), saved_bytes=query.result.size_bytes) if cost.saves == (-1,) else cost


def _by_bucket(cost: Cost, segments: SegmentCounts, result_bytes: int, operand_bytes: int) -> Cost:
    def repeated(work: Work, joined_bytes: int) -> Work:
        kernels = segments.buckets * (work.kernels + BUCKET_KERNELS) if work.kernels else 0
        return replace(work, kernels=kernels, unfused_bytes=work.unfused_bytes + (2 * joined_bytes if kernels else 0))

    return replace(cost, forward=repeated(cost.forward, result_bytes), backward=repeated(cost.backward, operand_bytes))


def _mask_cost(query: CostQuery) -> Cost:
    return Cost(Work(0, 3 * query.result.size_bytes, MASK_KERNELS) if query.result else Work())


register(
    "scaled_dot_product_attention",
    _attention,
    Trait.BROADCASTS,
    cost=_attention_cost,
    terms=lambda call: 2 * spec(call.named["key"]).shape[-2],
)
register("attention", cost=_attention_cost)
register("packed_attention", cost=_packed_attention_cost)
register("packed_scores packed_softmax packed_mixture", cost=_step_cost)
register("attention_bias segment_biases causal_biases", cost=_mask_cost)
