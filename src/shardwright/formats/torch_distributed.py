"""Reads torch.distributed.checkpoint: a pickled `.metadata`, and each chunk as a `torch.save` in a larger file."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from shardwright.core.dtypes import canonical_dtype, dtype_named
from shardwright.core.errors import InputError
from shardwright.core.files import parse_json, read_small
from shardwright.core.param_tree import Tensor, checked_tree, require_shape
from shardwright.formats.checkpoint import (
    Checkpoint,
    Piece,
    RawArray,
    Stored,
    Window,
    beside,
    left_out,
    mapped,
    reading,
    require_length,
    require_tiling,
)
from shardwright.formats.pickle_parser import read_pickle
from shardwright.formats.torch_save import parse_zip, stored
from shardwright.formats.zip_members import BufferFile


def read_torch_distributed(path: Path) -> Checkpoint:
    """Reads the `.metadata` file at `path`, which torch's own reader would unpickle."""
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
    tensors, others = [], []
    pieces: dict[str, list[Piece]] = {}
    for name, entry in metadata["state_dict_metadata"].items:
        if entry.maker.name != "TensorStorageMetadata":
            others.append(name + "")
            continue
        fields = entry.fields()
        tensor = Tensor(name + "", sizes(fields["size"]), canonical_dtype(fields["properties"].state[0].name))
        pieces[name] = []
        for chunk in fields["chunks"].elements:
            start, shape = sizes(chunk.fields()["offsets"]), sizes(chunk.fields()["sizes"])
            if all(shape):
                pieces[name].append(Piece(start, shape, _Chunk(*places[name, start], tensor._replace(shape=shape))))
        require_tiling(tensor, pieces[name], path)
        tensors.append(tensor)
    return Checkpoint(checked_tree(str(path), tensors, left_out(others)), pieces, metadata={"format": "pt"})


@dataclass
class _Chunk:
    """One stored chunk. Calling it reads a window; the first call parses its header and checks its values."""

    path: Path
    storage: dict[str, Any]
    tensor: Tensor

    def __call__(self, window: Window) -> RawArray:
        return self._values(window)

    def _onwards(self) -> memoryview:
        return memoryview(mapped(self.path))[self.storage["offset"] :]

    def _record(self) -> memoryview:
        return self._onwards()[: self.storage["length"]]

    @cached_property
    def _values(self) -> Stored:
        path, tensor, data = self.path, self.tensor, self._onwards()
        where = f"{path}, the part of {tensor.name} at byte {self.storage['offset']:,}"
        if getattr(self.storage.get("transform_descriptors"), "elements", None):
            raise InputError(f"{path} was written through an extension, such as compression, which we cannot undo.")
        with reading(where, "chunk"):
            if data[4:9] == b"\0\0\0\0{":  # the writer was told to use safetensors: one header for all the chunks
                start = 8 + int.from_bytes(data[:8], "little")
                entry = parse_json(bytes(data[8:start]), f"{path}, header")[tensor.name]
                found = tuple(entry["shape"]), dtype_named(entry["dtype"])
                values = Stored(self._onwards, start + entry["data_offsets"][0], tensor.shape, tensor.item_bytes)
            else:
                ((_, view),), _, storages = parse_zip(lambda: BufferFile(self._record()), self._record, where)
                found, values = (view.shape, view.dtype), stored(view, storages)
        if found != (tensor.shape, tensor.dtype):
            raise InputError(f"{where} is not what the metadata describes.")
        return values
