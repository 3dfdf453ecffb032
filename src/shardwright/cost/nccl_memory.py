"""The memory that NCCL takes on a device. It lies outside torch's allocator, so no count of tensors shows it."""

from shardwright.core.cluster import Cluster

# The most that NCCL's users report over NVLink; docs/planning.md gives the sources.
GROUP_BYTES = 688 * 2**20
PEER_BYTES = 480 * 2**20
# Buffers grow with the number of channels, and NCCL fills a slower link with a few.
NVLINK_BYTES_PER_S = 1e11
PCIE_SHARE = 0.25


def nccl_bytes(cluster: Cluster, groups: int, peers: int) -> int:
    """The budget of a device that is in so many process groups, and has so many point-to-point peers."""
    if cluster.platform != "cuda":
        return 0
    share = 1.0 if cluster.within_node.bytes_per_s >= NVLINK_BYTES_PER_S else PCIE_SHARE
    return int(share * (groups * GROUP_BYTES + peers * PEER_BYTES))
