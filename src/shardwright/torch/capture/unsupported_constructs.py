"""Finds the constructs that `torch.export` would silently drop, since each would train wrongly."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, TypeVar
from unittest import mock

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from shardwright.core.errors import CaptureError
from shardwright.torch.capture.backports import traceable
from shardwright.torch.capture.untraceable import UntraceableError
from shardwright.torch.internals import FakeTensor, custom_function, tree_leaves, tree_map

_TO_PYTHON = ("item", "__float__", "__int__", "__bool__")
_IN_PLACE = re.compile(r"(?!requires_grad)[a-z]\w*[^_]_|__setitem__|__i(add|sub|mul|\w+div|pow|mod|and|x?or)__")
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


class CustomFunctionError(UntraceableError):
    """The loss goes through an `autograd.Function`, whose backward pass a trace would lose."""

    def __init__(self, function: type) -> None:
        super().__init__("has a backward pass of its own", None)
        self.function = function


class InnerGradientError(UntraceableError):
    """The forward pass differentiates, which may need any of the ops before it."""


_UNTRACEABLE = {
    torch.Tensor.register_hook: (UntraceableError, "hooks a tensor's gradient"),
    torch.Tensor.data.__set__: (UntraceableError, "assigns to .data"),  # type: ignore[attr-defined]
    **dict.fromkeys((torch.Tensor.backward, torch.autograd.grad), (InnerGradientError, "differentiates")),
}


class _Watch(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.leaves: list[torch.Tensor] = []  # activations that have been made to require a gradient
        self.draw: torch.Tensor | None = None
        self.frozen: dict[int, UntraceableError] = {}  # parameters, by their ids, each with the error if it stays so

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if func in _UNTRACEABLE:
            kind, what = _UNTRACEABLE[func]
            raise kind.here(what)
        if "_functorch" in str(getattr(func, "__module__", "")):
            raise UntraceableError.here("uses torch.vmap or another of torch.func's transforms")
        if args and type(args[0]) in (torch.Tensor, nn.Parameter):  # it is from outside the model
            _require_untouched(getattr(func, "__name__", ""))
        if kwargs and kwargs.get("generator") is not None:
            raise UntraceableError.here("draws from a generator of its own")
        if func in (torch.Tensor.requires_grad_, torch.Tensor.requires_grad.__set__):  # type: ignore[attr-defined]
            return self._require_grad(*args, **(kwargs or {}))
        if self.frozen and func == torch.Tensor.requires_grad.__get__ and id(args[0]) in self.frozen:  # type: ignore[attr-defined]
            return False
        if self.frozen and getattr(func, "__name__", "") != "__get__":
            args, kwargs = tree_map(lambda each: each.detach() if id(each) in self.frozen else each, (args, kwargs))
        if torch.is_inference_mode_enabled():  # export records no_grad, and not this
            with torch.inference_mode(False), torch.no_grad():
                return func(*args, **(kwargs or {}))
        if func == torch.Tensor.data.__get__:  # type: ignore[attr-defined]
            return args[0].detach()  # the same meaning, in a form that export records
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

    def _require_grad(self, tensor: torch.Tensor, requires_grad: bool = True) -> torch.Tensor:
        """A parameter may be frozen for a part of the pass, as peft's `disable_adapter` does.

        Models also set this on an activation, so that reentrant checkpointing trains what follows. The trace's own
        autograd must know that, to find such a call. The graph has no op for it.
        """
        if tensor.requires_grad == requires_grad:
            self.frozen.pop(id(tensor), None)
        elif tensor.requires_grad and isinstance(tensor, nn.Parameter):
            self.frozen[id(tensor)] = UntraceableError.here("freezes a parameter")
        elif tensor.requires_grad or isinstance(tensor, nn.Parameter):
            raise UntraceableError.here("sets requires_grad")
        elif isinstance(tensor, FakeTensor):
            tensor.requires_grad = True
            self.leaves.append(tensor)
        return tensor


def _require_untouched(method: str) -> None:
    """A trace would really change such a tensor, and would keep its first value."""
    if method in _TO_PYTHON:
        raise UntraceableError.here("turns a tensor into a Python value")
    if _IN_PLACE.fullmatch(method):
        raise UntraceableError.here("changes a tensor that is not the model's")


@contextmanager
def noticing_side_effects() -> Iterator[list[torch.Tensor]]:
    """Around the traced forward pass: Python runs once while capturing, and never again.

    It yields a list of the activations that the pass makes to require a gradient.
    """
    seed, tolist = torch.initial_seed(), FakeTensor.tolist

    def constants_only(tensor: FakeTensor) -> Any:
        """Other values could be traced, but for one number of examples only, and with no telling whether they meet."""
        values = tolist(tensor)
        if any(type(value) not in (bool, int, float) for value in tree_leaves(values)):
            raise UntraceableError.here("reads a tensor's values")
        return values

    with _Watch() as watch, mock.patch.object(FakeTensor, "tolist", constants_only):
        yield watch.leaves
    for error in watch.frozen.values():
        raise error
    if torch.initial_seed() != seed:
        raise UntraceableError("seeds torch", None)


def noticing_reads(notes: Mapping[str, torch.Tensor]) -> TorchFunctionMode:
    """Around a second forward pass. A capture always replays the first, so it must not matter what that left behind."""
    names = {id(tensor): name for name, tensor in notes.items()}

    class Reads(TorchFunctionMode):
        def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
            for leaf in tree_leaves((args, kwargs)):
                if id(leaf) in names:
                    raise UntraceableError.here(f"reads {names[id(leaf)]}, which an earlier forward pass created")
            return func(*args, **(kwargs or {}))

    return Reads()


def trained_parameters(model: nn.Module, loss: torch.Tensor, other_leaves: Sequence[torch.Tensor]) -> list[str]:
    """The parameters that autograd reaches from the loss, provided that the capture will reach them the same way."""
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    reached = []
    for node in backward_graph([loss]):
        if function := custom_function(node):
            raise CustomFunctionError(function)
        if hasattr(node, "variable") and not any(node.variable is leaf for leaf in other_leaves):
            if id(node.variable) not in names:
                raise not_a_parameter(node.variable)
            reached.append(names[id(node.variable)])
    return reached


def not_a_parameter(tensor: torch.Tensor) -> CaptureError:
    return CaptureError(
        f"The loss uses a trainable tensor of shape {list(tensor.shape)} that is not a parameter of the model, so it "
        "would get no gradient. Register it on the model, or detach it."
    )


def backward_graph(results: Sequence[torch.Tensor], before: Sequence[torch.Tensor] = ()) -> Iterator[Any]:
    """The nodes that lead to the results, back to those tensors."""
    pending, seen = [result.grad_fn for result in results], {tensor.grad_fn for tensor in before}
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            yield node
            pending += [following for following, _ in node.next_functions]
