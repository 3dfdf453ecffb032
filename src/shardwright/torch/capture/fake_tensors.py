"""Lets a model run on fake tensors, and leaves it as it was."""

import io
import logging
import traceback
import warnings
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, redirect_stderr
from typing import Any

import torch
from torch import nn

from shardwright.core.errors import CaptureError, ShardwrightError, summary
from shardwright.torch.internals import FakeTensorMode, unvalidated_distributions
from shardwright.torch.model_state import Slot
from shardwright.torch.source_lines import model_line

_CONTAINERS = (dict, OrderedDict, list, set)


@contextmanager
def faking(
    model: nn.Module, slots: Mapping[str, Slot], fake_mode: FakeTensorMode, device: torch.device
) -> Iterator[None]:
    """Whatever the block raises becomes a `CaptureError` that names the model's line."""
    try:
        with _restoring(model), _without_cache(model), _quiet(), unvalidated_distributions():
            _fake_tensors(slots, fake_mode, device)
            yield
    except ShardwrightError:
        raise
    except Exception as error:
        raise _explain(error) from error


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


def _fake_tensors(slots: Mapping[str, Slot], fake_mode: FakeTensorMode, device: torch.device) -> None:
    """The model's tensors may be anywhere, even on the meta device, but ops and branches must see `device`."""
    for slot in slots.values():
        real = slot.get()
        # A plain attribute that holds one number may stay on the CPU beside a model on a GPU.
        where = "cpu" if slot.kind == "attribute" and not real.ndim else device
        with fake_mode:
            fake = torch.empty_strided(real.shape, real.stride(), dtype=real.dtype, device=where)
            fake = (nn.Parameter(fake, False) if slot.kind == "parameter" else fake).requires_grad_(real.requires_grad)
        if slot.kind == "attribute":  # as a buffer it becomes a named input, not a copy in the graph
            for _, module, attribute in slot.places:
                delattr(module, attribute)
                module.register_buffer(attribute, fake, persistent=False)
        slot.set(fake)


@contextmanager
def _without_cache(model: nn.Module) -> Iterator[None]:
    """A key-value cache serves generation. For a loss it is only extra work."""
    with ExitStack() as undo:
        for module in model.modules():
            config: Any = vars(module).get("config")
            if getattr(config, "use_cache", None) is True:
                config.use_cache = False
                undo.callback(setattr, config, "use_cache", True)
        yield


@contextmanager
def _quiet() -> Iterator[None]:
    """On failure, export prints the partial graph and pages of advice for its own developers."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(level)


def _explain(error: Exception) -> CaptureError:
    line = model_line(traceback.format_tb(error.__traceback__))
    if any(sign in f"{type(error).__name__} {error}" for sign in ("DataDependent", "data-dependent", ".numpy()")):
        return CaptureError(
            f"Cannot capture the model: at {line}, Python reads a tensor's values, so the ops would differ from batch "
            "to batch. Use torch.where or a mask in place of the branch, or turn the feature off (set layer drop to 0; "
            "give experts a grouped implementation; pass is_causal beside a mask for nn.Transformer)."
        )
    return CaptureError(
        f"Cannot capture the model: {line} raised {summary(error)} Check that the model itself runs on this batch. "
        "If it does, write that line in plain torch ops."
    )
