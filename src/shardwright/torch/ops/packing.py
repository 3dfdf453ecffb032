"""The ops with which the unpadding pass packs tensors."""

from shardwright.core.graph import Work
from shardwright.torch.ops.cost_types import Cost, CostQuery
from shardwright.torch.ops.registry import register


def _copying_cost(query: CostQuery) -> Cost:
    """A gather one way, and a scatter into zeros the other way."""
    before, after = query.operands[0].size_bytes, query.result.size_bytes
    gather, scatter = (Work(0, 2 * min(before, after) + zeros, 4) for zeros in (0, max(before, after)))
    forward, backward = (scatter, gather) if query.node.target.__name__ == "unpack" else (gather, scatter)
    return Cost(forward, backward, scratch_bytes=before) if query.differentiable else Cost(forward)


register("pack narrow_packed unpack", cost=_copying_cost)
