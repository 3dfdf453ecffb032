"""Cuts a batch into microbatches, each with the program that runs it and the weight of its loss."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import fx, nn

from shardwright.core.errors import InputError
from shardwright.core.names import abridge
from shardwright.core.plan import Plan
from shardwright.torch.program import Lengths, LossFunction, Program, Sizes, Source
from shardwright.torch.runtime.functions import Function
from shardwright.torch.runtime.products import Context
from shardwright.torch.runtime.recompute import recomputed
from shardwright.torch.runtime.stages import Pipeline
from shardwright.torch.settings import settings
from shardwright.torch.state import Batch, Slot, find_slots

Capture = Callable[[nn.Module, LossFunction, Batch, Lengths], Program]
KEPT_PROGRAMS = 16


@dataclass
class Microbatch:
    pipeline: Pipeline
    batch: Batch
    sizes: Sizes
    slots: Mapping[str, Slot]
    weight: float = 1.0
    whole: "Microbatch | None" = None  # the batch whose counts of labels the loss divides by
    totals: dict[fx.Node, Any] = field(default_factory=dict)

    def run_stage(self, index: int, context: Context, inputs: Mapping[int, torch.Tensor]) -> dict[int, torch.Tensor]:
        stage, values = self.pipeline.stages[index], dict(inputs)
        for function, received, results, recomputes in stage.segments:
            sources = list(map(self._value, function.sources))
            run = partial(_run_with_state, function, context, sources)
            state, operands = [sources[at] for at in function.changes], [values[op] for op in received]
            outputs = (
                recomputed(context, run, state, operands)
                if recomputes and torch.is_grad_enabled()
                else run(state, operands)
            )
            values.update(zip(results, outputs, strict=True))
        return {op: values[op] for op in stage.results}

    def total(self, node: fx.Node) -> Any:
        if node not in self.totals:
            function = self.pipeline.from_batch(node)
            self.totals[node] = function.run(None, *map(self._value, function.sources))[0]
        return self.totals[node]

    def _value(self, source: Source) -> Any:
        match source.kind:
            case "parameter":
                parameter = self.slots[source.key].get()
                return parameter if source.key in self.pipeline.trained else parameter.detach()
            case "buffer" | "attribute":
                return self.slots[source.key].get()
            case "input":
                return self.batch.tensors[source.key]
            case "size":
                return self.sizes[source.key]
            case "total":
                return (self.whole or self).total(source.key)
        return source.key


def _run_with_state(
    function: Function, context: Context, sources: Sequence[Any], state: Sequence[Any], operands: Sequence[Any]
) -> tuple[Any, ...]:
    given = dict(zip(function.changes, state, strict=True))
    return function.run(context, *(given.get(at, source) for at, source in enumerate(sources)), *operands)


class Microbatcher:
    """Captures the model again only for a batch or a setting that no earlier capture is valid for."""

    def __init__(self, model: nn.Module, loss: LossFunction, plan: Plan, rank: int, capture: Capture) -> None:
        self.model, self.loss, self.plan, self.rank, self.capture = model, loss, plan, rank, capture
        self.slots = find_slots(model)
        self.first_sizes: dict[tuple[int, int], int] = {}
        self.lengths: set[tuple[int, int]] = set()
        self.conditions: Any = None
        self.captured: list[tuple[Any, Pipeline]] = []  # the most recently used first

    def cut(self, batch: Batch) -> list[Microbatch]:
        self.conditions = self._conditions(batch)
        whole = self._as_one(batch)
        program = whole.pipeline.program
        parts = batch.split(self.plan.microbatch, program.signature.batched)
        if len(parts) == 1:
            return [whole]
        microbatches = [Microbatch(whole.pipeline, p, whole.sizes.at(p.rows), self.slots, whole=whole) for p in parts]
        if program.mixing is None:
            return microbatches
        if not self.plan.microbatch_pinned:
            raise InputError(
                f"The model now mixes the examples of a batch: {program.mixing.cause}. It did not when it was "
                "planned, so nobody chose the microbatch size that the result depends on. Plan again with microbatch=."
            )
        weights = [1.0] * len(parts)
        if program.mixing.averaged:
            labels = program.mixing.labels
            counts = [float(microbatch.total(labels)) if labels else 0.0 for microbatch in microbatches]
            counts = counts if sum(counts) > 0 else [part.rows for part in parts]
            weights = [count / sum(counts) for count in counts]
        return [self._as_one(part, weight) for part, weight in zip(parts, weights, strict=True)]

    def _conditions(self, batch: Batch) -> Any:
        """Everything but sizes that a capture takes for granted."""
        tensors = [slot.get() for slot in self.slots.values()]
        kinds = [(t.requires_grad, t.dtype, t.shape) if torch.is_tensor(t) else None for t in tensors]
        platform = batch.tensors[0].device.type
        autocast = torch.is_autocast_enabled(platform) and torch.get_autocast_dtype(platform)
        arguments = batch.layout, list(map(type, batch.layout[1]))  # 1, 1.0 and True are equal
        return arguments, settings(self.model, self.loss), kinds, autocast

    def _lengths(self, batch: Batch) -> Lengths:
        """Those of tokens and masks, and any that has changed. Symbolic image sizes can take minutes to trace."""
        sizes = {(at, dim): size for at, tensor in enumerate(batch.tensors) for dim, size in enumerate(tensor.shape)}
        changed = {key for key, size in sizes.items() if self.first_sizes.setdefault(key, size) != size}
        self.lengths |= changed | {key for key in sizes if not batch.tensors[key[0]].is_floating_point()}
        return self.lengths

    def _as_one(self, batch: Batch, weight: float = 1.0) -> Microbatch:
        for position, (assumed, pipeline) in enumerate(self.captured):
            sizes = pipeline.program.signature.bind(batch) if assumed == self.conditions else None
            if sizes is not None:
                self.captured.insert(0, self.captured.pop(position))
                return Microbatch(pipeline, batch, sizes, self.slots, weight)
        changed = [name for name, slot in find_slots(self.model).items() if slot != self.slots.get(name)]
        if changed:
            raise InputError(f"{abridge(changed)}: added or replaced since parallelize. Plan and parallelize again.")
        pipeline = Pipeline(self.capture(self.model, self.loss, batch, self._lengths(batch)), self.plan, self.rank)
        self.conditions = self._conditions(batch)  # a hook that logs has just changed its list
        self.captured = [(self.conditions, pipeline), *self.captured[: KEPT_PROGRAMS - 1]]
        return Microbatch(pipeline, batch, pipeline.program.signature.traced, self.slots, weight)
