"""Intercepts the calls that a `Trainer`'s code makes of its models, and carries their results over a split."""

import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cache, partial, wraps
from types import MethodType
from typing import Any
from unittest import mock

import torch
from accelerate.utils import convert_to_fp32
from torch import nn

from shardwright.torch.internals import tree_flatten, tree_leaves
from shardwright.torch.kernels.opaque_call import Arguments, Blank
from shardwright.torch.program import Output

Handler = Callable[[Callable[[], Any]], Any]  # is given the call, which it need not make


class ModelCalls:
    """With mixed precision, only the calls run under autocast, and their results are in fp32, as with accelerate."""

    def __init__(self, is_mixed_precision: bool) -> None:
        self.is_mixed_precision = is_mixed_precision
        self._handle: Handler | None = None
        self._intercepting = cache(self._intercepted_forward)  # the same function each time, or guards would fail

    @contextmanager
    def intercepted(self, forwards: Mapping[nn.Module, Callable[..., Any]]) -> Iterator[None]:
        with ExitStack() as undo:
            for model, forward in forwards.items():
                undo.enter_context(mock.patch.object(model, "forward", self._intercepting(model, forward)))
            yield

    @contextmanager
    def handled_by(self, handle: Handler | None) -> Iterator[None]:
        before, self._handle = self._handle, handle
        try:
            yield
        finally:
            self._handle = before

    def _intercepted_forward(self, model: nn.Module, forward: Any) -> MethodType:
        """A method, so that it follows a planner's copy of the model."""
        is_method = getattr(forward, "__self__", None) is model
        function = forward.__func__ if is_method else lambda _, /, *args, **kwargs: forward(*args, **kwargs)

        def call(*args: Any, **kwargs: Any) -> Any:
            with self.handled_by(None):
                if not self.is_mixed_precision:
                    return function(*args, **kwargs)
                with torch.autocast(platform_of((args, kwargs)), torch.bfloat16):
                    return convert_to_fp32(function(*args, **kwargs))

        @wraps(function)
        def intercepted(*args: Any, **kwargs: Any) -> Any:
            made = partial(call, *args, **kwargs)
            return self._handle(made) if self._handle else made()

        return MethodType(intercepted, model)


def platform_of(arguments: Any) -> str:
    """While a plan for GPUs is made, that is the CPU."""
    return next((leaf.device.type for leaf in tree_leaves(arguments) if torch.is_tensor(leaf)), "cpu")


class Results:
    """Turns nested results into a program's outputs during a capture, and a step's outputs back into those."""

    def __init__(self) -> None:
        self._forms: dict[str, Arguments] = {}  # by a digest, which is the same on every rank

    def as_outputs(self, results: Any, is_wanted: Callable[[torch.Tensor], bool]) -> dict[str, Output]:
        leaves, tree = tree_flatten(results)
        form = Arguments([_blanked(leaf) for leaf in leaves], tree)
        self._forms[digest := str(zlib.crc32(repr(form).encode()))] = form
        wanted = ((at, leaf) for at, leaf in enumerate(leaves) if torch.is_tensor(leaf) and is_wanted(leaf))
        return {f"{digest} {at}": Output(leaf) for at, leaf in wanted}

    def from_outputs(self, outputs: Mapping[str, torch.Tensor]) -> Any:
        """The tensors that were not wanted have no values."""
        leaves, tree = self._forms[digest := next(iter(outputs)).split()[0]]
        empty = torch.empty(0, device="meta")
        return tree.unflatten(
            outputs.get(f"{digest} {at}", empty) if leaf is Blank.TENSOR else leaf for at, leaf in enumerate(leaves)
        )


def _blanked(leaf: Any) -> Any:
    """An object, such as a key-value cache, is dropped."""
    return Blank.TENSOR if torch.is_tensor(leaf) else leaf if isinstance(leaf, int | float | str) else None
