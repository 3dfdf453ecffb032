"""The GPUs of the catalogue: their data sheets, their best measured products, and their usual nodes.

docs/devices.md gives the source of each figure, and says which are assumed.
"""

from typing import NamedTuple


class Best(NamedTuple):
    """The TFLOP/s of the fastest matrix products that were measured on a card."""

    fp32: float | None
    bf16: float
    fp16: float | None = None  # only where the tensor cores take fp16 and not bf16


class Node(NamedTuple):
    """A machine of cards. Links are one way, for each card."""

    cards: int
    within_gb_per_s: float
    between_gb_per_s: float


class Card(NamedTuple):
    """A GPU, or a MIG slice of one. The rates are the data sheet's dense peaks."""

    memory_gib: float  # what CUDA reports
    fp32_tflops: float  # without TF32, which torch leaves off for matrix products
    half_tflops: float  # on tensor cores, accumulating in fp32
    memory_gb_per_s: float
    best: Best
    node: Node


PCIE_3, PCIE_4, PCIE_5 = 12, 24, 48  # GB/s, over 16 lanes
DGX_1, DGX_A100, DGX_H100, DGX_B200 = Node(8, 150, 6), Node(8, 300, 25), Node(8, 450, 50), Node(8, 900, 50)

# A kind is MODEL[-FORM][-SIZE]. Of those that differ only in size, the first is meant where no size is given.
CARDS = {
    "t4": Card(14.6, 8.1, 65, 320, Best(4.17, 2.46, 24), Node(4, PCIE_3, 3)),
    "v100-32gb": Card(31.7, 15.7, 125, 900, Best(14.5, 10.6, 97.3), DGX_1),
    "v100-16gb": Card(15.7, 15.7, 125, 900, Best(14.5, 10.6, 97.3), DGX_1),
    "v100-pcie-32gb": Card(31.7, 14, 112, 900, Best(12.9, 9.4, 87), Node(8, PCIE_3, 1.5)),
    "v100-pcie-16gb": Card(15.7, 14, 112, 900, Best(12.9, 9.4, 87), Node(8, PCIE_3, 1.5)),
    "rtx2080ti": Card(10.7, 13.4, 53.8, 616, Best(11.5, 6.95, 56.7), Node(8, PCIE_3, 1.2)),
    "rtx3090": Card(23.6, 35.6, 71, 936, Best(24.8, 76.6), Node(8, PCIE_4, 1.2)),
    "rtx4090": Card(23.6, 82.6, 165, 1008, Best(55, 178), Node(8, PCIE_4, 1.2)),
    "rtx5090": Card(31.4, 104.8, 209.5, 1792, Best(70.4, 240), Node(8, PCIE_5, 1.2)),
    "a6000": Card(47.4, 38.7, 154.8, 768, Best(23.7, 131), Node(8, PCIE_4, 1.2)),
    "rtx6000ada": Card(47.4, 91.1, 364, 960, Best(50.1, 278), Node(8, PCIE_4, 1.2)),
    "a10g": Card(22.0, 35, 70, 600, Best(23.3, 69.4), Node(8, PCIE_4, 1.5)),
    "a40": Card(44.4, 37.4, 149.7, 696, Best(23.7, 122), Node(8, PCIE_4, 1.5)),
    "l4": Card(22.0, 30.3, 121, 300, Best(15.3, 91.4), Node(8, PCIE_4, 1.5)),
    "l40s": Card(44.4, 91.6, 362, 864, Best(46.8, 252), Node(8, PCIE_4, 6)),
    "a100-80gb": Card(79.1, 19.5, 312, 2039, Best(19.1, 271), DGX_A100),
    "a100-40gb": Card(39.4, 19.5, 312, 1555, Best(19.1, 271), DGX_A100),
    "a100-pcie-80gb": Card(79.1, 19.5, 312, 1935, Best(17.5, 252), Node(8, PCIE_4, 6)),
    "a100-pcie-40gb": Card(39.4, 19.5, 312, 1555, Best(17.5, 252), Node(8, PCIE_4, 6)),
    "h100": Card(79.1, 67, 989, 3350, Best(None, 789), DGX_H100),
    "h100-96gb": Card(95.0, 67, 989, 2400, Best(None, 623), DGX_H100),
    "h100-pcie": Card(79.1, 51.2, 756, 2000, Best(36.9, 499), Node(8, PCIE_5, 6)),
    "h100-nvl": Card(93.1, 60, 835, 3900, Best(36.9, 488), Node(8, PCIE_5, 6)),
    "h200": Card(139.8, 67, 989, 4800, Best(None, 789), DGX_H100),
    "gh200": Card(94.5, 67, 989, 4000, Best(None, 828), Node(1, 150, 25)),
    "gh200-144gb": Card(139.8, 67, 989, 4800, Best(None, 828), Node(1, 150, 25)),
    "b200": Card(178.3, 75, 2250, 7700, Best(66.2, 1745), DGX_B200),
}
PLAIN_NODE = Node(8, PCIE_3, 1.2)  # for a card of which nothing is known


def mig_slice(card: Card, sevenths: int, memory_gib: float) -> Card:
    """A MIG slice, which has sevenths of the cores and eighths of the memory, and cannot use NVLink."""
    cores = sevenths / 7
    eighths = min(max(round(8 * memory_gib / card.memory_gib), 1), 8)
    return Card(
        memory_gib,
        cores * card.fp32_tflops,
        cores * card.half_tflops,
        eighths / 8 * card.memory_gb_per_s,
        Best(card.best.fp32 and cores * card.best.fp32, cores * card.best.bf16),
        PLAIN_NODE,
    )
