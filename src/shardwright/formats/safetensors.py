"""safetensors: a length, a JSON header, and the values back to back."""

from functools import partial
from pathlib import Path

from shardwright.core.dtypes import dtype_named
from shardwright.core.errors import InputError
from shardwright.core.files import MAX_TEXT_BYTES, parse_json
from shardwright.core.tree import Tensor, checked_tree
from shardwright.formats.checkpoint import Checkpoint, Stored, in_one_piece, mapped, require_length


def read_safetensors(path: Path) -> Checkpoint:
    with path.open("rb") as file:
        header_bytes = int.from_bytes(file.read(8), "little")
        if header_bytes > MAX_TEXT_BYTES:
            raise InputError(f"{path} is not a safetensors file: its header would be past the limit of 128 MiB.")
        require_length(path, 8 + header_bytes, "its header")
        header = parse_json(file.read(header_bytes), f"{path}, header")
    metadata = header.pop("__metadata__", None) or {}
    tensors = (
        Tensor(name, tuple(e["shape"]), dtype_named(e["dtype"]) or str(e["dtype"])) for name, e in header.items()
    )
    tree = checked_tree(str(path), tensors)
    pieces, end, contents = {}, 0, partial(mapped, path)
    for tensor in sorted(tree, key=lambda tensor: header[tensor.name]["data_offsets"]):
        if header[tensor.name]["data_offsets"] != [end, end + tensor.size_bytes]:
            raise InputError(f"{path}: the offsets of {tensor.name} do not fit its shape and the tensor before it.")
        pieces[tensor.name] = in_one_piece(
            tensor, Stored(contents, 8 + header_bytes + end, tensor.shape, tensor.item_bytes)
        )
        end += tensor.size_bytes
    require_length(path, 8 + header_bytes + end, "its last tensor")
    if path.stat().st_size > 8 + header_bytes + end:
        raise InputError(f"{path} is damaged: it goes on past its last tensor.")
    return Checkpoint(tree, pieces, metadata={str(key): str(value) for key, value in metadata.items()})
