"""How long an op, a transfer and a collective take."""

from shardwright.core.cluster import Device, Link
from shardwright.core.graph import Work

UNHIDDEN_SHARE = 0.5  # of the shorter of a kernel's arithmetic and its loading, on tensor cores
MESSAGE_KERNELS = 20  # posting a message takes the host as long as so many small kernels
COLLECTIVE_EFFICIENCY = 0.8  # the share of a link's bandwidth that a ring sustains


def work_s(work: Work, device: Device) -> float:
    return computing_s(work, device) + work.waiting_s


def computing_s(work: Work, device: Device) -> float:
    if work.measured_s is not None:
        return work.measured_s
    overhead_s = work.kernels * device.op_overhead_s
    arithmetic_s = work.flops / device.flops_per_s(work.dtype)
    memory_s = work.moved_bytes / device.memory_bytes_per_s
    unfused_s = work.unfused_bytes / device.memory_bytes_per_s
    if device.platform == "cpu":  # one thread does each in turn
        return overhead_s + arithmetic_s + memory_s + unfused_s
    # The host launches while the GPU works. Small products are inefficient: they load much for what they compute.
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


def bucket_s(kind: str, size_bytes: int, messages: int, ranks: int, link: Link, device: Device) -> float:
    """A collective in so many messages. The host posts them while a GPU sends, and a CPU does each in turn."""
    sending_s = messages * collective_s(kind, size_bytes // messages, ranks, link)
    posting_s = handling_s(size_bytes, messages, device)
    return sending_s + posting_s if device.platform == "cpu" else max(sending_s, posting_s)
