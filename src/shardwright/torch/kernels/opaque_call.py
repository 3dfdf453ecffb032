"""Runs an opaque call in a step: the user's own Python, under autograd, with a check of what it returns."""

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from shardwright.core.errors import CaptureError
from shardwright.torch.internals import TreeSpec, tree_flatten, tree_unflatten

ANY_SIZE = -1  # of a dimension that depends on values


class DeferredCall(NamedTuple):
    """Among an opaque call's arguments, it stands for the result of another call that has yet to be made."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class ChangedContainerError(Exception):
    """A call has changed a list or a dict among its arguments. That was a copy, so its caller would not see it."""


class Arguments(NamedTuple):
    """A call's positional and keyword arguments, flattened."""

    leaves: list[Any]
    tree: TreeSpec

    @property
    def tensors(self) -> list[Tensor]:
        return [leaf for leaf in self.leaves if isinstance(leaf, Tensor)]

    def with_tensors(self, tensors: Sequence[Any]) -> "Arguments":
        remaining = iter(tensors)
        return self._replace(leaves=[next(remaining) if isinstance(leaf, Tensor) else leaf for leaf in self.leaves])

    def call(self, function: Callable[..., Any]) -> Any:
        own = set(map(id, self.leaves))  # a list among them must stay that list
        parts, tree = tree_flatten(tree_unflatten(*self), lambda part: type(part) is DeferredCall or id(part) in own)
        made = [part.function(*part.args, **part.kwargs) if type(part) is DeferredCall else part for part in parts]
        args, kwargs = tree_unflatten(made, tree)
        result = function(*args, **kwargs)
        after, its_tree = tree_flatten((args, kwargs), lambda part: id(part) in own)
        if its_tree != tree or any(map(operator.is_not, after, made)):
            raise ChangedContainerError
        return result


class LabelCount(NamedTuple):
    """What a mean divides by: the entries of a tensor argument that are not `ignored` or, without that, their sum."""

    argument: int
    ignored: int | Literal["negative"] | None
    skipped: int = 0  # at the start of each row, as when labels are shifted

    def of(self, tensors: Sequence[Tensor]) -> Tensor:
        labels = tensors[self.argument][..., self.skipped :] if self.skipped else tensors[self.argument]
        if self.ignored is None:
            return labels.sum()
        return (labels >= 0 if self.ignored == "negative" else labels != self.ignored).sum()


class Result(NamedTuple):
    dtype: torch.dtype
    device: torch.device
    mean_over: LabelCount | None = None  # the op returns the sum, which is zero and not 0/0 where there are no labels


class Blank(Enum):
    """Stands for an argument or a result that differs from step to step."""

    TENSOR, SIZE = auto(), auto()


