"""Measures a training step's time and peak tensor memory."""

import statistics
import weakref
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing
from itertools import repeat
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from shardwright.core.schedule import is_asynchronous
from shardwright.core.workload import Optimizer
from shardwright.torch.calibrate.device_benchmark import time_s
from shardwright.torch.internals import KernelObserver, tree_leaves
from shardwright.torch.parallel_model import Split
from shardwright.torch.profile.updates import OPTIMIZERS
from shardwright.torch.runtime.dtensor_shards import local_part

TIMED_STEPS = 3


def measure(split: Split, batch: dict[str, Any], optimizer_name: Optimizer) -> tuple[float, int]:
    """The median step time after a first step, and the peak of further ones. The weights do not move."""
    momentum = {"momentum": 0.9} if (optimizer_name, split.plan.schedule) == ("sgd", "async-predict") else {}
    optimizer = OPTIMIZERS[optimizer_name]([{"params": list(split.parameters())}], lr=0.0, **momentum)
    split.zero_grad()
    with closing(_steps(split, batch, optimizer)) as steps:

        def every_batch_in_flight() -> None:
            for _ in range(1 + 2 * max(stage.staleness for stage in split.plan.stages)):
                next(steps)

        step_s = median_step_s(lambda: next(steps), split.device)
        return step_s, peak_bytes(every_batch_in_flight, split.device, resident_tensors(split, optimizer, batch))


def median_step_s(step: Callable[[], object], device: torch.device) -> float:
    """The median time of a few steps, after a first one that compiles and allocates."""
    step()
    return statistics.median(time_s(step, 1, device) for _ in range(TIMED_STEPS))


def peak_bytes(work: Callable[[], object], device: torch.device, resident: Iterable[Any]) -> int:
    """The most that tensors hold during `work`. On the CPU, those that exist already count only if `resident`."""
    if device.type != "cuda":
        return peak_tensor_bytes(work, resident)
    torch.cuda.reset_peak_memory_stats(device)
    work()
    return torch.cuda.max_memory_allocated(device)


def _steps(split: Split, batch: dict[str, Any], optimizer: torch.optim.Optimizer) -> Generator[object, None, None]:
    if is_asynchronous(split.plan.schedule):
        yield from split.stream(repeat(batch), optimizer)
    while True:
        split.forward_backward(**batch)
        optimizer.step()
        optimizer.zero_grad()
        yield None


def resident_tensors(split: Split, optimizer: torch.optim.Optimizer, batch: dict[str, Any]) -> list[Any]:
    """The tensors that a rank holds between steps."""
    weights = [*split.parameters(), *split._working_tensors()]
    return [*weights, *split._losses.model.buffers(), *tree_leaves([list(optimizer.state.values()), batch])]


def peak_tensor_bytes(work: Callable[[], object], resident: Iterable[Any], ignored: Sequence[torch.Tensor] = ()) -> int:
    """Finds the peak by following each storage that a kernel returns, since the CPU allocator keeps no count."""
    sizes = {id(tensor.untyped_storage()): 0 for tensor in ignored}
    gathered: dict[int, torch.UntypedStorage] = {}  # FSDP frees these by resizing them, which calls no kernel
    pooled: set[int] = set()  # the addresses of memory that is lent to one tensor after another
    live = peak = 0

    def release(key: int) -> None:
        nonlocal live
        live -= sizes.pop(key)

    def count(values: Iterable[Any]) -> None:
        nonlocal live, peak
        tensors = (local_part(v) if isinstance(v, DTensor) else v for v in values if torch.is_tensor(v))
        for storage in (t.untyped_storage() for t in tensors if t.layout == torch.strided and not t.is_meta):
            if not storage.resizable() and storage.data_ptr() in pooled:
                continue
            if id(storage) not in sizes:
                weakref.finalize(storage, release, id(storage))
            elif id(storage) not in resizable or sizes[id(storage)]:
                continue
            sizes[id(storage)] = storage.nbytes()
            live += storage.nbytes()
            gathered.update({id(storage): storage} if id(storage) in resizable and storage.nbytes() else {})
        for key in [key for key, storage in gathered.items() if not storage.nbytes()] if live > peak else ():
            live, sizes[key] = live - sizes[key], 0
            del gathered[key]
        peak = max(peak, live)

    resident = list(filter(torch.is_tensor, resident))
    resizable = {id(each.untyped_storage()) for each in resident if _is_freed(each)}
    count(resident)
    pooled.update(each.data_ptr() for each in resident if _is_borrowed(each))
    with KernelObserver(lambda op, args, kwargs, result: count(tree_leaves(result))):
        work()
    return peak


def _is_borrowed(tensor: torch.Tensor) -> bool:
    return type(tensor) is torch.Tensor and tensor.layout == torch.strided and not tensor.untyped_storage().resizable()


def _is_freed(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_meta and not tensor.untyped_storage().nbytes()
