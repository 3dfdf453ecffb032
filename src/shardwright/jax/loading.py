"""Fills sharded arrays from a checkpoint. Each process reads only what its own devices hold."""

import os
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, Sharding

from shardwright.core.errors import InputError, suggestion, summary
from shardwright.core.files import PathLike
from shardwright.core.names import abridge
from shardwright.core.tree import ParamTree, Path, Tensor, loose_key, nest
from shardwright.formats.checkpoint import Checkpoint
from shardwright.formats.sources import open_values
from shardwright.jax.specs import named_leaves, shardings


def load(source: PathLike, target: Any, mesh: Mesh | None = None, *, prefix: str = "") -> Any:
    """`load(source, shardings)` returns a tree like `shardings`, whose leaves may also be abstract sharded arrays.

    `load(source, rules, mesh)` returns the whole checkpoint as nested dicts. With `prefix`, only the tensors below that
    name are read, and their names lose it. Dtypes stay as they were stored.
    """
    checkpoint = open_values(os.fspath(source))
    stored = _below(checkpoint.tree, prefix)
    if mesh is not None:
        target = shardings(_abstract(stored), target, mesh)
    leaves, structure = jax.tree.flatten(target)
    tensors = _find([name for name, _ in named_leaves(target)], stored, source)
    places = [_sharding(leaf, tensor) for leaf, tensor in zip(leaves, tensors, strict=True)]
    _warn_of_losses(tensors, stored, source)
    return structure.unflatten(_read(checkpoint, *pair) for pair in zip(tensors, places, strict=True))


def _below(tree: ParamTree, prefix: str) -> dict[str, Tensor]:
    above = tuple(filter(None, prefix.replace(".", "/").split("/")))
    below = (tensor for tensor in tree if tensor.path[: len(above)] == above)
    found: dict[str, Tensor] = {}
    for tensor in below:
        twin = found.setdefault("/".join(tensor.path[len(above) :]), tensor)
        if twin is not tensor:
            raise InputError(f"{twin.name} and {tensor.name} would have the same place in a tree.")
    if not found:
        raise InputError(f"No tensor's name begins with {prefix}.")
    return found


def _abstract(stored: Mapping[str, Tensor]) -> dict[str, Any]:
    return nest((name, jax.ShapeDtypeStruct(t.shape, t.dtype)) for name, t in stored.items() if t.dtype != "string")


def _find(names: Sequence[str], stored: Mapping[str, Tensor], source: PathLike) -> list[Tensor]:
    """By exact name, or else whatever the separators, a leading `params` and the `value` that NNX appends."""
    loosely: dict[Path, list[Tensor]] = defaultdict(list)
    for name, tensor in stored.items():
        loosely[loose_key(name.removesuffix("/value"))].append(tensor)
    candidates = {name: [stored[name]] if name in stored else loosely[loose_key(name)] for name in names}
    missing = [name for name, found in candidates.items() if len(found) != 1]
    if missing:
        raise InputError(f"{source} has no single tensor for {abridge(missing)}.{suggestion(missing[0], stored)}")
    return [candidates[name][0] for name in names]


def _sharding(leaf: Any, tensor: Tensor) -> Sharding:
    sharding = getattr(leaf, "sharding", leaf)
    if not isinstance(sharding, Sharding):
        raise InputError(f"Expected a sharding for {tensor.name}, not a {type(leaf).__name__}. Rules need a mesh too.")
    if tensor.dtype == "string":
        raise InputError(f"{tensor.name} holds strings, which JAX cannot.")
    stored_as = f"{tensor.name} is stored with the shape {list(tensor.shape)}"
    if tuple(getattr(leaf, "shape", tensor.shape)) != tensor.shape:
        raise InputError(f"{stored_as}, not {list(leaf.shape)}.")
    try:
        sharding.shard_shape(tensor.shape)
    except (ValueError, IndexError) as error:
        raise InputError(f"{stored_as}, which does not fit its sharding: {summary(error)}") from None
    return sharding


def _warn_of_losses(tensors: Sequence[Tensor], stored: Mapping[str, Tensor], source: PathLike) -> None:
    wanted = set(tensors)
    if unread := [tensor.name for tensor in stored.values() if tensor not in wanted]:
        warnings.warn(f"{source}: not loaded: {abridge(unread)}.", stacklevel=3)
    if narrowed := [t.name for t in tensors if jax.dtypes.canonicalize_dtype(t.dtype) != jnp.dtype(t.dtype)]:
        warnings.warn(f"{source}: narrowed to 32 bits, as jax_enable_x64 is off: {abridge(narrowed)}.", stacklevel=3)


def _read(checkpoint: Checkpoint, tensor: Tensor, sharding: Sharding) -> jax.Array:
    parts: dict[Any, Any] = {}  # devices that hold the same slice share one read

    def part(window: Any) -> Any:
        key = tuple((dim.start, dim.stop) for dim in window)
        if key not in parts:  # a copy, or an array on the CPU could go on pointing into the file
            parts[key] = checkpoint.read(tensor, window).copy().view(jnp.dtype(tensor.dtype))
        return parts[key]

    return jax.make_array_from_callback(tensor.shape, sharding, part)