@dataclass(frozen=True)
class OpaqueKernel:
    name: str
    function: Callable[..., Any]
    arguments: Arguments  # with blanks
    overwritten: tuple[int, ...]  # tensor arguments. The call gets copies, which follow its own results
    requiring_grad: tuple[int, ...]  # tensor arguments that do so in the plain model
    returned: Arguments  # what it returns, with blanks
    results: tuple[Result, ...]
    modes: tuple[TorchFunctionMode, ...]  # that traced code had entered around the call
    configs: tuple[Any, ...]  # those whose key-value cache the trace has turned off
    ignored: list[set[int]] = field(default_factory=list)  # in each run of this step: arguments that get no gradient

    def as_op(self) -> Callable[..., Any]:
        def opaque_call(tensors: Sequence[Tensor], sizes: Sequence[int], shapes: Any, parameters: Any) -> Any:
            """The parameters are operands for the graph's sake. The user's code finds them in the model."""
            return self._run(tensors, sizes, shapes, any(each.requires_grad for each in parameters))

        vars(opaque_call)["kernel"] = self
        return opaque_call

    def _run(self, given: Sequence[Tensor], sizes: Sequence[int], shapes: Sequence[Sequence[int]], trains: bool) -> Any:
        tensors = list(self._watched(given))
        # Reentrant checkpointing trains its weights only if an argument requires a gradient, needed or not.
        for at in self.requiring_grad if trains and torch.is_grad_enabled() else ():
            tensors[at] = tensors[at] if tensors[at].requires_grad else tensors[at].detach().requires_grad_()
        for at in self.overwritten:
            tensors[at] = tensors[at].clone()
        returned = self._returned(filled(self.arguments, tensors, sizes))
        if blanked(returned) != self.returned:
            returned = self._with_numbers_as_tensors(returned)
        results = [*returned.tensors, *(tensors[at] for at in self.overwritten)]
        return tuple(self._checked(*each, given) for each in zip(results, self.results, shapes, strict=True))

    def _returned(self, arguments: Arguments) -> Arguments:
        with ExitStack() as modes, without_cache(self.configs):
            for mode in self.modes:
                modes.enter_context(mode)
            try:
                return Arguments(*tree_flatten(arguments.call(self.function)))
            except ChangedContainerError:
                raise self._unexpected("changed a list or a dict that it was given") from None

    def _with_numbers_as_tensors(self, returned: Arguments) -> Arguments:
        """A term of the loss is often a plain 0 for a batch that has nothing to contribute."""
        leaves = list(returned.leaves)
        places = [at for at, each in enumerate(self.returned.leaves) if each is Blank.TENSOR]
        for at, expected in zip(places, self.results, strict=False) if returned.tree == self.returned.tree else ():
            if type(leaves[at]) in (int, float):
                leaves[at] = torch.tensor(leaves[at], dtype=expected.dtype, device=expected.device)
        if blanked(returned := returned._replace(leaves=leaves)) != self.returned:
            raise self._unexpected("returned other values, or more or fewer tensors")
        return returned

    def _watched(self, given: Sequence[Tensor]) -> Sequence[Tensor]:
        """Views that tell when they get a gradient. The graph cannot, since a backward pass may run autograd again."""
        if not torch.is_grad_enabled():
            return given
        activations = {id(each): each for each in given if each.requires_grad and not isinstance(each, nn.Parameter)}
        views = {key: tensor.view_as(tensor) for key, tensor in activations.items()}
        self.ignored.append(ignored := {at for at, tensor in enumerate(given) if id(tensor) in views})
        for at in ignored:
            views[id(given[at])].register_hook(
                lambda gradient, at=at: None if gradient is None else ignored.discard(at)
            )
        return [views.get(id(tensor), tensor) for tensor in given]

    def _checked(self, tensor: Tensor, expected: Result, shape: Sequence[int], given: Sequence[Tensor]) -> Tensor:
        fits = all(size in (ANY_SIZE, actual) for size, actual in zip(shape, tensor.shape, strict=False))
        if not fits or tensor.ndim != len(shape) or tensor.dtype != expected.dtype:
            raise self._unexpected(
                f"returned a {tensor.dtype} tensor of shape {list(tensor.shape)} in place of {expected.dtype} and "
                f"{list(shape)}"
            )
        if expected.mean_over is None:
            return tensor.contiguous()
        count = expected.mean_over.of(given).item()
        total = tensor.to(torch.promote_types(tensor.dtype, torch.float32))
        return total * count if count else torch.zeros_like(total)

    def _unexpected(self, what: str) -> CaptureError:
        return CaptureError(
            f"{self.name} runs as an opaque call, and for this batch it {what}. The code after it was "
            "captured for what it did before. Move that code into the same function or module."
        )


def blanked(arguments: Arguments) -> Arguments:
    def blank(leaf: Any) -> Any:
        return Blank.TENSOR if isinstance(leaf, Tensor) else Blank.SIZE if isinstance(leaf, torch.SymInt) else leaf

    return arguments._replace(leaves=list(map(blank, arguments.leaves)))


def filled(arguments: Arguments, tensors: Sequence[Tensor], sizes: Sequence[int] = ()) -> Arguments:
    given: dict[Blank, Iterator[Any]] = {Blank.TENSOR: iter(tensors), Blank.SIZE: iter(sizes)}
    return arguments._replace(leaves=[next(given[each]) if type(each) is Blank else each for each in arguments.leaves])


def configs_with_cache(model: torch.nn.Module) -> tuple[Any, ...]:
    configs = {id(config): config for module in model.modules() for config in [vars(module).get("config")]}
    return tuple(config for config in configs.values() if getattr(config, "use_cache", None) is True)


@contextmanager
def without_cache(configs: Sequence[Any]) -> Iterator[None]:
    """A key-value cache serves generation. For a loss it is only extra work.

    It also keeps transformers from masking packed documents from each other, so without it they stay apart.
    """
    with ExitStack() as undo:
        for config in configs:
            undo.callback(setattr, config, "use_cache", config.use_cache)
            config.use_cache = False
        yield
