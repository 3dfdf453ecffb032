"""One call on a batch: the ranks agree on it, and each runs its part of the schedule."""

from collections.abc import Sequence
from contextlib import nullcontext
from functools import lru_cache, partial, reduce
from operator import or_
from typing import Any, NamedTuple

import torch

from shardwright.core.errors import InputError
from shardwright.core.mesh import Mesh
from shardwright.core.plan import Plan
from shardwright.core.schedule import Action, Edge, actions_on
from shardwright.pipeline.block_collectives import WeightUse
from shardwright.pipeline.deadlock import require_complete, require_no_deadlock
from shardwright.pipeline.schedules import SCHEDULES
from shardwright.torch.model_state import mixed_precision
from shardwright.torch.runtime.batch_agreement import Agreement, Request
from shardwright.torch.runtime.block_gathering import BlockGatherer
from shardwright.torch.runtime.broadcasts import gather_numbers
from shardwright.torch.runtime.divergence_check import DivergenceCheck
from shardwright.torch.runtime.executor import Executor
from shardwright.torch.runtime.gradient_clipping import Clipper
from shardwright.torch.runtime.gradient_memory_pool import GradientBuffers
from shardwright.torch.runtime.local_weights import Weights
from shardwright.torch.runtime.opaque_calls import OpaqueStep
from shardwright.torch.runtime.parameter_collectives import ParameterCollectives
from shardwright.torch.runtime.step_metadata import StepMetadata, from_bits, take_same_actions
from shardwright.torch.runtime.timeline_recorder import Recorder, Spanning, unrecorded


class Step(NamedTuple):
    """A batch that the ranks have agreed on."""

    executor: Executor
    edges: tuple[Edge, ...]
    shares: list[StepMetadata]  # one for each replica
    trained: frozenset[str]  # the parameters that get a gradient on any replica


