"""Runs an asynchronous plan: several batches at once, each on an executor of its own, and an update each round."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from shardwright.core.errors import InputError
from shardwright.core.schedule import Compute, actions_on
from shardwright.pipeline.schedules import SCHEDULES
from shardwright.pipeline.schedules.asynchronous import Asynchronous
from shardwright.pipeline.schedules.list_scheduling import with_transfers
from shardwright.torch.internals import tree_flatten, tree_unflatten
from shardwright.torch.runtime.batch_agreement import Request
from shardwright.torch.runtime.batch_sharding import BatchSharder
from shardwright.torch.runtime.parameter_collectives import ParameterCollectives
from shardwright.torch.runtime.training_step import Step, Stepper
from shardwright.torch.runtime.weight_versioning import POLICIES, Version, require_no_hooks

_NEXT_STEP = "the next step of a stream"


class _Batch(NamedTuple):
    step: Step
    version: Version


class Stream:
    """Between rounds all ranks have made the same updates, so the parameters are one consistent set there."""

    def __init__(self, stepper: Stepper, batch_sharder: BatchSharder, optimizer: Optimizer) -> None:
        self.stepper, self.batch_sharder, self.optimizer = stepper, batch_sharder, optimizer
        plan, weights = stepper.plan, stepper.weights
        schedule = SCHEDULES[plan.schedule](plan.placement, (), plan.microbatches)  # each batch has its own edges
        if not isinstance(schedule, Asynchronous):
            raise InputError(f"stream needs a plan made with schedule='async', and this one is {plan.schedule}.")
        self.ranks, self.schedule = stepper.ranks, schedule
        self.parameters = {name: weights.working(name) for name in weights.local}
        with self.ranks.all_or_none():
            self.versioning = POLICIES[type(schedule.versioning)](self.parameters, optimizer)
        self.batches: deque[_Batch] = deque()  # in flight, the oldest first
        self.updates = 0

    def run(
        self, batches: Iterable[Mapping[str, Any]], scheduler: Any, max_norm: float | None
    ) -> Iterator[torch.Tensor]:
        remaining, more, stepper = iter(batches), True, self.stepper
        stepper.require_drained("stream")
        stepper.streaming = True
        try:
            while True:
                while more and len(self.batches) <= self.schedule.staleness():
                    more = self._admit(remaining)
                if not self.batches:
                    return
                with self.ranks.connected():
                    loss = self._round()
                    if max_norm is not None:
                        stepper.clipper.clip(max_norm, stepper.clipper.norm(2.0))
                    self._update(scheduler)
                yield loss
                if not more:  # otherwise the ranks meet over the next batch
                    self.ranks.require_same_call(_NEXT_STEP)
        finally:  # batches that have not had their update leave no trace in the weights
            stepper.streaming = False
            for batch in self.batches if not self.ranks.failure else ():
                batch.step.executor.settle()

    def _admit(self, remaining: Iterator[Mapping[str, Any]]) -> bool:
        """A replica whose batches have run out goes on with empty shares, as long as another has some."""

        def read() -> Mapping[str, Any] | None:
            require_no_hooks(self.parameters)
            if (keywords := next(remaining, None)) is None:
                return None
            # It is read ahead, and a loader may use its buffers again.
            leaves, tree = tree_flatten(dict(keywords))
            return tree_unflatten([leaf.clone() if torch.is_tensor(leaf) else leaf for leaf in leaves], tree)

        step = self.stepper.prepare(
            Request(_NEXT_STEP, read, self.batch_sharder.microbatcher, self.batch_sharder, backward=True)
        )
        if step is None:
            return False
        version = Version(self.parameters)
        number, executor = self.updates + len(self.batches), step.executor

        def tensor_of(name: str) -> torch.Tensor:
            return version.own[name] if name in version.own else self.stepper.weights.working(name)

        executor.microbatches = [replace(each, tensor_of=tensor_of) for each in executor.microbatches]
        executor.context = self.versioning.context_for(executor.context, version, lambda: number - self.updates)
        self.batches.append(_Batch(step, version))
        return True

    def _round(self) -> torch.Tensor:
        """Returns the oldest batch's loss, and leaves its gradients on the parameters."""
        stepper, slots, device = self.stepper, self.schedule.microbatches, self.ranks.pp_rank
        span, placement, (oldest, version) = stepper.spanning(), self.schedule.placement, self.batches[0]
        collectives = ParameterCollectives(stepper.weights, oldest.trained)
        for phase, stage, slot in self.schedule.round(self.updates):
            age, place = divmod(slot - self.updates * slots, slots)
            if 0 <= age < len(self.batches):
                step = self.batches[age].step
                # A batch with more microbatches than were planned has several in each of its slots.
                passes = [Compute(phase, stage, at) for at in range(place, len(step.executor.microbatches), slots)]
                step.executor.run(actions_on(device, with_transfers(passes, step.edges), placement), span, collectives)
        self.batches.popleft()
        oldest.executor.settle()
        with collectives:
            version.add_gradients()
            buckets = stepper.weights.collectives(oldest.trained, overlap=False).buckets
            oldest.executor.run(actions_on(device, buckets.after, placement), span, collectives)
            return stepper.conclude(oldest, collectives)

    def _update(self, scheduler: Any) -> None:
        self.versioning.before_update(in_flight=bool(self.batches))
        self.optimizer.step()
        if scheduler is not None:
            scheduler.step()
        for parameter in self.parameters.values():
            parameter.grad = None
        self.updates += 1
