"""What one thread of this machine's CPU sustains under torch, and which kernels fall short of that.

The figures go by the instruction set and never by timing, so that every rank makes the same plan. Zen 3's kernels
were timed one at a time. Its bandwidth, overhead and link were then set from whole steps of the models that
benchmarks/predictions.py has in view. `shardwright calibrate` measures the rates of any other CPU.
"""

from functools import cache
from pathlib import Path
from typing import NamedTuple

from shardwright.core.cluster import Link

CPU_INFO = Path("/proc/cpuinfo")


class Processor(NamedTuple):
    flops_per_s: float  # of the runtime's linear layers
    torch_flops_per_s: float  # of the products that are left to torch
    memory_bytes_per_s: float  # most of an op's operands are still in the last cache
    op_overhead_s: float
    loopback: Link  # over gloo


ZEN_3 = Processor(9.7e10, 9.7e10, 2.1e10, 1.3e-5, Link(2e9, 5e-4))  # and any that is not known to be faster
ZEN_5 = Processor(2.2e11, 1.15e11, 3.2e10, 8e-6, Link(2.8e9, 3.5e-4))  # only its products were measured
EMULATED_BF16_FLOPS_PER_S = 3e9

ATTENTION_EFFICIENCY = 0.85  # of torch's products
SOFTMAX_WIDTH = 18  # its softmax takes as long as its products would on heads of this width
ATTENTION_BLOCK = 512  # a causal attention skips only whole blocks of so many keys

# glibc maps a block this large afresh each time. Touching its pages takes as long as so many passes over them.
MAPPED_BYTES, PAGING_PASSES = 2**25, 16

# The kernels that wait for their arithmetic, with the FLOPs that a product does while they make one entry.
ENTRY_FLOPS = {
    **dict.fromkeys(["exp", "log", "sigmoid", "erf", "sin", "cos", "gelu", "silu", "mish", "softplus"], 80),
    **dict.fromkeys(["_softmax", "_safe_softmax", "_log_softmax", "_log_softmax_backward_data"], 80),
    **dict.fromkeys(["gelu_backward", "silu_backward", "mish_backward", "softplus_backward"], 100),
    "tanh": 300,
    **dict.fromkeys(["bernoulli", "bernoulli_", "native_dropout", "rand", "rand_like", "uniform_"], 700),
}


def this_processor() -> Processor:
    return ZEN_5 if {"sse4a", "avx512_vp2intersect"} <= _features(CPU_INFO) else ZEN_3


def bf16_flops_per_s() -> float:
    """It takes avx512_bf16, amx_bf16 or Arm's bf16 to be as fast as fp32."""
    is_native = any("bf16" in feature for feature in _features(CPU_INFO))
    return this_processor().flops_per_s if is_native else EMULATED_BF16_FLOPS_PER_S


def idle_cpu_flops(flops: float) -> int:
    """What a product loses by going through torch's own kernel."""
    processor = this_processor()
    return int(flops * (processor.flops_per_s / processor.torch_flops_per_s - 1))


def idle_attention_flops(flops: int, head_width: int, causal_keys: float = 0) -> int:
    """What torch's fused attention loses. `causal_keys` is the length of a causal one's rows."""
    computed = flops * min(1 + ATTENTION_BLOCK / causal_keys, 2) if causal_keys else flops
    slowed = computed * (1 / ATTENTION_EFFICIENCY + SOFTMAX_WIDTH / head_width)
    return int(slowed) + idle_cpu_flops(slowed) - flops


def paging_bytes(size_bytes: int) -> int:
    """The traffic that takes as long as getting a new tensor's memory."""
    return PAGING_PASSES * size_bytes if size_bytes >= MAPPED_BYTES else 0


@cache
def _features(cpu_info: Path) -> frozenset[str]:
    """As Linux lists them. Elsewhere there are none."""
    return frozenset(cpu_info.read_text().split() if cpu_info.is_file() else ())
