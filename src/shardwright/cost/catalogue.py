"""The kinds of device that `--devices COUNTxKIND` names."""

import os
import re
import sys
from pathlib import Path
from typing import NamedTuple

from shardwright.core.cluster import Cluster, Device, Link
from shardwright.core.errors import InputError, suggestion
from shardwright.core.files import read_json, validate


class Card(NamedTuple):
    """A GPU as its maker's data sheet gives it, in its usual node. Rates are dense, and links are one way.

    docs/devices.md gives the source of each figure.
    """

    memory_gib: float  # what CUDA reports
    fp32_tflops: float  # without TF32, which torch leaves off for matrix products
    half_tflops: float  # accumulating in fp32
    memory_gb_per_s: float
    per_node: int
    within_node_gb_per_s: float
    between_nodes_gb_per_s: float


CARDS = {
    "t4": Card(14.6, 8.1, 65, 320, 4, 12, 3),
    "v100-16gb": Card(15.7, 15.7, 125, 900, 8, 150, 6),
    "v100-32gb": Card(31.7, 15.7, 125, 900, 8, 150, 6),
    "rtx2080ti": Card(10.7, 13.4, 53.8, 616, 8, 12, 1.2),
    "rtx3090": Card(23.6, 35.6, 71, 936, 8, 24, 1.2),
    "rtx4090": Card(23.6, 82.6, 165, 1008, 8, 24, 1.2),
    "l4": Card(22.0, 30.3, 121, 300, 8, 24, 1.5),
    "l40s": Card(44.4, 91.6, 362, 864, 8, 24, 6),
    "a100-40gb": Card(39.4, 19.5, 312, 1555, 8, 300, 25),
    "a100-80gb": Card(79.1, 19.5, 312, 2039, 8, 300, 25),
    "h100": Card(79.1, 67, 989, 3350, 8, 450, 50),
    "h200": Card(139.8, 67, 989, 4800, 8, 450, 50),
    "b200": Card(178.3, 75, 2250, 7700, 8, 900, 50),
}
ALIASES = {"v100": "v100-32gb", "a100": "a100-80gb", "h100-80gb": "h100"}

# The share of a data sheet's rate that large ops sustain, and the host's time to launch one kernel from Python.
# These are the same for every card; docs/planning.md says where they come from.
FP32_EFFICIENCY, HALF_EFFICIENCY = 0.75, 0.9
MEMORY_EFFICIENCY = 0.85
LAUNCH_S = 6e-6
CUDA_CONTEXT_BYTES = 2**29
ALLOCATOR_SHARE = 0.04  # of a card, lost to rounding and to gaps between blocks

# Of one thread, over a linear layer's forward and backward pass.
CPU_FLOPS_PER_S, CPU_EMULATED_BF16_FLOPS_PER_S = 6.5e10, 3e9
CPU_INFO, MEMORY_LIMIT = Path("/proc/cpuinfo"), Path("/sys/fs/cgroup/memory.max")


def _bare(kind: str) -> str:
    """Without brands, spaces and hyphens, so that `4090` and `GeForce RTX 4090` are one card."""
    return re.sub(r"nvidia|geforce|tesla|rtx|[ _-]", "", kind.lower())


_SPELLINGS = {_bare(spelling): ALIASES.get(spelling, spelling) for spelling in (*CARDS, *ALIASES)}


def usable_bytes(card_bytes: int) -> int:
    return int((card_bytes - CUDA_CONTEXT_BYTES) * (1 - ALLOCATOR_SHARE))


def parse_cluster(devices: str, threads: int | None = None) -> Cluster:
    """`COUNTxKIND`, or the path of a cluster file."""
    match = re.fullmatch(r"([0-9]{1,9})\s*[x\u00d7]\s*([\w -]+)", devices.strip().lower())
    if match:
        return cluster_of(int(match[1]), match[2], threads)
    if Path(devices).is_file():
        return validate(Cluster, read_json(devices), devices)
    raise InputError(
        f"devices={devices!r} is not COUNTxKIND (such as 2xcpu or 8xh100), a count of this machine's devices, "
        "or a cluster file."
    )


def cluster_of(count: int, kind: str, threads: int | None = None) -> Cluster:
    if count < 1:
        raise InputError("The number of devices must be at least 1.")
    if kind == "cpu":
        return _cpu_cluster(count, threads)
    name = _SPELLINGS.get(_bare(kind))
    if name is None:
        kinds = ["cpu", *CARDS]
        raise InputError(f"Unknown device {kind!r}.{suggestion(kind, kinds)} The kinds are {', '.join(kinds)}.")
    card = CARDS[name]
    device = Device(
        name,
        count,
        "cuda",
        memory_bytes=usable_bytes(int(card.memory_gib * 2**30)),
        fp32_flops_per_s=card.fp32_tflops * 1e12 * FP32_EFFICIENCY,
        half_flops_per_s=card.half_tflops * 1e12 * HALF_EFFICIENCY,
        memory_bytes_per_s=card.memory_gb_per_s * 1e9 * MEMORY_EFFICIENCY,
        op_overhead_s=LAUNCH_S,
        shares_of_peak=(FP32_EFFICIENCY, HALF_EFFICIENCY),
    )
    within, between = Link(card.within_node_gb_per_s * 1e9, 1e-5), Link(card.between_nodes_gb_per_s * 1e9, 2e-5)
    return Cluster((device,), card.per_node, within, between)


def kind_of(product: str, memory_bytes: int) -> str:
    """The catalogue's name for a GPU that calls itself `product`."""
    words = re.findall(r"[a-z0-9]+", product.lower())
    phrases = {"".join(words[start : start + length]) for start in range(len(words)) for length in (1, 2, 3)}
    kinds = [kind for kind in CARDS if kind.split("-")[0] in phrases]
    if not kinds:
        raise InputError(f"This machine's {product} is not in the catalogue. Name a similar kind, or a cluster file.")
    return min(kinds, key=lambda kind: abs(CARDS[kind].memory_gib * 2**30 - memory_bytes))


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def _usable_memory_bytes() -> int:
    """A container sees all of its host's memory, and is killed at its own limit."""
    installed_bytes = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    limit = MEMORY_LIMIT.read_text().strip() if MEMORY_LIMIT.is_file() else "max"
    return min(installed_bytes, int(limit)) if limit.isdecimal() else installed_bytes


def _has_bf16_instructions() -> bool:
    """Linux lists them as avx512_bf16, amx_bf16 or bf16. Elsewhere the slow case is assumed."""
    return CPU_INFO.is_file() and "bf16" in CPU_INFO.read_text()


def _cpu_cluster(count: int, threads: int | None) -> Cluster:
    """Processes that share this machine's cores and memory. Unless told, they get the threads that torchrun gives."""
    memory_bytes = _usable_memory_bytes() // count
    cores, asked = usable_cores(), os.environ.get("OMP_NUM_THREADS", "")
    threads = threads or (int(asked) if asked.isdecimal() else 0) or (cores if count == 1 else 1)
    share = min(threads, cores / count)
    half_flops_per_s = CPU_FLOPS_PER_S if _has_bf16_instructions() else CPU_EMULATED_BF16_FLOPS_PER_S
    memory_bytes_per_s = 1.2e10 * min(share, share**0.5)  # threads compete for memory
    rates = CPU_FLOPS_PER_S * share, half_flops_per_s * share, memory_bytes_per_s
    device = Device("cpu", count, "cpu", max(memory_bytes, 1), *rates, 1.2e-5, threads)
    loopback = Link(1.6e9, 4e-4)
    return Cluster((device,), count, loopback, loopback)
