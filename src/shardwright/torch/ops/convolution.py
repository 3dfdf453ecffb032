"""Convolutions, pooling, resampling and the other ops on images."""

import sympy
from torch import fx

from shardwright.torch.internals import arguments
from shardwright.torch.nodes import ndim, set_argument, spec
from shardwright.torch.ops.factors import Factor, Labels, OpCall, all_but_last
from shardwright.torch.ops.matmul import bias_after_sum, by_autograd
from shardwright.torch.ops.registry import Trait, register
from shardwright.torch.ops.sharded_op import ShardedOp


def _batch_labels(call: OpCall) -> list[str]:
    return ["example"] if ndim(call.first) == ndim(call.named["weight"]) else []


def _convolution(call: OpCall) -> list[Factor]:
    image, weight, bias, groups = (call.named[key] for key in ("input", "weight", "bias", "groups"))
    if type(groups) is not int:  # as in a modulated convolution, which has a group for each example
        return []
    batch, transposed = _batch_labels(call), call.named.get("transposed", "transpose" in call.name)
    kernel: Labels = ["out"] if groups > 1 else ["in", "out"] if transposed else ["out", "in"]
    terms = [(image, [*batch, "out" if groups > 1 else "in"]), (weight, kernel), (bias, ["out"])]
    options = {"in": {"bias": bias}, "out": {"groups": groups if groups > 1 else None}}
    return call.factors(terms, [*batch, "out"], options)


def _convolution_terms(call: OpCall) -> sympy.Expr:
    return sympy.Mul(*spec(call.named["weight"]).shape) / spec(call.node).shape[len(_batch_labels(call))]


def _local_convolution(op: ShardedOp) -> fx.Node:
    named = arguments(op.whole)
    if op.strategy.scales:
        set_argument(op.local, "groups", named["groups"] // op.tp_group.size)
    return bias_after_sum(op, trailing_dims=ndim(named["weight"]) - 2)


register(
    "conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d convolution",
    _convolution,
    Trait.BROADCASTS,
    _local_convolution,
    terms=_convolution_terms,
    product=by_autograd,
)
for count in 1, 2, 3:
    spatial = "max_pool avg_pool adaptive_avg_pool adaptive_max_pool reflection_pad replication_pad upsample_nearest"
    names = [f"{name}{count}d" for name in (*spatial.split(), "_upsample_nearest_exact")]
    register(f"{' '.join(names)} max_pool{count}d_with_indices", all_but_last(count))
    register(f"max_unpool{count}d", all_but_last(count, "indices"), Trait.UNSHARDED)
    register(f"fractional_max_pool{count}d", all_but_last(count, "random_samples"), Trait.UNSHARDED)
register("upsample_linear1d", all_but_last(1))
register("upsample_bilinear2d upsample_bicubic2d _upsample_bilinear2d_aa _upsample_bicubic2d_aa", all_but_last(2))
register("upsample_trilinear3d", all_but_last(3))
register("im2col pixel_shuffle pixel_unshuffle", all_but_last(3), Trait.UNSHARDED)
register("col2im affine_grid_generator", all_but_last(2), Trait.UNSHARDED)
register("grid_sampler channel_shuffle", lambda call: call.keeping([0], call.named.get("grid")), Trait.UNSHARDED)
