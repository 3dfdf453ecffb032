"""What an op costs, where the runtime or a GPU would run another kernel than fake CPU tensors do."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any, NamedTuple

import torch

from shardwright.core.cluster import Arithmetic, Link
from shardwright.core.graph import Work
from shardwright.core.placement import Redistribution
from shardwright.cost.time import MESSAGE_KERNELS, collective_s
from shardwright.torch.collectives import Redistribute
from shardwright.torch.kernels.cross_entropy import ChunkedLoss, tokens_per_chunk

CHUNK_KERNELS = 35  # for each chunk of a loss. Most of them work on a few numbers for each token.
TRANSFORM_PASSES = 4  # over a chunk of logits, to scale or cap them


class Operand(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    differentiable: bool

    @property
    def size_bytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize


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


def redistribute_cost(
    op: Redistribute, operand: Operand, result: Operand, differentiable: bool, link: Link, platform: str
) -> Cost:
    ranks, overwrites = op.group.size, op.move.collective == "all-reduce"
    size_bytes = max(operand.size_bytes, result.size_bytes) * (ranks if op.move.collective == "all-to-all" else 1)

    def work(move: Redistribution) -> Work:
        if move.collective is None:
            return Work(0, 0 if move.source == move.target else 2 * size_bytes // ranks, 1)
        copies, kernels = 0 if overwrites else 2, 3
        if platform == "cpu":  # as with a transfer, a CPU posts the messages and copies the bytes itself
            copies, kernels = copies + 4, kernels + 2 * MESSAGE_KERNELS
        return Work(0, copies * size_bytes, kernels, waiting_s=collective_s(move.collective, size_bytes, ranks, link))

    if not differentiable:
        return Cost(work(op.move))
    return Cost(work(op.move), work(op.move.backward), scratch_bytes=0 if overwrites else size_bytes)


def kernel_cost(operands: Sequence[Any], result: Any, flops: int, backward_ratio: float) -> Cost:
    """One kernel that reads its operands, keeps them for the backward pass, and writes its result."""
    tensors = [operand for operand in operands if isinstance(operand, Operand)]
    moved_bytes = sum(tensor.size_bytes for tensor in [*tensors, result] if isinstance(tensor, Operand))
    dtype = arithmetic(result.dtype) if isinstance(result, Operand) else "fp32"
    forward = Work(flops, moved_bytes, 1, dtype)
    if not backward_ratio:
        return Cost(forward)
    backward = Work(int(backward_ratio * flops), 2 * moved_bytes, 2, dtype)
    gradient_bytes = sum(tensor.size_bytes for tensor in tensors if tensor.differentiable)
    return Cost(forward, backward, tuple(range(len(operands))), 0, gradient_bytes)


def product_cost(kind: str, operand: Operand, weight: Operand, result: Operand, biased: bool, position: int) -> Cost:
    """The runtime's own linear layer or lookup, which adds straight into the weight's gradient."""
    if kind == "lookup":
        return Cost(
            Work(0, 2 * result.size_bytes, 1), Work(kernels=2), (position,), weight=Work(0, 3 * result.size_bytes, 2)
        )
    flops, dtype = 2 * prod(result.shape) * operand.shape[-1], arithmetic(result.dtype)
    cast_bytes, matrix_bytes = (prod(each.shape) * result.dtype.itemsize for each in (operand, weight))
    casts, narrow = operand.dtype != result.dtype, result.dtype.itemsize < 4
    gradient_bytes = prod(weight.shape) * max(weight.dtype.itemsize, 4)  # a 16-bit product is added to it afterwards
    moved_bytes = cast_bytes + matrix_bytes + result.size_bytes + casts * (operand.size_bytes + cast_bytes)
    return Cost(
        Work(flops, moved_bytes, 3, dtype),
        Work(flops, moved_bytes, 3, dtype) if operand.differentiable else Work(kernels=2),
        () if casts else (position,),
        saved_bytes=casts * cast_bytes,
        scratch_bytes=max(operand.size_bytes * operand.differentiable, matrix_bytes if narrow else 0),
        weight=Work(
            flops,
            moved_bytes + gradient_bytes * (3 if narrow else 1) + result.size_bytes * biased,
            2 + 2 * biased,
            dtype,
        ),
    )


def attention_cost(
    inputs: Sequence[tuple[int, Operand]], result: Operand, causal: bool, repeats_heads: bool, differentiable: bool
) -> Cost:
    """Two products forward and five backward. The scores are never stored, and a causal kernel skips half of them.

    `inputs` are the query, the key, the value and any mask, each with its position among the op's inputs.
    """
    positions, tensors = zip(*inputs, strict=True)
    query, key = tensors[:2]
    scores = prod(query.shape[:-1]) * key.shape[-2] // (2 if causal else 1)
    flops, repeated_flops = 2 * scores * (query.shape[-1] + result.shape[-1]), 2 * scores * query.shape[-1]
    given = [tensor._replace(dtype=result.dtype) for tensor in tensors]  # as the kernel gets them
    if repeats_heads:
        given[1:3] = [tensor._replace(shape=(*query.shape[:2], *tensor.shape[2:])) for tensor in given[1:3]]
    copied = [(old, new) for old, new in zip(tensors, given, strict=True) if old != new]
    copy_bytes = sum(new.size_bytes for _, new in copied)
    copying_bytes = copy_bytes + sum(old.size_bytes for old, _ in copied)

    def with_copying(work: Work) -> Work:
        return replace(work, kernels=work.kernels + len(copied), unfused_bytes=copying_bytes)

    cost = kernel_cost(given, result, flops, 2 if differentiable else 0)
    if not differentiable:
        return Cost(with_copying(cost.forward))
    return Cost(
        with_copying(cost.forward),
        with_copying(replace(cost.backward, flops=cost.backward.flops + repeated_flops)),
        saves=(*(at for at, old, new in zip(positions, tensors, given, strict=True) if old == new), -1),
        saved_bytes=4 * prod(query.shape[:-1]) + copy_bytes,  # each query's log-sum-exp
        scratch_bytes=cost.scratch_bytes,
        repeated_flops=repeated_flops,
    )


def chunked_loss_cost(loss: ChunkedLoss, hidden: Operand, weight: Operand, link: Link | None) -> Cost:
    """It follows the kernel. `hidden` is the first of the op's inputs."""
    (tokens, width), itemsize = hidden.shape, hidden.dtype.itemsize
    classes, wide = prod(weight.shape) // width, max(itemsize, 4)
    chunks, chunk_logits = -(-tokens // tokens_per_chunk(width)), min(tokens, tokens_per_chunk(width)) * classes
    narrow, matrix_bytes = itemsize < wide, prod(weight.shape) * itemsize
    product_flops = 2 * tokens * width * classes
    product_bytes = hidden.size_bytes + chunks * matrix_bytes + tokens * classes * itemsize
    transforms = TRANSFORM_PASSES * itemsize if loss.transform else 0
    waiting_s = (
        chunks * collective_s("all-gather", 0, loss.tp_group.size, link) if link and loss.tp_group.size > 1 else 0.0
    )

    def work(products: int, bytes_per_logit: int, adding_bytes: int) -> Work:
        unfused_bytes = tokens * classes * bytes_per_logit + chunks * adding_bytes
        flops, moved_bytes, kernels = products * product_flops, products * product_bytes, chunks * CHUNK_KERNELS
        return Work(flops, moved_bytes, kernels, arithmetic(hidden.dtype), None, waiting_s, unfused_bytes)

    softmax_bytes = 2 * itemsize + 4 * wide + transforms  # the largest, the differences, their exponentials, the sum
    losses = work(1, softmax_bytes, 0)
    if not (hidden.differentiable or weight.differentiable):
        return Cost(losses)
    gradient_bytes = 2 * wide + (wide + itemsize if narrow else 0) + 2 * transforms
    adding_bytes = matrix_bytes + 2 * prod(weight.shape) * wide if narrow else matrix_bytes
    adding_bytes = adding_bytes if weight.differentiable else 0
    everything = work(1 + hidden.differentiable + weight.differentiable, softmax_bytes + gradient_bytes, adding_bytes)
    buffers = itemsize + (wide if narrow or loss.transform else 0) + transforms
    scratch_bytes = chunk_logits * buffers + (matrix_bytes if narrow else 0)
    if loss.token_gradients:
        held_bytes = hidden.size_bytes if hidden.differentiable else 0
        return Cost(everything, Work(kernels=2), saved_bytes=held_bytes, scratch_bytes=scratch_bytes)
    return Cost(losses, everything, (0,), 0, scratch_bytes + hidden.size_bytes, repeated_flops=product_flops)
