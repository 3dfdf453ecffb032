"""The memory and the work of torch's optimizers, with their default settings but for AdamW's `fused`."""

from collections.abc import Sequence
from math import prod

from shardwright.core.cluster import Device
from shardwright.core.graph import Parameter, Work
from shardwright.core.workload import Optimizer
from shardwright.cost.processors import paging_bytes
from shardwright.cost.time import work_s

# Kernels in one update, and how many times they read or write something of the parameter's size.
_KERNELS_AND_PASSES = {"adamw": (8, 20), "adamw-fused": (1, 7), "adafactor": (16, 19), "sgd": (1, 3)}
_TEMPORARIES = {"adamw": 2, "adamw-fused": 0, "adafactor": 2, "sgd": 0}  # of its size, if it is updated by itself
DTENSOR_KERNELS = 2  # an op on DTensors takes the host as long again as so many small kernels


def gradient_bytes(parameter: Parameter) -> int:
    """While it is added up and sent. That of a 16-bit weight is in fp32 until the backward passes have ended."""
    if not parameter.trained:
        return 0
    return 2 * parameter.size_bytes if parameter.size_bytes == 2 * prod(parameter.shape) else parameter.size_bytes


def keeps_moments(optimizer: Optimizer) -> bool:
    """Whether its state is two tensors of each parameter's size. That of the others is small."""
    return optimizer in ("adamw", "adamw-fused")


def state_bytes(parameter: Parameter, optimizer: Optimizer) -> int:
    if not parameter.trained or optimizer == "sgd" or not parameter.size_bytes:
        return 0
    if keeps_moments(optimizer):
        return 2 * parameter.size_bytes
    if len(parameter.shape) < 2:
        return parameter.size_bytes
    rows, columns = parameter.shape[-2:]  # Adafactor keeps a mean for each row and each column
    return parameter.size_bytes * (rows + columns) // (rows * columns)


def resident_bytes(parameter: Parameter, optimizer: Optimizer, state_shards: int = 1) -> int:
    """A parameter with its cast, its gradient and its share of the state."""
    own_bytes = parameter.size_bytes + parameter.cast_bytes + gradient_bytes(parameter)
    return own_bytes + state_bytes(parameter, optimizer) // state_shards


def scratch_bytes(parameters: Sequence[Parameter], optimizer: Optimizer, platform: str) -> int:
    """Temporaries during the update."""
    sizes = [parameter.size_bytes for parameter in parameters if parameter.trained]
    if not _TEMPORARIES[optimizer]:
        return 0
    return sum(sizes) if updates_all_at_once(optimizer, platform) else _TEMPORARIES[optimizer] * max(sizes, default=0)


def update_bytes(parameters: Sequence[Parameter], optimizer: Optimizer, platform: str, state_shards: int = 1) -> int:
    """What the end of a step needs beyond the resident bytes. Gradients that return to 16 bits make room for it."""
    narrowed = [each.size_bytes for each in parameters if gradient_bytes(each) > each.size_bytes]
    return max([scratch_bytes(parameters, optimizer, platform) // state_shards - sum(narrowed), *narrowed])


def updates_all_at_once(optimizer: Optimizer, platform: str) -> bool:
    """Whether torch picks its `foreach` implementation."""
    return platform == "cuda" and optimizer in ("adamw", "sgd")


def update_s(
    parameter: Parameter, optimizer: Optimizer, device: Device, state_shards: int = 1, split: bool = False
) -> float:
    """With ZeRO-1 the work is in `state_shards` parts. That, or a `split` over tp, makes the parameter a DTensor."""
    if not parameter.trained:
        return 0.0
    kernels, passes = _KERNELS_AND_PASSES[optimizer]
    launches = 1 if updates_all_at_once(optimizer, device.platform) else kernels
    dispatch_s = DTENSOR_KERNELS * launches * device.op_overhead_s if split or state_shards > 1 else 0.0
    if parameter.measured_update_s is not None:
        return parameter.measured_update_s / state_shards + dispatch_s
    size_bytes = parameter.size_bytes // state_shards
    paged_bytes = _TEMPORARIES[optimizer] * paging_bytes(size_bytes) if device.platform == "cpu" else 0
    moved_bytes = passes * size_bytes + paged_bytes
    return work_s(Work(moved_bytes=moved_bytes, kernels=launches), device) + dispatch_s
