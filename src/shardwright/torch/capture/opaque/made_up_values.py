"""Runs a model's own code without its weights, with values wherever Python may look at them."""

import zlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from shardwright.torch.internals import (
    fake_mode_without_pointers,
    has_values,
    silenced_if_group,
    tree_leaves,
    tree_map,
    written_arguments,
)
from shardwright.torch.model_state import Slot

aten = torch.ops.aten
LARGE = 2**22  # entries of a tensor
SMALL_WEIGHT = 2**16
_PRODUCT_RANK = 8


class MadeUpValues:
    """A kernel handler. Weights are fake tensors, and so is all that is large or that is a float computed from them.

    Masks, indices and counts are computed for real, from made-up floats where they need any. So a router routes, and a
    mask is the batch's own. With `computes`, all activations have values, for kernels that take no fake tensors, and
    only large weights stay fake. The values never depend on the real weights, and so are the same on every rank.
    """

    def __init__(self, device: torch.device, computes: bool) -> None:
        self.device, self.computes, self._fake_mode = device, computes, fake_mode_without_pointers()

    def stand_in(self, slot: Slot, widened: bool) -> Tensor:
        """Buffers keep their values. If `widened`, 16-bit floats are in fp32."""
        real, is_parameter = slot.get(), slot.kind == "parameter"
        device = slot.device_beside(self.device)
        dtype = wider(real.dtype) if widened else real.dtype
        if not is_parameter and has_values(real):
            return real.detach().to(device, dtype, copy=True)
        tensor = self._fake(real, dtype, device)
        if not is_parameter or (self.computes and real.numel() <= SMALL_WEIGHT):
            tensor = made_up(tensor, slot.places[0].path)
        return nn.Parameter(tensor, real.requires_grad) if is_parameter else tensor

    def run(self, op: Any, args: tuple, kwargs: dict) -> Any:
        tensors = tensors_in((args, kwargs))
        lacking = sum(not has_values(tensor) for tensor in tensors)
        if op is aten.rand.default and not args[0]:  # layer drop keeps every layer, as the costliest step does
            return op(*args, **kwargs).fill_(0.999)
        if not hasattr(op, "is_view") or (self.computes and not lacking):
            return self._computed(op, args, kwargs)
        if op.namespace == "prim":
            return op(*args, **kwargs)
        writes = written_arguments(op) == ["self"] and torch.is_tensor(args[0])
        if (op.is_view or writes) and tensors:
            if not has_values(tensors[0]):
                result = self._sketched(op, args, kwargs)
                return args[0] if writes else result
            skips = lacking and not self.computes and tensors[0].is_floating_point()
            return args[0] if writes and skips else self._computed(op, args, kwargs)
        try:
            result = self._sketched(op, args, kwargs)
        except Exception:  # it needs values, if only for its result's size
            return self._computed(op, args, kwargs)
        return self._computed(op, args, kwargs) if self._has_values(result, lacking, len(tensors)) else result

    def without_peers(self, collective: Any, args: tuple, kwargs: dict) -> Any:
        """Runs it without sending anything."""
        if any(isinstance(each, torch.ScriptObject) for each in args):
            return self._computed(collective, tuple(map(silenced_if_group, args)), kwargs)
        return self._sketched(collective, args, kwargs)  # a functional one, which knows its group by name

    def _has_values(self, result: Any, lacking: int, operands: int) -> bool:
        if self.computes:
            return lacking < operands
        results = tensors_in(result)
        is_readable = not lacking or not all(each.is_floating_point() for each in results)
        return is_readable and all(each.numel() <= LARGE for each in results)

    def _sketched(self, op: Any, args: tuple, kwargs: dict) -> Any:
        def faked(value: Any) -> Any:
            if not torch.is_tensor(value) or getattr(value, "fake_mode", None) is self._fake_mode:
                return value
            return self._fake(value, value.dtype, self.device if value.is_meta else value.device)

        args, kwargs = tree_map(faked, (args, kwargs))
        with self._fake_mode:
            return op(*args, **kwargs)

    def _computed(self, op: Any, args: tuple, kwargs: dict) -> Any:
        if op in (aten.mm.default, aten.addmm.default) and not has_values(args[-1]) and args[-1].numel() > LARGE:
            # A matrix of low rank connects the same inputs and outputs, at a small part of the cost.
            down, up = (self._filled(args[-1], (size, _PRODUCT_RANK)) for size in args[-1].shape)
            args = (*args[:-2], self._filled(args[-2]) @ down * (_PRODUCT_RANK / len(down)) ** 0.5, up.t())
        args, kwargs = tree_map(lambda value: self._filled(value) if torch.is_tensor(value) else value, (args, kwargs))
        return op(*args, **kwargs)

    def _filled(self, tensor: Tensor, shape: Sequence[int] | None = None) -> Tensor:
        if has_values(tensor):
            return tensor
        device = self.device if tensor.is_meta else tensor.device
        return _random(tuple(tensor.shape if shape is None else shape), tensor.dtype, device, "")

    def _fake(self, like: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
        with self._fake_mode:
            return torch.empty_strided(like.shape, like.stride(), dtype=dtype, device=device)


def made_up(like: Tensor, seed: str) -> Tensor:
    return _random(tuple(like.shape), like.dtype, like.device, seed)


def _random(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, seed: str) -> Tensor:
    """Vectors are positive, as scales and variances are. A large tensor is overlapping windows on a few values."""
    is_large = torch.Size(shape).numel() > LARGE
    stored = (sum(shape),) if is_large else shape
    draws = torch.Generator().manual_seed(zlib.crc32(f"{seed}{shape}".encode()))
    values = torch.rand(stored, generator=draws, dtype=torch.float32, device="cpu")
    values = (values - 0.5) * (12 / max(shape[-1], 1)) ** 0.5 if len(shape) > 1 else values + 0.25
    values = values.to(device, dtype) if dtype.is_floating_point else torch.zeros(stored, dtype=dtype, device=device)
    return values.as_strided(shape, (1,) * len(shape)) if is_large else values


def wider(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in (torch.bfloat16, torch.float16) else dtype


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]
