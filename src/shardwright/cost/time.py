"""How long an op, a transfer and a collective take."""

from math import prod

from shardwright.core.cluster import Device, Link
from shardwright.core.graph import Work

# These two were chosen with the runs of benchmarks/published_runs.py in view. Each holds for all GPUs.
ATTENTION_EFFICIENCY = 0.4  # a fused attention's rate over that of a product
OVERLAP_PASSES = 4.0  # each byte that a collective sends delays other kernels as so many bytes of their own would

UNHIDDEN_SHARE = 0.5  # of the shorter of a kernel's arithmetic and its loading, on tensor cores
TILE = 128  # a GPU's multiprocessor computes a square of a product's result at a time,
IDLE_TILES = 64  # and about half of them have none in the last wave
MESSAGE_KERNELS = 20  # posting a message takes the host as long as so many small kernels
COLLECTIVE_EFFICIENCY = 0.8  # the share of a link's bandwidth that a ring sustains


def idle_gpu_flops(rows: int, inner: int, columns: int, products: int = 1) -> int:
    """What one kernel loses by the shape of its products. A small result gets smaller tiles, or split sums."""
    results = products * rows * columns
    tiled = products * prod(-(-side // TILE) * TILE for side in (rows, columns)) + IDLE_TILES * TILE**2
    return 2 * inner * min(tiled - results, results // 2)


def work_s(work: Work, device: Device) -> float:
    return computing_s(work, device) + work.waiting_s


def computing_s(work: Work, device: Device) -> float:
    if work.measured_s is not None:
        return work.measured_s
    overhead_s = work.kernels * device.op_overhead_s
    memory_s = work.moved_bytes / device.memory_bytes_per_s
    unfused_s = work.unfused_bytes / device.memory_bytes_per_s
    if device.platform == "cpu":  # one thread does each in turn
        arithmetic_s = work.flops / device.flops_per_s(work.dtype) + work.idle_flops / device.fp32_flops_per_s
        return overhead_s + arithmetic_s + memory_s + unfused_s
    # The host launches while the GPU works. Small products are inefficient: they load much for what they compute.
    idle_flops = 0 if work.dtype == "fp32" else work.idle_flops  # only tensor cores need large tiles
    arithmetic_s = (work.flops + idle_flops) / device.flops_per_s(work.dtype)
    arithmetic_s /= ATTENTION_EFFICIENCY if work.is_attention else 1.0
    shorter_s, longer_s = sorted((arithmetic_s, memory_s))
    unhidden_s = 0.0 if work.dtype == "fp32" else UNHIDDEN_SHARE * shorter_s
    return max(overhead_s, longer_s + unhidden_s + unfused_s)


def pass_overhead_s(device: Device) -> float:
    """The runtime's own work on one pass of a stage, which is about that of twenty small kernels."""
    return 20 * device.op_overhead_s


def step_overhead_s(device: Device) -> float:
    """The ranks check their batches and settings against each other."""
    return 1000 * device.op_overhead_s


def handling_s(size_bytes: int, messages: int, device: Device) -> float:
    """What a transfer takes of each end's own time. A CPU also copies the bytes through the system's buffers."""
    copying_s = 4 * size_bytes / device.memory_bytes_per_s if device.platform == "cpu" else 0.0
    return MESSAGE_KERNELS * messages * device.op_overhead_s + copying_s


def transfer_s(size_bytes: int, messages: int, link: Link) -> float:
    return messages * link.latency_s + size_bytes / link.bytes_per_s


def ring_bytes(kind: str, size_bytes: float, ranks: int) -> float:
    """What each rank sends in a collective on a tensor of that whole size."""
    share = size_bytes / ranks
    return {"all-reduce": 2 * (ranks - 1), "all-to-all": (ranks - 1) / ranks, "permute": 1}.get(kind, ranks - 1) * share


def collective_s(kind: str, size_bytes: int, ranks: int, link: Link) -> float:
    """Large messages go round a ring, and small ones go up a tree and down again."""
    return transfer_s(
        int(ring_bytes(kind, size_bytes, ranks) / COLLECTIVE_EFFICIENCY), 2 * (ranks - 1).bit_length(), link
    )


def overlap_slowdown(link: Link, device: Device) -> float:
    """The share of its time by which a collective delays the kernels beside it. A faster one takes more from them."""
    return min(OVERLAP_PASSES * link.bytes_per_s / device.memory_bytes_per_s, 1.0)


def delay_s(collectives_s: float, exposed_s: float, slowdown: float) -> float:
    """What collectives add to a pass that waits for so much of them, and computes during the rest."""
    return exposed_s + slowdown * max(collectives_s - exposed_s, 0.0)


def bucket_s(kind: str, size_bytes: int, messages: int, ranks: int, link: Link, device: Device) -> float:
    """A collective in so many messages. The host posts them while a GPU sends, and a CPU does each in turn."""
    sending_s = messages * collective_s(kind, size_bytes // messages, ranks, link)
    posting_s = handling_s(size_bytes, messages, device)
    return sending_s + posting_s if device.platform == "cpu" else max(sending_s, posting_s)
