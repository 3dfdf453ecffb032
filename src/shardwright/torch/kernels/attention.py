"""Attention that gives torch's kernel no more mask than the batch needs, and key heads that are not repeated."""

import torch
from torch import Tensor
from torch.nn import functional

from shardwright.torch.kernels.segments import Pattern

WIDEST_FLASH_HEAD = 256


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    pattern: Pattern,
    dropout: float,
    scale: float | None,
    dtype: torch.dtype,
) -> Tensor:
    """`key` and `value` may have fewer heads than `query`. `dtype` is the one that autocast has chosen.

    A causal pattern has a `bias` only to say that there are more keys than queries, which takes a GPU no mask.
    """
    groups = query.shape[1] // key.shape[1]
    if groups > 1:
        has_flash = not query.is_cuda or torch.cuda.get_device_capability(query.device) >= (8, 0)
        widths = key.shape[-1], value.shape[-1]
        if not (has_flash and takes_grouped_heads(query.device.type, dtype, pattern == "dense", widths)):
            key, value, groups = repeat_heads(key.to(dtype), groups), repeat_heads(value.to(dtype), groups), 1
    return functional.scaled_dot_product_attention(
        query, key, value, bias, dropout, pattern == "causal" and bias is None, scale=scale, enable_gqa=groups > 1
    )


def takes_grouped_heads(platform: str, dtype: torch.dtype, masked: bool, widths: tuple[int, int]) -> bool:
    """On a GPU only the flash kernel does. Where that cannot run, torch would store the scores to share the heads."""
    return platform == "cpu" or takes_flash(dtype, masked, widths)


def takes_flash(dtype: torch.dtype, masked: bool, widths: tuple[int, int]) -> bool:
    return dtype.itemsize == 2 and not masked and widths[0] == widths[1] <= WIDEST_FLASH_HEAD


def repeat_heads(heads: Tensor, times: int) -> Tensor:
    return heads.unsqueeze(2).expand(-1, -1, times, -1, -1).flatten(1, 2)
