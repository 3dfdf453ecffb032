"""A `ParamTree` in the terminal, with repeated layers folded."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from shardwright.core.names import fold, natural, size_text
from shardwright.core.param_tree import ParamTree, Quantization, Tensor
from shardwright.report.text import counted, printable


@dataclass
class _Node:
    tensor: Tensor | None = None
    children: dict[str, "_Node"] = field(default_factory=dict)
    values: int = 0
    size_bytes: int = 0
    structure: int = 0  # equal for nodes that look alike all the way down


def render_tree(tree: ParamTree) -> str:
    """The tree as plain text, as it may have thousands of lines. A row's figures cover all that it folds."""
    root = _Node()
    for tensor in tree:
        node = root
        for component in tensor.path:
            node = node.children.setdefault(component, _Node())
        if node.tensor:  # as with `a.b` beside `a/b`
            node = root.children.setdefault(tensor.name, _Node())
        node.tensor = tensor
    _measure(root, {})
    separator = "/" if "/" in tree.tensors[0].name else "."
    rows = [("", "shape", "dtype", "values", "size"), *_rows(root, "", 1, separator)]
    widths = [min(max(map(len, column)), 70) for column in zip(*rows, strict=True)]
    layout = "  ".join(f"{{:{side}{width}}}" for side, width in zip("<<<>>", widths, strict=True))
    lines = [layout.format(*row).rstrip() for row in rows]
    assumed = " as float32" if any(tensor.dtype is None for tensor in tree) else ""
    tied = " Tied tensors count once." if any(tensor.tied_to for tensor in tree) else ""
    values = counted(tree.values, "stored value" if tree.quantization else "value")
    totals = [f"{counted(len(tree), 'tensor')}, {values}, {size_text(tree.size_bytes)}{assumed}.{tied}"]
    return "\n".join([*lines, "", *totals, *([_unpacked(tree.quantization)] if tree.quantization else [])])


def _unpacked(quantization: Quantization) -> str:
    if quantization.parameters is None:
        return "It is quantized, and a stored value may hold several parameters."
    bits = " and ".join(map(str, quantization.bits))
    return f"It is quantized to {bits} bits, and holds {counted(quantization.parameters, 'parameter')}."


def _measure(node: _Node, structures: dict[object, int]) -> None:
    node.children = dict(sorted(node.children.items(), key=lambda item: natural(item[0])))
    if node.tensor and not node.tensor.tied_to:
        node.values, node.size_bytes = node.tensor.values, node.tensor.size_bytes
    for child in node.children.values():
        _measure(child, structures)
        node.values += child.values
        node.size_bytes += child.size_bytes
    key = (node.tensor and node.tensor[1:], tuple((name, child.structure) for name, child in node.children.items()))
    node.structure = structures.setdefault(key, len(structures))


def _folded(node: _Node) -> list[tuple[str, _Node, int]]:
    alike: dict[object, list[str]] = defaultdict(list)
    for name, child in node.children.items():
        alike[re.sub("[0-9]+", "0", name), child.structure].append(name)
    return [(", ".join(fold(names)), node.children[names[0]], len(names)) for names in alike.values()]


def _rows(node: _Node, indent: str, copies: int, separator: str) -> Iterator[tuple[str, str, str, str, str]]:
    for label, child, count in _folded(node):
        while not child.tensor and len(only := _folded(child)) == 1:
            label, child, count = f"{label}{separator}{only[0][0]}", only[0][1], count * only[0][2]
        tensor, count = child.tensor, count * copies
        shape, dtype = "", ""
        if tensor:
            shape, dtype = printable(f"[{', '.join(map(str, tensor.named_sizes))}]"), tensor.dtype or ""
            label += f" = {tensor.tied_to}" if tensor.tied_to else ""
        yield indent + printable(label), shape, dtype, f"{count * child.values:,}", size_text(count * child.size_bytes)
        yield from _rows(child, indent + "  ", count, separator)
