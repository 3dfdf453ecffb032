"""Measures this rank's device while all the others measure theirs, since they share memory, cores or power."""

import json
import sys
import time
from collections.abc import Callable
from dataclasses import replace

import torch

from shardwright.core.cluster import Device
from shardwright.core.errors import summary
from shardwright.core.graph import Work
from shardwright.cost.calibration import MEASURED, with_rate
from shardwright.cost.device_catalogue import cluster_of, recognise, usable_bytes
from shardwright.cost.gpu_data_sheets import Card
from shardwright.torch.kernels import matmul
from shardwright.torch.ops.cost_types import arithmetic
from shardwright.torch.runtime.rank_coordination import Ranks

WINDOW_S = {"cpu": 0.4, "cuda": 1.0}  # a GPU's clock drops once it has been busy for a while
LARGEST_SIDE = {"cpu": 1024, "cuda": 8192}
VECTOR_BYTES = {"cpu": 2**26, "cuda": 2**28}  # three of them are more than the caches hold
LONG_PRODUCT_S = 0.03
CHAIN = 200


def measure_device(device: torch.device, sharers: int, ranks: Ranks | None, progress: Callable[[str], None]) -> Device:
    """Times a device whose memory `sharers` ranks have between them. Outside a job `ranks` is `None`."""

    def sustained_s(work: Callable[[], object]) -> float:
        once_s = min(time_s(work, 1, device) for _ in range(2))
        if ranks is not None:
            ranks.gather([0])  # so that all begin together
        calls, spent_s, window_s = 0, 0.0, WINDOW_S[device.type]
        repeats = max(int(window_s / 10 / once_s), 1)
        while spent_s < window_s:
            calls, spent_s = calls + repeats, spent_s + repeats * time_s(work, repeats, device)
        return spent_s / calls

    progress("Timing small kernels")
    found, card = _unmeasured(device, sharers)
    found = replace(found, op_overhead_s=sustained_s(_chain(device)) / (2 * CHAIN))
    progress("Timing memory")
    add, work = _sum(device)
    found = with_rate(found, "memory_bytes_per_s", work, sustained_s(add))
    del add
    for rate, dtype in _products_to_time(device, ranks).items():
        progress(f"Timing products in {str(dtype).removeprefix('torch.')}")
        multiply, work = _product(device, dtype)
        found = with_rate(found, rate, work, sustained_s(multiply))
    if card is None:
        return found
    shares = found.fp32_flops_per_s / (card.fp32_tflops * 1e12), found.half_flops_per_s / (card.half_tflops * 1e12)
    return replace(found, shares_of_peak=shares)


def time_s(work: Callable[[], object], repeats: int, device: torch.device) -> float:
    """The mean time of one call."""
    synchronize = torch.get_device_module(device).synchronize
    synchronize(device)
    start_s = time.perf_counter()
    for _ in range(repeats):
        work()
    synchronize(device)
    return (time.perf_counter() - start_s) / repeats


def _unmeasured(device: torch.device, sharers: int) -> tuple[Device, Card | None]:
    """The device with its name and memory, and its data sheet if the catalogue has it."""
    if device.type == "cpu":
        return replace(cluster_of(sharers, "cpu", torch.get_num_threads()).device(0), count=1), None
    gpu = torch.cuda.get_device_properties(device)
    name, card = recognise(gpu.name, gpu.total_memory) or (gpu.name, None)
    return Device(name, 1, "cuda", usable_bytes(gpu.total_memory // sharers), 1.0, 1.0, 1.0, 1.0), card


def _products_to_time(device: torch.device, ranks: Ranks | None) -> dict[str, torch.dtype]:
    """Cards before Ampere have tensor cores for fp16 only. If any rank has one, all time fp16, to keep in step."""
    dtypes = {"fp32_flops_per_s": torch.float32, "half_flops_per_s": torch.bfloat16}
    fp16_apart = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] < 8
    if ranks is not None:
        fp16_apart = bool(ranks.gather([fp16_apart]).any())
    return dtypes | {"fp16_flops_per_s": torch.float16} if fp16_apart else dtypes


def _chain(device: torch.device) -> Callable[[], object]:
    """Many tiny ops, forward and backward, called as a stage's code calls its ops."""
    start = torch.ones(8, device=device, requires_grad=True)

    def run() -> None:
        value = start
        for _ in range(CHAIN):
            value = torch.ops.aten.tanh.default(value)
        value.sum().backward()

    return run


def _sum(device: torch.device) -> tuple[Callable[[], object], Work]:
    left, right, result = torch.ones(3, VECTOR_BYTES[device.type] // 4, device=device)
    return lambda: torch.add(left, right, out=result), Work(0, 3 * result.nbytes, 1)


def _product(device: torch.device, dtype: torch.dtype) -> tuple[Callable[[], object], Work]:
    """The largest product that is quick: some CPUs take seconds in bf16. Random values draw a model's power."""
    side = 128
    while True:
        left, right, result = torch.randn(3, side, side, dtype=dtype, device=device)

        def multiply(left: torch.Tensor = left, right: torch.Tensor = right, out: torch.Tensor = result) -> None:
            # A linear layer's three passes. Some CPUs have a quick bf16 kernel for the first only.
            matmul.linear(left, right)
            matmul.linear(left, right.t())
            matmul.add_product(out, left.t(), right, overwrite=True)

        if side == LARGEST_SIDE[device.type] or min(time_s(multiply, 1, device) for _ in range(2)) > LONG_PRODUCT_S:
            return multiply, Work(3 * 2 * side**3, 3 * 3 * result.nbytes, 3, arithmetic(dtype))
        side *= 2


def main(where: str) -> None:
    """Times one card by itself. The last line of output is its rates as JSON, or else why it failed."""
    try:
        found = measure_device(torch.device(where), 1, None, lambda _: None)
    except Exception as error:
        print(summary(error))
        raise
    print(json.dumps({name: rate for name in MEASURED if (rate := getattr(found, name)) is not None}))


if __name__ == "__main__":
    main(sys.argv[1])
