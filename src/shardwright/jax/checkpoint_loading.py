"""Fills sharded arrays from a checkpoint. Each process reads only what its own devices hold."""

import os
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, Sharding

from shardwright.core.errors import InputError, suggestion, summary
from shardwright.core.files import PathLike
from shardwright.core.names import abridge
from shardwright.core.param_tree import Path, Tensor, loose_key, nest
from shardwright.formats.checkpoint import Checkpoint
from shardwright.formats.format_detection import open_values
from shardwright.jax.named_shardings import named_leaves, shardings


def load(source: PathLike, target: Any, mesh: Mesh | None = None, *, prefix: str = "") -> Any:
    """`load(source, shardings)` returns a tree like `shardings`, whose leaves may also be abstract sharded arrays.

    `load(source, rules, mesh)` returns the whole checkpoint as nested dicts. With `prefix`, only the tensors below that
    name are read, and their names lose it. Dtypes stay as they were stored, unless an abstract array asks for another.
    """
    checkpoint = open_values(os.fspath(source))
    stored = _below(checkpoint.tree.tensors, prefix)
    if not stored:
        raise InputError(f"{source}: no tensor's name begins with {prefix}.")
    if mesh is not None:
        target = shardings(_abstract(stored), target, mesh)
    leaves, structure = jax.tree.flatten(target)
    if not leaves or not all(isinstance(getattr(leaf, "sharding", leaf), Sharding) for leaf in leaves):
        raise InputError("load takes a tree of shardings or of abstract sharded arrays, or else rules and a mesh.")
    numbers = [Tensor(name, (), jnp.result_type(value).name) for name, value in checkpoint.numbers.items()]
    names, boxes = zip(*named_leaves(target), strict=True)
    tensors = _find(names, _below(numbers, prefix) | stored, source)
    wanted = [_wanted(*triple) for triple in zip(leaves, boxes, tensors, strict=True)]
    _warn_of_losses(tensors, leaves, stored, source)
    return jax.tree.unflatten(structure, [_read(checkpoint, *pair) for pair in zip(tensors, wanted, strict=True)])


def _below(tensors: Sequence[Tensor], prefix: str) -> dict[str, Tensor]:
    above = tuple(filter(None, prefix.replace(".", "/").split("/")))
    found: dict[str, Tensor] = {}
    for tensor in (tensor for tensor in tensors if tensor.path[: len(above)] == above):
        first = found.setdefault("/".join(tensor.path[len(above) :]), tensor)
        if first is not tensor:
            raise InputError(f"{first.name} and {tensor.name} would have the same place in a tree.")
    return found


def _abstract(stored: Mapping[str, Tensor]) -> dict[str, Any]:
    return nest((name, jax.ShapeDtypeStruct(t.shape, t.dtype)) for name, t in stored.items() if t.dtype != "string")


def _find(names: Sequence[str], stored: Mapping[str, Tensor], source: PathLike) -> list[Tensor]:
    """The stored tensor for each name. Without an exact match, separators, `params/` and `/value` are ignored."""
    loosely: dict[Path, list[Tensor]] = defaultdict(list)
    for name, tensor in stored.items():
        loosely[loose_key(name.removesuffix("/value"))].append(tensor)
    candidates = {name: [stored[name]] if name in stored else loosely[loose_key(name)] for name in names}
    missing = [name for name, found in candidates.items() if len(found) != 1]
    if missing:
        raise InputError(f"{source} has no single tensor for {abridge(missing)}.{suggestion(missing[0], stored)}")
    return [candidates[name][0] for name in names]


def _wanted(leaf: Any, box: Any, tensor: Tensor) -> jax.ShapeDtypeStruct:
    """The shape, dtype and sharding that the tensor is loaded into."""
    if tensor.dtype == "string":
        raise InputError(f"{tensor.name} holds strings, which JAX cannot.")
    sharding, shape = getattr(leaf, "sharding", leaf), tensor.shape
    dtype = getattr(leaf, "dtype", None) or (
        jax.random.key(0).dtype if type(box).__name__ == "RngKey" else tensor.dtype
    )
    if _is_key(dtype) and tensor.dtype == "uint32":  # a key is stored as its bits, in one more dimension
        shape = shape[:-1]
    elif _kind(dtype) != _kind(tensor.dtype):
        raise InputError(f"{tensor.name} is stored as {tensor.dtype}, which cannot stand for {dtype}.")
    stored_as = f"{tensor.name} is stored with the shape {list(shape)}"
    if tuple(getattr(leaf, "shape", shape)) != shape:
        raise InputError(f"{stored_as}, not {list(leaf.shape)}.")
    try:
        sharding.shard_shape(shape)
    except (ValueError, IndexError) as error:
        raise InputError(f"{stored_as}, which does not fit its sharding: {summary(error)}") from None
    return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)


def _is_key(dtype: Any) -> bool:
    return not isinstance(dtype, str) and jnp.issubdtype(dtype, jax.dtypes.prng_key)


def _kind(dtype: Any) -> list[bool]:
    return [jnp.issubdtype(dtype, kind) for kind in (jnp.floating, jnp.integer, jnp.complexfloating, jnp.bool_)]


def _warn_of_losses(
    tensors: Sequence[Tensor], leaves: Sequence[Any], stored: Mapping[str, Tensor], source: PathLike
) -> None:
    read = set(tensors)
    if unread := [tensor.name for tensor in stored.values() if tensor not in read]:
        warnings.warn(f"{source}: not loaded: {abridge(unread)}.", stacklevel=3)
    as_stored = (tensor for tensor, leaf in zip(tensors, leaves, strict=True) if isinstance(leaf, Sharding))
    if narrowed := [t.name for t in as_stored if jax.dtypes.canonicalize_dtype(t.dtype) != jnp.dtype(t.dtype)]:
        warnings.warn(f"{source}: narrowed to 32 bits, as jax_enable_x64 is off: {abridge(narrowed)}.", stacklevel=3)


def _read(checkpoint: Checkpoint, tensor: Tensor, wanted: Any) -> jax.Array:
    dtype = tensor.dtype if _is_key(wanted.dtype) else wanted.dtype
    parts: dict[Any, Any] = {}  # devices that hold the same slice share one read

    def part(window: Any) -> Any:
        if tensor.name in checkpoint.numbers:
            return np.array(checkpoint.numbers[tensor.name], dtype)
        key = tuple((dim.start, dim.stop) for dim in window)
        if key not in parts:  # a copy, or an array on the CPU could go on pointing into the file
            values = checkpoint.read(tensor, window).view(jnp.dtype(tensor.dtype))
            parts[key] = values.astype(dtype, order="C")
            if values.dtype.kind in "iu" and values.dtype != dtype and not np.array_equal(values, parts[key]):
                raise InputError(f"{tensor.name} is stored as {tensor.dtype}, with values that {dtype} cannot hold.")
        return parts[key]

    array = jax.make_array_from_callback(tensor.shape, wanted.sharding, part)
    if _is_key(wanted.dtype):
        return jax.random.wrap_key_data(array, impl=jax.random.key_impl(jnp.zeros((), wanted.dtype)))
    return array
