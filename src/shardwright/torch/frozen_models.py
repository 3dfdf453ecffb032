"""The frozen models that a loss calls, such as a teacher or a reference. A plan places them beside the model itself.

They keep their own mode and dtype, and are in neither `split.parameters()` nor a checkpoint. One rank must have their
weights, and the others may build them on the meta device. Outside the loss, their submodules cannot be called alone.
"""

import gc
import inspect
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import nn

from shardwright.core.errors import InputError
from shardwright.core.plan import FROZEN_PREFIX, Plan
from shardwright.torch.model_state import model_fingerprint
from shardwright.torch.source_lines import is_library

MOST_OBJECTS = 20_000  # that are looked at, nearest first. A model that is not found stays whole on every rank
MOST_ITEMS = 16  # of a list that may hold models. A longer one is data
_NOT_FOLLOWED = {"shardwright", "torch", *sys.stdlib_module_names} - {"__main__"}


class WithFrozenModels(nn.Module):
    """One tree of modules, in which the model's keep their names, and a teacher's are under `frozen:teacher`."""

    def __init__(self, model: nn.Module, frozen: Mapping[str, nn.Module]) -> None:
        super().__init__()
        for name, member in {"model": model, **frozen}.items():
            self.add_module(name, member)

    def named_modules(self, memo: Any = None, prefix: str = "", remove_duplicate: bool = True) -> Any:
        memo = set()
        for name, member in self.named_children():
            yield from member.named_modules(memo, "" if name == "model" else name, remove_duplicate)


def with_frozen_models(model: nn.Module, frozen: Mapping[str, nn.Module]) -> nn.Module:
    return WithFrozenModels(model, frozen) if frozen else model


def members(models: nn.Module) -> dict[str, nn.Module]:
    """The model that is trained, as `model`, and any frozen ones."""
    return dict(models.named_children()) if isinstance(models, WithFrozenModels) else {"model": models}


def trained_model(models: nn.Module) -> nn.Module:
    return members(models)["model"]


def frozen_owner(name: str) -> str | None:
    """The frozen model that a tensor or a module belongs to, if any."""
    return name.partition(".")[0] if name.startswith(FROZEN_PREFIX) else None


def with_planned_frozen_models(model: nn.Module, loss: Any, plan: Plan) -> nn.Module:
    found = find_frozen_models(model, loss) if plan.model.frozen else {}
    for name, fingerprint in plan.model.frozen.items():
        if name not in found or model_fingerprint(found[name]) != fingerprint:
            raise InputError(
                f"The plan places the frozen model `{name.removeprefix(FROZEN_PREFIX)}`, but this loss has none of "
                "that name and those shapes. Plan again with this loss."
            )
    return with_frozen_models(model, {name: found[name] for name in plan.model.frozen})


def find_frozen_models(model: nn.Module, loss: Any) -> dict[str, nn.Module]:
    """Those that the loss can reach by the names in its code, each under the name of its variable or attribute.

    The loss is not run, since the weights are placed before there is a batch.
    """
    mentioned = {"__call__", "forward"}
    while True:  # an object that has been passed may have an attribute that only later code mentions
        known, found = len(mentioned), _reachable_frozen_models(model, loss, mentioned)
        if len(mentioned) == known:
            return found


def _reachable_frozen_models(model: nn.Module, loss: Any, mentioned: set[str]) -> dict[str, nn.Module]:
    found: dict[str, nn.Module] = {}
    taken = set(map(id, (*model.modules(), *model.parameters())))
    pending, seen = deque([("loss", loss)]), {id(model): model}
    while pending and len(seen) < MOST_OBJECTS:
        name, value = pending.popleft()
        if id(value) in seen or id(value) in taken:
            continue
        seen[id(value)] = value
        if value is not loss and _is_frozen_model(value) and not taken.issuperset(map(id, value.parameters())):
            taken.update(map(id, (*value.modules(), *value.parameters())))
            namesakes = sum(each.partition("~")[0] == FROZEN_PREFIX + name for each in found)
            found[FROZEN_PREFIX + name + (f"~{namesakes + 1}" if namesakes else "")] = value
        else:
            pending += _references(name, value, mentioned)
    return found


def _is_frozen_model(value: Any) -> bool:
    is_model = issubclass(type(value), nn.Module) and not issubclass(type(value), nn.ModuleList | nn.ModuleDict)
    parameters = list(value.parameters()) if is_model else []
    return bool(parameters) and not any(parameter.requires_grad for parameter in parameters)


def _references(name: str, value: Any, mentioned: set[str]) -> Iterator[tuple[str, Any]]:
    """What code may get from a value, without running any of it. A function adds to the `mentioned` names."""
    kind = type(value)
    if kind is FunctionType:
        yield from _variables(value, mentioned)
    elif kind is MethodType:
        yield from [(name, value.__func__), (name, value.__self__)]
    elif kind is partial:
        yield from [(name, value.func), *((name, each) for each in value.args), *value.keywords.items()]
    elif kind is property:
        yield name, value.fget
    elif issubclass(kind, list | tuple | nn.ModuleList):
        yield from ((name, item) for item in (value if len(value) <= MOST_ITEMS else ()))
    elif issubclass(kind, dict):
        yield from _mentioned_in(dict(dict.items(value)), mentioned)  # a subclass may load its items lazily
    else:
        namespaces = [getattr(value, "__dict__", {}), *map(vars, () if kind is ModuleType else kind.__mro__[:-1])]
        namespaces += [dict(value.named_children())] if issubclass(kind, nn.Module) else []
        for namespace in namespaces:
            yield from _mentioned_in(namespace, mentioned)


def _mentioned_in(namespace: Mapping[Any, Any], mentioned: set[str]) -> list[tuple[str, Any]]:
    return [(name, namespace[name]) for name in sorted(mentioned.intersection(namespace))]


def _variables(function: FunctionType, mentioned: set[str]) -> Iterator[tuple[str, Any]]:
    """A wrapper of ours or of torch's leads only to what it wraps. No model is among a library's globals."""
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        yield from ((name, content) for content in gc.get_referents(cell))  # an empty cell has none
    if str(function.__module__).partition(".")[0] not in _NOT_FOLLOWED:
        parameters = inspect.signature(function, follow_wrapped=False).parameters
        yield from ((name, parameter.default) for name, parameter in parameters.items())
        mentioned |= (own := set(_names_in(function.__code__)))
        yield from _mentioned_in({} if is_library(function.__code__.co_filename) else function.__globals__, own)


def _names_in(code: CodeType) -> Iterator[str]:
    """Its globals and attributes, and the strings that may be keys."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
        elif isinstance(constant, str) and constant.isidentifier():
            yield constant
