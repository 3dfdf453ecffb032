"""Kernels for fake tensors, which have no values and are on the CPU whatever the plan is for."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from shardwright.torch.internals import READ_NUMBER, FakeTensor, KernelReplacer, fused_attention
from shardwright.torch.kernels.attention import repeat_heads, takes_grouped_heads
from shardwright.torch.runtime.dtensor_shards import local_part

aten = torch.ops.aten


def without_values() -> KernelReplacer:
    """A number that is read is 1. A mask selects every entry, which is what the plan has allowed for."""
    return KernelReplacer(
        {
            READ_NUMBER: _read_number,
            aten.nonzero.default: _nonzero,
            aten.index.Tensor: _index,
            aten.masked_select.default: _masked_select,
        }
    )


def _read_number(tensor: Tensor) -> Any:
    if not isinstance(local_part(tensor), FakeTensor):
        return READ_NUMBER(tensor)
    return 1.0 if tensor.is_floating_point() else True if tensor.dtype == torch.bool else 1


def _nonzero(mask: Tensor) -> Tensor:
    return mask.new_empty(mask.numel(), mask.ndim, dtype=torch.int64)


def _index(tensor: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    spelt_out = [
        each
        for index in indices
        for each in (_nonzero(index).unbind(1) if index is not None and index.dtype == torch.bool else [index])
    ]
    return aten.index.Tensor(tensor, spelt_out)


def _masked_select(tensor: Tensor, mask: Tensor) -> Tensor:
    return tensor.new_empty(torch.broadcast_shapes(tensor.shape, mask.shape).numel())


class GpuKernels(TorchFunctionMode):
    """A GPU keeps less for the backward pass of these two ops than a CPU does."""

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        attentions = aten.scaled_dot_product_attention.default, functional.scaled_dot_product_attention
        own: Any = {**dict.fromkeys(attentions, _attention), aten.dropout.default: _dropout}
        return own.get(func, func)(*args, **(kwargs or {}))


def _dropout(tensor: Tensor, p: float, train: bool) -> Tensor:
    return torch.native_dropout(tensor, p, train)[0] if train and p else tensor


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Tensor:
    """The CPU's fused kernel keeps what a GPU's does. But it has no dropout, no gradient for a mask, and one width."""
    dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else query.dtype
    widths = key.shape[-1], value.shape[-1]
    masked = attn_mask is not None and attn_mask.stride() != (1, 1)  # which a GPU knows as `causal_lower_right`
    if options.get("enable_gqa") and not takes_grouped_heads("cuda", dtype, masked, widths):
        key, value = (repeat_heads(heads.to(dtype), query.shape[1] // key.shape[1]) for heads in (key, value))
    beyond_cpu = (attn_mask is not None and attn_mask.requires_grad) or query.shape[-1] != value.shape[-1]
    if not beyond_cpu or query.ndim != 4 or query.shape[1] != key.shape[1]:
        return aten.scaled_dot_product_attention.default(query, key, value, attn_mask, 0.0, is_causal, **options)
    bias = None if attn_mask is None else attn_mask.to(dtype).expand(*query.shape[:-1], key.shape[-2])
    return fused_attention(query.to(dtype), key.to(dtype), value.to(dtype), bias, dropout_p)
