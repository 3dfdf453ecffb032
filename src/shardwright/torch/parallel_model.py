"""The object that a training script talks to."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from shardwright.core.errors import InputError, RankError
from shardwright.core.files import PathLike, write_text
from shardwright.core.plan import Plan
from shardwright.core.schedule import is_asynchronous
from shardwright.core.timeline import Span
from shardwright.pipeline.module_assignment import require_known
from shardwright.pipeline.process_groups import Connections
from shardwright.report.chrome_trace import trace_json
from shardwright.report.progress import announcing
from shardwright.torch.batch import Batch
from shardwright.torch.capture import capture
from shardwright.torch.capture.opaque.call_sites import OpaqueSites
from shardwright.torch.frozen_models import with_planned_frozen_models
from shardwright.torch.model_state import evaluating, find_slots, require_planned
from shardwright.torch.models.positional_to_keywords import as_keywords, require_takes
from shardwright.torch.passes import PassContext, with_passes
from shardwright.torch.predict_capture import capture_outputs
from shardwright.torch.program import Lengths, LossFunction, Program
from shardwright.torch.runtime.async_stream import Stream
from shardwright.torch.runtime.batch_agreement import Request
from shardwright.torch.runtime.batch_sharding import BatchSharder
from shardwright.torch.runtime.frozen_calls import gather_when_called
from shardwright.torch.runtime.local_weights import Weights
from shardwright.torch.runtime.microbatches import Microbatcher
from shardwright.torch.runtime.outputs import joined_rows
from shardwright.torch.runtime.rank_coordination import Ranks
from shardwright.torch.runtime.stale_parameters import ReplacedParameters
from shardwright.torch.runtime.timeline_recorder import Recorder
from shardwright.torch.runtime.training_step import Stepper
from shardwright.torch.storage import checkpoints
from shardwright.torch.storage.save_pretrained import save_pretrained
from shardwright.torch.storage.stored_buffers import spread_buffers
from shardwright.torch.storage.stored_ties import digest_ties, untie_as_stored
from shardwright.torch.storage.weight_loading import fill


class Split:
    """This rank's part of a model. Every rank makes the same calls. The ranks of a replica pass the same batches."""

    dp_size: int
    """How many replicas of the pipeline there are."""

    # With `_capture`, all that a dry run replaces.
    _ranks_class, _stepper_class, _fill = Ranks, Stepper, staticmethod(fill)

    def __init__(
        self,
        model: nn.Module,
        plan: Plan,
        loss: LossFunction,
        source: PathLike | Sequence[PathLike] | None,
        device: torch.device,
        timeout_s: float,
    ) -> None:
        self._ranks = ranks = self._ranks_class(device, plan.mesh, timeout_s)
        with ranks.connected():
            plan = _one_plan(ranks, plan, has_weights=source is not None)
        ranks.lay_out(plan.mesh)
        if source is not None:
            with ranks.all_or_none() as meeting:
                require_match(model, loss, plan, ranks.size)
                meeting.note = digest_ties(model, plan, source, ranks)
            with ranks.all_or_none():
                plan = untie_as_stored(model, plan, meeting.notes)
        self.model, self.plan, self.device, self._loss = model, plan, device, loss
        self.rank, self.backend, self.dp_size = ranks.rank, ranks.backend, plan.dp
        with ranks.all_or_none():
            models = require_match(model, loss, plan, ranks.size)
            slots = find_slots(models)
            self._weights = weights = Weights(slots, plan, ranks)
            replaced = ReplacedParameters(slots, weights.local)
        with ranks.connected():
            ranks.connect(Connections.planned(plan))
            sources = weights.find_sources()
            weights.lay_out(device)
        with ranks.all_or_none():
            read = self._fill(model, weights, [name for name in slots if name not in sources], source, device)
        with ranks.connected():
            weights.distribute(sources, read, device)
            if source is not None:
                spread_buffers(weights.without_frozen_models(), read)
        with ranks.all_or_none():
            replaced.retire_replaced()
        gather_when_called(models, weights, device)
        self._stored = weights.without_frozen_models()
        self._stepper = self._stepper_class(plan, weights, device)
        self._models = models
        self._losses, self._outputs = self._microbatcher(loss), self._microbatcher(loss, predicts=True)
        self._batch_sharder = BatchSharder(self._losses, ranks, device)
        self._stand_in = nn.Parameter(torch.empty(0, device=device))

    @property
    def dp_rank(self) -> int:
        """Which replica this rank belongs to, and so which share of each batch it passes."""
        self._batch_sharder.rank_known = True
        return self._ranks.dp_rank

    def forward_backward(self, /, *inputs: Any, **batch: Any) -> Any:
        """Adds the batch's gradients to this rank's parameters, and returns its loss on every rank.

        With replicas, each passes its share, and the loss and the gradients are those of all the shares together.
        Positional `inputs` are those that the loss takes after the model or, without a loss, those of `forward`.
        If the loss returns `(loss, metrics)`, with a dict of sums or means, so does this.
        """

        def read() -> Mapping[str, Any]:
            self._stepper.require_drained("forward_backward")
            return self._named(self._loss, inputs, batch)

        return self._loss_of(Request("forward_backward", read, self._losses, self._batch_sharder, backward=True))

    def stream(
        self,
        batches: Iterable[Mapping[str, Any] | Sequence[Any] | torch.Tensor],
        optimizer: Optimizer,
        scheduler: Any = None,
        *,
        max_grad_norm: float | None = None,
    ) -> Iterator[torch.Tensor]:
        """Trains on the batches without draining the pipeline, and yields each one's loss after its update.

        It needs an asynchronous plan. At each yield the weights are those after exactly the updates yielded so far.
        """
        self._ranks.require_same_call("stream")
        self._stepper.require_drained("stream")
        if isinstance(scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau):
            raise InputError("ReduceLROnPlateau needs a metric. Step it yourself, inside the loop.")
        named = (as_keywords(self.model, self._loss, batch) for batch in batches)
        return Stream(self._stepper, self._batch_sharder, optimizer).run(named, scheduler, max_grad_norm)

    def evaluate(self, /, *inputs: Any, **batch: Any) -> Any:
        """The batch's loss in eval mode, with any metrics, on every rank. Gradients and modes are left as they were."""
        read = partial(self._named, self._loss, inputs, batch)
        with evaluating(self.model):
            return self._loss_of(Request("evaluate", read, self._losses, self._batch_sharder, backward=False))

    def predict(self, /, *inputs: Any, **batch: Any) -> Mapping[str, torch.Tensor] | torch.Tensor:
        """`model(...)` in eval mode: its outputs that have a row for each example, by name, such as `logits`."""
        read = partial(self._named, None, inputs, batch)
        with evaluating(self.model):
            outputs = self._stepper.run(Request("predict", read, self._outputs, None, False, joined_rows))[1]
        return outputs.get("", outputs)

    def clip_grad_norm_(self, max_norm: float, norm_type: float = 2.0) -> torch.Tensor:
        """Like `torch.nn.utils.clip_grad_norm_` on the unsplit model, whose norm it returns."""
        norm = self._stepper.clipper.agreed_norm("clip_grad_norm_", float(norm_type))
        self._stepper.clipper.clip(max_norm, norm)
        return norm

    def save_checkpoint(self, path: PathLike, optimizer: Optimizer | None = None, extra: Any = None) -> None:
        """Saves the weights, the optimizer, the random state and rank 0's `extra`. The last save stays until then."""
        self._ranks.require_same_call(f"save_checkpoint with{'' if optimizer else 'out'} an optimizer")
        self._stepper.divergence_check.require_equal()
        checkpoints.save(Path(path).resolve(), self.model, self.plan.model, self._stored, optimizer, extra)

    def load_checkpoint(self, path: PathLike, optimizer: Optimizer | None = None) -> Any:
        """Loads what any plan of this model saved, and returns its `extra`. No code from the files is run."""
        self._ranks.require_same_call("load_checkpoint")
        self._stepper.require_drained("load_checkpoint")
        return checkpoints.load(Path(path), self.model, self.plan.model, self._stored, optimizer)

    def save_pretrained(self, path: PathLike) -> None:
        """Writes a folder for `from_pretrained`; of a peft model, its adapters."""
        self._ranks.require_same_call("save_pretrained")
        self._stepper.divergence_check.require_equal()
        with self._ranks.connected():
            self._stepper.gather_weights()
        save_pretrained(Path(path).resolve(), self.model, self._stored)

    @contextmanager
    def record(self, path: PathLike | None = None) -> Iterator[list[Span]]:
        """Measures the passes of the steps inside the block. Every rank must enter it.

        Afterwards the list holds the first replica's spans, and rank 0 has written them to `path` as a Perfetto trace.
        """
        spans: list[Span] = []
        self._stepper.recorder = recorder = Recorder(self._ranks.pp_rank, self.device)
        try:
            yield spans
        finally:
            self._stepper.recorder = None
        self._ranks.require_same_call("record")
        with self._ranks.connected():
            spans += [span for own in self.plan.mesh.along("pp", self._ranks.share(recorder.spans())) for span in own]
        with self._ranks.all_or_none():
            if path is not None and self.rank == 0:
                write_text(path, trace_json(spans, "measured"))

    def named_parameters(self) -> Iterator[tuple[str, nn.Parameter]]:
        """This rank's parameters, under the names that the model's own `named_parameters` gives them."""
        local = set(self._weights.local)
        return ((name, parameter) for name, parameter in self.model.named_parameters() if name in local)

    def parameters(self) -> Iterator[nn.Parameter]:
        """A rank whose parameters are all frozen also gets an empty one, since torch's optimizers need something."""
        own = [parameter for _, parameter in self.named_parameters()]
        return iter(own if any(parameter.requires_grad for parameter in own) else [*own, self._stand_in])

    def named_buffers(self) -> Iterator[tuple[str, torch.Tensor]]:
        """All of the model's buffers: every rank has them, up to date."""
        return self.model.named_buffers()

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.model.zero_grad(set_to_none)

    def train(self, mode: bool = True) -> "Split":
        self.model.train(mode)
        return self

    def eval(self) -> "Split":
        return self.train(False)

    def _microbatcher(self, loss: LossFunction, predicts: bool = False) -> Microbatcher:
        unpad = self.plan.unpads and not predicts  # which would put the rows in another order
        here = partial(self._capture, self.device, OpaqueSites(self._models))
        ranks, plan, experts = self._ranks, self.plan, self._weights.experts
        context = PassContext(
            ranks.tp_group,
            plan.shards(self._weights.shapes),
            unpad=unpad,
            cp_group=ranks.cp_group,
            cp_attention=plan.cp_attention,
            ep_group=ranks.ep_group,
            experts=experts,
        )
        capture = with_passes(partial(capture_outputs, here) if predicts else here, context)
        return Microbatcher(self._models, loss, self.plan, self._ranks.pp_rank, capture, self._weights.working)

    def _loss_of(self, request: Request) -> Any:
        loss, metrics = self._stepper.run(request)
        return (loss, metrics) if metrics else loss

    def _working_tensors(self) -> list[torch.Tensor]:
        """For our own checks: what the stages compute with, and the memory that is kept for their gradients."""
        return [*map(self._weights.working, self._weights.local), *self._stepper.gradient_buffers.tensors()]

    def _expect_shares(self) -> None:
        """For our own checks, whose shares are often equal."""
        self._batch_sharder.enabled = False

    @staticmethod
    def _capture(
        device: torch.device, sites: OpaqueSites, model: nn.Module, loss: LossFunction, batch: Batch, lengths: Lengths
    ) -> Program:
        with announcing("Capturing the model for this kind of batch"):
            return capture(model, loss, batch, lengths, device, sites=sites)

    def _named(self, loss: LossFunction | None, inputs: Sequence[Any], batch: Mapping[str, Any]) -> Mapping[str, Any]:
        if not inputs:
            return batch
        named = as_keywords(self.model, loss, inputs)
        if twice := [name for name in named if name in batch]:
            raise InputError(f"The batch has {twice[0]} twice: by position and by name.")
        if loss is not None:
            require_takes(loss, named | dict(batch))
        return named | dict(batch)


