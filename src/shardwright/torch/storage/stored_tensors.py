"""The keys of a model's state dict, and the values of stored tensors as torch tensors."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import nn

from shardwright.core.errors import InputError
from shardwright.core.names import abridge
from shardwright.core.param_tree import Tensor
from shardwright.formats.checkpoint import Checkpoint, Window
from shardwright.torch.model_state import Slot


def saved_names(model: nn.Module, slots: Mapping[str, Slot]) -> dict[str, list[str]]:
    """Each slot's keys in the state dict, if any. A hook may rename them, as activation checkpointing's does."""
    slot_of = {id(slot.get()): name for name, slot in slots.items()}
    names: dict[str, list[str]] = {name: [] for name in slots}
    computed = []
    for key, value in model.state_dict(keep_vars=True).items():
        if id(value) in slot_of:
            names[slot_of[id(value)]].append(key)
        elif torch.is_tensor(value) and not key.endswith("_extra_state"):
            computed.append(key)
    if getattr(model, "peft_config", None):  # its base is not saved, and so neither are a quantized weight's scales
        frozen = tuple(f"{key}." for name, keys in names.items() if not slots[name].get().requires_grad for key in keys)
        computed = [key for key in computed if not key.startswith(frozen)]
    if computed:
        raise InputError(
            f"The model's state_dict() computes {abridge(computed)}, which no rank can do from its part alone. "
            "Use save_checkpoint and load_checkpoint, which take the parameters as they are."
        )
    return names


def read_tensor(checkpoint: Checkpoint, tensor: Tensor, window: Window | None = None) -> torch.Tensor:
    """Reads a window of a stored tensor with our own readers, which never run a pickle."""
    bits = np.array(checkpoint.read(tensor, window), order="C")
    dtype = getattr(torch, str(tensor.dtype))
    if not bits.size:
        return torch.empty(bits.shape, dtype=dtype, device="cpu")
    return torch.from_numpy(bits.reshape(-1).view(np.uint8)).view(dtype).view(bits.shape)
