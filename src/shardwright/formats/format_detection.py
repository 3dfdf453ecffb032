"""Works out what a path or a Hub id holds, and hands it to its reader, which is imported only then."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from shardwright.core.errors import InputError
from shardwright.core.files import parse_json, read_small
from shardwright.core.names import abridge
from shardwright.core.param_tree import checked_tree
from shardwright.formats import hub_download, leveldb
from shardwright.formats.checkpoint import Checkpoint, beside, reading
from shardwright.formats.inference_exports import refuse_export, refuse_exports_among
from shardwright.formats.model_config import is_config, read_config, refuse_other_configs, refuse_unbuildable
from shardwright.formats.orbax import orbax_items, read_orbax
from shardwright.formats.safetensors import read_safetensors
from shardwright.formats.tensorflow import latest_index, read_bundle
from shardwright.formats.user_code import names_python

# In a folder, the first of these that any file matches decides.
_FILE_PATTERNS = (
    r"\.metadata",
    r"(model|diffusion_pytorch_model)\.safetensors",  # transformers prefers it too, and leaves an older index behind
    r"(model|diffusion_pytorch_model)\.safetensors\.index\.json",
    r".*\.safetensors\.index.*\.json",
    r".*\.safetensors",
    r".*\.index\.json",
    r"pytorch_model.*\.bin|flax_model.*\.msgpack",
    r".*\.(index|msgpack|npz|pt|pth|ckpt|bin)",
)
_UNREADABLE = {
    b"\x89HDF\r\n": "an HDF5 file, which we cannot read",
    b"\x89PNG\r\n": "a PNG image, not a checkpoint",
    b"\x93NUMPY": "one NumPy array without a name. Save it with numpy.savez",
    b"\x1f\x8b\x08": "compressed with gzip. Unpack it first",
}
_SHARD_NUMBER = re.compile(r"-([0-9]{5})-of-([0-9]{5})")


def open_source(source: str) -> Checkpoint | None:
    """Reads headers only. `None` means that the source is a model to build: a config or `file.py:function`."""
    if names_python(source):
        return None
    with reading(source, "path"):
        if path := _on_disk(source):
            return _open_folder(path) if path.is_dir() else _open_file(path)
    try:
        if (tree := hub_download.stored_tensors(source)) is None:
            read_config(source)  # refuses a repository that has no model either
    except InputError:
        if not (cached := hub_download.cached_weights(source)):
            raise
        return _open_file(cached)
    return Checkpoint(tree, no_values=f"{source} has not been downloaded.") if tree else None


def is_on_hub(source: str) -> bool:
    with reading(source, "path"):
        return not (names_python(source) or _on_disk(source))


def open_values(source: str) -> Checkpoint:
    """A checkpoint whose values can be read. One on the Hub is downloaded."""
    checkpoint = _open_file(hub_download.download_weights(source)) if is_on_hub(source) else open_source(source)
    if checkpoint is None:
        refuse_exports_among([file.name for file in Path(source).glob("*")], source)
        raise InputError(f"{source} describes a model, but holds no weights.")
    if checkpoint.no_values:
        raise InputError(checkpoint.no_values)
    return checkpoint


def _on_disk(source: str) -> Path | None:
    """The path, or `None` for a Hub id. A TensorFlow checkpoint goes by its prefix, or by any of its files."""
    prefix = re.sub(r"\.(data-[0-9]+-of-[0-9]+|meta)$", "", source)
    if (prefix != source or not Path(source).exists()) and Path(f"{prefix}.index").is_file():
        return Path(f"{prefix}.index")
    if source and Path(source).exists():
        return Path(source)
    if not hub_download.is_hub_id(source):
        raise InputError(f"{source}: no such file or folder.")
    return None


def _open_folder(folder: Path) -> Checkpoint | None:
    if (folder / "checkpoint.json").is_file():
        from shardwright.formats.checkpoint_manifest import is_training_checkpoint, read_trained_model, saved_later

        if is_training_checkpoint(folder):
            later = saved_later(folder)
            return _open_file(later) if later else read_trained_model(folder)
    if latest := latest_index(folder):
        return _open_file(latest)
    names = sorted(file.name for file in folder.iterdir() if file.is_file())
    if "_METADATA" not in names and (files := _weight_files(folder, names)):
        return _join_shards(folder, files) if _SHARD_NUMBER.search(files[0].name) else _open_file(files[0])
    if orbax_items(folder):
        with reading(folder, "Orbax checkpoint"):
            return read_orbax(folder)
    if any(name.endswith(".distcp") for name in names):
        raise InputError(f"{folder / '.metadata'} is missing, so this distributed checkpoint was never finished.")
    if "config.json" not in names:
        refuse_exports_among(names, folder)
        refuse_other_configs(names, str(folder))
        raise InputError(f"{folder} holds neither a checkpoint that we know nor a config.json.")
    read_config(str(folder))  # refuses a bad one before the wait for torch
    return None


def _weight_files(folder: Path, names: Sequence[str]) -> list[Path]:
    """The folder's one checkpoint file, or every shard that it should have, present or not."""
    matches = ([name for name in names if re.fullmatch(pattern, name, re.IGNORECASE)] for pattern in _FILE_PATTERNS)
    found = next(filter(None, matches), [])
    if len({_SHARD_NUMBER.sub("", name) for name in found}) > 1:
        raise InputError(f"{folder} holds several checkpoints: {abridge(found)}. Name the one that you mean.")
    if found and (shard := _SHARD_NUMBER.search(found[0])):
        found = [_SHARD_NUMBER.sub(f"-{n:05}-of-{shard[2]}", found[0]) for n in range(1, int(shard[2]) + 1)]
    return [folder / name for name in found]


