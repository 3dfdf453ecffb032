"""Attention on packed tokens, segment by segment: torch's fused op, and the three steps of one that is written out.

Tokens lie along the last dimension but one. Scores have a single row, with the pairs of all the segments in it.
"""

import inspect
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardwright.torch.kernels.attention import attention, takes_flash
from shardwright.torch.kernels.segments import Segments


def packed_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | Sequence[Tensor | None] | None,
    segments: Segments,
    dropout: float,
    scale: float | None,
    dtype: torch.dtype,
) -> Tensor:
    """`bias` has packed pairs, or an entry for each bucket. The other arguments are as those of `attention`."""
    has_bias, widths = isinstance(bias, Tensor), (key.shape[-1], value.shape[-1])
    has_kernel = _has_flash(query) and takes_variable_lengths(dtype, has_bias, dropout, widths)
    if has_kernel and segments.boundaries and len(segments.buckets) > 1:
        return _variable_lengths(query.to(dtype), key.to(dtype), value.to(dtype), segments, scale)
    assert bias is not None or not segments.needs_mask
    if isinstance(bias, Tensor):
        bias = [_segments_first(part) for part in segments.split_pairs(bias)]
    parts = segments.split_queries(query), segments.split_keys(key), segments.split_keys(value)
    results = []
    for at, (bucket, *operands) in enumerate(zip(segments.buckets, *parts, strict=True)):
        queries, keys, values = map(_segments_first, operands)
        pattern = "dense" if has_bias else bucket.pattern
        if pattern == "causal" and bucket.queries < bucket.keys:
            result = _causal_after_prefix(queries, keys, values, dropout, scale, dtype)
        elif bucket.keys:
            result = attention(queries, keys, values, bias[at] if bias else None, pattern, dropout, scale, dtype)
        else:  # zeros, as torch's kernels give a query that sees nothing. The operands get zeros for a gradient
            result = (queries @ keys[:, :1].mT @ values[:, :1]).to(dtype)
        results.append(result.transpose(1, 2).flatten(0, 1))
    return _joined(results, 0).transpose(0, 1).unsqueeze(0)  # in memory as the next layer wants it


def takes_variable_lengths(dtype: torch.dtype, has_bias: bool, dropout: float, widths: tuple[int, int]) -> bool:
    """Whether torch's kernel does, on a card that has it."""
    return takes_flash(dtype, has_bias, widths) and not dropout and widths[0] % 8 == 0


def packed_scores(queries: Tensor, transposed_keys: Tensor, segments: Segments) -> Tensor:
    parts = zip(segments.split_queries(queries), segments.split_keys(transposed_keys.mT), strict=True)
    return _as_pairs([own_queries @ keys.mT for own_queries, keys in parts])


def packed_softmax(scores: Tensor, segments: Segments, dtype: torch.dtype) -> Tensor:
    return _as_pairs([part.softmax(-1, dtype) for part in segments.split_pairs(scores)])


def packed_mixture(weights: Tensor, values: Tensor, segments: Segments) -> Tensor:
    """Each query's weighted sum of the values."""
    parts = zip(segments.split_pairs(weights), segments.split_keys(values), strict=True)
    return _joined([(own_weights @ own_values).flatten(-3, -2) for own_weights, own_values in parts], -2)


def _causal_after_prefix(
    query: Tensor, key: Tensor, value: Tensor, dropout: float, scale: float | None, dtype: torch.dtype
) -> Tensor:
    """No mask is built. A CPU needs one, but with the queries reversed each of its rows is a view of one vector."""
    queries, keys = query.shape[-2], key.shape[-2]
    if query.is_cuda:
        from torch.nn.attention.bias import causal_lower_right  # it imports the compiler

        query, key, value = (each.to(dtype) for each in (query, key, value))
        return attention(query, key, value, causal_lower_right(queries, keys), "causal", dropout, scale, dtype)
    steps = query.new_zeros(queries + keys - 1, dtype=dtype)
    steps[keys:] = -torch.inf
    return attention(query.flip(-2), key, value, steps.unfold(0, keys, 1), "causal", dropout, scale, dtype).flip(-2)


def _has_flash(tensor: Tensor) -> bool:
    return tensor.is_cuda and torch.version.hip is None and torch.cuda.get_device_capability(tensor.device) >= (8, 0)


def _variable_lengths(query: Tensor, key: Tensor, value: Tensor, segments: Segments, scale: float | None) -> Tensor:
    from torch.nn.attention.varlen import varlen_attn  # it imports the compiler, which takes a second

    assert segments.boundaries is not None
    groups, heads, options = query.shape[1] // key.shape[1], [query, key, value], dict[str, Any]()
    if groups > 1 and "enable_gqa" in inspect.signature(varlen_attn).parameters:
        options["enable_gqa"] = True
    elif groups > 1:  # as on torch 2.11
        heads[1:] = (each.repeat_interleave(groups, 1) for each in (key, value))
    most_queries, most_keys = np.max([(each.queries, each.keys) for each in segments.buckets], 0).tolist()
    window = (-1, -1) if all(each.pattern == "full" for each in segments.buckets) else (-1, 0)
    query, key, value = (each.squeeze(0).transpose(0, 1).contiguous() for each in heads)
    result = varlen_attn(
        query, key, value, *segments.boundaries, most_queries, most_keys, scale=scale, window_size=window, **options
    )
    assert isinstance(result, Tensor)
    return result.transpose(0, 1).unsqueeze(0)


def _segments_first(part: Tensor) -> Tensor:
    """From `[1, heads, segments, ...]`."""
    return part.squeeze(0).transpose(0, 1)


def _as_pairs(parts: Sequence[Tensor]) -> Tensor:
    return _joined([part.flatten(-3) for part in parts], -1).unsqueeze(-2)


def _joined(parts: list[Tensor], dim: int) -> Tensor:
    return torch.cat(parts, dim) if len(parts) > 1 else parts[0]
