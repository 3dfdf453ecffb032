"""FSDP's terms in the closed-form estimate: the whole model's blocks, of which each device has an equal part."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from shardwright.core.schedule import Collective
from shardwright.cost.time import delay_s
from shardwright.pipeline.performance_model import PerformanceModel
from shardwright.pipeline.sharded_state import GatheredSizes


class BlockTerms(NamedTuple):
    """All zero without FSDP."""

    weight_bytes: float = 0  # this and the next are what a device could keep
    gradient_bytes: float = 0
    passing_bytes: int = 0  # of the blocks that come and go
    gather_s: float = 0.0  # this and the rest are for one pass on a device
    regather_s: float = 0.0
    reduce_s: float = 0.0
    replicate_s: float = 0.0
    unhidden_share: float = 1.0  # of a pass's collectives, however long the pass is

    @staticmethod
    def of(model: PerformanceModel, blocks: Sequence[GatheredSizes]) -> "BlockTerms":
        pp, blocks = model.mesh.pp, [block for block in blocks if block.parameters]

        def time_s(like: Collective, names: Sequence[Sequence[str]]) -> float:
            return sum(model.collective_s(like._replace(parameters=tuple(own))) for own in names if own) / pp

        gather, scatter = (Collective(kind, "dp_shard", (0,), ()) for kind in ("all-gather", "reduce-scatter"))
        trained = [[name for name in block.parameters if name in model.trained] for block in blocks]
        copies = model.state_mesh["dp_replicate"]
        pairs = pairwise([GatheredSizes(), *blocks])
        return BlockTerms(
            sum(block.forward_bytes for block in blocks) / pp,
            sum(block.gradient_bytes - block.shard_gradient_bytes for block in blocks) / pp,
            max((one.backward_bytes + own.forward_bytes + own.gradient_bytes for one, own in pairs), default=0),
            time_s(gather, [block.parameters for block in blocks]),
            time_s(gather, [sorted(block.read_by_backward) for block in blocks]),
            time_s(scatter, trained),
            time_s(Collective("all-reduce", "dp_replicate", (0,), ()), trained if copies > 1 else ()),
            min(pp / max(len(blocks), 1), 1.0) if model.hides_collectives else 1.0,
        )

    def waits_s(
        self, spare_bytes: float, microbatches: int, forward_s: float, backward_s: float, slowdown: float
    ) -> float:
        """In one step, on a device that has so much memory for keeping blocks."""

        def exposed_s(collectives_s: float, pass_s: float) -> float:
            return delay_s(collectives_s, max(collectives_s - pass_s, self.unhidden_share * collectives_s), slowdown)

        def not_kept(spare_bytes: float, size_bytes: float) -> float:
            return 1 - min(max(spare_bytes, 0) / (size_bytes or 1), 1)

        weights = not_kept(spare_bytes, self.weight_bytes)
        gradients = not_kept(spare_bytes - self.weight_bytes, self.gradient_bytes)
        regather_s = weights * self.regather_s
        once_s = exposed_s(self.gather_s, forward_s) + exposed_s(
            regather_s + self.reduce_s + self.replicate_s, backward_s
        )
        each_s = exposed_s(weights * self.gather_s, forward_s)
        each_s += exposed_s(regather_s + gradients * self.reduce_s, backward_s)
        return once_s + (microbatches - 1) * each_s
