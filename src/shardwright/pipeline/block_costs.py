"""What FSDP adds to one stage: the memory of gathered weights and whole gradients, and the waits for collectives.

A stage may keep blocks, to send less. Keeping a byte of weights saves two gathers for each microbatch, and keeping a
byte of gradients saves one reduction. So a stage keeps weights first, from its last block back, since that one is
needed again soonest. Then it keeps gradients in the same order. A count of what is `kept` is a place on that scale,
which goes from ZeRO-3 through ZeRO-2 to ZeRO-1.
"""

from collections.abc import Collection, Sequence
from functools import cache, cached_property
from itertools import accumulate
from typing import NamedTuple

from shardwright.core.schedule import Collective, Phase
from shardwright.core.state_sharding import ShardedBlock
from shardwright.cost.time import delay_s
from shardwright.pipeline.activation_memory import Activations, stage_activations
from shardwright.pipeline.block_collectives import BlockCollectives, block_order
from shardwright.pipeline.performance_model import PerformanceModel, StageCost
from shardwright.pipeline.sharded_state import GatheredSizes
from shardwright.pipeline.timeline import PassWaits


class BlockMemory(NamedTuple):
    activations: Activations  # with the blocks that come and go
    weight_bytes: int = 0  # these two are kept from the step's first pass to its last
    gradient_bytes: int = 0


class _Block(NamedTuple):
    segments: range  # one that has parameters, and those without any that follow it
    sizes: GatheredSizes