class Stepper:
    def __init__(self, plan: Plan, weights: Weights, device: torch.device) -> None:
        self.plan, self.weights, self.ranks, self.device = plan, weights, weights.ranks, device
        self.recorder: Recorder | None = None
        self.streaming = False
        self.clipper, self.divergence_check = Clipper(weights, device), DivergenceCheck(weights)
        self._agreement, self.gradient_buffers = Agreement(weights, self.divergence_check, device), GradientBuffers()
        # A pool would hold on to the memory of the whole gradients that FSDP frees.
        self._new_gradient = self.gradient_buffers.like if plan.keeps_gradients else torch.empty_like
        self._actions = lru_cache(maxsize=16)(partial(_checked_actions, weights))

    def run(self, request: Request) -> tuple[torch.Tensor, dict[Any, Any]]:
        """The whole batch's loss, and its other outputs as the request joins them."""
        step = self.prepare(request)
        assert step is not None
        has_opaque_calls = any(share.has_opaque_calls for share in step.shares)
        opaque = OpaqueStep(self.weights, step.shares, step.trained) if has_opaque_calls else None
        with self.ranks.connected():
            counts = [len(step.executor.microbatches), *sorted({share.microbatches for share in step.shares})]
            # Under FSDP, a replica with fewer microbatches still takes part in the collectives of all.
            use = step.executor.gatherer.use if step.executor.gatherer else None
            distinct, overlap = (max(counts),) if use else tuple(dict.fromkeys(counts)), take_same_actions(step.shares)
            actions = self._actions(step.edges, distinct, request.backward, step.trained, overlap, use)
            with ParameterCollectives(self.weights, step.trained, actions) as collectives:
                with opaque.watching() if opaque else nullcontext():
                    self._execute(step.executor, actions, self.spanning(), collectives)
                has_outputs, executor = any(share.has_outputs for share in step.shares), step.executor
                outputs = request.join(self.ranks, executor.microbatches, executor.outputs) if has_outputs else {}
                loss = self.conclude(step, collectives)
            if opaque:
                opaque.conclude(list({each.pipeline for each in step.executor.microbatches}))
            return loss, outputs

    def gather_weights(self) -> None:
        """Outside a step, those that ZeRO-1 keeps whole."""
        use = WeightUse() if self.plan.fully_sharded else None
        with ParameterCollectives(self.weights) as collectives:
            for gather in self.weights.collectives((), False, use).buckets.before:
                if self.ranks.pp_rank in gather.devices:
                    collectives.run(gather)
            collectives.complete()

    def prepare(self, request: Request) -> Step | None:
        """`None` if no rank has a batch."""
        if (agreed := self._agreement.reach(request)) is None:
            return None
        microbatches, edges, shares, seed = agreed
        stages, backward = self.plan.stages, request.backward
        if backward:
            self.clipper.make_current()
        gatherer = BlockGatherer(self.weights, self._weight_use(shares)) if self.plan.fully_sharded else None
        with mixed_precision(self.plan.workload.precision, self.device):
            executor = Executor(
                microbatches, stages, self.ranks, self._new_gradient, self.device, seed, backward, gatherer
            )
        bits = reduce(or_, (share.trained for share in shares)) if backward else 0
        return Step(executor, edges, shares, frozenset(from_bits(bits, self.weights.slots)))

    def require_drained(self, call: str) -> None:
        if self.streaming:
            raise InputError(f"{call} cannot be called while a stream has batches in flight. Finish it, or close it.")

    def spanning(self) -> Spanning:
        return self.recorder.begin() if self.recorder else unrecorded

    def conclude(self, step: Step, collectives: ParameterCollectives) -> torch.Tensor:
        """Hands over the gradients, spreads the buffers that have changed, and returns the whole batch's loss."""
        ranks, weights, shares = self.ranks, self.weights, step.shares
        collectives.complete()
        first = next(replica for replica in range(ranks.mesh.dp) if shares[replica].rows)
        for device, bits in shares[first].updated:  # as with torch's DDP, the first replica's buffers count
            for name in from_bits(bits, weights.slots):
                weights.spread(name, device, first)
        losses = gather_numbers(ranks, step.executor.loss())
        return losses[:: len(ranks.stage_ranks)].sum().to(self.device, shares[first].loss_dtype)

    def _weight_use(self, shares: Sequence[StepMetadata]) -> WeightUse:
        fields = zip(*(share.weight_use for share in shares if share.rows), strict=True)
        use = WeightUse(*(frozenset(from_bits(reduce(or_, bits), self.weights.slots)) for bits in fields))
        return use._replace(outside_block=use.outside_block | self.weights.outside_blocks)

    def _execute(
        self, executor: Executor, actions: Sequence[Action], span: Spanning, collectives: ParameterCollectives
    ) -> None:
        """All of a step's activations are made in here."""
        executor.run(actions, span, collectives)
        executor.settle()


def _checked_actions(
    weights: Weights,
    edges: tuple[Edge, ...],
    counts: tuple[int, ...],
    backward: bool,
    trained: frozenset[str],
    overlap: bool,
    use: WeightUse | None,
) -> list[Action]:
    """This rank's. `counts` has each distinct number of microbatches among the replicas, and this one's first."""
    plan, paces = weights.plan, [stage.pace for stage in weights.plan.stages]
    collectives, replicas = weights.collectives(trained, overlap, use), []
    for count in counts:
        schedule = SCHEDULES[plan.schedule](plan.placement, edges, count)
        actions = collectives.around(schedule.one_batch(paces, backward))
        require_complete(actions, schedule, paces, backward)
        replicas.append([actions_on(device, actions, schedule.placement) for device in range(plan.pp)])
    mesh = Mesh(pp=plan.pp, dp=len(counts), tp=min(plan.cp * plan.tp, 2))  # further ranks would only repeat these
    orders = [replicas[mesh.coordinate(rank, "dp")][mesh.coordinate(rank, "pp")] for rank in range(mesh.size)]
    require_no_deadlock(mesh, orders, plan.placement)
    return replicas[0][weights.ranks.pp_rank]
