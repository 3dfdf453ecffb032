"""The tensors that a loss reads besides the models' own and the batch, such as weights of classes."""

from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from shardwright.torch.internals import is_tracing, tree_leaves, tree_map
from shardwright.torch.model_state import find_slots

# Guards ask these of the tensor itself, and a stand-in would answer for another.
_IDENTIFYING = (torch.Tensor.data_ptr, torch.Tensor.requires_grad.__get__)  # type: ignore[attr-defined]


class Constants(TorchFunctionMode):
    """Finds them while a loss is traced: they are the only tensors that are not fake. Every rank holds them all.

    One on the meta device is traced as zeros on `device`, which is enough to plan with and no good for training.
    """

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        super().__init__()
        self._device = device
        tensors = (slot.get() for slot in find_slots(model).values())
        self._own = {tensor.untyped_storage() for tensor in tensors if _has_storage(tensor)}
        self._found: set[torch.UntypedStorage] = set()  # views and ties have one storage

    @property
    def size_bytes(self) -> int:
        return sum(storage.nbytes() for storage in self._found)

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        if func not in _IDENTIFYING and is_tracing() and any(map(_has_storage, tree_leaves((args, kwargs)))):
            args, kwargs = tree_map(self._noted, (args, kwargs))
        return func(*args, **kwargs)

    def _noted(self, value: Any) -> Any:
        if not _has_storage(value):
            return value
        storage = value.untyped_storage()
        if storage in self._own or isinstance(storage.nbytes(), torch.SymInt):  # the second is inside a fake tensor
            return value
        self._found.add(storage)
        return torch.zeros((), dtype=value.dtype, device=self._device).expand(value.shape) if value.is_meta else value


def _has_storage(value: Any) -> bool:
    return type(value) in (torch.Tensor, nn.Parameter) and value.layout == torch.strided
