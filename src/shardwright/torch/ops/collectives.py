"""The op that takes a tensor from one placement to another."""

from shardwright.core.graph import Work
from shardwright.core.placement import Redistribution, Shard
from shardwright.cost.time import MESSAGE_KERNELS, collective_s
from shardwright.torch.ops.cost_types import Cost, CostQuery
from shardwright.torch.ops.factors import Factor, OpCall
from shardwright.torch.ops.registry import register
from shardwright.torch.program import facts


def _redistribute_cost(query: CostQuery) -> Cost | None:
    op, link = facts(query.node).redistribute, query.tp_link
    if op is None or link is None:
        return None
    ranks, overwrites = op.group.size, op.move.collective == "all-reduce"
    size_bytes = max(query.operands[0].size_bytes, query.result.size_bytes)
    size_bytes *= ranks if op.move.collective == "all-to-all" else 1

    def work(move: Redistribution) -> Work:
        if move.collective is None:
            return Work(0, 0 if move.source == move.target else 2 * size_bytes // ranks, 1)
        copies, kernels = 0 if overwrites else 2, 3
        if query.platform == "cpu":  # as with a transfer, a CPU posts the messages and copies the bytes itself
            copies, kernels = copies + 4, kernels + 2 * MESSAGE_KERNELS
        return Work(0, copies * size_bytes, kernels, waiting_s=collective_s(move.collective, size_bytes, ranks, link))

    if not query.differentiable:
        return Cost(work(op.move))
    return Cost(work(op.move), work(op.move.backward), scratch_bytes=0 if overwrites else size_bytes)


def _redistribute(call: OpCall) -> list[Factor]:
    op = facts(call.node).redistribute
    return call.changing(end.dim for end in op.move[:2] if isinstance(end, Shard)) if op else []


register("redistribute", _redistribute, cost=_redistribute_cost)
