"""`bf16-true`: gives a model the dtypes that it would have if it had been loaded in bf16."""

import copy
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import nn

from shardwright.core.errors import InputError
from shardwright.torch.internals import tree_map
from shardwright.torch.model_state import Slot, find_slots

_PEFT_WRAPPERS = re.compile(r"\.(base_layer|original_module)(?=\.)")


class Bf16Weights:
    """Finds the tensors to cast. Those of transformers' classes follow its own loading, which keeps some in fp32.

    Of any other module, they are the parameters and the buffers that are saved with them, such as a batch norm's. A
    buffer that is not saved is worked out, as rotary frequencies are, and rounding it would change the model.
    """

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        slots = {name: slot for name, slot in find_slots(model).items() if _is_wider(slot.get())}
        loaded = dict(_dtypes_on_loading(model, "")) if slots else {}

        def is_cast(name: str, slot: Slot) -> bool:
            if dtype := loaded.get(_PEFT_WRAPPERS.sub("", name)):
                return dtype == torch.bfloat16
            return slot.kind == "parameter" or (slot.kind == "buffer" and _is_saved(slot))

        self.slots = {name: slot for name, slot in slots.items() if is_cast(name, slot)}

    def cast(self) -> None:
        """For good. Parameters stay the same objects, so ties, hooks and an optimizer that has them still hold."""
        for name, slot in self.slots.items():
            if type(slot.get()).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
                raise InputError(
                    f"bf16-true cannot cast {name}, whose class is {type(slot.get()).__name__}. If the model was "
                    "split before in another precision, save it, build it again and pass weights=."
                )
        # Tensors in the same memory stay so. The addresses are taken before any of that memory is free to be reused.
        memory = {name: _memory_of(slot.get()) for name, slot in self.slots.items()}
        casts: dict[Any, torch.Tensor] = {}
        for name, slot in self.slots.items():
            tensor = slot.get()
            value = casts.setdefault(memory[name], tensor.detach().bfloat16())
            if slot.kind == "parameter":
                gradient, tensor.grad = tensor.grad, None
                tensor.data = value
                tensor.grad = None if gradient is None else gradient.bfloat16()
            else:
                slot.set(value.detach())
        self.model.register_forward_pre_hook(_cast_inputs, with_kwargs=True)

    @contextmanager
    def pretended(self) -> Iterator[None]:
        """Within the block the model is as after `cast`, except that those parameters have no values."""
        with ExitStack() as undo, self.model.register_forward_pre_hook(_cast_inputs, with_kwargs=True):
            for slot in self.slots.values():
                tensor = slot.get()
                undo.callback(slot.set, tensor)
                if slot.kind == "parameter":
                    empty = torch.empty_strided(tensor.shape, tensor.stride(), dtype=torch.bfloat16, device="meta")
                    slot.set(nn.Parameter(empty, tensor.requires_grad))
                else:
                    slot.set(tensor.detach().bfloat16())
            yield


def _cast_inputs(model: nn.Module, args: tuple, kwargs: dict[str, Any]) -> Any:
    """As FSDP's mixed precision does. What a loss keeps to itself, such as its targets, stays as it is."""
    return tree_map(lambda value: value.bfloat16() if _is_wider(value) else value, (args, kwargs))


def _is_wider(value: Any) -> bool:
    """Whether it is a tensor with more significant bits than bf16 has."""
    return isinstance(value, torch.Tensor) and value.dtype in (torch.float16, torch.float32, torch.float64)


def _is_saved(buffer: Slot) -> bool:
    _, module, attribute = buffer.places[0]
    own: dict[str, Any] = {}
    with suppress(InputError):  # a parameter that an earlier split left to other ranks, which `cast` refuses
        module.state_dict(destination=own, keep_vars=True)
    return attribute in own


def _memory_of(tensor: torch.Tensor) -> Any:
    return id(tensor) if tensor.is_meta else (tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride())


def _dtypes_on_loading(module: nn.Module, prefix: str) -> Iterator[tuple[str, torch.dtype]]:
    """The dtypes that `from_pretrained(dtype=torch.bfloat16)` gives the tensors of the transformers models within."""
    is_built_in = type(module).__module__.startswith("transformers.models.")
    if is_built_in and isinstance(module, sys.modules["transformers"].PreTrainedModel) and (twin := _in_bf16(module)):
        kept = [glob.replace("*", ".*") for glob in getattr(twin, "_keep_in_fp32_modules_strict", None) or ()]
        for slot in find_slots(twin).values():
            for path, *_ in slot.places:
                is_kept = any(re.search(pattern, path) for pattern in kept)
                yield prefix + path, torch.float32 if is_kept else slot.get().dtype
        return
    for name, child in module.named_children():
        yield from _dtypes_on_loading(child, f"{prefix}{name}.")


def _in_bf16(model: Any) -> nn.Module | None:
    """The same class on the meta device, built as transformers does for bf16. `None` if its config is not enough."""
    with ExitStack() as undo, torch.random.fork_rng([]), warnings.catch_warnings(action="ignore"):
        undo.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.bfloat16)
        with suppress(Exception), torch.device("meta"):
            config = copy.deepcopy(model.config)
            # A part of a composite model is built in the dtype that its own config names.
            for each in config, *filter(None, (getattr(config, name) for name in config.sub_configs)):
                each.dtype = torch.bfloat16
            return type(model)(config)
    return None
