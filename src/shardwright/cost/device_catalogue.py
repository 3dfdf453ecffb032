"""The kinds of device that `--devices COUNTxKIND` names, and the kind of a GPU that is present."""

import os
import re
import sys
from math import inf
from pathlib import Path

from shardwright.core.cluster import Cluster, Device, Link
from shardwright.core.errors import InputError, suggestion
from shardwright.core.files import read_json, validate
from shardwright.cost.gpu_data_sheets import CARDS, Card, Node, mig_slice
from shardwright.cost.processors import bf16_flops_per_s, this_processor

# The most of a data sheet's rate that large ops sustain, and the host's time to launch one kernel from Python.
# These are the same for every card.
FP32_EFFICIENCY, MEMORY_EFFICIENCY = 0.75, 0.85
LAUNCH_S = 6e-6
CUDA_CONTEXT_BYTES = 2**29
ALLOCATOR_SHARE = 0.04  # of a card, lost to rounding and to gaps between blocks

PROCESS_BYTES = 640 * 2**20  # of a CPU rank: Python with torch and transformers, a capture, and holes in the heap
MEMORY_LIMIT = Path("/sys/fs/cgroup/memory.max")

SIZE_TOLERANCE = 0.1  # CUDA reports up to this share less than the size in a card's name
# Words that tell no two kinds apart. A card is SXM unless it says otherwise, and a GH200 is named for its CPU's memory.
_FILLER = re.compile(r"nvidia|geforce|tesla|rtx|generation|sxm\d?(?!\d)|hbm3e?|(?<=gh200)[ _-]?(120|240|480)[ _-]?gb")
_MIG = re.compile(r"(?P<card>.+) MIG (?P<profile>(?P<sevenths>[1-7])(c\.\d)?g\.\d+gb)\S*")


def usable_bytes(card_bytes: int) -> int:
    return int((card_bytes - CUDA_CONTEXT_BYTES) * (1 - ALLOCATOR_SHARE))


def parse_cluster(devices: str, threads: int | None = None) -> Cluster:
    """The cluster that `COUNTxKIND`, or the path of a cluster file, describes."""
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
    names = _kinds_called(kind)
    if not names:
        kinds = ["cpu", *CARDS]
        nearest = suggestion(kind, {*kinds, *(known.split("-")[0] for known in kinds)})
        raise InputError(f"Unknown device {kind!r}.{nearest} The kinds are {', '.join(kinds)}.")
    card = CARDS[names[0]]
    return Cluster((device_of(names[0], card, count),), card.node.cards, *links_of(card.node))


def device_of(name: str, card: Card, count: int = 1) -> Device:
    """The card with the rates that plans get. Those of large 16-bit products are the best that were measured."""
    fp32, bf16, fp16 = min(FP32_EFFICIENCY * card.fp32_tflops, card.best.fp32 or inf), card.best.bf16, card.best.fp16
    return Device(
        name,
        count,
        "cuda",
        memory_bytes=usable_bytes(int(card.memory_gib * 2**30)),
        fp32_flops_per_s=fp32 * 1e12,
        half_flops_per_s=bf16 * 1e12,
        fp16_flops_per_s=fp16 * 1e12 if fp16 else None,
        memory_bytes_per_s=card.memory_gb_per_s * 1e9 * MEMORY_EFFICIENCY,
        op_overhead_s=LAUNCH_S,
        shares_of_peak=(fp32 / card.fp32_tflops, bf16 / card.half_tflops),
    )


def links_of(node: Node) -> tuple[Link, Link]:
    """The links within such a node, and between two of them."""
    return Link(node.within_gb_per_s * 1e9, 1e-5), Link(node.between_gb_per_s * 1e9, 2e-5)


def kind_of(product: str, memory_bytes: int) -> str | None:
    """The catalogue's name for a whole GPU that calls itself `product`, if it has one."""
    return min(
        _kinds_called(product), key=lambda kind: abs(CARDS[kind].memory_gib * 2**30 - memory_bytes), default=None
    )


def recognise(product: str, memory_bytes: int) -> tuple[str, Card] | None:
    """A name and figures for a GPU or MIG slice that is present, with its own memory. `None` if it is not known."""
    mig = _MIG.fullmatch(product)
    kind = kind_of(mig["card"] if mig else product, memory_bytes)
    if kind is None:
        return None
    if mig:
        return f"{kind}-mig-{mig['profile']}", mig_slice(CARDS[kind], int(mig["sevenths"]), memory_bytes / 2**30)
    return kind, CARDS[kind]._replace(memory_gib=memory_bytes / 2**30)


def _kinds_called(name: str) -> list[str]:
    """The kinds that a name may mean. Every word of it must be accounted for, so an RTX 3090 Ti is no RTX 3090."""
    bare, kinds = _bare(name), []
    for kind, card in CARDS.items():
        model, *details = kind.split("-")
        form = next((detail for detail in details if not detail.endswith("gb")), "")
        size = r"(?:([1-9]\d{1,2})gb?)?"
        if match := re.fullmatch(f"{_bare(model)}(?:{form}{size}|{size}{form})", bare):
            size_gb = int(match[1] or match[2] or 0)
            if not size_gb or (1 - SIZE_TOLERANCE) * size_gb <= card.memory_gib <= size_gb:
                kinds.append(kind)
    return kinds


def _bare(name: str) -> str:
    """The name without brands, spaces and hyphens, so that `4090` and `GeForce RTX 4090` are one card."""
    return re.sub(r"[ _-]", "", _FILLER.sub("", name.lower()))


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def _usable_memory_bytes() -> int:
    """The host's memory, or a container's lower limit, at which it would be killed."""
    installed_bytes = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    limit = MEMORY_LIMIT.read_text().strip() if MEMORY_LIMIT.is_file() else "max"
    return min(installed_bytes, int(limit)) if limit.isdecimal() else installed_bytes


def _cpu_cluster(count: int, threads: int | None) -> Cluster:
    """Processes that share this machine's cores and memory. Unless told, they get the threads that torchrun gives."""
    memory_bytes = _usable_memory_bytes() // count
    cores, asked = usable_cores(), os.environ.get("OMP_NUM_THREADS", "")
    threads = threads or (int(asked) if asked.isdecimal() else 0) or (cores if count == 1 else 1)
    share, processor = min(threads, cores / count), this_processor()
    memory_bytes_per_s = processor.memory_bytes_per_s * min(share, share**0.5)  # threads compete for memory
    rates = processor.flops_per_s * share, bf16_flops_per_s() * share, memory_bytes_per_s
    device = Device("cpu", count, "cpu", max(memory_bytes, 1), *rates, processor.op_overhead_s, threads)
    return Cluster((device,), count, processor.loopback, processor.loopback)
