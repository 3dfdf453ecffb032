"""Where a capture's autocast differs from the one that torch would apply to it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, reduce
from typing import Any
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode

from shardwright.torch.internals import autocast_ops, replacing_cpu_autocast, tree_leaves, tree_map

# Of the ops that autocast has a rule for on CUDA alone, some run in 16 bits, some in their widest operand's dtype, and
# the rest in fp32. A test compares the result with CUDA's own rules.
_IN_16_BITS = str.split(
    "_convolution convolution cudnn_convolution cudnn_convolution_transpose _scaled_dot_product_flash_attention addmv "
    "addr mv einsum chain_matmul linalg_multi_dot gru_cell lstm_cell rnn_relu_cell rnn_tanh_cell _thnn_fused_gru_cell "
    "_thnn_fused_lstm_cell"
)
_IN_WIDEST = str.split("addcdiv addcmul atan2 bilinear cross dot vdot index_put scatter_add tensordot")


@contextmanager
def autocast_rules_of(platform: str, device: torch.device) -> Iterator[None]:
    """Within the block, autocast on `device` is that of the platform that it stands in for.

    CUDA keeps more ops in fp32 than the CPU does, such as norms and softmax, so its activations are larger.
    """
    if device.type == platform:
        yield
        return
    cuda, cpu, start = autocast_ops("cuda"), autocast_ops("cpu"), torch.autocast.__init__
    rules: dict[str, Callable[..., Any] | None] = dict.fromkeys(cpu - cuda)
    rules |= {name: partial(_casting, name) for name in cuda - cpu}

    def start_here(block: torch.autocast, device_type: str, *args: Any, **kwargs: Any) -> None:
        start(block, device.type if device_type == platform else device_type, *args, **kwargs)

    with replacing_cpu_autocast(rules), mock.patch.object(torch.autocast, "__init__", start_here):
        yield


def _casting(name: str, *args: Any, **kwargs: Any) -> Any:
    family, _, overload = name.partition(".")
    op = getattr(getattr(torch.ops.aten, family), overload or "default")
    dtype = torch.get_autocast_dtype("cpu") if family in _IN_16_BITS else torch.float32
    if family in _IN_WIDEST:
        dtypes = [leaf.dtype for leaf in tree_leaves(args) if _is_eligible(leaf)]
        dtype = reduce(torch.promote_types, dtypes, torch.get_autocast_dtype("cpu"))
    if not any(isinstance(leaf, torch.dtype) for leaf in (*args, *kwargs.values())):  # the caller has not chosen one
        args = _cast(args, dtype)
    with torch.autocast("cpu", enabled=False):
        return op(*args, **kwargs)


class CastingExperts(TorchFunctionMode):
    """Autocast has no rule for grouped products, so a mixture's experts would be the only products left in fp32."""

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        grouped = getattr(func, "__name__", "").partition(".")[0] in ("_grouped_mm", "grouped_mm_fallback")
        if grouped and torch.is_autocast_enabled(platform := args[0].device.type):
            args = (*_cast(args[:2], torch.get_autocast_dtype(platform)), *args[2:])
        return func(*args, **(kwargs or {}))


def _cast(values: Any, dtype: torch.dtype) -> Any:
    return tree_map(lambda value: value.to(dtype) if _is_eligible(value) else value, values)


def _is_eligible(value: Any) -> bool:
    return torch.is_tensor(value) and value.is_floating_point() and value.dtype != torch.float64
