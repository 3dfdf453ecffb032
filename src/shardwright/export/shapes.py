"""Writes a `ParamTree` as text that `inspect` reads back."""

from typing import Any, Literal

from shardwright.core.dtypes import DTYPES
from shardwright.core.errors import InputError
from shardwright.core.files import format_json
from shardwright.core.names import natural
from shardwright.core.param_tree import ParamTree, Tensor, nest
from shardwright.core.workload import require_choice

ShapeForm = Literal["nested", "flat", "listing"]


def format_shapes(tree: ParamTree, form: str) -> str:
    require_choice("--to", form, ShapeForm)
    tensors = sorted(tree, key=lambda tensor: natural(tensor.name))
    if form == "listing":
        total = sum(tensor.values for tensor in tensors)
        return "".join(map(_line, tensors)) + f"\n# Total number of params: {total}\n"
    leaves = [(tensor.name, _leaf(tensor)) for tensor in tensors]
    return format_json(nest(leaves) if form == "nested" else dict(leaves)) + "\n"


def _leaf(tensor: Tensor) -> list[Any]:
    """A bare shape, or Flaxformer's form if there are axis names to keep."""
    return [tensor.dtype, *tensor.named_sizes] if tensor.dtype and any(tensor.axes or ()) else tensor.named_sizes


def _line(tensor: Tensor) -> str:
    if not tensor.name.isprintable() or any(character in tensor.name for character in " \"',;|="):
        raise InputError(f"A listing cannot hold the name {tensor.name!r}. Use the flat form.")
    dtype = DTYPES[tensor.dtype or "float32"]
    return f"{tensor.name} ({dtype.tensorflow or dtype.name}) [{','.join(map(str, tensor.shape))}]\n"
