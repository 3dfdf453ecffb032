"""Reads Orbax without JAX: `_METADATA` lists the tree, and each array is a Zarr array that TensorStore reads."""

from functools import partial
from pathlib import Path
from typing import Any

from shardwright.core.errors import InputError, MissingExtraError, summary
from shardwright.core.files import read_json
from shardwright.core.param_tree import Tensor, checked_tree
from shardwright.formats.checkpoint import Checkpoint, RawArray, Window, beside, in_one_piece, left_out, raw_dtype

_EMPTY = ("None", "Dict", "List", "Tuple", "NamedTuple")


def orbax_items(folder: Path) -> list[Path]:
    """The saved trees in an item's folder, a step's folder or, for its latest step, a manager's folder."""
    if (folder / "_METADATA").is_file():
        return [folder]
    suffixes = {step: step.name.rpartition("_")[2] for step in folder.iterdir()}
    steps = {int(suffix): step for step, suffix in suffixes.items() if suffix.isdecimal() and step.is_dir()}
    if steps:
        return orbax_items(steps[max(steps)])
    return sorted(file.parent for file in folder.glob("*/_METADATA"))


def read_orbax(folder: Path) -> Checkpoint:
    try:
        import tensorstore
    except ImportError:
        raise MissingExtraError("tensorstore", "jax") from None
    items, context = orbax_items(folder), tensorstore.Context()
    opening, others = [], []
    for item in items:
        metadata = read_json(item / "_METADATA")
        for entry in metadata["tree_metadata"].values():
            keys, value = [str(key["key"]) for key in entry["key_metadata"]], entry["value_metadata"]
            name = "/".join([item.name, *keys] if len(items) > 1 else keys)
            if value["value_type"] == "string":
                others.append(name)
            elif value["value_type"] not in _EMPTY:
                spec = _store_spec(item, ".".join(keys), metadata)
                opening.append((name, item, tensorstore.open(spec, read=True, open=True, context=context)))
    tensors, pieces = [], {}
    for name, item, future in opening:
        try:
            store = future.result()
        except ValueError as error:
            raise InputError(f"{item}: the array {name} is missing or damaged. {summary(error)[:200]}") from None
        tensors.append(Tensor(name, tuple(store.shape), store.dtype.name))
        pieces[name] = in_one_piece(tensors[-1], partial(_read, store))
    notes = [f"Read {', '.join(str(item.relative_to(folder)) for item in items)}."] if items != [folder] else []
    return Checkpoint(checked_tree(str(folder), tensors, notes + left_out(others)), pieces, metadata={"format": "flax"})


def _store_spec(item: Path, key: str, metadata: dict[str, Any]) -> dict[str, Any]:
    files = {"driver": "file", "path": f"{item.resolve()}/"}
    beside(item / "_METADATA", key)  # refuses a key that leads out of the folder
    if metadata.get("use_ocdbt", (item / "manifest.ocdbt").exists()):
        kvstore = {"driver": "ocdbt", "base": files, "path": f"{key}/"}
    else:
        kvstore = files | {"path": f"{files['path']}{key}/"}
    # Where every chunk was written, a missing one is damage, and must not be read as zeros.
    sparse = not metadata.get("store_array_data_equal_to_fill_value")
    driver = "zarr3" if metadata.get("use_zarr3") else "zarr"
    return {"driver": driver, "kvstore": kvstore, "fill_missing_data_reads": sparse}


def _read(store: Any, window: Window) -> RawArray:
    values = store[window].read().result()
    return values.view(raw_dtype(values.itemsize))
