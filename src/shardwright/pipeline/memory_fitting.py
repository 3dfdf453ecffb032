"""Fits a schedule to memory: how far each stage runs ahead, what it recomputes, keeps gathered and defers."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from math import ceil
from typing import NamedTuple

from shardwright.core.errors import InputError
from shardwright.core.schedule import Pace, ScheduleName
from shardwright.pipeline.partition_costs import PartitionCosts
from shardwright.pipeline.performance_model import Recompute
from shardwright.pipeline.recompute_segments import Checkpointing, longer_runs
from shardwright.pipeline.simulator import ScheduleSettings

# What only buys speed may fill this share of a device. An allocator cannot use the very last bytes.
SPARE_SHARE = 0.9
# Single ops could be recomputed until just the last byte fits. This leaves room for the prediction's own error.
RECOMPUTING_SHARE = 0.95

Names = tuple[str, ...]
"""The ops that one block runs again."""


class ScheduleChoice(NamedTuple):
    """With a `slack` of 1, a stage holds just the microbatches that should keep the pipeline full."""

    schedule: ScheduleName
    slack: float = 1.0
    least_kept: int = 0  # under FSDP, 1 keeps all weights and 2 all gradients too, by recomputing if need be


class MemoryFitter:
    """Recomputes as little, keeps as many blocks and defers as many weight gradients as memory allows."""

    def __init__(
        self, costs: PartitionCosts, choice: ScheduleChoice, recompute: Recompute | tuple[Checkpointing, ...] | None
    ) -> None:
        self.costs, self.name, self.schedule = costs, choice.schedule, costs.schedule(choice.schedule)
        model, split, self.least_kept = costs.model, costs.split, choice.least_kept
        self.blocks = [len(model.blocks(ops)) for ops in split.ops]
        self.may_recompute = recompute in (None, "selective", "full")
        self.may_select = recompute in (None, "selective")
        self.least = [Checkpointing()] * len(split.ops)  # what each stage recomputes in any case
        if self.schedule.versioning.recomputes_everything:
            self.least, self.may_recompute = [Checkpointing((1,) * blocks) for blocks in self.blocks], False
        elif isinstance(recompute, tuple):
            self.least = list(recompute)
        elif recompute == "full":
            # The backward pass begins where the forward pass ends, so recomputing that block seldom saves anything.
            own = zip(self.blocks, split.ops, strict=True)
            counts = (blocks - 1 if model.graph.loss in ops[-1:] else blocks for blocks, ops in own)
            self.least = [Checkpointing((1,) * count) for count in counts]
        self.resident_bytes = [
            own.size_bytes + sum(own.gathered_bytes) + (0 if self.schedule.drains else own.update_scratch_bytes)
            for own in costs.residents(self.name)
        ]
        for stage, ((runs, selective), blocks) in enumerate(zip(self.least, self.blocks, strict=True)):
            if (count := max([sum(runs), *(run.first + run.blocks for run in selective)])) > blocks:
                raise InputError(f"Stage {stage} is to recompute {count} blocks, but it has {blocks}.")
        self.in_flight, self.deferrable = self._in_flight_limits(choice.slack)

    def fit(self, unforeseen_bytes: Sequence[int]) -> tuple[ScheduleSettings, list[int]]:
        """The settings, and the peak that they are expected to have on each device, without `unforeseen_bytes`."""
        costs = self.costs
        chosen = list(self.least)
        deferred, kept = [0] * len(chosen), [0] * len(chosen)
        for device, stages in enumerate(costs.stages_on):
            capacity = costs.model.cluster.device(device).memory_bytes
            spare_bytes = SPARE_SHARE * capacity - unforeseen_bytes[device]
            if self.may_recompute:
                shares = (SPARE_SHARE, SPARE_SHARE) if self.least_kept else (RECOMPUTING_SHARE, 1.0)
                self._make_room(device, chosen, *(share * capacity - unforeseen_bytes[device] for share in shares))
            self._keep(device, chosen, kept, spare_bytes)
            for stage in stages:  # a weight pass would need the block's gradient for longer than its backward pass
                keeps_all = kept[stage] == costs.of_blocks(stage, chosen[stage]).most_kept
                deferred[stage] = self.deferrable[stage] if keeps_all else 0
            while any(deferred[at] for at in stages) and self.need_bytes(device, chosen, deferred, kept) > spare_bytes:
                deferred[max(stages, key=deferred.__getitem__)] -= 1
        needs = [self.need_bytes(device, chosen, deferred, kept) for device in range(len(costs.stages_on))]
        return self._settings(chosen, deferred, kept), needs

    def unfitted(self, kept: int) -> ScheduleSettings:
        """With just the recomputation that was asked for, whatever the memory."""
        return self._settings(self.least, [0] * len(self.least), [kept] * len(self.least))

    def _settings(
        self, chosen: Sequence[Checkpointing], deferred: Sequence[int], kept: Sequence[int]
    ) -> ScheduleSettings:
        paces = tuple(self._pace(stage, chosen[stage], deferred[stage]) for stage in range(len(chosen)))
        return ScheduleSettings(self.name, tuple(chosen), paces, tuple(kept))

    def has_room(self) -> bool:
        """Whether the microbatches in flight fit easily, with no more recomputation than was asked for."""
        cluster = self.costs.model.cluster
        return all(
            self.need_bytes(device, self.least) <= SPARE_SHARE * cluster.device(device).memory_bytes
            for device in range(cluster.size)
        )

    def need_bytes(
        self, device: int, chosen: Sequence[Checkpointing], deferred: Sequence[int] = (), kept: Sequence[int] = ()
    ) -> int:
        """If each stage held all that it may. Values that wait to be received are left to the simulator."""
        lasting = passing = 0
        for stage in self.costs.stages_on[device]:
            blocks = self.costs.of_blocks(stage, chosen[stage])
            own, *kept_bytes = blocks.memory(kept[stage] if kept else self.least_kept * blocks.count)
            waiting = deferred[stage] if deferred else 0
            lasting += self.in_flight[stage] * own.held + waiting * own.deferred + sum(kept_bytes)
            backward_peak = own.deferring_peak - own.deferred if waiting else own.backward_peak
            passing = max(passing, own.forward_peak - own.held, backward_peak - own.held)
        return self.resident_bytes[device] + lasting + passing

    def _keep(self, device: int, chosen: Sequence[Checkpointing], kept: list[int], room_bytes: float) -> None:
        """Under FSDP, the weights of all the device's stages and then their gradients, as far as there is room.

        The first block to be kept is often there at the peak anyway, and so needs none.
        """
        blocks = {stage: self.costs.of_blocks(stage, chosen[stage]) for stage in self.costs.stages_on[device][::-1]}
        limits = [(stage, min(own.count, own.worth_keeping())) for stage, own in blocks.items()]
        for stage, most in *limits, *((stage, own.worth_keeping()) for stage, own in blocks.items()):
            if most > kept[stage]:
                room_bytes = max(room_bytes, self.need_bytes(device, chosen, (), kept))

                def overflows(count: int, stage: int = stage, room_bytes: float = room_bytes) -> bool:
                    return self.need_bytes(device, chosen, (), [*kept[:stage], count, *kept[stage + 1 :]]) > room_bytes

                kept[stage] += bisect_left(range(kept[stage] + 1, most + 1), True, key=overflows)

    def _make_room(self, device: int, chosen: list[Checkpointing], aim_bytes: float, room_bytes: float) -> None:
        """Recomputes only if the device would overflow, and then down to the aim if that is in reach."""
        if self.need_bytes(device, chosen) <= room_bytes:
            return
        before = list(chosen)
        self._recompute(device, chosen, aim_bytes)
        if aim_bytes < self.need_bytes(device, chosen) <= room_bytes:
            chosen[:] = before
            self._recompute(device, chosen, room_bytes)

    def _recompute(self, device: int, chosen: list[Checkpointing], room_bytes: float) -> None:
        """Single ops as far as they will do. Then as few whole blocks, from the stages with the most microbatches."""
        stages = sorted(self.costs.stages_on[device], key=lambda stage: -self.in_flight[stage])
        names = self._select_ops(device, chosen, room_bytes) if self.may_select else {}

        def need_with(stage: int, option: Checkpointing) -> int:
            return self.need_bytes(device, [*chosen[:stage], option, *chosen[stage + 1 :]])

        for coarse in False, True:
            for stage in stages:
                if need_with(stage, chosen[stage]) <= room_bytes:
                    return
                blocks, own = self.blocks[stage], names.get(stage, ())
                counts = range(len(self.least[stage].runs), blocks + 1)
                runs = longer_runs(blocks) + longer_runs(blocks - 1) if coarse else [(1,) * n for n in counts[-2:]]
                options = [Checkpointing.by_block(each, rest) for rest in (own, ()) for each in runs]
                leanest = min([chosen[stage], *options], key=lambda option: need_with(stage, option))
                if not coarse and need_with(stage, leanest) <= room_bytes:
                    ladder = [
                        *(Checkpointing.by_block((1,) * n, own) for n in counts if n < len(leanest.runs)),
                        leanest,
                    ]
                    leanest = ladder[bisect_left(ladder, True, key=lambda c: need_with(stage, c) <= room_bytes)]
                chosen[stage] = leanest

    def _select_ops(self, device: int, chosen: list[Checkpointing], room_bytes: float) -> dict[int, list[Names]]:
        """Climbs all the device's ladders at once, in order of time for each byte. Returns each block's ops."""
        model, stages, steps = self.costs.model, self.costs.stages_on[device], []
        for stage in stages:
            for position, block in enumerate(model.blocks(self.costs.split.ops[stage])):
                for rung in model.ladder(model.recomputable.block_of(block[0]), model.cluster.device(device)).rungs:
                    steps.append(
                        (rung.time_s / (rung.freed_bytes * self.in_flight[stage]), stage, position, rung.names)
                    )
        steps.sort()

        def climbed(count: int) -> dict[int, list[Names]]:
            names: dict[int, list[Names]] = {stage: [()] * self.blocks[stage] for stage in stages}
            for _, stage, position, ops in steps[:count]:
                names[stage][position] = ops
            return names

        def with_names(names: Mapping[int, Sequence[Names]]) -> list[Checkpointing]:
            return [Checkpointing.by_block((), names[at]) if at in names else own for at, own in enumerate(chosen)]

        def need_with(names: Mapping[int, Sequence[Names]]) -> int:
            return self.need_bytes(device, with_names(names))

        names = climbed(len(steps))
        if need_with(names) <= room_bytes:
            names = climbed(bisect_left(range(len(steps)), True, key=lambda n: need_with(climbed(n)) <= room_bytes))
        # The backward pass begins with the last blocks, so what they drop is often back before it could help.
        for stage in stages:
            for position in reversed([position for position, ops in enumerate(names[stage]) if ops]):
                fewer = names | {stage: names[stage][:position]}
                if need_with(fewer) > max(room_bytes, need_with(names)):
                    break
                names = fewer
        chosen[:] = with_names(names)
        return names

    def _in_flight_limits(self, slack: float) -> tuple[list[int], list[int]]:
        """How many microbatches each stage may hold for their backward pass, and for their weight pass.

        A stage takes in a microbatch each period, and holds it while it travels to the loss and back.
        """
        if fixed := self.schedule.fixed_in_flight():
            return fixed, [0] * len(fixed)
        costs, edges, defers = self.costs, self.schedule.edges, self.schedule.defers_weights
        stage_costs = [costs.of_stage(stage, checkpointing) for stage, checkpointing in enumerate(self.least)]
        period_s = max(sum(sum(stage_costs[stage][:3]) for stage in stages) for stages in costs.stages_on) or 1.0
        backward_s = [cost.backward_s + (0.0 if defers else cost.weight_s) for cost in stage_costs]
        own_s = [cost.forward_s + time_s for cost, time_s in zip(stage_costs, backward_s, strict=True)]
        for stages in costs.stages_on:  # each way, it waits for about half a pass of another stage on its device
            for stage in stages:
                own_s[stage] += max((backward_s[other] for other in stages if other != stage), default=0.0)
        before_s, after_s = [0.0] * len(stage_costs), [0.0] * len(stage_costs)
        for source, target, _ in edges:
            trip_s = before_s[source] + own_s[source] + 2 * costs.traffic_s[source, target]
            before_s[target] = max(before_s[target], trip_s)
        for source, target, _ in reversed(edges):
            trip_s = after_s[target] + own_s[target] + 2 * costs.traffic_s[source, target]
            after_s[source] = max(after_s[source], trip_s)

        def count(trip_s: float) -> int:
            return min(1 + ceil(slack * trip_s / period_s - 0.05), self.schedule.microbatches)

        # Weight passes fill the end of the step, while the last gradients travel back to the first stage.
        deferrable = [
            count(s) if defers and cost.weight_s else 0 for s, cost in zip(before_s, stage_costs, strict=True)
        ]
        return list(map(count, after_s)), deferrable

    def _pace(self, stage: int, checkpointing: Checkpointing, deferred: int) -> Pace:
        cost = self.costs.of_stage(stage, checkpointing)
        transfers_s = (self.costs.traffic_s[edge[:2]] for edge in self.costs.split.edges if edge.target == stage)
        backward_s, weight_s = (cost.backward_s, cost.weight_s) if deferred else (cost.backward_s + cost.weight_s, 0.0)
        return Pace(
            cost.forward_s, backward_s, weight_s, max(transfers_s, default=0.0), self.in_flight[stage], deferred
        )
