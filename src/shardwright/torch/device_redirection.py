"""Lets code that names `"cuda"` run on another device: on the CPU to plan it, and on a rank's own card to train it."""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from shardwright.torch.internals import has_values, tree_map


def values_on(device: torch.device, tensor: torch.Tensor) -> torch.Tensor:
    """The tensor on that device, or on the meta device if it has no values to move."""
    return tensor.to(device) if has_values(tensor) else torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


class CudaMeaning(TorchFunctionMode):
    """Within the block, every CUDA device that code names, and every tensor on one, stands for `device`."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device, self.was_named = device, False  # whether code has named one, and got the CPU

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        moves = func is torch.Tensor.to and len(args) > 1 and _names_cuda(args[1])
        if self.device.type != "cuda" and (moves or func is torch.Tensor.cuda or _names_cuda(kwargs.get("device"))):
            self.was_named = True
        if func is torch.Tensor.cuda:
            return args[0].to(self.device)
        if _names_cuda(kwargs.get("device")):
            kwargs = kwargs | {"device": self.device}
        if moves:
            args = (args[0], self.device, *args[2:])
        if any(map(self._is_elsewhere, args)) or any(map(self._is_elsewhere, kwargs.values())):
            args, kwargs = tree_map(self._moved, (args, kwargs))
        return func(*args, **kwargs)

    def _is_elsewhere(self, value: Any) -> bool:
        if type(value) in (list, tuple):
            return any(map(self._is_elsewhere, value))
        return isinstance(value, torch.Tensor) and value.is_cuda and value.device != self.device

    def _moved(self, value: Any) -> Any:
        return value.to(self.device) if self._is_elsewhere(value) else value


def _names_cuda(device: Any) -> bool:
    """Whether a device argument names a CUDA device, as a bare number does."""
    return type(device) is int or (isinstance(device, str | torch.device) and str(device).startswith("cuda"))
