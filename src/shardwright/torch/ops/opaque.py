"""An opaque call. All that is known of it was found by running it, and stands in its node's facts."""

from dataclasses import replace
from math import prod

from shardwright.core.graph import Work
from shardwright.torch.nodes import spec
from shardwright.torch.ops.cost_types import Cost, CostQuery
from shardwright.torch.ops.factors import Factor, OpCall, no_factors
from shardwright.torch.ops.registry import Trait, register
from shardwright.torch.program import ROWS, facts


def _examples(call: OpCall) -> list[Factor]:
    opaque = facts(call.node).opaque
    if opaque is None or not opaque.independent:
        return []
    shapes = (spec(tensor).shape for tensor in (*call.operands, *call.results))
    dims = [next((dim for dim, size in enumerate(shape) if ROWS in size.free_symbols), None) for shape in shapes]
    ends = zip((*call.operands, *call.results), dims, strict=True)
    lengths = [spec(tensor).shape[dim] if dim is not None else ROWS for tensor, dim in ends]
    # An example has as many entries in each as it likes, such as a row in one and all its tokens in another.
    return [Factor(tuple(dims), scales=tuple(ROWS / length for length in lengths))]


def _cost(query: CostQuery) -> Cost:
    """Work and memory grow with its arguments, but for the reading of its weights."""
    opaque, operands = facts(query.node).opaque, query.node.all_input_nodes
    assert opaque is not None
    probed, tensors = opaque.cost, query.node.args[0]
    pairs = [
        (prod(query.values[each].shape), entries)
        for each, entries in zip(tensors, probed.entries, strict=True)
        if not facts(each).parameter
    ]
    growth = sum(now for now, _ in pairs) / (sum(then for _, then in pairs) or 1) or 1

    def grown(work: Work, weight_bytes: int) -> Work:
        moved_bytes = weight_bytes + round(growth * (work.moved_bytes - weight_bytes))
        return replace(work, flops=round(growth * work.flops), moved_bytes=moved_bytes)

    forward, backward = map(grown, (probed.forward, probed.backward), probed.weight_bytes)
    if not query.differentiable:
        return Cost(forward)
    saves = tuple({operands.index(tensors[at]) for at in probed.saves})
    return Cost(forward, backward, saves, round(growth * probed.saved_bytes), round(growth * probed.scratch_bytes))


register("opaque_call", no_factors, Trait.UNSHARDED, cost=_cost, example_factors=_examples)
