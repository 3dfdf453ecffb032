"""What a model's state dict calls its tensors. A hook may rename them, as activation checkpointing's wrapper does."""

from collections.abc import Mapping

import torch
from torch import nn

from shardwright.core.errors import InputError
from shardwright.core.names import abridge
from shardwright.torch.model_state import Slot


def saved_names(model: nn.Module, slots: Mapping[str, Slot]) -> dict[str, list[str]]:
    """For each slot. One that the model does not save has none."""
    slot_of = {id(slot.get()): name for name, slot in slots.items()}
    names: dict[str, list[str]] = {name: [] for name in slots}
    computed = []
    for key, value in model.state_dict(keep_vars=True).items():
        if id(value) in slot_of:
            names[slot_of[id(value)]].append(key)
        elif torch.is_tensor(value) and not key.endswith("_extra_state"):
            computed.append(key)
    if computed:
        raise InputError(
            f"The model's state_dict() computes {abridge(computed)}, which no rank can do from its part alone. "
            "Use save_checkpoint and load_checkpoint, which take the parameters as they are."
        )
    return names
