"""One call on a batch: the ranks agree on it, run their actions, and sum what they share."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from functools import lru_cache, partial, reduce
from operator import or_
from typing import NamedTuple

import torch

from shardwright.core.errors import InputError
from shardwright.core.plan import Plan
from shardwright.core.schedule import Action, Edge, Schedule
from shardwright.pipeline.deadlock import check_schedule
from shardwright.pipeline.schedules import build_schedule
from shardwright.torch.model_state import mixed_precision
from shardwright.torch.program import facts
from shardwright.torch.runtime.batch_agreement import Agreement, Request
from shardwright.torch.runtime.broadcasts import gather_numbers, relay
from shardwright.torch.runtime.divergence_check import DivergenceCheck
from shardwright.torch.runtime.executor import Executor
from shardwright.torch.runtime.gradient_buffers import GradientBuffers
from shardwright.torch.runtime.gradient_clipping import Clipper
from shardwright.torch.runtime.local_weights import Weights
from shardwright.torch.runtime.microbatches import Microbatch
from shardwright.torch.runtime.parameter_collectives import Reduction
from shardwright.torch.runtime.step_metadata import Share, from_bits, in_one_order
from shardwright.torch.runtime.timeline_recorder import Recorder, Spanning, unrecorded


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
        self.clipper, self.copies = Clipper(weights, device), DivergenceCheck(weights)
        self._agreement, self._gradient_buffers = Agreement(weights, self.copies, device), GradientBuffers()
        self._actions = lru_cache(maxsize=16)(partial(_checked_actions, plan, self.ranks.pp_rank))
        own = [stage.parameters for stage in plan.stages if stage.device == self.ranks.pp_rank]
        self._finishing_order = list(dict.fromkeys(name for names in own for name in names))[::-1]

    def run(self, request: Request) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
        """The whole batch's loss, and the program's outputs for this replica's share."""
        step = self.prepare(request)
        assert step is not None
        with self.ranks.connected():
            count = len(step.executor.microbatches)
            actions = self._actions(step.edges, count, request.backward) if count else []
            span = self.spanning()
            self.weights.refresh()
            with self.reduction(step) as reduction:
                self._execute(step.executor, actions, span, reduction)
                outputs = self._share_outputs(step.executor.microbatches, step.executor.outputs)
                return self.conclude(step, reduction, span), outputs

    def prepare(self, request: Request) -> Step | None:
        """`None` if no rank has a batch."""
        if (agreed := self._agreement.reach(request)) is None:
            return None
        microbatches, edges, shares, seed = agreed
        stages, backward = self.plan.stages, request.backward
        if backward:
            self.clipper.make_current()
        with mixed_precision(self.plan.workload.precision, self.device):
            executor = Executor(microbatches, stages, self.ranks, self._gradient_buffers, self.device, seed, backward)
        return Step(executor, edges, shares)

    def require_drained(self, call: str) -> None:
        if self.streaming:
            raise InputError(f"{call} cannot be called while a stream has batches in flight. Finish it, or close it.")

    def spanning(self) -> Spanning:
        return self.recorder.begin() if self.recorder else unrecorded

    def own(self, actions: Sequence[Action]) -> list[Action]:
        return Schedule(tuple(stage.device for stage in self.plan.stages), (), tuple(actions)).on(self.ranks.pp_rank)

    def reduction(self, step: Step) -> Reduction:
        bits = reduce(or_, (share.trained for share in step.shares)) if step.executor.backward else 0
        trained = set(from_bits(bits, self.weights.slots))
        return Reduction(self.weights, trained, self._finishing_order if in_one_order(step.shares) else ())

    def conclude(self, step: Step, reduction: Reduction, span: Spanning) -> torch.Tensor:
        """Sums the gradients, spreads the buffers that have changed, and returns the whole batch's loss."""
        ranks, weights, shares = self.ranks, self.weights, step.shares
        with span("ties") if reduction.names else nullcontext():
            reduction.complete()
        first = next(replica for replica in range(ranks.mesh.dp) if shares[replica].rows)
        for device, bits in shares[first].updated:  # as with torch's DDP, the first replica's buffers count
            for name in from_bits(bits, weights.slots):
                weights.spread(name, device, first)
        losses = gather_numbers(ranks, step.executor.loss())
        return losses[:: ranks.mesh.tp].sum().to(self.device, shares[first].loss_dtype)

    def _execute(self, executor: Executor, actions: Sequence[Action], span: Spanning, reduction: Reduction) -> None:
        """All of a step's activations are made in here."""
        executor.run(actions, span, reduction)

    def _share_outputs(
        self, microbatches: Sequence[Microbatch], made: Mapping[tuple[int, int], torch.Tensor]
    ) -> dict[str, torch.Tensor]:
        parts: dict[str, list[torch.Tensor]] = {}
        for number, microbatch in enumerate(microbatches):
            pipeline = microbatch.pipeline
            for name, op in pipeline.program.outputs.items():
                spec = facts(pipeline.program.nodes[op]).spec
                assert spec is not None
                tensor = made.get((number, op))
                if tensor is None:
                    tensor = torch.empty(microbatch.sizes.shape(spec.shape), dtype=spec.dtype, device=self.device)
                relay(self.ranks, tensor, pipeline.device_of(op))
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
