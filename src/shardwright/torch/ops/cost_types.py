"""What an entry's cost formula takes and returns. An op needs one where it does not run as on fake CPU tensors."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

import torch

from shardwright.core.cluster import Arithmetic, Link
from shardwright.core.graph import Work
from shardwright.cost.processors import idle_cpu_flops, paging_bytes
from shardwright.cost.time import idle_gpu_flops


class Operand(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    differentiable: bool

    @property
    def size_bytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize


class SegmentCounts(NamedTuple):
    """Stands for the segments of a packed attention."""

    pairs: int
    causal_pairs: int
    dense_pairs: int
    buckets: int
    has_boundaries: bool


class Contents(NamedTuple):
    """What costs depend on besides the shape of a batch. Without it, masks are dense and nothing is skipped."""

    patterns: Mapping[Any, str] = {}  # of each mask
    symbols: Mapping[Any, int] = {}  # the lengths of packed tensors
    segments: Mapping[Any, SegmentCounts] = {}  # by the symbol of their pairs
    expert_load: float = 1.0  # the rows that a rank's experts get, over those that it sends


class CostQuery(NamedTuple):
    """An op at the sizes of one microbatch."""

    node: Any
    values: Mapping[Any, Any]  # of its inputs, in order: an `Operand` for a tensor
    result: Any
    differentiable: bool
    platform: str
    links: Mapping[str, Link]  # along `tp`, `cp` and `ep`
    like_torch: bool = False  # the forward pass leaves its products to torch

    @property
    def operands(self) -> list[Any]:
        return list(self.values.values())


@dataclass(frozen=True)
class Cost:
    forward: Work
    backward: Work = Work()
    saves: tuple[int, ...] = ()  # positions among the op's inputs; -1 is its result
    saved_bytes: int = 0
    scratch_bytes: int = 0
    weight: Work = Work()
    repeated_flops: int = 0


def arithmetic(dtype: torch.dtype) -> Arithmetic:
    return "bf16" if dtype == torch.bfloat16 else "fp16" if dtype == torch.float16 else "fp32"


def idle_flops(platform: str, rows: int, inner: int, columns: int, products: int = 1) -> int:
    """What torch's kernel for so many products of one shape loses, beside the device's fastest."""
    if platform == "cuda":
        return idle_gpu_flops(rows, inner, columns, products)
    return idle_cpu_flops(2 * products * rows * inner * columns)


def allocation_bytes(platform: str, size_bytes: int) -> int:
    """The traffic that takes as long as getting a new tensor's memory. CUDA's allocator has it at hand."""
    return paging_bytes(size_bytes) if platform == "cpu" else 0


def kernel_cost(query: CostQuery, flops: int = 0) -> Cost:
    """One kernel that reads its operands, keeps them for the backward pass, and writes its result."""
    tensors = [operand for operand in query.operands if isinstance(operand, Operand)]
    moved_bytes = sum(tensor.size_bytes for tensor in [*tensors, query.result] if isinstance(tensor, Operand))
    dtype = arithmetic(query.result.dtype) if isinstance(query.result, Operand) else "fp32"
    forward = Work(flops, moved_bytes, 1, dtype)
    if not query.differentiable:
        return Cost(forward)
    gradient_bytes = sum(tensor.size_bytes for tensor in tensors if tensor.differentiable)
    return Cost(forward, Work(2 * flops, 2 * moved_bytes, 2, dtype), tuple(range(len(query.values))), 0, gradient_bytes)
