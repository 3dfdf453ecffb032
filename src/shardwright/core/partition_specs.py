"""Partition specs and meshes, from the forms in which users have them."""

import ast
import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from math import prod
from numbers import Integral
from typing import Any, NamedTuple

from shardwright.core.errors import InputError
from shardwright.core.param_tree import MAX_NAME_LENGTH, MAX_RANK

Axes = str | tuple[str, ...] | None
"""The mesh axes that split one dimension."""
Spec = tuple[Axes, ...]
Mesh = Mapping[str, int]

DATA_AXES = ("data", "dp", "batch")


def parse_spec(spec: Any) -> Spec:
    """Takes a `PartitionSpec`, a sequence, either as a string, one axis's name, or `None` for replicated."""
    if isinstance(spec, str):
        return _parse_text(spec)
    if hasattr(type(spec), "get_value") or hasattr(type(spec), "unbox"):  # Flax's box around a parameter's spec
        spec = spec.get_value() if hasattr(type(spec), "get_value") else spec.value
    spec = getattr(spec, "spec", spec)  # a NamedSharding
    if spec is None:
        return ()
    if not (isinstance(spec, list | tuple) or is_partition_spec(spec)) or len(spec) > MAX_RANK:
        raise InputError(f'{spec!r:.60} is not a spec, such as [null, "model"].')
    return tuple(map(parse_axes, spec))


def is_partition_spec(value: Any) -> bool:
    return type(value).__name__ in ("PartitionSpec", "P")


def parse_axes(axes: Any) -> Axes:
    names = tuple(axes) if isinstance(axes, list | tuple) else () if axes is None else (axes,)
    if not all(isinstance(name, str) and name for name in names):
        raise InputError(f"{axes!r:.60} is not a mesh axis, a list of them, or null.")
    return names if len(names) > 1 else names[0] if names else None


@lru_cache(maxsize=256)  # a file of specs repeats a few of them many times
def _parse_text(text: str) -> Spec:
    return parse_spec(_from_text(text.strip()))


def _from_text(text: str) -> Any:
    if re.fullmatch(r"[\w-]+", text):
        return None if text.lower() in ("none", "null", "replicate") else [text]
    try:
        value = ast.literal_eval(re.sub(r"^[\w.]+\((.*?),?\s*\)$", r"[\1]", text[:MAX_NAME_LENGTH]))
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        raise InputError(f"{text!r:.60} is not a spec, such as \"(None, 'model')\".") from None
    return [value] if isinstance(value, str) else value


class Fsdp(NamedTuple):
    """big_vision's strategy: split one dimension of every tensor that is larger than `min_bytes`."""

    axes: Axes
    min_bytes: float


def parse_fsdp(text: str) -> Fsdp:
    """Takes `fsdp(axis="data", min_size_to_shard_mb=4)`. The text is parsed, and never evaluated."""
    try:
        call: Any = ast.parse(text[:MAX_NAME_LENGTH], mode="eval").body
        nodes = dict(zip(("axis", "min_size_to_shard_mb"), call.args, strict=False))
        given = {key: ast.literal_eval(node) for key, node in (nodes | {k.arg: k.value for k in call.keywords}).items()}
        return Fsdp(parse_axes(given["axis"]), float(given.get("min_size_to_shard_mb", 4)) * 2**20)
    except (ValueError, SyntaxError, TypeError, AttributeError, KeyError, OverflowError, MemoryError, RecursionError):
        raise InputError(f"{text!r:.60} is not a strategy that we know, such as \"fsdp(axis='data')\".") from None


def names_in(axes: Axes) -> tuple[str, ...]:
    return () if axes is None else (axes,) if isinstance(axes, str) else axes


def axes_of(spec: Spec) -> list[str]:
    return [name for axes in spec for name in names_in(axes)]


def degree(axes: Axes, mesh: Mesh) -> int:
    """Into how many parts a dimension is split. An axis that the mesh lacks does not split."""
    return prod(mesh.get(name, 1) for name in names_in(axes))


def padded(spec: Spec, rank: int) -> Spec:
    return spec + (None,) * (rank - len(spec))


def shard_shape(shape: tuple[int, ...], spec: Spec, mesh: Mesh) -> tuple[int, ...]:
    """The largest part that any device holds."""
    return tuple(-(-size // degree(axes, mesh)) for size, axes in zip(shape, padded(spec, len(shape)), strict=False))


def parse_mesh(mesh: Any) -> dict[str, int]:
    """Takes `data=2,model=4`, a mapping, or a JAX mesh."""
    if isinstance(mesh, str):
        entries = [re.fullmatch(r"\s*([\w-]+)\s*=\s*([0-9]{1,9})\s*", entry) for entry in mesh.strip(", ").split(",")]
        pairs = [(entry[1], int(entry[2])) if entry else ("", 0) for entry in entries]
    else:
        sizes = getattr(mesh, "shape", mesh)
        pairs = list(sizes.items()) if isinstance(sizes, Mapping) else []
    if not pairs or len(dict(pairs)) < len(pairs) or not all(isinstance(n, Integral) and int(n) > 0 for _, n in pairs):
        raise InputError(f"The mesh {mesh!r:.80} must give each axis once with a positive size, as in data=2,model=4.")
    return {axis: int(size) for axis, size in pairs}


class Roles(NamedTuple):
    """What a mesh's axes are for. The batch is split over the first two kinds."""

    data: tuple[str, ...]
    fsdp: tuple[str, ...]
    model: tuple[str, ...]

    @staticmethod
    def of(mesh: Mesh, data: str | Sequence[str] | None = None, fsdp: str | Sequence[str] | None = None) -> "Roles":
        """By the axes' names, except where told. Any other axis is a model axis."""
        named = [() if axes is None else names_in(parse_axes(axes)) for axes in (data, fsdp)]
        for axis in (*named[0], *named[1]):
            if axis not in mesh or (axis in named[0] and axis in named[1]):
                raise InputError(f"Give {axis!r} one role, and make it one of the mesh's axes: {', '.join(mesh)}.")
        as_data = [a for a in mesh if (a in DATA_AXES and a not in named[1] if data is None else a in named[0])]
        as_fsdp = [a for a in mesh if (a == "fsdp" and a not in as_data if fsdp is None else a in named[1])]
        return Roles(tuple(as_data), tuple(as_fsdp), tuple(a for a in mesh if a not in (*as_data, *as_fsdp)))
