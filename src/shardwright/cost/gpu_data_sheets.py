"""The GPUs of the catalogue: their data sheets, their best measured products, and their usual nodes.

The peaks are NVIDIA's published ones, from each card's data sheet or, for the RTX cards and the A6000, from the white
paper of its architecture. None of those documents was opened. The comment on each card names the third-party pages that
its peaks were compared with, and a peak that it does not cover is unchecked. Memory is an estimate of what CUDA
reports, a little below the total that `nvidia-smi` shows, and was not checked on a card.

The best products were measured by others, whom the comments also name, and are rounded down. Reports for one card
differ by a few percent. "Bekman's table" is his table of maximum achievable matmul FLOPS, as copies of it quote it.

NVLink's rates are half of the published two-way ones. The PCIe rates and the networks are assumed. An NVLink bridge
joins only some of a machine's PCIe cards, so none is assumed.

The end of this file has the address of each source in brackets.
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
# DGX-1: NVLink 2 (unchecked), and four 100 Gbit/s ports. DGX A100: NVLink 3 [Calculon], and 200 Gbit/s a card.
# DGX H100: NVLink 4 [Lockwood's H100]. DGX B200: NVLink 5 [Vultr]. Both have 400 Gbit/s a card.
# Between PCIe nodes, 1.2 GB/s stands for 10 Gbit/s a card, 1.5 (3 for the T4) for one 100 Gbit/s port a node, and 6 for
# 400 Gbit/s a node.
DGX_1, DGX_A100, DGX_H100, DGX_B200 = Node(8, 150, 6), Node(8, 300, 25), Node(8, 450, 50), Node(8, 900, 50)

# A kind is MODEL[-FORM][-SIZE]. Of those that differ only in size, the first is meant where no size is given.
CARDS = {
    # Peaks: [sysrqmts]. Best: [zzc]; fp16 is what it sustains under its power cap [NVIDIA forum], though a short run
    # reaches 42.
    "t4": Card(14.6, 8.1, 65, 320, Best(4.17, 2.46, 24), Node(4, PCIE_3, 3)),
    # Both sizes. Peaks: unchecked. Best: [zzc reports].
    "v100-32gb": Card(31.7, 15.7, 125, 900, Best(14.5, 10.6, 97.3), DGX_1),
    "v100-16gb": Card(15.7, 15.7, 125, 900, Best(14.5, 10.6, 97.3), DGX_1),
    # Both sizes. Peak FLOP rates: [Lightning]. Best: assumed, as the same shares of its peaks as the SXM's.
    "v100-pcie-32gb": Card(31.7, 14, 112, 900, Best(12.9, 9.4, 87), Node(8, PCIE_3, 1.5)),
    "v100-pcie-16gb": Card(15.7, 14, 112, 900, Best(12.9, 9.4, 87), Node(8, PCIE_3, 1.5)),
    # Peaks: unchecked. Best: [zzc reports].
    "rtx2080ti": Card(10.7, 13.4, 53.8, 616, Best(11.5, 6.95, 56.7), Node(8, PCIE_3, 1.2)),
    # Peaks but the 16-bit one: [Cutting Edge Gamer]. Best: [zzc].
    "rtx3090": Card(23.6, 35.6, 71, 936, Best(24.8, 76.6), Node(8, PCIE_4, 1.2)),
    # Peaks: [Cutting Edge Gamer], and 16-bit [Senghaas]. Best: fp32 [zzc], bf16 [mag].
    "rtx4090": Card(23.6, 82.6, 165, 1008, Best(55, 178), Node(8, PCIE_4, 1.2)),
    # Memory and 16-bit peak: [main-horse]. Best: [zzc reports].
    "rtx5090": Card(31.4, 104.8, 209.5, 1792, Best(70.4, 240), Node(8, PCIE_5, 1.2)),
    # fp32 peak: [Lightning]. Best: bf16 [mag]; fp32 is assumed to be the A40's, which has the same chip.
    "a6000": Card(47.4, 38.7, 154.8, 768, Best(23.7, 131), Node(8, PCIE_4, 1.2)),
    # Peaks: unchecked. Best: fp32 [device-benchmarks], bf16 [mag].
    "rtx6000ada": Card(47.4, 91.1, 364, 960, Best(50.1, 278), Node(8, PCIE_4, 1.2)),
    # Bandwidth: [Baseten]. Best: [zzc reports].
    "a10g": Card(22.0, 35, 70, 600, Best(23.3, 69.4), Node(8, PCIE_4, 1.5)),
    # Peaks: [ECER]. Best: [zzc reports].
    "a40": Card(44.4, 37.4, 149.7, 696, Best(23.7, 122), Node(8, PCIE_4, 1.5)),
    # Bandwidth: [Source Code]. fp32 peak: [huggingface.js]. Best: fp32 [zzc reports], bf16 [mag].
    "l4": Card(22.0, 30.3, 121, 300, Best(15.3, 91.4), Node(8, PCIE_4, 1.5)),
    # Peaks: [Mullet], [Bekman]. Best: fp32 [zzc reports], bf16 [mag].
    "l40s": Card(44.4, 91.6, 362, 864, Best(46.8, 252), Node(8, PCIE_4, 6)),
    # Both sizes. Peaks: [Bekman], and bandwidth [cloud-atlas]. Best: fp32 [zzc], bf16 Bekman's table.
    "a100-80gb": Card(79.1, 19.5, 312, 2039, Best(19.1, 271), DGX_A100),
    "a100-40gb": Card(39.4, 19.5, 312, 1555, Best(19.1, 271), DGX_A100),
    # Both sizes. Peak FLOP rates: [Lightning]. Best: fp32 [zzc reports], bf16 Bekman's table.
    "a100-pcie-80gb": Card(79.1, 19.5, 312, 1935, Best(17.5, 252), Node(8, PCIE_4, 6)),
    "a100-pcie-40gb": Card(39.4, 19.5, 312, 1555, Best(17.5, 252), Node(8, PCIE_4, 6)),
    # Peaks: [Bekman], [Lockwood's H100]. Best: [zzc].
    "h100": Card(79.1, 67, 989, 3350, Best(None, 789), DGX_H100),
    # Meta's H100, capped at 500 W. Form and memory: [torchtitan]. Its peak FLOP rates are assumed to be the h100's.
    # Best: assumed, on the line from the h100-pcie's 350 W to the h100's 700 W.
    "h100-96gb": Card(95.0, 67, 989, 2400, Best(None, 623), DGX_H100),
    # Peaks: [HPC Tech]. Best: fp32 [zzc reports], bf16 [mag].
    "h100-pcie": Card(79.1, 51.2, 756, 2000, Best(36.9, 499), Node(8, PCIE_5, 6)),
    # Bandwidth: [Bekman]. Best: bf16 [mag]; fp32 is assumed to be the h100-pcie's.
    "h100-nvl": Card(93.1, 60, 835, 3900, Best(36.9, 488), Node(8, PCIE_5, 6)),
    # Peaks: [Bekman]. Best: assumed to be the h100's, which has the same chip.
    "h200": Card(139.8, 67, 989, 4800, Best(None, 789), DGX_H100),
    # Both sizes. Bandwidth: [Bekman]. Best: Bekman's table, on the larger; [mag] has 842 on the smaller. A node has 200
    # Gbit/s a card. In a machine with several cards, a third of the NVLink goes to each peer.
    "gh200": Card(94.5, 67, 989, 4000, Best(None, 828), Node(1, 150, 25)),
    "gh200-144gb": Card(139.8, 67, 989, 4800, Best(None, 828), Node(1, 150, 25)),
    # Peaks: [HMC Tech], of the HGX B200; [Lockwood's B200] has 80 TFLOP/s and 8,000 GB/s. Best: fp32 [zzc], bf16
    # Bekman's table.
    "b200": Card(178.3, 75, 2250, 7700, Best(66.2, 1745), DGX_B200),
}
PLAIN_NODE = Node(8, PCIE_3, 1.2)  # for a card of which nothing is known


def mig_slice(card: Card, sevenths: int, memory_gib: float) -> Card:
    """A MIG slice, which has sevenths of the cores and eighths of the memory [MIG guide], and cannot use NVLink."""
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


# Sources:
# [Baseten] https://www.baseten.co/blog/nvidia-a10-vs-a10g-for-ml-model-inference/
# [Bekman] https://github.com/stas00/ml-engineering/blob/007447327a0cb851796ebf896f975566f8d97f38/compute/accelerator/README.md
# [Calculon] https://github.com/calculon-ai/calculon/blob/main/systems/a100_80g.json
# [cloud-atlas] https://github.com/huataihuang/cloud-atlas/blob/master/source/machine_learning/hardware/nvidia_gpu/nvidia_a100.rst
# [Cutting Edge Gamer] https://cuttingedgegamer.com/2022/12/
# [device-benchmarks] https://github.com/chsasank/device-benchmarks/issues/16
# [ECER] https://www.ecer.com/corp/details-uuuedqa-p1bsay9-multi-display-setups-supported-by-48gb-gddr6-ecc-memory-nvidia-a40-gpu-and-vga-outputs.html
# [HMC Tech] https://hmc-tech.com/gpus/nvidia-b200-vs-nvidia-b100
# [HPC Tech] https://archive-lib.hpctech.co.jp/gpuproduct/nvidia-h100.html
# [huggingface.js] https://github.com/huggingface/huggingface.js/commit/34edae30a4274be5b3d606b33c6ce33c0ae3542c
# [Lightning] https://github.com/Lightning-AI/pytorch-lightning/blob/0099032b35bf52f74c6229793be5891e30f091f4/src/lightning/fabric/utilities/throughput.py
# [Lockwood's B200] https://glennklockwood.com/garden/processors/B200
# [Lockwood's H100] https://glennklockwood.com/garden/processors/h100
# [mag] https://github.com/mag-/gpu_benchmark
# [main-horse] https://main-horse.github.io/posts/5090-mm-perf
# [MIG guide] https://docs.nvidia.com/datacenter/tesla/mig-user-guide/supported-mig-profiles.html
# [Mullet] https://www.mullet.se/product.html?product_id=355414
# [NVIDIA forum] https://forums.developer.nvidia.com/t/about-gpu-peak-performance/264462
# [Senghaas] https://gist.github.com/mikasenghaas/d63ded03f1f0417b1677627119bacc0d
# [Source Code] https://store.sourcecode.com/en-us/bg-bucket-compare/125/9820
# [sysrqmts] https://sysrqmts.com/pt/gpus/compare/nvidia-geforce-rtx-3050-8-gb-vs-nvidia-tesla-t4
# [torchtitan] https://github.com/pytorch/torchtitan/pull/554
# [Vultr] https://docs.vultr.com/inference-cookbook/cuda/getting-started/hardware-overview
# [zzc] https://github.com/zzc0721/torch-performance-test-data/blob/bbb8e247d5dc170e9a4a58062ede9bdbe6a17c21/database.md
# [zzc reports] https://github.com/zzc0721/torch-performance-test-data/issues