def _open_file(path: Path, in_index: bool = False) -> Checkpoint | None:
    kind, reader = _binary_format(path) if path.is_file() else ("", None)
    with reading(path, kind or "listing"):
        if reader:
            return reader(path)
        if in_index:
            raise InputError(f"{path} is not a checkpoint.")
        return _open_text(path)


def _open_text(path: Path) -> Checkpoint | None:
    from shardwright.formats.shape_listings import read_listing
    from shardwright.formats.shape_trees import tensors_in

    data = read_small(path)
    braced = re.match(rb'[\s\0\x80-\xff]{0,64}\{[\s\0]*"', data) and data.rstrip(b" \t\r\n\0").endswith(b"}")
    # A listing may have noise around it. A config or an index is JSON, and other tools would refuse the noise.
    is_json = (braced and b'": (' not in data) or re.search(rb'"(model_type|_class_name|weight_map)"\s*:', data)
    document = parse_json(data, str(path)) if is_json else None
    refuse_unbuildable(document, str(path))
    if not isinstance(document, dict):
        tree = read_listing(data, str(path))
    elif isinstance(document.get("weight_map"), dict):
        return _open_index(path, document["weight_map"])
    elif is_config(document):
        return None
    else:
        tree = checked_tree(str(path), tensors_in(document, str(path)))
    return Checkpoint(tree, no_values=f"{path} lists shapes, but holds no values.")


def _binary_format(path: Path) -> tuple[str, Callable[[Path], Checkpoint] | None]:
    """The file's kind and its reader: by content, or by name where the content is too damaged to tell."""
    with path.open("rb") as file:
        head = file.read(32)
        file.seek(max(path.stat().st_size - len(leveldb.MAGIC), 0))
        tail = file.read()
    if not head:
        raise InputError(f"{path}: the file is empty.")
    suffix = "" if head.startswith(b"version https://git-lfs") else path.suffix.lower()
    if head.startswith(b"PK\x03\x04"):
        return "zip file", _read_zip
    if head[4:9] == b"\0\0\0\0{":
        return "safetensors file", read_safetensors
    refuse_export(path)
    for magic, kind in _UNREADABLE.items():
        if head.startswith(magic):
            raise InputError(f"{path} is {kind}.")
    if tail == leveldb.MAGIC or suffix == ".index":
        return "TensorFlow index", read_bundle
    if head[0] == 0x80 and path.name == ".metadata":
        from shardwright.formats.torch_distributed import read_torch_distributed

        return "distributed checkpoint", read_torch_distributed
    if head[0] == 0x80 and len(head) > 1:
        from shardwright.formats.torch_save import read_torch_legacy

        return "torch checkpoint", read_torch_legacy
    if 0x80 <= head[0] <= 0x8F or (head[0] in (0xDE, 0xDF) and head[1:2] < b"\x80"):
        from shardwright.formats.flax_msgpack import read_msgpack

        return "Flax checkpoint", read_msgpack
    if suffix in (".safetensors", ".pt", ".pth", ".bin", ".npz", ".msgpack", ".distcp"):
        raise InputError(
            f"{path} is named like a checkpoint, but does not begin like one. It may be truncated or damaged."
        )
    return "", None


def _read_zip(path: Path) -> Checkpoint:
    from zipfile import ZipFile

    from shardwright.formats.torch_save import read_torch_zip

    with ZipFile(path) as archive:
        names = archive.namelist()
    if any(name.partition("/")[2] == "data.pkl" for name in names):
        return read_torch_zip(path)
    from shardwright.formats.npz import read_npz  # only this reader needs NumPy for the shapes

    return read_npz(path)


def _open_index(index: Path, weight_map: dict[str, str]) -> Checkpoint:
    joined = _join_shards(index, [beside(index, name) for name in dict.fromkeys(weight_map.values())])
    absent = [name for name in weight_map if name not in joined.pieces]
    if absent:
        raise InputError(f"{index} puts {abridge(absent)} in {weight_map[absent[0]]}, which does not have it.")
    unlisted = [name for name in joined.pieces if name not in weight_map]
    notes = [f"In the shards, but not in the index: {abridge(unlisted)}."] if unlisted else []
    return replace(joined, tree=replace(joined.tree, notes=(*joined.tree.notes, *notes)))


def _join_shards(where: Path, files: Sequence[Path]) -> Checkpoint:
    missing = [file.name for file in files if not file.is_file()]
    if missing:
        raise InputError(f"{where}: {len(missing)} of the {len(files)} shards are missing: {', '.join(missing[:3])}.")
    shards = [shard for file in files if (shard := _open_file(file, in_index=True))]
    notes = [note for shard in shards for note in shard.tree.notes]
    tree = checked_tree(str(where), (tensor for shard in shards for tensor in shard.tree), notes)
    pieces = {name: parts for shard in shards for name, parts in shard.pieces.items()}
    no_values = next((shard.no_values for shard in shards if shard.no_values), None)
    return Checkpoint(tree, pieces, no_values, shards[0].metadata)
