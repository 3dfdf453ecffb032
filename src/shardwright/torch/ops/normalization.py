"""Normalization layers, and other ops that have a weight for each channel."""

from torch import fx

from shardwright.torch.internals import arguments
from shardwright.torch.nodes import ndim, set_argument
from shardwright.torch.ops.factors import Factor, OpCall, no_factors
from shardwright.torch.ops.registry import Trait, register
from shardwright.torch.ops.sharded_op import ShardedOp


def _layer_norm(call: OpCall) -> list[Factor]:
    return call.changing(range(-len(call.named["normalized_shape"]), 0))


def _group_norm(call: OpCall) -> list[Factor]:
    labels = ["example", "channel"]
    terms = [(call.first, labels), (call.named["weight"], ["channel"]), (call.named["bias"], ["channel"])]
    return call.factors(terms, labels, {"channel": {"groups": call.named["num_groups"]}})


def _local_groups(op: ShardedOp) -> fx.Node:
    if op.strategy.scales:
        set_argument(op.local, "num_groups", arguments(op.whole)["num_groups"] // op.tp_group.size)
    return op.local


def _by_channel(call: OpCall) -> list[Factor]:
    """Batch norm has factors only while it uses its running statistics."""
    labels = range(ndim(call.first))
    terms = [(call.first, labels), *((each, [1]) for each in call.args[1:])]
    return [] if call.named.get("training") else call.factors(terms, labels)


def _instance_norm(call: OpCall) -> list[Factor]:
    return [] if call.named["use_input_stats"] and call.named["running_mean"] else call.keeping([0])


register("layer_norm rms_norm", _layer_norm, Trait.FUSIBLE | Trait.BROADCASTS)
register("group_norm", _group_norm, Trait.FUSIBLE | Trait.BROADCASTS, _local_groups)
register("batch_norm", _by_channel, Trait.UNSHARDED | Trait.BROADCASTS)
register("prelu", _by_channel, Trait.UNSHARDED | Trait.KINKED)
register("instance_norm", _instance_norm, Trait.UNSHARDED)
register("_weight_norm", no_factors)
