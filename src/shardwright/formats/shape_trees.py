"""Reads trees of shapes: JSON, nested or flat, or a dict or list as Python prints it."""

import ast
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from shardwright.core.dtypes import canonical_dtype, dtype_named
from shardwright.core.errors import InputError
from shardwright.core.param_tree import Tensor, require_shape

# No size has a leading zero, so that `(1,024, 768)` is not taken for three.
SHAPE = r"(?:torch\.Size\(|TensorShape\()?[\[(]\s*((?:(?!0[0-9])[0-9]{1,19}\s*(?:[,x]\s*|(?=[\])])))*)[\])]\)?"


def sizes_in(text: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall("[0-9]+", text)))


def tensors_in(node: Any, where: str, name: str = "") -> Iterator[Tensor]:
    if isinstance(node, dict) and not name and isinstance(node.get("tensors"), list):  # our own --json
        node = node["tensors"]
    leaf = _leaf(node, name, where) if name else None
    if leaf:
        yield leaf
        return
    if isinstance(node, dict):
        members = [member for member in node.items() if member[0] != "__metadata__"]  # in a safetensors header
    elif isinstance(node, list) and all(isinstance(item, dict) and isinstance(item.get("name"), str) for item in node):
        members = [(item["name"], item) for item in node]
    elif isinstance(node, list) and all(isinstance(i, list) and len(i) == 2 and isinstance(i[0], str) for i in node):
        members = node  # tf.train.list_variables, or a state dict's items
    elif isinstance(node, list) and all(isinstance(item, dict | list) for item in node):
        members = list(enumerate(node))
    else:
        raise InputError(f"{where}: {name or 'the content'} is {node!r:.60}, which is not a shape such as [768, 3072].")
    for key, child in members:
        yield from tensors_in(child, where, f"{name}/{key}" if name else str(key))


def _leaf(node: Any, name: str, where: str) -> Tensor | None:
    if isinstance(node, list) and set(map(type, node)) <= {int}:
        return Tensor(name, tuple(node))
    if isinstance(node, dict) and isinstance(node.get("shape"), list) and not _is_module(node):
        return _record(node, name, f"{where}: {name}")
    if isinstance(node, str) and (text := re.fullmatch(rf"(?:{SHAPE}|([\w.]+)\s*{SHAPE})", node.strip())):
        return Tensor(name, sizes_in(text[1] or text[3] or ""), text[2] and canonical_dtype(text[2]))
    if isinstance(node, list) and not any(isinstance(item, dict | list) for item in node):
        return _dimensions(node, name, f"{where}: {name}")
    return None


def _record(fields: dict[str, Any], name: str, where: str) -> Tensor:
    """`{"shape": [512], "dtype": "float32", "axes": ["embed"]}`. MaxText calls the axes `partition_spec`."""
    shape, axes = require_shape(fields["shape"], where), fields.get("axes", fields.get("partition_spec"))
    named = isinstance(axes, list) and len(axes) <= len(shape) and all(isinstance(axis, str | None) for axis in axes)
    if axes is not None and not named:
        raise InputError(f"{where}: expected a logical name or null for each dimension, not {axes!r:.60}.")
    tied_to = str(fields["tied_to"]) if fields.get("tied_to") else None
    dtype = canonical_dtype(fields["dtype"]) if fields.get("dtype") else None
    return Tensor(name, shape, dtype, None if axes is None else tuple(axes), tied_to)


def _dimensions(items: list[Any], name: str, where: str) -> Tensor:
    """`[13, 512]`, or Flaxformer's `["float32", "embed=13", "mlp=512"]`."""
    dtype = dtype_named(items[0]) if items and isinstance(items[0], str) and not items[0].isdigit() else None
    dims = [re.fullmatch(r"(?:(.+)=)?([0-9]{1,19})", str(dim)) for dim in (items[1:] if dtype else items)]
    if not all(dims):
        raise InputError(f"{where}: {items!r:.60} is not a shape such as [768, 3072].")
    axes = tuple(dim[1] for dim in dims if dim)
    return Tensor(name, tuple(int(dim[2]) for dim in dims if dim), dtype, axes if any(axes) else None)


def _is_module(node: dict[str, Any]) -> bool:
    """Whether a dict with the key `shape` is a module that has a parameter of that name."""
    fields = {"name", "dtype", "axes", "partition_spec", "tied_to", "stride", "strides", "data_offsets"}
    has_members = all(isinstance(value, dict | list | str) for value in node.values())
    return len(node) > 1 and not node.keys() & fields and has_members


def _shape_of_values(node: ast.expr) -> list[int] | None:
    """The shape of printed values; `None` if some were left out, or the rows differ."""
    if not isinstance(node, ast.List):
        return None if isinstance(node, ast.Constant) and node.value is ... else []
    first, *others = list(map(_shape_of_values, node.elts)) or [[]]
    return None if first is None or any(other != first for other in others) else [len(node.elts), *first]


def parse_printed(text: str, where: str, first_line: int) -> Any:
    """The data in Python's `repr` of a tree. The text is parsed, and never evaluated."""

    def refusal(line: int, problem: str) -> InputError:
        return InputError(f"{where}, line {first_line + line - 1}: {problem}")

    try:
        return _data(ast.parse(re.sub(r"(?<=[0-9l])\[\]", "[()]", text), mode="eval").body, refusal)
    except SyntaxError as error:
        raise refusal(error.lineno or 1, f"neither JSON nor Python ({error.msg}).") from None


def _data(node: ast.expr, refusal: Callable[[int, str], InputError]) -> Any:
    data = partial(_data, refusal=refusal)
    match node:
        case ast.Constant(value=value):
            return value
        case ast.Name(id=word) | ast.Attribute(attr=word):
            return word
        case ast.Tuple(elts=items) | ast.List(elts=items):
            return list(map(data, items))
        case ast.Dict(keys=keys, values=values) if all(keys):
            paths = [data(key) for key in keys if key]
            names = ["/".join(map(str, path)) if isinstance(path, list) else str(path) for path in paths]
            if len(set(names)) < len(names):
                twice = next(name for index, name in enumerate(names) if name in names[:index])
                raise refusal(node.lineno, f"the name {twice!r} appears twice.")
            return dict(zip(names, map(data, values), strict=True))
        case ast.Subscript(value=dtype, slice=sizes):  # float32[2,3]
            return {"shape": data(sizes) if isinstance(sizes, ast.Tuple) else [data(sizes)], "dtype": data(dtype)}
        case ast.Call(func=function, args=args, keywords=keywords):
            named = {keyword.arg: keyword.value for keyword in keywords}
            dtype_name = data(named["dtype"]) if "dtype" in named else None
            if shape := named.get("shape") or named.get("size"):
                return {"shape": data(shape), "dtype": dtype_name}
            if len(args) == 1 and data(function) in ("tensor", "array", "Array", "DeviceArray"):
                if (counted := _shape_of_values(args[0])) is not None:
                    return {"shape": counted, "dtype": dtype_name}
            elif len(args) == 1 or "value" in named:
                return data(args[0] if args else named["value"])
    advice = "Print each tensor's name and .shape."
    raise refusal(node.lineno, f"this does not show a shape; values with ... among them do not. {advice}")
