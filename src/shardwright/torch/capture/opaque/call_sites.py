"""Which calls are opaque: finds the functions around a line of the user's code, and intercepts calls to them.

A call takes in its caller if it returns a Python number or an object other than tensors and their containers, if it is
given an object that the pass has made, if it changes a list or a dict that the pass has made, or if it shares a value
with traced code in any other way.
"""

import gc
import inspect
import re
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from types import CodeType, FrameType, FunctionType
from typing import Any, NamedTuple

import torch
from torch import nn

from shardwright.core.errors import CaptureError
from shardwright.torch.capture.python.trace_rules import kind_of_module
from shardwright.torch.capture.untraceable import UntraceableError
from shardwright.torch.internals import MODULE_CALL, has_backward_hooks, tree_map
from shardwright.torch.kernels.opaque_call import DeferredCall
from shardwright.torch.program import LossFunction, Output, with_metrics

_FUNCTION_APPLY: Any = torch.autograd.Function.apply.__func__  # type: ignore[attr-defined]
# A nested function may be made anew in each pass, or be a decorator's wrapper, whose code many functions share.
_NOT_A_SITE = inspect.CO_NESTED | inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


def call_loss(
    loss: LossFunction, model: nn.Module, keywords: Mapping[str, Any]
) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
    """The loss and its metrics. This is the outermost call that can be opaque."""
    own = tree_map(lambda leaf: leaf, keywords)  # it may take items out of the batch's lists and dicts
    value, metrics = with_metrics(loss(model, **own))
    if not (isinstance(value, torch.Tensor) and value.is_floating_point() and value.numel() == 1):
        what = f"{value.dtype} tensor of {value.ndim} dimensions" if torch.is_tensor(value) else type(value).__name__
        raise CaptureError(f"The loss must be a tensor that holds one floating-point number, not a {what}.")
    return value.reshape(()) if value.ndim else value, {name: _metric(name, each) for name, each in metrics.items()}


def _metric(name: str, value: Any) -> torch.Tensor:
    if isinstance(value, Output):
        return value.tensor.detach()
    if isinstance(value, torch.SymFloat | torch.SymInt):
        raise UntraceableError(f"returns the metric {name} as a Python number", None)
    if not (isinstance(value, int | float) or (torch.is_tensor(value) and value.numel() == 1)):
        raise CaptureError(f"The metric {name} must be one number, such as a mean over the examples.")
    return torch.as_tensor(value).float().detach().reshape(())


class Site(NamedTuple):
    """The calls of one function. Of a method, only those on one class, or on one module in each layer of a stack."""

    code: CodeType
    receiver: type | None = None
    path: str | None = None  # of the module, with `*` for its numbers

    @property
    def name(self) -> str:
        if self == WHOLE_LOSS:
            return "the whole forward pass"
        if self.receiver is None:
            return self.code.co_qualname
        owner = self.path or self.receiver.__name__
        return owner if self.calls_module else f"{owner}.{self.code.co_name}"

    @property
    def calls_module(self) -> bool:
        return self.code == _MODULE_CALL_CODE or (self.code.co_name == "__call__" and self.receiver is not None)


WHOLE_LOSS = Site(call_loss.__code__)
_MODULE_CALL_CODE, _FUNCTION_APPLY_CODE = MODULE_CALL.__code__, _FUNCTION_APPLY.__code__


