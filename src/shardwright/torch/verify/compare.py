"""The unsplit model's gradients, and how far a split's are from them."""

from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from shardwright.core.verification import TOLERANCE
from shardwright.torch.batch import Batch
from shardwright.torch.device_redirection import CudaMeaning
from shardwright.torch.model_state import checksum, mixed_precision
from shardwright.torch.program import LossFunction
from shardwright.torch.randomness import seeded

WeightedBatches = Sequence[tuple[Batch, float]]  # the parts of a batch, each with the weight of its loss


def run_unsplit(
    model: nn.Module, loss: LossFunction, parts: WeightedBatches, device: torch.device, precision: str
) -> tuple[float, dict[str, torch.Tensor]]:
    """Runs the model's own code under plain autograd, over the weighted parts. Returns the loss and gradients.

    Each part draws the same numbers from Python and NumPy, as each replica then must.
    """
    model.to(device).zero_grad()
    total = 0.0
    for part, weight in parts:
        with mixed_precision(precision, device), CudaMeaning(device), seeded(cuda=False):
            value = loss(model, **part.keywords([tensor.to(device, copy=True) for tensor in part.tensors]))
        if weight:
            (value * weight).backward()
            total += value.item() * weight
    gradients = {name: parameter.grad for name, parameter in model.named_parameters() if parameter.grad is not None}
    return total, {name: gradient.to_dense().cpu().contiguous() for name, gradient in gradients.items()}


def whole(gradient: torch.Tensor) -> torch.Tensor:
    return gradient.full_tensor() if isinstance(gradient, DTensor) else gradient.to_dense()


def largest(tensor: torch.Tensor) -> float:
    """The largest magnitude; infinite if there is a NaN."""
    value = float(tensor.abs().max()) if tensor.numel() else 0.0
    return value if value == value else float("inf")


def gradient_errors(
    parameters: Iterable[tuple[str, nn.Parameter]], reference: Mapping[str, torch.Tensor]
) -> dict[str, float]:
    """Each parameter's largest difference, over its largest reference gradient or 1e-3 of the model's largest.

    The floor is for gradients that are zero in exact arithmetic, such as that of a key's bias, and hold only rounding.
    """
    floor = max(1e-3 * max(map(largest, reference.values()), default=0.0), torch.finfo(torch.float64).tiny)
    errors = {}
    for name, parameter in parameters:
        if parameter.grad is None or name not in reference:
            errors[name] = 0.0 if parameter.grad is None and name not in reference else float("inf")
        else:
            errors[name] = largest(whole(parameter.grad).cpu() - reference[name]) / max(largest(reference[name]), floor)
    return errors


def gradient_digests(parameters: Iterable[tuple[str, nn.Parameter]]) -> dict[str, int]:
    gradients = {name: parameter.grad for name, parameter in parameters if parameter.grad is not None}
    return {name: checksum(whole(g)) for name, g in gradients.items()}


def roundoff(model: nn.Module, precision: str) -> float:
    """The relative spacing of the coarsest values that a step computes with."""
    dtypes = {p.dtype for p in model.parameters() if p.is_floating_point()}
    return max(torch.finfo(dtype).eps for dtype in (*dtypes, torch.bfloat16 if precision == "bf16" else torch.float32))


def tolerance(model: nn.Module, precision: str, roundings: int = 8) -> float:
    """The largest error that passes: 1e-4, or so many roundings of the coarsest values if those are 16-bit.

    The default is for a caller that does not measure the unsplit model's own error, and so must leave room for it.
    """
    return max(TOLERANCE, roundings * roundoff(model, precision))
