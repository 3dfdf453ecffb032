"""The names, shapes and dtypes of a model's or a checkpoint's tensors."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

from shardwright.core.dtypes import DTYPES
from shardwright.core.errors import InputError

MAX_RANK = 32
MAX_NAME_LENGTH = 1024
MAX_PATH_LENGTH = 64

Path = tuple[str, ...]


class Tensor(NamedTuple):
    name: str  # as its source spells it; the keys of a nested source are joined by "/", or by "." for torch
    shape: tuple[int, ...]
    dtype: str | None = None
    axes: tuple[str | None, ...] | None = None  # logical names for its dimensions
    tied_to: str | None = None  # an earlier name for the same values

    @property
    def path(self) -> Path:
        return path_of(self.name)

    @property
    def named_sizes(self) -> list[int | str]:
        """The shape, with `embed=512` for a dimension that has a logical name."""
        axes = (*(self.axes or ()), *[None] * len(self.shape))
        return [f"{axis}={size}" if axis else size for axis, size in zip(axes, self.shape, strict=False)]

    @property
    def values(self) -> int:
        return prod(self.shape)

    @property
    def item_bytes(self) -> int:
        """The size of one value; float32's where the source has no dtype."""
        return DTYPES[self.dtype or "float32"].size_bytes

    @property
    def size_bytes(self) -> int:
        return self.values * self.item_bytes


class Quantization(NamedTuple):
    tensors: tuple[str, ...]  # the quantized weights
    bits: tuple[int, ...]  # that a parameter takes in them, as far as is known
    parameters: int | None  # of the whole model, unpacked and without scales; None if some weight's bits are unknown


@dataclass(frozen=True)
class ParamTree:
    tensors: tuple[Tensor, ...]
    notes: tuple[str, ...] = ()  # what the reader left out, assumed or found amiss
    quantization: Quantization | None = None

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self.tensors)

    def __len__(self) -> int:
        return len(self.tensors)

    @property
    def values(self) -> int:
        """The number of stored values, in which a word of packed weights is one. Tied tensors count once."""
        return sum(tensor.values for tensor in self.tensors if not tensor.tied_to)

    @property
    def size_bytes(self) -> int:
        return sum(tensor.size_bytes for tensor in self.tensors if not tensor.tied_to)

    def to_dict(self) -> dict[str, Any]:
        def fields(tensor: Tensor) -> dict[str, Any]:
            return {key: value for key, value in tensor._asdict().items() if value is not None or key == "dtype"}

        return {
            "tensors": list(map(fields, self)),
            "values": self.values,
            "bytes": self.size_bytes,
            "notes": self.notes,
        } | ({"quantization": self.quantization._asdict()} if self.quantization else {})


def checked_tree(where: str, tensors: Iterable[Tensor], notes: Iterable[str] = ()) -> ParamTree:
    """Builds a tree, refusing bad names, shapes, dtypes and ties. Every reader ends with this."""
    seen: dict[str, Tensor] = {}
    for tensor in tensors:
        name = tensor.name
        if not 0 < len(name) <= MAX_NAME_LENGTH or name.count("/") + name.count(".") >= MAX_PATH_LENGTH:
            raise InputError(
                f"{where}: the name {name[:60]!r} is empty, or past the limit of {MAX_NAME_LENGTH} characters "
                f"or {MAX_PATH_LENGTH} levels."
            )
        if name in seen:
            raise InputError(f"{where}: the name {name!r} appears twice.")
        require_shape(tensor.shape, f"{where}: {name}")
        if tensor.dtype is not None and tensor.dtype not in DTYPES:
            raise InputError(f"{where}: {name} has the dtype {tensor.dtype}, which we do not know.")
        seen[name] = tensor
    for tensor in seen.values():
        if tensor.tied_to and (tensor.tied_to not in seen or seen[tensor.tied_to].tied_to):
            raise InputError(f"{where}: {tensor.name} is tied to {tensor.tied_to}, which has no values of its own.")
    if not seen:
        raise InputError(f"{where}: it holds no tensors.")
    return ParamTree(tuple(seen.values()), tuple(notes))


def require_shape(shape: Any, where: str) -> tuple[int, ...]:
    sizes = isinstance(shape, tuple | list) and len(shape) <= MAX_RANK and set(map(type, shape)) <= {int}
    if not sizes or (shape and (min(shape) < 0 or max(prod(shape), *shape) >= 2**63)):
        raise InputError(f"{where}: the shape is not a list of up to {MAX_RANK} sizes.")
    return tuple(shape)


def path_of(name: str) -> Path:
    """`a/b`, `a.b` and JAX's `['a']['b']` are all the path `a`, `b`. Dots divide only a name without slashes."""
    if "[" in name:
        name = re.sub(r"""/?\[['"]?([^\[\]'"]*)['"]?\]\.?""", r"/\1/", name).replace("/.", "/").lstrip(".")
    parts = name.split("/" if "/" in name else ".")
    return tuple(filter(None, parts) if "" in parts else parts) or (name,)


def loose_key(name: str) -> Path:
    """A key that is the same for one parameter however it is spelled, with or without Flax's wrappers."""
    parts = path_of(("/".join(path_of(name)) if "[" in name else name).replace(".", "/"))
    while parts[0] == "params" and len(parts) > 1:
        parts = parts[1:]
    return parts


def nest(leaves: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """Named values as nested dicts. A value must not be a dict itself."""
    root: dict[str, Any] = {}
    for name, value in leaves:
        *branches, last = path_of(name)
        node: Any = root
        for branch in branches:
            node = node.setdefault(branch, {}) if isinstance(node, dict) else None
        if not isinstance(node, dict) or last in node:
            raise InputError(f"{name} cannot be nested, because one tensor's name begins another's. Use the flat form.")
        node[last] = value
    return root
