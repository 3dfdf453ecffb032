"""Fits a schedule to memory: how far each stage runs ahead, what it recomputes, and what it defers."""

from bisect import bisect_left
from collections.abc import Sequence
from math import ceil
from typing import Literal, NamedTuple

from shardwright.core.errors import InputError
from shardwright.core.schedule import Pace, ScheduleName, is_asynchronous
from shardwright.pipeline.activation_checkpointing import Runs, longer_runs
from shardwright.pipeline.partition_costs import PartitionCosts
from shardwright.pipeline.schedules import textbook_limits
from shardwright.pipeline.simulator import Pacing

Recompute = Literal["none", "full"]

# What only buys speed may fill this share of a device. An allocator cannot use the very last bytes.
SPARE_SHARE = 0.9


class Tempo(NamedTuple):
    """With a `slack` of 1, a stage holds just the microbatches that should keep the pipeline full."""

    schedule: ScheduleName
    slack: float = 1.0


class Pacer:
    def __init__(self, staging: PartitionCosts, tempo: Tempo, recompute: Recompute | tuple[Runs, ...] | None) -> None:
        self.staging, self.schedule, self.may_recompute = staging, tempo.schedule, recompute in (None, "full")
        problem, split = staging.problem, staging.split
        self.blocks = [len(problem.blocks(ops)) for ops in split.ops]
        # The backward pass begins where the forward pass ends, so recomputing that block seldom saves anything.
        self.least: list[Runs] = [
            (1,) * (blocks - (problem.graph.loss in ops[-1:])) * (recompute == "full")
            for blocks, ops in zip(self.blocks, split.ops, strict=True)
        ]
        if isinstance(recompute, tuple):
            self.least = list(recompute)
        if tempo.schedule == "async-predict":  # nothing that a forward pass saves would suit the later weights
            self.least, self.may_recompute = [(1,) * blocks for blocks in self.blocks], False
        self.resident_bytes = [
            own.size_bytes + own.update_scratch_bytes * is_asynchronous(tempo.schedule)
            for own in staging.held(tempo.schedule)
        ]
        for stage, (runs, blocks) in enumerate(zip(self.least, self.blocks, strict=True)):
            if sum(runs) > blocks:
                raise InputError(f"Stage {stage} is to recompute {sum(runs)} blocks, but it has {blocks}.")
        self.in_flight, self.deferrable = self._limits(tempo)

    def fit(self, unforeseen_bytes: Sequence[int]) -> tuple[Pacing, list[int]]:
        """The pacing, and the peak that it is expected to have on each device, without `unforeseen_bytes`."""
        staging = self.staging
        runs = list(self.least)
        deferred = [0] * len(runs)
        for device, stages in enumerate(staging.stages_on):
            capacity = staging.problem.cluster.device(device).memory_bytes
            if self.may_recompute:
                self._recompute(device, runs, capacity - unforeseen_bytes[device])
            for stage in stages:
                deferred[stage] = self.deferrable[stage]
            while any(deferred[stage] for stage in stages) and (
                self.need_bytes(device, runs, deferred) > SPARE_SHARE * capacity - unforeseen_bytes[device]
            ):
                deferred[max(stages, key=deferred.__getitem__)] -= 1
        paces = tuple(self._pace(stage, runs[stage], deferred[stage]) for stage in range(len(runs)))
        needs = [self.need_bytes(device, runs, deferred) for device in range(len(staging.stages_on))]
        return Pacing(self.schedule, tuple(runs), paces), needs

    def has_room(self) -> bool:
        """Whether the microbatches in flight fit easily, with no more recomputation than was asked for."""
        cluster = self.staging.problem.cluster
        return all(
            self.need_bytes(device, self.least) <= SPARE_SHARE * cluster.device(device).memory_bytes
            for device in range(cluster.size)
        )

    def need_bytes(self, device: int, runs: Sequence[Runs], deferred: Sequence[int] = ()) -> int:
        """If each stage held all that it may. Values that wait to be received are left to the simulator."""
        lasting = passing = 0
        for stage in self.staging.stages_on[device]:
            own = self.staging.cost(stage, runs[stage]).activations
            waiting = deferred[stage] if deferred else 0
            lasting += self.in_flight[stage] * own.held + waiting * own.deferred
            backward_peak = own.deferring_peak - own.deferred if waiting else own.backward_peak
            passing = max(passing, own.forward_peak - own.held, backward_peak - own.held)
        return self.resident_bytes[device] + lasting + passing

    def _recompute(self, device: int, runs: list[Runs], room_bytes: int) -> None:
        """As few blocks as will do, from the stages that hold the most microbatches."""
        stages = sorted(self.staging.stages_on[device], key=lambda stage: -self.in_flight[stage])

        def need_with(stage: int, choice: Runs) -> int:
            return self.need_bytes(device, [*runs[:stage], choice, *runs[stage + 1 :]])

        for coarse in False, True:
            for stage in stages:
                if need_with(stage, runs[stage]) <= room_bytes:
                    return
                blocks = self.blocks[stage]
                ladder = [(1,) * count for count in range(len(self.least[stage]), blocks + 1)]
                options = longer_runs(blocks) + longer_runs(blocks - 1) if coarse else ladder[-2:]
                leanest = min([runs[stage], *options], key=lambda choice: need_with(stage, choice))
                if not coarse and need_with(stage, leanest) <= room_bytes:
                    ladder = ladder[: ladder.index(leanest) + 1]
                    leanest = ladder[bisect_left(ladder, True, key=lambda c: need_with(stage, c) <= room_bytes)]
                runs[stage] = leanest

    def _limits(self, tempo: Tempo) -> tuple[list[int], list[int]]:
        """A stage takes in a microbatch each period, and holds it while it travels to the loss and back."""
        staging, edges = self.staging, self.staging.split.edges
        microbatches, defers = staging.problem.microbatches, tempo.schedule == "zero-bubble"
        if is_asynchronous(tempo.schedule):
            return [staging.rounds.in_flight(stage) for stage in range(len(self.least))], [0] * len(self.least)
        textbook = textbook_limits(tempo.schedule, staging.placement, edges, microbatches)
        if textbook:
            return textbook, [0] * len(textbook)
        costs = [staging.cost(stage, runs) for stage, runs in enumerate(self.least)]
        period_s = max(sum(sum(costs[stage][:3]) for stage in stages) for stages in staging.stages_on) or 1.0
        own_s = [cost.forward_s + cost.backward_s + cost.weight_s * (not defers) for cost in costs]
        for stages in staging.stages_on:  # each way, it waits for about half a pass of another stage on its device
            for stage in stages:
                others = (costs[other] for other in stages if other != stage)
                own_s[stage] += max((cost.backward_s + cost.weight_s * (not defers) for cost in others), default=0.0)
        before_s, after_s = [0.0] * len(costs), [0.0] * len(costs)
        for source, target, _ in edges:
            trip_s = before_s[source] + own_s[source] + 2 * staging.traffic_s[source, target]
            before_s[target] = max(before_s[target], trip_s)
        for source, target, _ in reversed(edges):
            trip_s = after_s[target] + own_s[target] + 2 * staging.traffic_s[source, target]
            after_s[source] = max(after_s[source], trip_s)

        def count(trip_s: float) -> int:
            return min(1 + ceil(tempo.slack * trip_s / period_s - 0.05), microbatches)

        # Weight passes fill the end of the step, while the last gradients travel back to the first stage.
        deferrable = [count(s) if defers and cost.weight_s else 0 for s, cost in zip(before_s, costs, strict=True)]
        return list(map(count, after_s)), deferrable

    def _pace(self, stage: int, runs: Runs, deferred: int) -> Pace:
        cost = self.staging.cost(stage, runs)
        transfers_s = (self.staging.traffic_s[edge[:2]] for edge in self.staging.split.edges if edge.target == stage)
        backward_s, weight_s = (cost.backward_s, cost.weight_s) if deferred else (cost.backward_s + cost.weight_s, 0.0)
        return Pace(
            cost.forward_s, backward_s, weight_s, max(transfers_s, default=0.0), self.in_flight[stage], deferred
        )
