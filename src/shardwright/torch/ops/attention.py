"""Torch's attention, and the kernels that the attention pass puts in its place."""

from dataclasses import replace
from math import prod
from typing import Any

import sympy

from shardwright.core.graph import Work
from shardwright.torch.internals import arguments
from shardwright.torch.kernels.attention import attention, takes_grouped_heads
from shardwright.torch.nodes import is_random, ndim, spec
from shardwright.torch.ops.cost_types import Cost, CostQuery, kernel_cost
from shardwright.torch.ops.factors import WHOLE, Factor, OpCall, trailing
from shardwright.torch.ops.registry import Trait, register

MASK_KERNELS = 20  # to build a dense mask from positions and padding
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
    """Two products forward and five backward. The scores are never stored, and a causal kernel skips half of them."""
    node, values, result, differentiable, platform, _ = query
    if node.target is attention:
        ends, causal = node.args[:4], values.get(node.args[4], node.args[4]) == "causal"
    else:
        ends, causal = list(map(arguments(node).get, _TENSORS)), arguments(node)["is_causal"]
    tensors = [values[end] for end in ends if values.get(end)]
    queries, keys, vectors, *masks = tensors
    if platform == "cpu" and (is_random(node) or any(mask.differentiable for mask in masks)):
        return None  # it has no fused kernel for these
    scores = prod(queries.shape[:-1]) * keys.shape[-2] // (2 if causal else 1)
    flops, repeated_flops = 2 * scores * (queries.shape[-1] + result.shape[-1]), 2 * scores * queries.shape[-1]
    given = [tensor._replace(dtype=result.dtype) for tensor in tensors]  # as the kernel gets them
    grouped = node.target is attention and keys.shape[1] < queries.shape[1]
    if grouped and not takes_grouped_heads(platform, result.dtype, bool(masks), (keys.shape[-1], vectors.shape[-1])):
        given[1:3] = [tensor._replace(shape=(*queries.shape[:2], *tensor.shape[2:])) for tensor in given[1:3]]
    copied = [(old, new) for old, new in zip(tensors, given, strict=True) if old != new]
    copy_bytes = sum(new.size_bytes for _, new in copied)
    copying_bytes = copy_bytes + sum(old.size_bytes for old, _ in copied)

    def with_copying(work: Work) -> Work:
        return replace(work, kernels=work.kernels + len(copied), unfused_bytes=copying_bytes)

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
register("attention_bias", cost=_mask_cost)
