"""Finds a model's long stacks of equal layers. Planning captures only the first few of each."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from itertools import islice
from typing import Any

from torch import nn

from shardwright.pipeline.layer_expansion import KEPT_LAYERS, NotRepeatingError, renumbered
from shardwright.torch.capture.export import Visit
from shardwright.torch.internals import with_children
from shardwright.torch.model_state import SCALARS

FEWEST_LAYERS = 3 * KEPT_LAYERS  # of a stack that is worth it


def find_stacks(model: nn.Module) -> dict[str, int]:
    """The number of layers under each path. Of stacks within stacks, the outermost counts."""
    uses = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
    found: dict[str, int] = {}
    for path, stack in model.named_modules():
        if not (path and type(stack) in (nn.ModuleList, nn.Sequential)) or path.startswith(
            tuple(f"{p}." for p in found)
        ):
            continue
        names, layers = zip(*stack.named_children(), strict=True) if len(stack) else ((), ())
        if len(layers) < FEWEST_LAYERS or names != tuple(map(str, range(len(stack)))):
            continue
        own = [uses[id(parameter)] for layer in layers for parameter in layer.parameters()]
        looks = [_look(layer, number) for number, layer in enumerate(layers)][1:]
        if set(own) == {1} and all(_alike(looks[0], other) for other in looks):
            found[path] = len(layers)
    return found


def shortened(model: nn.Module, stacks: Collection[str]) -> nn.Module:
    """A model that shares the first layers of each stack, and all else, with this one, which stays as it is."""
    if not stacks:
        return model
    members = ((name, child) for name, child in model.named_modules(remove_duplicate=False) if name and "." not in name)
    children = dict(islice(members, KEPT_LAYERS if "" in stacks else None))
    for name in {path.partition(".")[0] for path in stacks if path}:
        below = [path.partition(".")[2] for path in stacks if path.partition(".")[0] == name]
        children[name] = shortened(children[name], below)
    return with_children(model, children)


def require_repeats(whole: Sequence[Visit], short: Sequence[Visit], stacks: Mapping[str, int]) -> None:
    """The whole model must visit what the short one would, if that ran its third layer over and over."""
    expected = list(short)
    for path, layers in stacks.items():
        if any((f"{path}.{layer}", None) not in expected for layer in (2, 3)):
            raise NotRepeatingError
        third, last = (expected.index((f"{path}.{layer}", None)) for layer in (2, 3))
        extra = layers - KEPT_LAYERS
        later = [(by, visit) for by in range(1, extra + 1) for visit in expected[third:last]]
        later += [(extra, visit) for visit in expected[last:]]
        expected[last:] = [(renumbered(name, path, by), shapes) for by, (name, shapes) in later]
    if expected != list(whole):
        raise NotRepeatingError


def _look(layer: nn.Module, number: int) -> list[set[Any]]:
    """All that could make a layer run other ops. An attribute may be the same as in others, or the layer's number."""
    look: list[set[Any]] = []
    for path, module in layer.named_modules():
        tensors = (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))
        look.append({(path, type(module), *((name, t.shape, t.dtype, t.requires_grad) for name, t in tensors))})
        for name, value in vars(module).items():
            if isinstance(value, float):  # a rate or a scale often grows with the depth
                look.append({(name, value == 0)})
            elif isinstance(value, SCALARS):
                look.append(
                    {(name, value), (name, "number", value - number)} if type(value) is int else {(name, value)}
                )
    return look


def _alike(first: list[set[Any]], second: list[set[Any]]) -> bool:
    return len(first) == len(second) and all(one & other for one, other in zip(first, second, strict=True))
