"""Reads what `flax.serialization` writes. msgpack's own reader would copy every array, so we step over them."""

import struct
from functools import partial
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

from shardwright.core.dtypes import DTYPES
from shardwright.core.errors import InputError
from shardwright.core.files import MAX_NESTING
from shardwright.core.param_tree import MAX_NAME_LENGTH, Tensor, checked_tree, require_shape
from shardwright.formats.checkpoint import (
    Checkpoint,
    RawArray,
    Stored,
    Window,
    in_one_piece,
    left_out,
    mapped,
    raw_dtype,
)

_ARRAY, _NUMPY_SCALAR = 1, 3  # extension types; both hold (shape, dtype, bytes)
# For each first byte: what follows, and how many bytes give its length.
_SIZED = {
    **{0xC4 + i: ("bytes", 2**i) for i in range(3)},
    **{0xC7 + i: ("extension", 2**i) for i in range(3)},
    **{0xCC + i: ("unsigned", 2**i) for i in range(4)},
    **{0xD0 + i: ("signed", 2**i) for i in range(4)},
    **{0xD9 + i: ("string", 2**i) for i in range(3)},
    **{0xDC + i: ("list", 2 * 2**i) for i in range(2)},
    **{0xDE + i: ("map", 2 * 2**i) for i in range(2)},
    **dict.fromkeys((0xC0, 0xC2, 0xC3), ("other", 0)),  # nil, false and true
    0xCA: ("f", 4),
    0xCB: ("d", 8),
}
# A first byte below one of these limits holds its length or its value itself, in the bits of the mask.
_SHORT = (0x80, "unsigned", 0x7F), (0x90, "map", 0xF), (0xA0, "list", 0xF), (0xC0, "string", 0x1F)


class Array(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    offset: int


class _Scanner:
    def __init__(self, file: Any, path: Path) -> None:
        self.file, self.path, self.size = file, path, path.stat().st_size

    def skip(self, count: int) -> range:
        start = self.file.tell()
        if start + count > self.size:
            raise InputError(
                f"{self.path} is truncated: it has {self.size:,} bytes, but a value ends at {start + count:,}."
            )
        return range(start, self.file.seek(start + count))

    def take(self, count: int) -> bytes:
        self.file.seek(self.skip(count).start)
        return self.file.read(count)

    def value(self, depth: int = 0) -> Any:
        """Reads one value. Binary data becomes the range of its offsets, and scalars of no use to us `None`."""
        if depth > MAX_NESTING:
            raise InputError(f"{self.path}: nested deeper than the limit of {MAX_NESTING} levels.")
        kind, length = self._head(self.take(1)[0])
        if kind == "map":
            members = {}
            for _ in range(length):
                key = str(self.value(depth + 1))
                if key in members:
                    raise InputError(f"{self.path}: the name {key!r} appears twice.")
                members[key] = self.value(depth + 1)
            return members
        if kind == "list":
            return [self.value(depth + 1) for _ in range(length)]
        if kind == "extension":
            return self._extension(length, depth)
        if kind == "string" and length <= MAX_NAME_LENGTH:
            return self.take(length).decode()
        return self.skip(length) if kind in ("bytes", "string") else None if kind == "other" else length

    def _head(self, first: int) -> tuple[str, Any]:
        """What follows and its length, or a number."""
        if first in _SIZED:
            kind, width = _SIZED[first]
            data = self.take(width)
            if kind in ("f", "d"):
                return kind, struct.unpack(f">{kind}", data)[0]
            return kind, int.from_bytes(data, signed=kind == "signed")
        if 0xD4 <= first <= 0xD8:
            return "extension", 2 ** (first - 0xD4)
        for limit, kind, mask in _SHORT:
            if first < limit:
                return kind, first & mask
        if first == 0xC1:
            raise InputError(f"{self.path} is not msgpack: see byte {self.file.tell() - 1:,}.")
        return "signed", first - 256

    def _extension(self, length: int, depth: int) -> Array | None:
        code, span = self.take(1)[0], self.skip(length)
        if code not in (_ARRAY, _NUMPY_SCALAR):
            return None
        self.file.seek(span.start)
        shape, dtype, data = self.value(depth + 1)
        where = f"{self.path}, byte {span.start:,}"
        if dtype not in DTYPES:
            raise InputError(f"{where}: we do not know the dtype {dtype!r:.40}.")
        if data.stop != span.stop or len(data) != prod(require_shape(shape, where)) * DTYPES[dtype].size_bytes:
            raise InputError(f"{where}: an array's length does not fit its shape.")
        return Array(tuple(shape), dtype, data.start)


def read_msgpack(path: Path) -> Checkpoint:
    with path.open("rb") as file:
        scanner = _Scanner(file, path)
        root = scanner.value()
        if file.tell() != scanner.size:
            raise InputError(f"{path} is not a Flax checkpoint: more follows its first value, at byte {file.tell():,}.")
    tensors, pieces, others = [], {}, {}

    def stored(array: Array) -> Stored:
        return Stored(partial(mapped, path), array.offset, array.shape, DTYPES[array.dtype].size_bytes)

    def visit(node: Any, name: str) -> None:
        if isinstance(node, Array):
            tensors.append(Tensor(name, node.shape, node.dtype))
            pieces[name] = in_one_piece(tensors[-1], stored(node))
        elif isinstance(node, dict) and "__msgpack_chunked_array__" in node:  # Flax cuts up arrays over 1 GiB
            shape, chunks = ([node[key][str(index)] for index in range(len(node[key]))] for key in ("shape", "chunks"))
            tensors.append(Tensor(name, require_shape(shape, f"{path}: {name}"), chunks[0].dtype))
            if sum(chunk.shape[0] for chunk in chunks) != tensors[-1].values:
                raise InputError(f"{path}: the chunks of {name} do not add up to its shape {shape}.")
            pieces[name] = in_one_piece(tensors[-1], partial(_read_chunks, list(map(stored, chunks)), shape))
        elif isinstance(node, dict | list):
            for key, child in node.items() if isinstance(node, dict) else enumerate(node):
                visit(child, f"{name}/{key}" if name else str(key))
        else:
            others[name] = node

    visit(root, "")
    numbers = {name: value for name, value in others.items() if isinstance(value, int | float)}
    tree = checked_tree(str(path), tensors, left_out(list(others)))
    return Checkpoint(tree, pieces, metadata={"format": "flax"}, numbers=numbers)


def _read_chunks(chunks: list[Stored], shape: list[int], window: Window) -> RawArray:
    """Copies the rows that the window spans out of the flat chunks."""
    import numpy as np

    start, stop = (row * prod(shape[1:]) for row in (window[0].start, window[0].stop))
    rows, at = np.empty(stop - start, raw_dtype(chunks[0].item_bytes)), 0
    for chunk in chunks:
        low, high = max(start, at), min(stop, at + chunk.shape[0])
        if low < high:
            rows[low - start : high - start] = chunk((slice(low - at, high - at),))
        at += chunk.shape[0]
    return rows.reshape(-1, *shape[1:])[:, *window[1:]]
