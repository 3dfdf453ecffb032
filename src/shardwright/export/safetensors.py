"""Writes a checkpoint as one safetensors file, a tensor at a time. The library's writer wants them all in memory."""

import json
from collections.abc import Callable
from typing import IO

import numpy as np
from numpy.typing import NDArray

from shardwright.core.dtypes import DTYPES
from shardwright.core.errors import InputError
from shardwright.core.files import PathLike, replacing, require_free
from shardwright.core.names import abridge
from shardwright.core.param_tree import ParamTree
from shardwright.formats.checkpoint import Checkpoint

_BLOCK_BYTES = 2**24


def write_safetensors(
    checkpoint: Checkpoint, path: PathLike, overwrite: bool, progress: Callable[[str], None]
) -> ParamTree:
    """Returns what was written. Tied tensors are written under each of their names."""
    if not overwrite:
        require_free(path)
    strings = [tensor.name for tensor in checkpoint.tree if tensor.dtype == "string"]
    tensors = [tensor._replace(tied_to=None) for tensor in checkpoint.tree if tensor.dtype != "string"]
    tensors.sort(key=lambda tensor: -tensor.item_bytes)  # the widest first, so that every tensor is aligned
    header: dict[str, object] = {"__metadata__": dict(checkpoint.metadata)} if checkpoint.metadata else {}
    end = 0
    for tensor in tensors:
        dtype = DTYPES[str(tensor.dtype)].safetensors
        if dtype is None or tensor.name == "__metadata__":
            raise InputError(f"safetensors cannot hold {tensor.name}, a {tensor.dtype} tensor.")
        header[tensor.name] = {"dtype": dtype, "shape": tensor.shape, "data_offsets": [end, end + tensor.size_bytes]}
        end += tensor.size_bytes
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with replacing(path) as temporary, temporary.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for number, tensor in enumerate(tensors, 1):
            progress(f"Writing tensor {number:,} of {len(tensors):,}")
            _write(checkpoint.read(tensor), file)
        if not overwrite:
            require_free(path)  # again, since writing may have taken long
    notes = [f"Left out, as safetensors cannot hold strings: {abridge(strings)}."] if strings else []
    return ParamTree(tuple(tensors), (*checkpoint.tree.notes, *notes))


def _write(values: NDArray, file: IO[bytes]) -> None:
    """Writes values in row-major order, without a second copy of a tensor that is stored in another order."""
    if values.flags.c_contiguous or values.nbytes <= _BLOCK_BYTES:
        file.write(np.ascontiguousarray(values).reshape(-1).view(np.uint8).data)
    else:
        for half in np.array_split(values if len(values) > 1 else values[0], 2):
            _write(half, file)
