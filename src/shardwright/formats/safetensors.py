"""Reads safetensors: a length, a JSON header, and the values back to back."""

from functools import partial
from pathlib import Path
from typing import Any

from shardwright.core.dtypes import canonical_dtype
from shardwright.core.errors import InputError
from shardwright.core.files import MAX_TEXT_BYTES, parse_json
from shardwright.core.param_tree import Tensor, checked_tree
from shardwright.formats.checkpoint import Checked, Checkpoint, Contents, Stored, in_one_piece, mapped, require_length

CHECKSUMS_KEY = "shardwright.crc32"  # in a file's metadata: a JSON object with each tensor's checksum


def read_header(path: Path) -> tuple[Any, int]:
    """The parsed header, and its length in bytes."""
    with path.open("rb") as file:
        header_bytes = int.from_bytes(file.read(8), "little")
        if header_bytes > MAX_TEXT_BYTES:
            raise InputError(f"{path} is not a safetensors file: its header would be past the limit of 128 MiB.")
        require_length(path, 8 + header_bytes, "its header")
        return parse_json(file.read(header_bytes), f"{path}, header"), header_bytes


def read_safetensors(path: Path) -> Checkpoint:
    header, header_bytes = read_header(path)
    metadata = header.pop("__metadata__", None) or {}
    checksums = parse_json(metadata.get(CHECKSUMS_KEY, "{}"), f"{path}, checksums")
    # Our own entries are true of this file alone, so no copy of its tensors inherits them.
    metadata = {key: value for key, value in metadata.items() if not key.startswith("shardwright.")}
    tensors = (Tensor(name, tuple(e["shape"]), canonical_dtype(e["dtype"])) for name, e in header.items())
    tree = checked_tree(str(path), tensors)
    pieces, end = {}, 0
    for tensor in sorted(tree, key=lambda tensor: header[tensor.name]["data_offsets"]):
        if header[tensor.name]["data_offsets"] != [end, end + tensor.size_bytes]:
            raise InputError(f"{path}: the offsets of {tensor.name} do not fit its shape and the tensor before it.")
        offset = 8 + header_bytes + end
        contents: Contents = partial(mapped, path)
        if tensor.name in checksums:
            contents = Checked(contents, offset, tensor.size_bytes, checksums[tensor.name], f"{path}: {tensor.name}")
        pieces[tensor.name] = in_one_piece(tensor, Stored(contents, offset, tensor.shape, tensor.item_bytes))
        end += tensor.size_bytes
    require_length(path, 8 + header_bytes + end, "its last tensor")
    if path.stat().st_size > 8 + header_bytes + end:
        raise InputError(f"{path} is damaged: it goes on past its last tensor.")
    return Checkpoint(tree, pieces, metadata={str(key): str(value) for key, value in metadata.items()})
