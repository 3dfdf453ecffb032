"""Runs `torch.export` on the loss, with fake tensors in place of the model's own."""

from collections.abc import Collection, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.export import Dim, ExportedProgram
from torch.overrides import TorchFunctionMode

from shardwright.torch.batch import Batch
from shardwright.torch.capture.autocast_overrides import CastingExperts
from shardwright.torch.capture.external_tensors import Constants
from shardwright.torch.capture.fake_tensors import faking
from shardwright.torch.capture.opaque.call_sites import call_loss
from shardwright.torch.capture.opaque.tracing import OpaqueTracer
from shardwright.torch.capture.python.side_effects import Effects, undo
from shardwright.torch.capture.unsupported_constructs import noticing_reads, noticing_side_effects, trained_parameters
from shardwright.torch.device_redirection import CudaMeaning
from shardwright.torch.frozen_models import members, trained_model
from shardwright.torch.internals import FakeTensorMode, tree_leaves
from shardwright.torch.model_state import find_slots, first_names
from shardwright.torch.program import Lengths, LossFunction

Visit = tuple[str, list[tuple[int, ...]] | None]


@dataclass(frozen=True)
class Trace:
    exported: ExportedProgram  # returns the loss, the reassigned tensors' new values, the metrics and the notes
    reassigned: tuple[str, ...]
    metrics: tuple[str, ...]
    notes: tuple[str, ...]  # tensors that the forward pass leaves in an object, other than in one of the model's slots
    overwritten: frozenset[str]  # the notes that took the place of a tensor
    trained: frozenset[str]


def export(
    opaque: OpaqueTracer,
    batch: Batch,
    lengths: Lengths,
    passes: list[Effects],
    constants: Constants | None,
    unread: Collection[str] | None = None,
) -> Trace:
    """Adds the effects of its passes through the user's code to `passes`, and undoes those that were there.

    With `unread`, a second pass must repeat the first, and not read those notes. The trace is then good for no more.
    """
    models, slots, loss, device, _ = opaque.subject
    model = trained_model(models)
    left: dict[str, tuple[torch.Tensor, bool]] = {}
    reassigned: list[str] = []
    metric_names: list[str] = []
    trained: set[str] = set()
    first_name = first_names(slots)
    undo(passes, everything=True)

    class Loss(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            for name, member in members(models).items():
                self.add_module(name, member)

        def named_modules(self, memo: Any = None, prefix: str = "", remove_duplicate: bool = True) -> Any:
            """Each module once. If export sees one twice, it puts proxies in place of all, and misnames their calls."""
            return super().named_modules(memo, prefix)

        def forward(self, tensors: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...]:
            def run() -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
                passes.append(effects := Effects(model, loss))
                with (
                    CudaMeaning(device),
                    CastingExperts(),
                    constants or nullcontext(),
                    opaque.tracing(effects.tracer) as own_modes_entered,
                    effects.watching(),
                ):
                    own_modes_entered()
                    return call_loss(loss, model, batch.keywords(tensors))

            before = {name: slot.get() for name, slot in slots.items()}
            with noticing_side_effects() as leaves:
                value, metrics = run()
            metric_names.extend(metrics)
            # Export forgets `self.buffer = new`, so the new values are returned.
            after, first = {name: slot.get() for name, slot in slots.items()}, passes[-1]
            reassigned.extend(name for name in slots if after[name] is not before[name] and after[name] is not None)
            trained.update(first_name[name] for name in trained_parameters(model, value, leaves))
            left.update(first.left_tensors(others_than=after.values()))
            if unread is not None:
                with noticing_reads({name: left[name][0] for name in unread}):
                    run()
                first.require_repeated_by(passes[-1], builds_tables=bool(left))
            notes = (tensor for tensor, _ in left.values())
            return value, *(after[name] for name in reassigned), *metrics.values(), *notes

    fake_mode = FakeTensorMode()
    with fake_mode:
        inputs = [torch.empty(tensor.shape, dtype=tensor.dtype, device=device) for tensor in batch.tensors]
    dynamic = [
        {
            dim: Dim.AUTO
            for dim, size in enumerate(tensor.shape)
            if size > 1 and ((position, dim) in lengths or (dim == 0 and batched))
        }
        for position, (tensor, batched) in enumerate(zip(inputs, batch.may_be_batched, strict=True))
    ]
    with faking(models, slots, fake_mode, device), torch.enable_grad():
        try:
            exported = torch.export.export(Loss(), (inputs,), dynamic_shapes=(dynamic,), strict=False)
        finally:
            undo(passes, everything=False)
    overwritten = frozenset(name for name, (_, replaces) in left.items() if replaces)
    return Trace(exported, tuple(reassigned), tuple(metric_names), tuple(left), overwritten, frozenset(trained))


class _GroupedShapes(TorchFunctionMode):
    """Torch's rule for the shape of a grouped product takes only bf16, though its kernel takes any dtype."""

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if getattr(func, "__name__", "") == "_grouped_mm" and (args[0].ndim, args[1].ndim) == (2, 3):
            return args[0].new_empty(len(args[0]), args[1].shape[-1])
        return func(*args, **(kwargs or {}))


def visits(
    model: nn.Module, loss: LossFunction, batch: Batch, device: torch.device, constants: Constants
) -> list[Visit]:
    """Each module's start, and its end with the shapes that it returns. This is many times quicker than an export."""
    found: list[Visit] = []

    def end(path: str, module: nn.Module, args: Any, result: Any) -> None:
        found.append((path, [tuple(leaf.shape) for leaf in tree_leaves(result) if torch.is_tensor(leaf)]))

    fake_mode = FakeTensorMode(allow_non_fake_inputs=True)
    with faking(model, find_slots(model), fake_mode, device), torch.no_grad():
        for path, module in model.named_modules():  # `faking` takes the hooks off again
            module.register_forward_pre_hook(lambda *_, path=path: found.append((path, None)))
            module.register_forward_hook(partial(end, path))
        with fake_mode, torch.random.fork_rng([]), CudaMeaning(device), _GroupedShapes(), CastingExperts():
            keywords = batch.keywords([torch.empty(t.shape, dtype=t.dtype, device=device) for t in batch.tensors])
            effects = Effects(trained_model(model), loss)
            try:
                with constants, effects.watching():
                    loss(trained_model(model), **keywords)
            finally:
                undo([effects], everything=True)
    return found
