"""Initialises one rank's part of a model that is on the meta device, with the model's own initialisers."""

import hashlib
from collections.abc import Collection, Sequence

import torch
from torch import nn

from shardwright.core.errors import InputError
from shardwright.core.names import abridge
from shardwright.torch.model_state import Slot
from shardwright.torch.runtime.local_weights import Weights
from shardwright.torch.storage.peft_adapters import adapter_initialisers, stored_name
from shardwright.torch.storage.transformers_weights import initialisers


def initialise_parts(model: nn.Module, weights: Weights, names: Sequence[str], device: torch.device) -> None:
    """Initialisers need whole tensors, so a rank that holds parts makes a few at a time and keeps its part of each."""
    rounds = 2 * weights.plan.ranks_per_copy - 1
    for number in range(rounds):
        some = names[len(names) * number // rounds : len(names) * (number + 1) // rounds]
        _initialise(model, weights, some, weights.ranks.pp_rank * rounds + number, device)
        for name in filter(weights.is_cut, some):
            set_tensor(weights.slots[name], weights.part_of(name, weights.slots[name].get()))


def _initialise(model: nn.Module, weights: Weights, names: Collection[str], stream: int, device: torch.device) -> None:
    """Runs the model's own initialisers while only these tensors are real. On the others they do nothing."""
    if not names:
        return
    slots = weights.slots
    others = {name: slot.get() for name, slot in slots.items() if name not in names}
    for name, slot in slots.items():
        shape, where = weights.shapes.get(name, slot.get().shape), "meta" if name in others else device
        set_tensor(slot, _mark_unset(torch.empty(shape, dtype=slot.get().dtype, device=where)))
    # Devices draw different numbers, or they would all start with the same layers. The user's generator stays as it is.
    key = hashlib.blake2b(torch.get_rng_state().numpy().tobytes() + str(stream).encode(), digest_size=7)
    of_adapters = {slots[name].places[0].module for name in names if stored_name(model, name) is None}
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []), torch.no_grad(), torch.device("cpu"):
            torch.default_generator.manual_seed(seed := int.from_bytes(key.digest()))
            if device.type == "cuda":  # only this card's generator is put back
                torch.cuda.default_generators[device.index].manual_seed(seed)
            for module, initialise in initialisers(model):
                if module not in of_adapters or getattr(initialise, "__self__", None) is module:
                    initialise()
            for initialise in adapter_initialisers(model):
                initialise()
    finally:
        for name, tensor in others.items():
            slots[name].set(tensor)
    untouched = [name for name in names if _is_unset(slots[name].get())]
    if untouched:
        raise InputError(
            f"{abridge(untouched)}: on the meta device, and no module's reset_parameters() gives it values. "
            "Write one that does, or build that tensor on the CPU."
        )


def _mark_unset(tensor: torch.Tensor) -> torch.Tensor:
    """Fills it with bits that no initialiser leaves: NaN, a huge integer, or a bool that is neither 0 nor 1."""
    tensor.view(-1).view(torch.uint8).fill_(0xFF if tensor.is_floating_point() else 0x7F)
    return tensor


def _is_unset(tensor: torch.Tensor) -> bool:
    if tensor.is_meta or tensor.is_floating_point():
        return tensor.is_meta or bool(tensor.isnan().any())
    return bool((tensor.detach().reshape(-1, 1).view(torch.uint8) == 0x7F).all(1).any())


def set_tensor(slot: Slot, value: torch.Tensor) -> None:
    slot.set(nn.Parameter(value, slot.get().requires_grad) if slot.kind == "parameter" else value)