class BlockCosts:
    """Without FSDP a stage has no such blocks, and nothing is added."""

    def __init__(
        self, model: PerformanceModel, cost: StageCost, device: int, whole: frozenset[str], tied: Collection[str]
    ) -> None:
        """The parameters in `whole` stay gathered for the step, and those in `tied` are also on other devices."""
        self.model, self.cost, self.device, self.tied = model, cost, device, tied
        sizes = [model.gathered_sizes(segment, whole) for segment in cost.segments] if model.sharding.is_full else []
        starts = [at for at, own in enumerate(sizes) if own.parameters]
        bounds = [0, *starts[1:], len(sizes)]
        self._blocks = [_Block(range(bounds[n], bounds[n + 1]), sizes[at]) for n, at in enumerate(starts)]
        self.count = len(self._blocks)
        self.most_kept = 2 * self.count
        self.memory, self.waits = cache(self._memory), cache(self._waits)

    def blocks(self, kept: int) -> tuple[ShardedBlock, ...]:
        return tuple(
            ShardedBlock(block.sizes.parameters, *self._keeps(at, kept)) for at, block in enumerate(self._blocks)
        )

    def _keeps(self, block: int, kept: int) -> tuple[bool, bool]:
        return kept >= self.count - block, kept >= 2 * self.count - block

    def worth_keeping(self) -> int:
        """A single microbatch has one reduction anyway, and one gather of what its backward pass does not read."""
        if self.model.accumulates:
            return self.most_kept
        return max((self.count - at for at, block in enumerate(self._blocks) if block.sizes.backward_bytes), default=0)

    def _memory(self, kept: int) -> BlockMemory:
        if not self._blocks:
            return BlockMemory(self.cost.activations)
        sizes, keeps = [block.sizes for block in self._blocks], [self._keeps(at, kept) for at in range(self.count)]
        weights = [own.forward_bytes if keep else 0 for own, (keep, _) in zip(sizes, keeps, strict=True)]
        gradients = [own.gradient_bytes if keep else 0 for own, (_, keep) in zip(sizes, keeps, strict=True)]
        shards = [own.shard_gradient_bytes for own in sizes]
        if self.model.accumulates or kept > self.count:
            # A gradient that is kept has no shard until its last pass. The device's own figure counts every shard.
            unmade = [shard if whole else 0 for shard, whole in zip(shards, gradients, strict=True)]
            activations = self._with_blocks(keeps, [0] * self.count, [0] * (self.count + 1))
            return BlockMemory(activations, sum(weights), sum(gradients) - sum(unmade))
        # With one microbatch, kept weights come and go as activations do, and the shards of gradients come late.
        return BlockMemory(self._with_blocks(keeps, list(accumulate(weights)), [0, *accumulate(shards)]))

    def _with_blocks(
        self, keeps: Sequence[tuple[bool, bool]], kept_bytes: Sequence[int], unmade_bytes: Sequence[int]
    ) -> Activations:
        """`kept_bytes[n]` is what the blocks up to n keep, and `unmade_bytes[n]` the shards of those before n."""
        last, by_segment, found = self.count - 1, self.cost.activations_by_segment, []
        pairs = zip(self._blocks, keeps, strict=True)
        passing = [GatheredSizes(), *(block.sizes.without(*keep) for block, keep in pairs), GatheredSizes()]
        for at, block in enumerate(self._blocks):
            earlier, own, later = passing[at : at + 3]
            forward = own.forward_bytes + own.early_gradient_bytes + later.forward_bytes + later.staging_bytes
            forward += kept_bytes[min(at + 1, last)] - unmade_bytes[-1]
            # The block before it is being gathered, and the one after it reduced.
            backward = own.backward_bytes + earlier.backward_bytes + earlier.staging_bytes + kept_bytes[at]
            backward += later.gradient_bytes + later.reducing_bytes - unmade_bytes[min(at + 1, last + 1)]
            before = by_segment[block.segments.start - 1].held if at else 0
            # As a block's activations go, its gradients come. The first block's are reduced after all the others.
            end = before + own.gradient_bytes + backward + own.scratch_bytes
            end = end if at else max(end, own.gradient_bytes + own.reducing_bytes)
            backward += own.early_gradient_bytes
            found += [
                Activations(
                    each.forward_peak + forward,
                    each.held + kept_bytes[at],
                    max(each.backward_peak + backward, end),
                    max(each.deferring_peak + backward, end),
                    each.deferred,
                )
                for each in (by_segment[index] for index in block.segments)
            ]
        return stage_activations(found)

    def _waits(self, kept: int, defers: bool) -> dict[Phase, PassWaits]:
        """How long the stage's passes wait for their collectives."""
        if not self._blocks:
            return {}
        gathered, regathered, trained, replicated = self._names
        collectives = BlockCollectives(self.blocks(kept), self.device, gathered, regathered, trained, replicated)

        def wait_s(phase: Phase, is_first: bool = False, is_last: bool = False) -> float:
            return self._wait_s(collectives.within(phase, is_first, is_last), phase, defers)

        forward_s, backward_s = wait_s("forward"), wait_s("backward")
        waits: dict[Phase, PassWaits] = {"forward": PassWaits(forward_s, first_s=wait_s("forward", True) - forward_s)}
        if defers:
            return waits | {"weight": PassWaits(0.0, last_s=wait_s("weight", is_last=True))}
        return waits | {"backward": PassWaits(backward_s, last_s=wait_s("backward", is_last=True) - backward_s)}

    @cached_property
    def _names(self) -> tuple[set[str], set[str], set[str], set[str]]:
        gathered = {name for block in self._blocks for name in block.sizes.parameters}
        regathered = {name for block in self._blocks for name in block.sizes.read_by_backward}
        trained = gathered & self.model.trained
        copied = {name for name in trained if self.model.layouts[name].mesh["dp_replicate"] > 1}
        return gathered, regathered, trained, copied.difference(self.tied)

    def _wait_s(self, collectives: Sequence[Collective], phase: Phase, defers: bool) -> float:
        """Plays a pass as the runtime does. The collectives along one axis run one at a time."""
        model, collectives_s = self.model, sum(map(self.model.collective_s, collectives))
        if not model.hides_collectives:
            return collectives_s
        times_s = [
            {"forward": forward_s, "backward": backward_s + (0 if defers else weight_s), "weight": weight_s}[phase]
            for forward_s, backward_s, weight_s, *_ in self.cost.segment_costs
        ]
        order, waiting = block_order(self.count, phase), list(reversed(collectives))
        now_s, free_s = 0.0, {"dp_shard": 0.0, "dp_replicate": 0.0}
        ends_s: dict[tuple[str, int | None], float] = {}  # of each block's gather, and of the latest of each reduction
        for position in range(self.count + 2):
            now_s = max(now_s, ends_s.get(("reduce-scatter", None), 0.0))
            while waiting and waiting[-1].starts_after <= position:
                each = waiting.pop()
                key = each.kind, each.block if each.kind == "all-gather" else None
                now_s = max(now_s, ends_s.get(key, 0.0))
                ends_s[key] = free_s[each.axis] = max(now_s, free_s[each.axis]) + model.collective_s(each)
            if position < self.count:
                now_s = max(now_s, ends_s.get(("all-gather", order[position]), 0.0))
                now_s += sum(times_s[index] for index in self._blocks[order[position]].segments)
        return delay_s(collectives_s, max(now_s, *free_s.values()) - sum(times_s), model.slowdown)
