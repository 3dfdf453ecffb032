"""The ops that talk to other ranks within a layer."""

from shardwright.core.graph import Work
from shardwright.core.placement import Redistribution, Shard
from shardwright.cost.time import MESSAGE_KERNELS, collective_s
from shardwright.torch.collectives import TOKEN_SHARD
from shardwright.torch.ops.cost_types import Cost, CostQuery
from shardwright.torch.ops.factors import Factor, OpCall
from shardwright.torch.ops.registry import Trait, register
from shardwright.torch.program import facts


def _redistribute_cost(query: CostQuery) -> Cost | None:
    op, link = facts(query.node).redistribute, query.links.get("tp")
    if op is None or link is None:
        return None
    ranks, overwrites = op.group.size, op.move.collective == "all-reduce"
    size_bytes = max(query.operands[0].size_bytes, query.result.size_bytes)
    size_bytes *= ranks if op.move.collective == "all-to-all" else 1

    def work(move: Redistribution) -> Work:
        if move.collective is None:
            return Work(0, 0 if move.source == move.target else 2 * size_bytes // ranks, 1)
        waiting_s = collective_s(move.collective, size_bytes, ranks, link)
        # Equal runs of tokens are sent from where they lie, and only the rank's own is copied.
        return _sending(
            size_bytes, 0 if overwrites else 2 / ranks if TOKEN_SHARD in move else 2, waiting_s, query.platform
        )

    if not query.differentiable:
        return Cost(work(op.move))
    return Cost(work(op.move), work(op.move.backward), scratch_bytes=0 if overwrites else size_bytes)


def _exchange_cost(query: CostQuery) -> Cost:
    """Rows are put in order before an all-to-all or after it."""
    exchange, size_bytes = query.node.target.__self__, query.result.size_bytes if facts(query.node).spec else 0
    ranks = exchange.group.size
    waiting_s = collective_s("all-to-all", size_bytes * ranks, ranks, query.links[exchange.axis])
    work = _sending(size_bytes, 2, waiting_s, query.platform)
    return Cost(work, work, scratch_bytes=2 * size_bytes) if query.differentiable else Cost(work)


def _sending(size_bytes: int, copies: float, waiting_s: float, platform: str) -> Work:
    """As with a transfer, a CPU posts the messages and copies the bytes itself."""
    copies, kernels = (copies + 4, 3 + 2 * MESSAGE_KERNELS) if platform == "cpu" else (copies, 3)
    return Work(0, int(copies * size_bytes), kernels, waiting_s=waiting_s)


def _redistribute(call: OpCall) -> list[Factor]:
    op = facts(call.node).redistribute
    return call.changing(end.dim for end in op.move[:2] if isinstance(end, Shard)) if op else []


register("redistribute", _redistribute, cost=_redistribute_cost)
register("redistribute_tokens", cost=_redistribute_cost)
register(
    "fetch_tokens scatter_heads gather_heads sum_over_ranks route_to_experts dispatch combine",
    traits=Trait.ALL_TO_ALL,
    cost=_exchange_cost,
)
register("expert_offsets share_gradient", cost=lambda query: Cost(Work()))
