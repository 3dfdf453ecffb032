"""Lets a model run on fake tensors, and leaves it as it was."""

import traceback
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from shardwright.core.errors import CaptureError, ShardwrightError, summary
from shardwright.torch.capture.untraceable import UntraceableError
from shardwright.torch.internals import FakeTensorMode, quietly, skipping_idle_conversions, unvalidated_distributions
from shardwright.torch.kernels.opaque_call import configs_with_cache, without_cache
from shardwright.torch.model_state import Slot
from shardwright.torch.source_lines import find_line, model_line

_CONTAINERS = (dict, OrderedDict, list, set)
_SIGNS_OF_READING = ("DataDependent", "data-dependent", ".numpy()")


@contextmanager
def faking(
    model: nn.Module, slots: Mapping[str, Slot], fake_mode: FakeTensorMode, device: torch.device
) -> Iterator[None]:
    """Whatever the block raises becomes an `UntraceableError` that names the model's line."""
    try:
        with standing_in(model, slots, partial(_fake_tensor, fake_mode, device)):
            yield
    except ShardwrightError:
        raise
    except Exception as error:
        reads = any(sign in f"{type(error).__name__} {error}" for sign in _SIGNS_OF_READING)
        what = "reads a tensor's values" if reads else f"cannot be traced ({summary(error).rstrip('.'):.100})"
        line = find_line(traceback.format_tb(error.__traceback__))
        raise UntraceableError(what, line).with_traceback(error.__traceback__) from error


@contextmanager
def standing_in(
    model: nn.Module, slots: Mapping[str, Slot], stand_in: Callable[[Slot], torch.Tensor]
) -> Iterator[None]:
    """Within the block the model has these in place of its tensors."""
    with (
        _restoring(model),
        without_cache(configs_with_cache(model)),
        quietly(),
        unvalidated_distributions(),
        skipping_idle_conversions(),
    ):
        for slot in slots.values():
            tensor = stand_in(slot)
            if slot.kind == "attribute":  # as a buffer it becomes a named input, not a copy in the graph
                for _, module, attribute in slot.places:
                    delattr(module, attribute)
                    module.register_buffer(attribute, tensor, persistent=False)
            slot.set(tensor)
        yield


@contextmanager
def _restoring(model: nn.Module) -> Iterator[None]:
    """Undoes our stand-ins, and whatever the traced forward pass leaves in the modules' attributes and containers."""
    namespaces = [vars(module) for module in model.modules()]
    inner = [value for namespace in namespaces for value in namespace.values() if type(value) in _CONTAINERS]
    saved: list[tuple[Any, Any]] = [(container, container.copy()) for container in (*namespaces, *inner)]
    try:
        yield
    finally:
        for container, content in saved:
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(content)


def _fake_tensor(fake_mode: FakeTensorMode, device: torch.device, slot: Slot) -> torch.Tensor:
    """The model's tensors may be anywhere, even on the meta device, but ops and branches must see `device`."""
    real = slot.get()
    with fake_mode:
        fake = torch.empty_strided(real.shape, real.stride(), dtype=real.dtype, device=slot.device_beside(device))
        return (nn.Parameter(fake, False) if slot.kind == "parameter" else fake).requires_grad_(real.requires_grad)


def refusal(error: Exception) -> CaptureError:
    """For a model that fails even as one opaque call."""
    return CaptureError(
        f"Cannot capture the model: {model_line(traceback.format_tb(error.__traceback__))} raised {summary(error)} "
        "Check that the model itself runs on this batch. It must also do so with random weights."
    )
