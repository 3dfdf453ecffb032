"""Refuses the constructs that `torch.export` would silently drop, since each would train wrongly."""

import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, TypeVar
from unittest import mock

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from shardwright.core.errors import CaptureError
from shardwright.torch.capture.backports import traceable
from shardwright.torch.internals import FakeTensor, custom_function, has_backward_hooks, tree_leaves
from shardwright.torch.source_lines import model_line

_CUSTOM_OP = "register it as an operator with torch.library.custom_op and register_autograd"
_TO_PYTHON = ("item", "tolist", "__float__", "__int__", "__bool__")
_BUILTIN_LEN = len
T = TypeVar("T")


class _UsesLen(BaseException):
    """Ends a capture, past any `except Exception` in the model or in export."""


def keeping_len_symbolic(export: Callable[[], T]) -> T:
    """Python's `len` must return an `int`, which would tie the capture to one batch size.

    So it is replaced while exporting, as export itself replaces `min` and `max`. That is slow, and so a second try.
    """

    def length(sized: Any) -> Any:
        return sized.shape[0] if isinstance(sized, torch.Tensor) and sized.ndim else _BUILTIN_LEN(sized)

    with suppress(_UsesLen):
        return export()
    with mock.patch("builtins.len", length):
        return export()


class _Watch(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.draw: torch.Tensor | None = None
        differentiates = "differentiates inside the forward pass. Leave all gradients to forward_backward"
        self.refused = {
            torch.Tensor.register_hook: f"hooks a tensor's gradient. Write the hook in torch ops, or {_CUSTOM_OP}",
            torch.Tensor.data.__set__: "assigns to .data. Use copy_() under torch.no_grad()",  # type: ignore[attr-defined]
            torch.Tensor.backward: differentiates,
            torch.autograd.grad: differentiates,
        }

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if func in self.refused:
            raise CaptureError(
                f"Cannot capture the model: {model_line(traceback.format_stack())} {self.refused[func]}."
            )
        if getattr(func, "__name__", "") in _TO_PYTHON and not isinstance(args[0], FakeTensor):
            raise CaptureError(
                f"Cannot capture the model: {model_line(traceback.format_stack())} turns a tensor into a Python "
                "value, which would keep its first value. Compute with the tensor itself."
            )
        if torch.is_inference_mode_enabled():  # export records no_grad, and not this
            with torch.inference_mode(False), torch.no_grad():
                return func(*args, **(kwargs or {}))
        if func == torch.Tensor.data.__get__:  # type: ignore[attr-defined]
            return args[0].detach()  # the same meaning, in a form that export records
        if func in (torch.Tensor.requires_grad_, torch.Tensor.requires_grad.__set__):  # type: ignore[attr-defined]
            return _require_grad(*args, **(kwargs or {}))
        if func is torch.Tensor.__len__ and isinstance(args[0].shape[0], torch.SymInt) and len is _BUILTIN_LEN:
            raise _UsesLen
        # Layer drop at a rate of zero still asks `torch.rand([]) < rate`, which export cannot decide.
        compares_draw = func in (torch.Tensor.lt, torch.Tensor.__lt__) and args[0] is self.draw
        if compares_draw and type(args[-1]) in (int, float) and args[-1] <= 0:
            return False
        result = traceable(func)(*args, **(kwargs or {}))
        if getattr(func, "__name__", "") != "__get__":  # the modes above this one read attributes, such as `is_cuda`
            self.draw = result if func is torch.rand and not result.ndim else None
        return result


def _require_grad(tensor: torch.Tensor, requires_grad: bool = True) -> torch.Tensor:
    """Models set this on an activation for the sake of checkpointing. Nobody reads that gradient, so we skip it."""
    if tensor.requires_grad != requires_grad and (tensor.requires_grad or isinstance(tensor, nn.Parameter)):
        line = model_line(traceback.format_stack())
        raise CaptureError(f"Cannot capture the model: {line} freezes or thaws a parameter. Do that between steps.")
    return tensor


@contextmanager
def refusing_side_effects(model: nn.Module) -> Iterator[None]:
    """Around the traced forward pass: Python runs once while capturing, and never again."""
    for path, module in model.named_modules():
        if has_backward_hooks(module):  # those of `register_backward_hook` leave no trace in the backward graph
            raise CaptureError(
                f"Cannot capture the model: {path or 'it'} has a backward hook, which would not run. Remove the hook."
            )
    seed = torch.initial_seed()
    with _Watch():
        yield
    if torch.initial_seed() != seed:
        raise CaptureError("Cannot capture the model: its forward pass seeds torch. Make that draw a buffer.")


def refusing_reads(notes: Mapping[str, torch.Tensor]) -> TorchFunctionMode:
    """Around a second forward pass. A capture always replays the first, so it must not matter what that left behind."""
    names = {id(tensor): name for name, tensor in notes.items()}

    class Reads(TorchFunctionMode):
        def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
            for leaf in tree_leaves((args, kwargs)):
                if id(leaf) in names:
                    raise CaptureError(
                        f"Cannot capture the model: {model_line(traceback.format_stack())} reads {names[id(leaf)]}, "
                        "which an earlier forward pass created. Register it as a buffer of the model, or of one of "
                        "its submodules, when the model is built."
                    )
            return func(*args, **(kwargs or {}))

    return Reads()


def trained_parameters(model: nn.Module, loss: torch.Tensor, run_again: Callable[[], torch.Tensor]) -> list[str]:
    """The parameters that autograd reaches from the loss, provided that the capture will reach them the same way."""
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    reached = []
    for node in _backward_graph(loss):
        if custom_function(node):
            raise _lost_backward(run_again)
        if hasattr(node, "variable"):
            if id(node.variable) not in names:
                raise CaptureError(
                    f"The loss uses a trainable tensor of shape {list(node.variable.shape)} that is not a parameter "
                    "of the model, so it would get no gradient. Register it on the model, or detach it."
                )
            reached.append(names[id(node.variable)])
    return reached


def _backward_graph(loss: torch.Tensor) -> Iterator[Any]:
    pending, seen = [loss.grad_fn], set()
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            yield node
            pending += [following for following, _ in node.next_functions]


def _lost_backward(run_again: Callable[[], torch.Tensor]) -> CaptureError:
    with torch.autograd.set_detect_anomaly(True):  # slow, but it records where each node was made
        loss = run_again()
    node, function = next((node, found) for node in _backward_graph(loss) if (found := custom_function(node)))
    advice = {
        "CheckpointFunction": "Checkpoint with use_reentrant=False, or not at all",
        "BackwardHookFunction": "Remove the module's backward hook",
    }.get(
        function.__name__, f"Write it in torch ops (x + (f(x) - x).detach() passes straight through), or {_CUSTOM_OP}"
    )
    return CaptureError(
        f"Cannot capture the model: {model_line(node.metadata.get('traceback_', ()))} applies the custom autograd "
        f"function {function.__name__}, whose backward would be lost. {advice}."
    )
