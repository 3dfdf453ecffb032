"""The object that a training script talks to."""

import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import Any

import torch
from torch import nn

from shardwright.core.errors import InputError, RankError
from shardwright.core.files import PathLike, write_text
from shardwright.core.plan import Plan
from shardwright.core.schedule import Action, Edge
from shardwright.core.timeline import Span
from shardwright.pipeline.anchors import require_known
from shardwright.pipeline.deadlock import check_schedule
from shardwright.pipeline.schedules import build_schedule
from shardwright.report.trace import trace_json
from shardwright.torch.program import LossFunction
from shardwright.torch.runtime.blanks import Blanks
from shardwright.torch.runtime.executor import Executor
from shardwright.torch.runtime.microbatches import Capture, Microbatch, Microbatcher
from shardwright.torch.runtime.ranks import Ranks
from shardwright.torch.runtime.recording import Recorder, unrecorded
from shardwright.torch.runtime.weights import Weights
from shardwright.torch.state import Batch, checksum, evaluating, find_slots, require_planned


class Split:
    """This rank's part of a model. Every rank makes the same calls, with the same batches."""

    dp_rank = 0
    """Which replica of the pipeline this rank belongs to."""
    dp_size = 1
    """How many replicas there are. Each takes its own share of the data."""

    def __init__(
        self, model: nn.Module, plan: Plan, loss: LossFunction, capture: Capture, device: torch.device, timeout_s: float
    ) -> None:
        self.model, self.plan, self.device = model, plan, device
        self._ranks = ranks = Ranks(device, timeout_s)
        self.rank, self.backend = ranks.rank, ranks.backend
        with ranks.connected():
            _require_one_plan(ranks.share(_what_runs(plan)))
        with ranks.all_or_none():
            require_match(model, plan, ranks.size)
            self._slots = find_slots(model)
            self._weights = Weights(self._slots, plan, ranks)
        sources = self._weights.find_sources()
        with ranks.connected():
            self._weights.distribute(sources, device)
        self._microbatcher = Microbatcher(model, loss, plan, ranks.rank, capture)
        self._blanks = Blanks()
        self._recorder: Recorder | None = None
        self._actions = lru_cache(maxsize=16)(partial(_checked_actions, plan, ranks.rank))

    def forward_backward(self, **batch: Any) -> torch.Tensor:
        """Adds the batch's gradients to this rank's parameters, and returns its loss on every rank."""
        return self._run(batch, backward=True)

    def evaluate(self, **batch: Any) -> torch.Tensor:
        """The batch's loss in eval mode, on every rank. Gradients and modes are left as they were."""
        with evaluating(self.model):
            return self._run(batch, backward=False)

    def clip_grad_norm_(self, max_norm: float, norm_type: float = 2.0) -> torch.Tensor:
        """Like `torch.nn.utils.clip_grad_norm_` on the unsplit model, whose norm it returns."""
        self._ranks.require_same_call("clip_grad_norm_")
        with self._ranks.connected():
            return self._weights.clip_grad_norm(max_norm, float(norm_type), self.device)

    @contextmanager
    def record(self, path: PathLike | None = None) -> Iterator[list[Span]]:
        """Measures the passes of the steps inside the block. Every rank must enter it.

        Afterwards the list holds all the ranks' spans, and rank 0 has written them to `path` as a Perfetto trace.
        """
        spans: list[Span] = []
        self._recorder = recorder = Recorder(self.rank, self.device)
        try:
            yield spans
        finally:
            self._recorder = None
        self._ranks.require_same_call("record")
        with self._ranks.connected():
            spans += [span for own in self._ranks.share(recorder.spans()) for span in own]
        with self._ranks.all_or_none():
            if path is not None and self.rank == 0:
                write_text(path, trace_json(spans, "measured"))

    def named_parameters(self) -> Iterator[tuple[str, nn.Parameter]]:
        """This rank's parameters, under the names that the model's own `named_parameters` gives them."""
        local = set(self._weights.local)
        return ((name, parameter) for name, parameter in self.model.named_parameters() if name in local)

    def parameters(self) -> Iterator[nn.Parameter]:
        return (parameter for _, parameter in self.named_parameters())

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

    def _run(self, keywords: Mapping[str, Any], backward: bool) -> torch.Tensor:
        microbatches, actions = self._prepare(keywords, backward)
        pipelines = list(dict.fromkeys(microbatch.pipeline for microbatch in microbatches))
        trained = {name for pipeline in pipelines for name in pipeline.trained} if backward else set()
        # One draw from the user's generator, on every rank alike, so that their data loaders stay in step.
        seed = int(torch.randint(2**62, (), device="cpu")) if any(p.program.random for p in pipelines) else None
        executor = Executor(microbatches, self.plan.stages, self._ranks, self._blanks, self.device, seed, backward)
        cards = [self.device] if self.device.type == "cuda" else []
        with self._ranks.connected():
            span = self._recorder.begin() if self._recorder else unrecorded
            summing_ties = self._weights.summing_ties(trained, span("ties"))
            with torch.random.fork_rng(cards, enabled=seed is not None), summing_ties:
                loss = executor.run(actions, span)
            updaters = {name: rank for pipeline in pipelines for name, rank in pipeline.updaters.items()}
            for name, rank in sorted(updaters.items()):
                self._ranks.copy(self._slots[name].get(), rank, self._weights.holders.get(name, self._ranks.everyone))
            return self._ranks.gather([loss]).sum().to(self.device, pipelines[0].program.loss_dtype)

    def _prepare(self, keywords: Mapping[str, Any], backward: bool) -> tuple[list[Microbatch], Sequence[Action]]:
        """Everything that can go wrong before the first transfer. It leaves the split usable if it does."""
        ranks = self._ranks
        ranks.require_same_call("forward_backward" if backward else "evaluate")
        with ranks.connected():
            flags = ranks.gather(self._weights.trainable())
        if (flags != flags[0]).any():
            self._weights.adopt_freezing(flags)
        with ranks.all_or_none():
            batch = Batch.of(keywords)
            if backward and any(tensor.requires_grad for tensor in batch.tensors):
                raise InputError("A tensor in the batch requires a gradient, which it would not get. Detach it.")
            sample = _sample_digest(batch)
            microbatches = self._microbatcher.cut(batch.to(self.device))
            pipelines = dict.fromkeys(microbatch.pipeline for microbatch in microbatches)
            if backward and not any(pipeline.trained for pipeline in pipelines):
                raise InputError("The loss depends on no parameter that requires a gradient.")
            edges = {edge[:2]: edge for edge in sorted(edge for pipeline in pipelines for edge in pipeline.edges)}
            actions = self._actions(tuple(edges.values()), len(microbatches), backward)
        with ranks.connected():
            notes = ranks.gather([sample, sum(pipeline.digest for pipeline in pipelines)])
        differences = (
            "got a different batch. Every rank of a pipeline needs the same one: seed the data loader alike, "
            "and shard data by split.dp_rank, not by the process's rank",
            "has a model that computes something else. Give it the same code, mode and settings on every rank",
        )
        for column, rank in (notes != notes[0]).T.nonzero().tolist():
            raise RankError(f"Of ranks 0 and {rank}, one {differences[column]}.")
        return microbatches, actions


