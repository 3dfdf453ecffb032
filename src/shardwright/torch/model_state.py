"""A model's parameters, buffers and modes, in the forms that capture and runtime share."""

import zlib
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import nn

from shardwright.core.errors import InputError
from shardwright.core.graph import fingerprint
from shardwright.core.plan import ModelRecord, Plan

SCALARS = (bool, int, float, str, type(None), torch.dtype, torch.device)


class Place(NamedTuple):
    path: str
    module: nn.Module
    attribute: str


@dataclass(frozen=True)
class Slot:
    """One tensor of the model, under all its names. An attribute is a tensor that the module did not register."""

    kind: Literal["parameter", "buffer", "attribute"]
    places: list[Place]

    def get(self) -> torch.Tensor:
        return getattr(self.places[0].module, self.places[0].attribute)

    def set(self, tensor: torch.Tensor) -> None:
        for place in self.places:
            setattr(place.module, place.attribute, tensor)

    def device_beside(self, device: torch.device) -> torch.device:
        """A plain attribute that holds one number may stay on the CPU beside a model on a GPU."""
        return torch.device("cpu") if self.kind == "attribute" and not self.get().ndim else device


def find_slots(model: nn.Module) -> dict[str, Slot]:
    """By each tensor's first name. Ties are found by object identity."""
    slots: dict[int, Slot] = {}
    for prefix, module in model.named_modules(remove_duplicate=False):
        members: dict[Any, Any] = {
            "parameter": module.named_parameters(recurse=False, remove_duplicate=False),
            "buffer": module.named_buffers(recurse=False, remove_duplicate=False),
            "attribute": [item for item in vars(module).items() if _is_dense(item[1])],
        }
        for kind, tensors in members.items():
            for attribute, tensor in tensors:
                place = Place(f"{prefix}.{attribute}".lstrip("."), module, attribute)
                slots.setdefault(id(tensor), Slot(kind, [])).places.append(place)
    return {slot.places[0].path: slot for slot in slots.values()}


def _is_dense(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.layout == torch.strided


def first_names(slots: Mapping[str, Slot]) -> dict[str, str]:
    """From each of a tensor's names to the one that it is known by."""
    return {place.path: name for name, slot in slots.items() for place in slot.places}


def model_fingerprint(model: nn.Module) -> str:
    if not isinstance(model, nn.Module):
        raise InputError(f"The model must be a torch.nn.Module, not a {type(model).__name__}.")
    if any(isinstance(parameter, nn.UninitializedParameter) for parameter in model.parameters()):
        raise InputError("The model has lazy modules whose shapes are not known yet. Run it on one batch first.")
    for name, tensor in *model.named_parameters(), *model.named_buffers():
        if not _is_dense(tensor):
            raise InputError(f"{name} is sparse, so it cannot be copied between ranks. Keep it as a plain attribute.")
    return fingerprint((name, parameter.shape) for name, parameter in model.named_parameters())


def model_record(model: nn.Module, name: str, config: dict[str, Any] | None = None) -> ModelRecord:
    identity, slots = model_fingerprint(model), find_slots(model)
    paths = {first: tuple(place.path for place in slot.places) for first, slot in slots.items()}
    tied = {first: names[1:] for first, names in paths.items() if slots[first].kind == "parameter" and names[1:]}
    buffers = tuple(path for first, names in paths.items() if slots[first].kind == "buffer" for path in names)
    return ModelRecord(name, identity, tied=tied, buffers=buffers, config=config, dtype=weights_dtype(model))


def weights_dtype(model: nn.Module) -> str | None:
    """The name of the dtype that most of the parameters' values have."""
    values: Counter[str] = Counter()
    for parameter in model.parameters():
        values[str(parameter.dtype).removeprefix("torch.")] += parameter.numel()
    return max(values, key=values.__getitem__, default=None)


def require_planned(model: nn.Module, plan: Plan) -> None:
    if model_fingerprint(model) != plan.model.fingerprint:
        adapters = f'peft.get_peft_model(model, peft.LoraConfig(r={plan.model.lora}, target_modules="all-linear"))'
        raise InputError(
            f"The plan was made for another model ({plan.model.name}): the names, shapes or ties of the parameters "
            f"differ. Plan this model{f', or give it the planned adapters: {adapters}' if plan.model.lora else ''}."
        )


def checksum(tensor: torch.Tensor) -> int:
    flat = tensor.detach().cpu().resolve_conj().flatten().clone(memory_format=torch.contiguous_format)
    return zlib.crc32(flat.view(torch.uint8).numpy().data)


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        for module, training in modes:
            if module.training != training:  # `train` may do more than set the flag, such as choose kernels
                module.train(training)
            module.training = training


def mixed_precision(precision: str, device: torch.device) -> AbstractContextManager[Any]:
    """The parameters keep their own precision, as do their gradients and the optimizer's state."""
    return torch.autocast(device.type, torch.bfloat16, cache_enabled=False) if precision == "bf16" else nullcontext()