class Invocation(NamedTuple):
    """An intercepted call."""

    site: Site
    function: FunctionType
    original: Callable[..., Any]  # the same function, without the interception
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class OpaqueSites:
    """Those of one model, each with the reason why it cannot be traced."""

    def __init__(self, model: nn.Module) -> None:
        self.model, self.paths = model, {id(module): path for path, module in model.named_modules()}
        self.reasons: dict[Site, str] = {}
        self.deferred: set[Site] = set()  # of those, the ones that are left to the calls that take their results
        self._functions: dict[CodeType, list[FunctionType]] = {}

    def add_hooked_modules(self) -> None:
        """Some backward hooks leave no trace in the backward graph."""
        for module in filter(has_backward_hooks, self.model.modules()):
            self.reasons.setdefault(self.site(_MODULE_CALL_CODE, module), "it has a backward hook")

    def site(self, code: CodeType, first_argument: Any) -> Site:
        if issubclass(type(first_argument), nn.Module) and code != WHOLE_LOSS.code:
            path = None if Site(code, type(first_argument)) in self.reasons else self.paths.get(id(first_argument))
            return Site(code, type(first_argument), path and re.sub(r"(?<![^.])\d+(?![^.])", "*", path))
        return Site(code, first_argument if code == _FUNCTION_APPLY_CODE else None)

    def of_custom_function(self, function: type) -> Site:
        return self.site(_FUNCTION_APPLY_CODE, function)

    def around(self, frames: Iterable[FrameType]) -> list[Site]:
        """Those of a stack that could be made opaque. Both go from the innermost outwards."""
        found = []
        for frame in frames:
            code = frame.f_code
            if code in (WHOLE_LOSS.code, call_loss.__code__):  # the second while it is intercepted
                break
            if _may_be_site(frame):
                found.append(self.site(code, frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None))
        return [*found, WHOLE_LOSS]

    def add_first(self, candidates: Iterable[Site], reason: str) -> bool:
        """Whether any of them was still traced. A class that fails alike in two places is opaque in all."""
        site = next((site for site in candidates if site not in self.reasons), None)
        if site is not None:
            is_second = any(other[:2] == site[:2] and its == reason for other, its in self.reasons.items())
            self.reasons[site._replace(path=None) if is_second and site.receiver is not nn.Sequential else site] = (
                reason
            )
        return site is not None

    @contextmanager
    def intercepted(self, handle: Callable[[Invocation], Any]) -> Iterator[None]:
        """Within the block `handle` makes this thread's opaque calls, other than those inside another.

        It replaces the functions' code, which reaches them under any name, and in any table that holds them.
        """
        thread, is_inside = threading.current_thread(), False

        def intercept(function: FunctionType, original: FunctionType, /, *args: Any, **kwargs: Any) -> Any:
            nonlocal is_inside
            site = self.site(original.__code__, args[0] if args else None)
            if is_inside or site not in self.reasons or threading.current_thread() is not thread:
                return original(*args, **kwargs)
            if site in self.deferred:
                return DeferredCall(function, args, kwargs)
            is_inside = True
            try:
                return handle(Invocation(site, function, original, args, kwargs))
            finally:
                is_inside = False

        with ExitStack() as undo:
            for function in self._functions_of({site.code for site in self.reasons}):
                undo.callback(setattr, function, "__code__", function.__code__)
                function.__code__ = _forwarding(function.__code__, partial(intercept, function, _copy(function)))
            yield

    def _functions_of(self, codes: Collection[CodeType]) -> list[FunctionType]:
        own = {function.__code__: function for function in (call_loss, MODULE_CALL, _FUNCTION_APPLY)}
        for code in set(codes).difference(self._functions):
            holders = [own[code]] if code in own else gc.get_referrers(code)
            self._functions[code] = [holder for holder in holders if type(holder) is FunctionType]
        return [function for code in codes for function in self._functions[code]]


def _may_be_site(frame: FrameType) -> bool:
    """A `forward` goes with the module's call or the autograd function's `apply` around it."""
    code, module = frame.f_code, str(frame.f_globals.get("__name__"))
    if code in (_MODULE_CALL_CODE, _FUNCTION_APPLY_CODE):
        return True
    is_modelling = kind_of_module(module) == "user" or module.startswith("torch.nn.")
    is_named = code.co_name != "forward" and code.co_filename != _FORWARDING_FILE
    return is_modelling and is_named and module != nn.Module.__module__ and not code.co_flags & _NOT_A_SITE


_FORWARDING_FILE = "<frozen forwarding>"


def _forwarding(like: CodeType, target: Callable[..., Any]) -> CodeType:
    """Code that passes its arguments on to `target`. A function's code must have as many free variables as before."""
    free = ", ".join(like.co_freevars)
    source = f"def outer({free}):\n def inner(*args, **kwargs):\n  {f'nonlocal {free}' if free else 'pass'}\n"
    source += "  target = 'target'\n  return target(*args, **kwargs)"
    code = compile(source, _FORWARDING_FILE, "exec")
    for _ in "outer", "inner":
        code = next(constant for constant in code.co_consts if isinstance(constant, CodeType))
    return code.replace(co_consts=tuple(target if each == "target" else each for each in code.co_consts))


def _copy(function: FunctionType) -> FunctionType:
    copy = FunctionType(function.__code__, function.__globals__, None, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


class WidenError(BaseException):
    """An opaque call cannot stand alone, so the call around it must be opaque. It gets past any `except Exception`."""

    def __init__(self, site: Site, callers: list[Site]) -> None:
        self.site, self.callers = site, callers
