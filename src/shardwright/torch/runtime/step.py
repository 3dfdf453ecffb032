"""One call on a batch: the ranks agree on it, run their actions, and sum what they share."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from functools import lru_cache, partial, reduce
from operator import or_
from typing import Any, NamedTuple

import torch

from shardwright.core.errors import InputError
from shardwright.core.plan import Plan
from shardwright.core.schedule import Action, Edge, Schedule
from shardwright.pipeline.deadlock import check_schedule
from shardwright.pipeline.schedules import build_schedule
from shardwright.torch.program import facts
from shardwright.torch.runtime.blanks import Blanks
from shardwright.torch.runtime.executor import Executor
from shardwright.torch.runtime.microbatches import Cutting, Microbatch, Microbatcher
from shardwright.torch.runtime.recording import Recorder, Spanning, unrecorded
from shardwright.torch.runtime.reduction import Reduction
from shardwright.torch.runtime.shares import Share, in_one_order, pooled, require_agreement
from shardwright.torch.runtime.weights import Weights
from shardwright.torch.state import Batch, has_examples, mixed_precision

SAMPLED_VALUES = 4096  # of each tensor: cheap, and enough to tell batches apart


class Step(NamedTuple):
    """A batch that the ranks have agreed on."""

    executor: Executor
    edges: tuple[Edge, ...]
    shares: list[Share]  # one for each replica


class Stepper:
    def __init__(self, plan: Plan, weights: Weights, device: torch.device) -> None:
        self.plan, self.weights, self.ranks, self.device = plan, weights, weights.ranks, device
        self.recorder: Recorder | None = None
        self.streaming = False
        self._blanks = Blanks()
        self._actions = lru_cache(maxsize=16)(partial(_checked_actions, plan, self.ranks.device))
        own = [stage.parameters for stage in plan.stages if stage.device == self.ranks.device]
        self._finishing_order = list(dict.fromkeys(name for names in own for name in names))[::-1]

    def run(
        self, microbatcher: Microbatcher, keywords: Mapping[str, Any], backward: bool
    ) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
        """The whole batch's loss, and the program's outputs for this replica's share."""
        step = self.prepare(microbatcher, keywords, backward)
        with self.ranks.connected():
            count = len(step.executor.microbatches)
            actions = self._actions(step.edges, count, backward) if count else []
            span = self.spanning()
            self.weights.refresh()
            reduction = self.reduction(step)
            self._execute(step.executor, actions, span, reduction)
            outputs = self._share_outputs(step.executor.microbatches, step.executor.outputs)
            return self.conclude(step, reduction, span), outputs

    def prepare(self, microbatcher: Microbatcher, keywords: Mapping[str, Any], backward: bool) -> Step:
        ranks = self.ranks
        with mixed_precision(self.plan.workload.precision, self.device):
            microbatches, edges, shares = self._agree(microbatcher, keywords, backward)
            # One draw from the user's generator, on every rank alike, so that their data loaders stay in step.
            seed = int(torch.randint(2**62, (), device="cpu")) if any(share.random for share in shares) else None
            if seed is not None and ranks.parts > 1:  # a team must drop the same entries of a whole tensor
                with ranks.connected():
                    seed = ranks.share(seed)[ranks.mates[0]]
            executor = Executor(microbatches, self.plan.stages, ranks, self._blanks, self.device, seed, backward)
        return Step(executor, edges, shares)

    def require_drained(self, call: str) -> None:
        if self.streaming:
            raise InputError(f"{call} cannot be called while a stream has batches in flight. Finish it, or close it.")

    def spanning(self) -> Spanning:
        return self.recorder.begin() if self.recorder else unrecorded

    def own(self, actions: Sequence[Action]) -> list[Action]:
        return Schedule(tuple(stage.device for stage in self.plan.stages), (), tuple(actions)).on(self.ranks.device)

    def reduction(self, step: Step) -> Reduction:
        bits = reduce(or_, (share.trained for share in step.shares)) * step.executor.backward
        trained = {name for position, name in enumerate(self.weights.holders) if bits >> position & 1}
        return Reduction(self.weights, trained, self._finishing_order if in_one_order(step.shares) else ())

    def conclude(self, step: Step, reduction: Reduction, span: Spanning) -> torch.Tensor:
        """Sums the gradients, spreads the buffers that have changed, and returns the whole batch's loss."""
        ranks, weights, shares = self.ranks, self.weights, step.shares
        with span("ties") if reduction.names else nullcontext():
            reduction.complete()
        first = next(replica for replica in range(ranks.replicas) if shares[replica].rows)
        for name, device in shares[first].updaters:  # as with torch's DDP, the first replica's buffers count
            ranks.copy(weights.working(name), ranks.rank_of(device, first), weights.holders.get(name, ranks.lane))
        return ranks.gather([step.executor.loss()])[:: ranks.parts].sum().to(self.device, shares[first].loss_dtype)

    def _execute(self, executor: Executor, actions: Sequence[Action], span: Spanning, reduction: Reduction) -> None:
        """All of a step's activations are made in here."""
        executor.run(actions, span, reduction)

    def _agree(
        self, microbatcher: Microbatcher, keywords: Mapping[str, Any], backward: bool
    ) -> tuple[list[Microbatch], tuple[Edge, ...], list[Share]]:
        """Everything that can go wrong before the first transfer. It leaves the split usable if it does."""
        ranks = self.ranks
        with ranks.connected():
            flags = ranks.gather(self.weights.trainable())
        if (flags != flags[0]).any():
            self.weights.adopt_freezing(flags)
        cutting, share = None, Share(sample=0)
        edges: tuple[Edge, ...] = ()
        with ranks.all_or_none():
            self.weights.require_no_lost_hooks()
            if ranks.replicas == 1 or has_examples(keywords):
                batch = Batch.of(keywords)
                if backward and any(tensor.requires_grad for tensor in batch.tensors):
                    raise InputError("A tensor in the batch requires a gradient, which it would not get. Detach it.")
                cutting = microbatcher.cut(batch.to(self.device))
                share = self._describe(batch, cutting)
                if backward and not share.trained:
                    raise InputError("The loss depends on no parameter that requires a gradient.")
                every = sorted(edge for pipeline in cutting.pipelines for edge in pipeline.edges)
                edges = tuple({edge[:2]: edge for edge in every}.values())
        with ranks.connected():
            shares = ranks.share(share)
        require_agreement(shares, ranks.replicas, ranks.parts)
        shares = shares[: ranks.replicas * ranks.parts : ranks.parts]
        rows = sum(share.rows for share in shares)
        if not rows:
            raise InputError("The batch is empty on every replica.")
        microbatches = cutting.weighed(rows, sum(share.labels for share in shares), pooled(shares)) if cutting else []
        return microbatches, edges, shares

    def _describe(self, batch: Batch, cutting: Cutting) -> Share:
        pipelines = cutting.pipelines
        trained = frozenset().union(*(pipeline.trained for pipeline in pipelines))
        return Share(
            batch.digest(SAMPLED_VALUES),
            sum(pipeline.digest for pipeline in pipelines),
            batch.rows,
            sum(1 << position for position, name in enumerate(self.weights.holders) if name in trained),
            any(pipeline.program.random for pipeline in pipelines),
            tuple(sorted({item for pipeline in pipelines for item in pipeline.updaters.items()})),
            pipelines[0].program.loss_dtype,
            cutting.pools() if self.ranks.replicas > 1 else (),
            sum(cutting.labels),
            (len(cutting.microbatches), *(at for at, count in enumerate(cutting.labels) if not count)),
        )

    def _share_outputs(
        self, microbatches: Sequence[Microbatch], made: Mapping[tuple[int, int], torch.Tensor]
    ) -> dict[str, torch.Tensor]:
        ranks = self.ranks
        parts: dict[str, list[torch.Tensor]] = {}
        for number, microbatch in enumerate(microbatches):
            pipeline = microbatch.pipeline
            for name, op in pipeline.program.outputs.items():
                spec = facts(pipeline.program.nodes[op]).spec
                assert spec is not None
                tensor = made.get((number, op))
                if tensor is None:
                    tensor = torch.empty(microbatch.sizes.shape(spec.shape), dtype=spec.dtype, device=self.device)
                ranks.copy(tensor, ranks.rank_of(pipeline.device_of(op)), [*map(ranks.rank_of, range(self.plan.pp))])
                parts.setdefault(name, []).append(tensor)
        return {name: torch.cat(tensors) for name, tensors in parts.items()}


def _checked_actions(
    plan: Plan, device: int, edges: tuple[Edge, ...], microbatches: int, backward: bool
) -> list[Action]:
    placement, paces = [stage.device for stage in plan.stages], [stage.pace for stage in plan.stages]
    schedule = build_schedule(plan.schedule, placement, edges, microbatches, paces, backward)
    orders = [schedule.on(each) for each in range(plan.pp)]
    deferring = [stage for stage, pace in enumerate(paces) if pace.deferred]
    check_schedule(orders, placement, edges, microbatches, backward, deferring)
    return orders[device]
