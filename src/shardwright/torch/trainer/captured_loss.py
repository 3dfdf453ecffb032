"""Runs a `Trainer`'s `compute_loss` on a split.

It is captured and cut into stages like any loss, so the processes never run it side by side. But one that *reports*, by
gathering from the others or by logging, must. So the capture goes past its reports, and keeps the models' results that
it has used. After the step each process *replays* it on its own batches, with those results in place of the calls.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from shardwright.core.errors import InputError, summary
from shardwright.torch.capture.python.reported_values import REPORTED
from shardwright.torch.internals import has_values, tree_leaves, tree_map
from shardwright.torch.program import LossFunction
from shardwright.torch.trainer.model_calls import ModelCalls, Results, platform_of
from shardwright.torch.trainer.steps import Keywords, Outputs, Steps
from shardwright.torch.trainer.trl_head import plain_head

_GATHERING = ("gather", "gather_for_metrics", "reduce", "pad_across_processes")  # the accelerator's methods
_TOLERANCE, _TOLERANCE_IN_16_BITS = 1e-4, 2e-2


class CapturedLoss:
    def __init__(self, trainer: Any, is_mixed_precision: bool) -> None:
        self._trainer, self._compute_loss = trainer, trainer.compute_loss
        self._calls, self._results = ModelCalls(is_mixed_precision), Results()
        self._recording: _Recording | None = None
        self._last_failure = "It changes a value that it reads."  # which is found only after a pass
        self._statistics: set[str] = set()  # the trainer's attributes that hold something gathered
        # Closures, since a capture would put guards on all that an object holds.
        self._stub = lambda *args, **kwargs: self._report((args, kwargs))
        self.for_training, self._for_evaluation = self._loss(keeps_loss=False), self._loss(keeps_loss=True)
        self.of_outputs = self._outputs()
        self._model, self._others = trainer.model, _frozen_others(trainer)
        self._forward = trainer.model.forward

    @contextmanager
    def capturable(self) -> Iterator[None]:
        """Around all that may capture, or check a capture's guards."""
        gathering: dict[str, Any] = dict.fromkeys(_GATHERING, self._stub)
        # These must be the same in every step, or a guard on them would fail.
        own = {**dict.fromkeys(self._statistics, REPORTED), "log": self._stub, "compute_loss": self._compute_loss}
        with (
            self._intercepted(),
            plain_head(),
            mock.patch.multiple(self._trainer.accelerator, **gathering),
            mock.patch.multiple(self._trainer, **own),
        ):
            yield

    def train(self, steps: Steps, batches: Sequence[Keywords], weight: float) -> torch.Tensor:
        with self.capturable():
            total, outputs = steps.run(self.for_training, batches, weight)
        if any(outputs):
            self._replay(steps, batches, outputs)
        return total

    def evaluate(self, steps: Steps, batch: Keywords) -> torch.Tensor:
        """The loss of this process's batch."""
        with self.capturable():
            outputs = steps.run(self._for_evaluation, [batch])[1]
        return self._replay(steps, [batch], outputs)[0]

    @contextmanager
    def calling_split(self, steps: Steps) -> Iterator[None]:
        """Within the block the model can be called for its outputs, without gradients, by all processes together."""

        def forward(*args: Any, **kwargs: Any) -> Any:
            with self.capturable():
                [outputs] = steps.run(self.of_outputs, [{"args": args, "kwargs": kwargs}])[1]
            return self._results.from_outputs(outputs)

        with mock.patch.object(self._model, "forward", forward):
            yield

    def _intercepted(self) -> AbstractContextManager[None]:
        return self._calls.intercepted({self._model: self._forward, **{each: each.forward for each in self._others}})

    def _loss(self, keeps_loss: bool) -> LossFunction:
        compute_loss = self._compute_loss  # in the closure, where frozen models are looked for

        def loss(model: nn.Module, /, num_items_in_batch: Any = None, **inputs: Any) -> Any:
            with self._recorded() as recording, torch.autocast(platform_of(inputs), enabled=False):
                value = compute_loss(model, inputs, num_items_in_batch=num_items_in_batch)
            if value is REPORTED:
                raise InputError("compute_loss makes its loss from values of other processes, which cannot be split.")
            if not (recording.reports or keeps_loss):
                return value
            self._statistics.update(name for name, each in vars(self._trainer).items() if each is REPORTED)
            results = value, recording.results if recording.reports else None
            return value, self._results.as_outputs(results, lambda each: each is value or id(each) in recording.used)

        return loss

    def _outputs(self) -> LossFunction:
        def outputs(model: nn.Module, /, args: Sequence[Any], kwargs: Keywords) -> Any:
            """A made-up loss sums them, so that the passes see whatever mixes examples."""
            kept = self._results.as_outputs(model(*args, **kwargs), lambda _: True)
            return torch.stack([torch.nansum(each.tensor, dtype=torch.float32) for each in kept.values()]).sum(), kept

        return outputs

    @contextmanager
    def _recorded(self) -> Iterator["_Recording"]:
        self._recording = recording = _Recording()
        try:
            with self._calls.handled_by(recording.record), recording.noting:
                yield recording
        except Exception as error:
            self._last_failure = summary(error)
            raise
        finally:
            self._recording = None

    def _report(self, arguments: Any) -> Any:
        is_opaque = not torch.compiler.is_exporting() and any(
            map(has_values, filter(torch.is_tensor, tree_leaves(arguments)))
        )
        if self._recording is None or is_opaque:
            raise InputError(
                "compute_loss gathers or logs in a function that cannot be traced, so it cannot be split. "
                + self._last_failure
            )
        self._recording.reports = True
        self._recording.note(arguments)
        return tree_map(lambda _: REPORTED, next(iter(arguments[0]), None))

    def _replay(self, steps: Steps, batches: Sequence[Keywords], outputs: Sequence[Outputs]) -> list[torch.Tensor]:
        """Returns the captured losses. It raises on every process if a replay gives another."""
        losses, results = zip(*map(self._results.from_outputs, outputs), strict=True)
        if results[0] is None:
            return list(losses)
        replayed = list(map(self._replayed_loss, batches, results))
        with steps.ranks.all_or_none():
            for captured, actual in zip(losses, replayed, strict=True):
                tolerance = _TOLERANCE if actual.dtype.itemsize > 2 else _TOLERANCE_IN_16_BITS
                if not torch.allclose(captured.float(), actual.float(), tolerance, tolerance / 10, equal_nan=True):
                    raise InputError(
                        f"compute_loss gives {actual.item():.6g}, but {captured.item():.6g} without what it gathers. "
                        "A loss that depends on other processes, or on random numbers beside a report, cannot be split."
                    )
        return list(losses)

    def _replayed_loss(self, batch: Keywords, results: list[Any]) -> torch.Tensor:
        def next_result(_: Callable[[], Any]) -> Any:
            if not results:
                raise InputError("compute_loss gathers or logs, but calls a model whose whole forward pass is opaque.")
            return results.pop(0)

        inputs = dict(batch)
        count = inputs.pop("num_items_in_batch", None)
        with self._intercepted(), self._calls.handled_by(next_result), torch.no_grad():
            return self._compute_loss(self._model, inputs, num_items_in_batch=count)