def _what_runs(plan: Plan) -> Any:
    choices = plan.microbatch, plan.microbatch_pinned, plan.schedule, plan.dp, plan.sharded
    return plan.stages, plan.flows, plan.copied, plan.axes, plan.splits, plan.cp_attention, plan.experts, choices


def _one_plan(ranks: Ranks, plan: Plan, has_weights: bool) -> Plan:
    """A plan depends on its example's masks and labels. If the ranks planned on different rows, rank 0's counts."""
    job = (
        plan.model.fingerprint,
        plan.workload.precision,
        plan.cluster.size,
        plan.microbatch_pinned and plan.microbatch,
        has_weights,
    )
    jobs, choices, examples = zip(*ranks.share((job, _what_runs(plan), plan.unpadding)), strict=True)
    for rank in range(ranks.size):
        if jobs[rank] != jobs[0] or (choices[rank] != choices[0] and examples[rank] == examples[0]):
            raise RankError(f"Ranks 0 and {rank} have different plans. Give every rank the same plan and weights=.")
    return plan if len(set(examples)) == 1 else ranks.share(None if ranks.rank else plan)[0]  # type: ignore[return-value]


def require_match(model: nn.Module, loss: LossFunction, plan: Plan, processes: int) -> nn.Module:
    """Returns the model with the frozen ones that the plan places."""
    require_planned(model, plan)
    models = with_planned_frozen_models(model, loss, plan)
    if plan.edits and is_asynchronous(plan.schedule):
        raise InputError(
            "The plan was edited, so its schedule must be fitted again. Run `shardwright show PLAN -o PLAN`."
        )
    if "modules" in plan.edits:
        raise InputError(
            "The plan's modules were edited, so its parameters must be placed again. "
            "Run `shardwright show PLAN -o PLAN`, or pass the file as stages= to plan."
        )
    if processes != plan.cluster.size:
        raise InputError(
            f"The plan is for {plan.cluster.size} processes, but this job has {processes}. "
            f"Launch it with `torchrun --nproc-per-node {plan.cluster.size}`, or plan for {processes}."
        )
    members = (*models.named_modules(remove_duplicate=False), *models.named_parameters(remove_duplicate=False))
    require_known([stage.modules for stage in plan.stages], {name for name, _ in members})
    return models