def _what_runs(plan: Plan) -> Any:
    return plan.stages, plan.copied, plan.microbatch, plan.microbatch_pinned, plan.schedule, plan.model.fingerprint


def _require_one_plan(plans: Sequence[Any]) -> None:
    for rank, plan in enumerate(plans):
        if plan != plans[0]:
            raise RankError(f"Ranks 0 and {rank} have different plans. Give every rank the same plan.")


def require_match(model: nn.Module, plan: Plan, processes: int) -> None:
    require_planned(model, plan)
    if "modules" in plan.edits:
        raise InputError(
            "The plan's modules were edited, so its parameters must be placed again. "
            "Run `shardwright show PLAN -o PLAN`, or pass the file as stages= to plan."
        )
    if processes != plan.pp:
        raise InputError(
            f"The plan is for {plan.pp} processes, but this job has {processes}. "
            f"Launch it with `torchrun --nproc-per-node {plan.pp}`, or plan for {processes}."
        )
    members = (*model.named_modules(remove_duplicate=False), *model.named_parameters(remove_duplicate=False))
    require_known([stage.modules for stage in plan.stages], {name for name, _ in members})


def _checked_actions(plan: Plan, rank: int, edges: tuple[Edge, ...], microbatches: int, backward: bool) -> list[Action]:
    placement = [stage.device for stage in plan.stages]
    paces = [stage.pace for stage in plan.stages]
    schedule = build_schedule(plan.schedule, placement, edges, microbatches, paces, backward)
    orders = [schedule.on(device) for device in range(plan.pp)]
    deferring = [stage for stage, pace in enumerate(paces) if pace.deferred]
    check_schedule(orders, placement, edges, microbatches, backward, deferring)
    return orders[rank]


def _sample_digest(batch: Batch) -> int:
    """Of the shapes and of a few thousand values from each tensor: cheap, and enough to tell batches apart."""
    samples = [(t.shape, checksum(t.flatten()[:: t.numel() // 4096 | 1])) for t in batch.tensors]
    return zlib.crc32(repr((batch.layout, samples)).encode())