class _Recording(TorchFunctionMode):
    """The results of the models' calls in one pass, and which of their tensors the code between the calls has used."""

    def __init__(self) -> None:
        super().__init__()
        self.results: list[Any] = []
        self.used: set[int] = set()
        self.reports = False
        self.noting = ExitStack()
        self._tensors: set[int] = set()

    def record(self, call: Callable[[], Any]) -> Any:
        self.noting.close()
        result = call()
        self.results.append(tree_map(lambda leaf: leaf, result))  # the caller may add to its own
        self._tensors.update(map(id, tree_leaves(result)))
        self.noting.enter_context(self)
        return result

    def note(self, arguments: Any) -> None:
        self.used.update(self._tensors.intersection(map(id, tree_leaves(arguments))))

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        self.note((args, kwargs))
        return func(*args, **(kwargs or {}))


def _frozen_others(trainer: Any) -> list[nn.Module]:
    """Models such as a reference or a teacher. The optimizer does not have them, and only frozen ones are split."""
    own = set(map(id, trainer.model.parameters()))
    modules = {id(each): each for each in vars(trainer).values() if isinstance(each, nn.Module)}.values()
    others = [each for each in modules if (its := set(map(id, each.parameters()))) and own.isdisjoint(its)]
    return [each.requires_grad_(False) for each in others]
