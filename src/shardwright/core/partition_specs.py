"""Partition specs, the notation in which users write shardings: parsing them and meshes, and their placements."""

import ast
import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from numbers import Integral
from typing import Any, NamedTuple

from shardwright.core.errors import InputError
from shardwright.core.mesh import Mesh
from shardwright.core.param_tree import MAX_NAME_LENGTH, MAX_RANK
from shardwright.core.placement import REPLICATE, Placement, Shard

Axes = str | tuple[str, ...] | None
"""The mesh axes that split one dimension."""
Spec = tuple[Axes, ...]
AxisNames = str | Sequence[str] | None

DATA_AXES = ("data", "dp", "batch")
EXPERT_AXES = ("expert", "experts", "ep")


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
    if re.fullmatch(r"[\w-]+", text := text.strip()):
        return () if text.lower() in ("none", "null", "replicate") else (text,)
    try:
        value = ast.literal_eval(re.sub(r"^[\w.]+\((.*?),?\s*\)$", r"[\1]", text[:MAX_NAME_LENGTH]))
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        raise InputError(f"{text!r:.60} is not a spec, such as \"(None, 'model')\".") from None
    return parse_spec([value] if isinstance(value, str) else value)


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


def padded(spec: Spec, rank: int) -> Spec:
    return spec + (None,) * (rank - len(spec))


def placements_of(spec: Spec, shape: Sequence[int], mesh: Mesh) -> dict[str, Placement]:
    """A tensor's placement along each axis of the mesh. Of the axes that shard one dimension, the major comes first.

    What `check` reports as an error is ignored: an unknown axis, an axis's second use, and entries beyond the shape.
    """
    shards: dict[str, Placement] = {}
    for dim, (size, axes) in enumerate(zip(shape, spec, strict=False)):
        shards |= {axis: Shard(dim, (max(size, 1),)) for axis in names_in(axes) if axis in mesh and axis not in shards}
    return shards | {axis: REPLICATE for axis in mesh if axis not in shards}


def shard_shape(shape: tuple[int, ...], spec: Spec, mesh: Mesh) -> tuple[int, ...]:
    """The shape of the largest shard that any device holds."""
    local = list(shape)
    for axis, placement in placements_of(spec, shape, mesh).items():
        if isinstance(placement, Shard):
            local[placement.dim] = -(-local[placement.dim] // mesh[axis])
    return tuple(local)


def shard_largest_dim(shape: Sequence[int], axes: Axes, mesh: Mesh) -> Spec:
    """A spec that shards the largest dimension that the axes divide, and of equal ones the last. `()` if none does."""
    candidates = [(size, dim) for dim, size in enumerate(shape) if size % mesh.degree(*names_in(axes)) == 0]
    return padded((None,) * max(candidates)[1] + (axes,), len(shape)) if candidates else ()


def parse_mesh(mesh: Any) -> Mesh:
    """Takes `data=2,model=4`, a mapping, or a JAX mesh."""
    if isinstance(mesh, str):
        entries = [re.fullmatch(r"\s*([\w-]+)\s*=\s*([0-9]{1,9})\s*", entry) for entry in mesh.strip(", ").split(",")]
        pairs = [(entry[1], int(entry[2])) if entry else ("", 0) for entry in entries]
    else:
        sizes = getattr(mesh, "shape", mesh)
        pairs = list(sizes.items()) if isinstance(sizes, Mapping) else []
    if not pairs or len(dict(pairs)) < len(pairs) or not all(isinstance(n, Integral) and int(n) > 0 for _, n in pairs):
        raise InputError(f"The mesh {mesh!r:.80} must give each axis once with a positive size, as in data=2,model=4.")
    return Mesh({axis: int(size) for axis, size in pairs})


class Roles(NamedTuple):
    """The kind of parallelism that each axis of a mesh is for: data, FSDP or tensor (model)."""

    data: tuple[str, ...]
    fsdp: tuple[str, ...]
    model: tuple[str, ...]

    @property
    def batch(self) -> tuple[str, ...]:
        """The axes that shard the batch."""
        return self.data + self.fsdp

    @staticmethod
    def of(mesh: Mesh, data: AxisNames = None, fsdp: AxisNames = None) -> "Roles":
        """Roles follow the axes' names, unless `data` or `fsdp` gives them. Any other axis is a model axis."""
        named = [names_in(parse_axes(axes)) for axes in (data, fsdp)]
        for axis in (*named[0], *named[1]):
            if axis not in mesh or (axis in named[0] and axis in named[1]):
                raise InputError(f"Give {axis!r} one role, and make it one of the mesh's axes: {', '.join(mesh)}.")
        as_data = [a for a in mesh if (a in DATA_AXES and a not in named[1] if data is None else a in named[0])]
        as_fsdp = [a for a in mesh if (a == "fsdp" and a not in as_data if fsdp is None else a in named[1])]
        return Roles(tuple(as_data), tuple(as_fsdp), tuple(a for a in mesh if a not in (*as_data, *as_fsdp)))
