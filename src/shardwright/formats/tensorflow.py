"""A TensorFlow bundle: `PREFIX.index` and `PREFIX.data-00000-of-00001`, read without TensorFlow."""

import re
from functools import partial
from math import prod
from pathlib import Path

from shardwright.core.dtypes import dtype_named
from shardwright.core.errors import InputError
from shardwright.core.files import read_small
from shardwright.core.param_tree import Tensor, checked_tree
from shardwright.formats.checkpoint import Checkpoint, Piece, Stored, mapped, require_length, require_tiling
from shardwright.formats.leveldb import Message, table_entries

# Field numbers of BundleHeaderProto, BundleEntryProto, TensorShapeProto and TensorSliceProto.
_SHARDS, _ENDIANNESS = 1, 2
_DTYPE, _SHAPE, _SHARD, _OFFSET, _SIZE, _SLICES = 1, 2, 3, 4, 5, 7
_DIM, _DIM_SIZE = 2, 1
_EXTENT, _START, _LENGTH = 1, 1, 2
_WHOLE = -1  # the length of a slice that takes all of a dimension


def latest_index(folder: Path) -> Path | None:
    """The checkpoint that the folder's `checkpoint` file calls the latest."""
    state = folder / "checkpoint"
    named = re.search(rb'^model_checkpoint_path: "(.*)"', read_small(state), re.MULTILINE) if state.is_file() else None
    index = named and folder / f"{Path(named[1].decode()).name}.index"
    return index if index and index.is_file() else None


def read_bundle(index: Path) -> Checkpoint:
    entries = {key: Message(value) for key, value in table_entries(read_small(index))}
    header = entries.pop(b"")
    if header.number(_ENDIANNESS):
        raise InputError(f"{index} was saved on a big-endian machine, which we cannot read.")
    ends: dict[Path, tuple[int, str]] = {}

    def piece(tensor: Tensor, entry: Message, start: tuple[int, ...]) -> Piece:
        file = index.with_suffix(f".data-{entry.number(_SHARD):05}-of-{header.number(_SHARDS):05}")
        shape, offset, size_bytes = _shape(entry), entry.number(_OFFSET), entry.number(_SIZE)
        if tensor.dtype != "string" and size_bytes != prod(shape) * tensor.item_bytes:
            raise InputError(f"{index}: the stored size of {tensor.name} does not fit its shape.")
        ends[file] = max(ends.get(file, (0, "")), (offset + size_bytes, tensor.name))
        return Piece(start, shape, Stored(partial(mapped, file), offset, shape, tensor.item_bytes))

    def describe(key: bytes) -> Tensor:
        code = entries[key].number(_DTYPE)
        return Tensor(key.decode(), _shape(entries[key]), dtype_named(code) or f"number {code}")

    # The parts of a partitioned variable have entries of their own, whose keys begin with a zero byte.
    tree = checked_tree(str(index), (describe(key) for key in entries if key[0]))
    pieces = {}
    for tensor in tree:
        entry = entries[tensor.name.encode()]
        parts = []
        for part in entry.messages(_SLICES):
            extents = [(extent.number(_START), extent.number(_LENGTH, _WHOLE)) for extent in part.messages(_EXTENT)]
            parts.append((entries[_slice_key(tensor.name, extents)], tuple(start for start, _ in extents)))
        pieces[tensor.name] = [piece(tensor, *part) for part in parts or [(entry, (0,) * len(tensor.shape))]]
        require_tiling(tensor, pieces[tensor.name], index)
    if not any(file.exists() for file in ends):
        reason = f"{index} is only an index: the values are in {min(ends).name}, which is missing."
        return Checkpoint(tree, no_values=reason)
    for file, (end, name) in ends.items():
        require_length(file, end, name)
    return Checkpoint(tree, pieces, metadata={"format": "tf"})


def _shape(entry: Message) -> tuple[int, ...]:
    return tuple(dim.number(_DIM_SIZE) for shape in entry.messages(_SHAPE) for dim in shape.messages(_DIM))


def _slice_key(name: str, extents: list[tuple[int, int]]) -> bytes:
    """Zero, the name, the rank, and each start and length, in TensorFlow's order-preserving code."""
    rank = bytes([1, len(extents)]) if extents else b"\0"
    numbers = b"".join(_ordered(number) for extent in extents for number in extent)
    return b"\0" + name.encode() + b"\0\1" + rank + numbers


def _ordered(number: int) -> bytes:
    """Encodes a number with as many leading ones as the code has bytes, then a zero, then the number."""
    if number == _WHOLE:
        return b"\x7f"
    length = number.bit_length() // 7 + 1
    return (number | (2**length - 1) << 7 * length).to_bytes(length)
