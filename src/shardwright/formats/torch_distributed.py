"""torch.distributed.checkpoint: a pickled `.metadata`, and each chunk as a small `torch.save` inside a larger file."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from shardwright.core.dtypes import dtype_named
from shardwright.core.errors import InputError
from shardwright.core.files import parse_json, read_small
from shardwright.core.tree import Tensor, checked_tree, require_shape
from shardwright.formats.checkpoint import (
    Checkpoint,
    Piece,
    Stored,
    Window,
    beside,
    left_out,
    mapped,
    require_length,
    require_tiling,
)
from shardwright.formats.pickles import read_pickle
from shardwright.formats.torch_files import parse_zip, stored
from shardwright.formats.zips import BufferFile

if TYPE_CHECKING:
    from numpy.typing import NDArray


def read_torch_distributed(path: Path) -> Checkpoint:
    """`path` is the `.metadata` file. torch's own reader would unpickle it."""
    metadata = read_pickle(read_small(path), path)[0].fields()

    def sizes(size: Any) -> tuple[int, ...]:
        return require_shape(size.args[0] if size.args else (), str(path))

    places = {}
    for index, storage in metadata["storage_data"].items:
        index, storage = index.fields(), storage.fields()
        file = beside(path, storage["relative_path"])
        require_length(file, storage["offset"] + storage["length"], f"a part of {index['fqn'] + ''}")
        if index.get("offset") is not None:
            places[index["fqn"], sizes(index["offset"])] = (file, storage)
    tensors, pieces, others = [], {}, []
    for name, entry in metadata["state_dict_metadata"].items:
        if entry.maker.name != "TensorStorageMetadata":
            others.append(name + "")
            continue
        fields = entry.fields()
        dtype = fields["properties"].state[0].name
        tensor = Tensor(name + "", sizes(fields["size"]), dtype_named(dtype) or dtype)
        boxes = [
            (sizes(chunk.fields()["offsets"]), sizes(chunk.fields()["sizes"])) for chunk in fields["chunks"].elements
        ]
        pieces[name] = [
            Piece(start, shape, partial(_read_chunk, *places[name, start], tensor._replace(shape=shape)))
            for start, shape in boxes
            if all(shape)
        ]
        require_tiling(tensor, pieces[name], path)
        tensors.append(tensor)
    return Checkpoint(checked_tree(str(path), tensors, left_out(others)), pieces, metadata={"format": "pt"})


def _read_chunk(path: Path, storage: dict[str, Any], chunk: Tensor, window: Window) -> NDArray:
    if getattr(storage.get("transform_descriptors"), "elements", None):
        raise InputError(f"{path} was written through an extension, such as compression, which we cannot undo.")
    data = memoryview(mapped(path))[storage["offset"] :]
    if data[4:9] == b"\0\0\0\0{":  # the writer was told to use safetensors: one header for all the file's chunks
        start = 8 + int.from_bytes(data[:8], "little")
        entry = parse_json(bytes(data[8:start]), f"{path}, header")[chunk.name]
        found = tuple(entry["shape"]), dtype_named(entry["dtype"])
        values = Stored(lambda: data, start + entry["data_offsets"][0], chunk.shape, chunk.item_bytes)
    else:
        data = data[: storage["length"]]
        ((_, view),), _, storages = parse_zip(partial(BufferFile, data), lambda: data, path)
        found, values = (view.shape, view.dtype), stored(view, storages)
    if found != (chunk.shape, chunk.dtype):
        raise InputError(f"{path}: the chunk at byte {storage['offset']:,} is not what the metadata describes.")
    return values(window)
