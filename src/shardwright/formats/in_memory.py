"""Describes a module, a state dict or a pytree in memory, using only the frameworks that are already loaded."""

import sys
from collections.abc import Iterator, Mapping
from typing import Any

from shardwright.core.dtypes import canonical_dtype
from shardwright.core.errors import InputError
from shardwright.core.files import MAX_NESTING
from shardwright.core.param_tree import ParamTree, Tensor, checked_tree
from shardwright.formats.checkpoint import left_out


def read_object(source: Any) -> ParamTree:
    """A module gives its distinct parameters. In a state dict, names that share memory are marked as tied."""
    if hasattr(source, "named_parameters"):
        source = dict(source.named_parameters())
    tensors, others = [], []
    first: dict[Any, str] = {}
    leaves = list(_leaves(source, ()))
    # Beside real arrays, a list of numbers is a setting, such as an optimizer's parameter indices, and not a shape.
    only_shapes = not any(hasattr(leaf, "shape") for _, leaf in leaves)
    for keys, leaf in leaves:
        from_torch = hasattr(leaf, "data_ptr")
        name = ("." if from_torch else "/").join(keys) or "tensor"
        tensor = describe(name, leaf) if only_shapes or not is_shape(leaf) else None
        if tensor is None:
            others.append(name)
            continue
        if from_torch and type(leaf).__name__ in ("Tensor", "Parameter") and not leaf.is_sparse and leaf.numel():
            place = (id(leaf.untyped_storage()), leaf.storage_offset(), leaf.stride(), tensor.shape, tensor.dtype)
            tensor = tensor._replace(tied_to=first[place]) if first.setdefault(place, name) != name else tensor
        tensors.append(tensor)
    return checked_tree(f"This {type(source).__name__}", tensors, left_out(others))


def is_boxed(node: Any) -> bool:
    """Whether it is a parameter that Flax has wrapped with metadata: `Partitioned` in Linen, `Variable` in NNX."""
    return hasattr(type(node), "unbox") or hasattr(type(node), "get_metadata")


def key_names(path: Any) -> tuple[str, ...]:
    """The names in a JAX key path. A tuple as a key, which Flax's `flatten_dict` makes, is a path itself."""
    keys = (next(getattr(key, name) for name in ("key", "name", "idx") if hasattr(key, name)) for key in path)
    return tuple(str(part) for key in keys for part in (key if isinstance(key, tuple) else [key]))


def describe(name: str, leaf: Any) -> Tensor | None:
    axes = None
    if hasattr(type(leaf), "unbox"):
        axes, leaf = getattr(leaf, "names", None), leaf.value
    elif hasattr(type(leaf), "get_metadata"):
        metadata = leaf.get_metadata()
        axes, leaf = metadata.get("out_sharding") or metadata.get("sharding_names"), leaf.get_value()
    if is_shape(leaf):
        return Tensor(name, tuple(leaf))
    if not hasattr(leaf, "shape"):
        return None
    dtype = str(getattr(leaf, "dtype", "")) or None
    if dtype:
        dtype = "uint64" if dtype.startswith("key<") else canonical_dtype(dtype)  # a JAX key is 8 bytes
    return Tensor(name, tuple(map(int, leaf.shape)), dtype, tuple(axes) if isinstance(axes, tuple | list) else None)


def is_shape(node: Any) -> bool:
    return isinstance(node, tuple | list) and not hasattr(node, "_fields") and all(type(size) is int for size in node)


def _leaves(node: Any, keys: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any]]:
    if len(keys) > MAX_NESTING:
        raise InputError(f"The tree is nested deeper than the limit of {MAX_NESTING} levels.")
    children: Any = None
    if isinstance(node, Mapping):
        children = [(tuple(map(str, key if isinstance(key, tuple) else [key])), child) for key, child in node.items()]
    elif isinstance(node, tuple | list) and not is_shape(node):
        fields = getattr(node, "_fields", range(len(node)))
        children = [((str(key),), child) for key, child in zip(fields, node, strict=True)]
    elif "jax" in sys.modules and not (is_boxed(node) or hasattr(node, "shape") or is_shape(node)):
        flat, _ = sys.modules["jax"].tree_util.tree_flatten_with_path(node, is_leaf=lambda other: other is not node)
        children = [(key_names(path), child) for path, child in flat] if all(path for path, _ in flat) else None
    if children is None:
        yield keys, node
    for more, child in children or ():
        yield from _leaves(child, (*keys, *more))
