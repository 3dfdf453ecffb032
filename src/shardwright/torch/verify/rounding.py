"""How far the unsplit model's own gradients are from exact.

A convolution's bias sums so many terms that this alone can pass the tolerance.
"""

from typing import Any

import torch
from safetensors.torch import load_file
from torch.overrides import TorchFunctionMode

from shardwright.core.plan import Plan
from shardwright.torch.api import local_device
from shardwright.torch.models.losses import loss_of_kind
from shardwright.torch.verify.compare import Parts, gradient_errors, run_unsplit
from shardwright.torch.verify.job import Folder, load_for, restore_weights
from shardwright.torch.verify.steady import steady


class _Widening(TorchFunctionMode):
    """For what is not the model's own: the batch, a loss's class weights, and whatever the forward pass makes."""

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        def widened(value: Any) -> Any:
            return value.double() if torch.is_tensor(value) and value.dtype == torch.float32 else value

        return func(*map(widened, args), **{key: widened(value) for key, value in (kwargs or {}).items()})


def own_rounding(source: str, plan: Plan, parts: Parts, folder: Folder) -> dict[str, float]:
    """The error of each reference gradient, against the same model in float64."""
    loaded = load_for(source, plan)
    restore_weights(loaded.model, folder)
    model, loss = loaded.model.double(), steady(loss_of_kind(plan.model.loss, loaded.loss))
    try:
        with _Widening():
            run_unsplit(model, loss, parts, local_device(plan), "fp32")
    except Exception:  # not every model runs in float64, and then nothing is put down to rounding
        return {}
    errors = gradient_errors(model.named_parameters(), load_file(folder.gradients))
    return {name: error for name, error in errors.items() if error < float("inf")}
