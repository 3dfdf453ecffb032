"""Runs a copy of a model without weights or arithmetic, to learn the shapes of what it returns.

On meta or fake tensors a vision tower cannot read its grid of patches, once it has moved that to its weights' device.
So the copy is on the CPU, where integers and masks keep their values. Its weights are *blank*: one zero, expanded.
"""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from shardwright.torch.internals import (
    KernelReplacer,
    has_values,
    may_return_view,
    tree_leaves,
    tree_map,
    written_arguments,
)
from shardwright.torch.model_state import find_slots


def blank(like: torch.Tensor) -> torch.Tensor:
    return torch.zeros((), dtype=like.dtype, device="cpu").expand(like.shape)


def weightless_copy(model: nn.Module) -> Any:
    """It is in eval mode. The model may be on the meta device, and is left as it is."""
    replaced: dict[int, Any] = {}
    for slot in find_slots(model).values():
        tensor = slot.get()
        if slot.kind == "parameter":
            replaced[id(tensor)] = nn.Parameter(blank(tensor), requires_grad=False)
        else:
            replaced[id(tensor)] = tensor.detach().to("cpu", copy=True) if has_values(tensor) else blank(tensor)
    return copy.deepcopy(model, replaced).eval()


@contextmanager
def shapes_only() -> Iterator[None]:
    """Within the block, a kernel that is given a blank tensor returns blank ones. Random draws are undone."""
    with torch.no_grad(), torch.random.fork_rng([]), torch.device("cpu"), _SkipBlanks({}):
        yield


class _SkipBlanks(KernelReplacer):
    def __torch_dispatch__(self, op: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        blanks = list(filter(_is_blank, tree_leaves((args, kwargs))))
        if not blanks or (may_return_view(op) and op is not torch.ops.aten.view_as_complex.default):
            return op(*args, **kwargs)
        if written_arguments(op) == ["self"]:
            return args[0]
        if "grouped_mm" in str(op):  # whose rule for shapes takes only bf16
            return blanks[0].new_zeros(()).expand(len(args[0]), args[1].shape[-1])
        meta_args, meta_kwargs = tree_map(_on_meta, (args, kwargs))
        try:
            result = op(*meta_args, **meta_kwargs)
        except RuntimeError:
            if not {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}.intersection(op.tags):
                raise
            return op(*args, **kwargs)  # such as a selection by a mask
        return tree_map(lambda value: blank(value) if torch.is_tensor(value) else value, result)


def _is_blank(value: Any) -> bool:
    is_inexact = torch.is_tensor(value) and (value.is_floating_point() or value.is_complex())
    return is_inexact and value.numel() > 1 and not _varies(value)


def _varies(tensor: torch.Tensor) -> bool:
    return any(stride and size > 1 for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def _on_meta(value: Any) -> Any:
    if isinstance(value, torch.device):
        return torch.device("meta")
    return torch.empty(value.shape, dtype=value.dtype, device="meta") if torch.is_tensor(value) else value
