"""The folder of `save_checkpoint`. A small manifest names its latest complete save, and replacing it commits one."""

import json
import re
import shutil
import zlib
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from shardwright.core.errors import InputError
from shardwright.core.files import flush, read_json, read_small, validate, write_text
from shardwright.formats.checkpoint import Checkpoint, beside, reading, require_checksum
from shardwright.formats.hub_download import WEIGHT_FILES
from shardwright.formats.safetensors import read_header
from shardwright.formats.torch_distributed import read_torch_distributed

FORMAT = 1
MANIFEST = "checkpoint.json"
PARTS = ("model", "state")
SAVE_FOLDER = re.compile(r"save-[0-9a-f]{16}")
FOLLOWS_KEY = "shardwright.follows"  # in a safetensors file's metadata: the save that lay beside it when it was written


@dataclass(frozen=True)
class Manifest:
    format: int
    folder: str  # holds two distributed checkpoints: `model` under the original names, and `state`
    fingerprint: str
    tied: dict[str, tuple[str, ...]]
    state: Any  # JSON in which each tensor is a key of `state`
    # Of the JSON in `state` and of each part's `.metadata`. The chunks of tensors carry their own.
    checksums: dict[str, int] = field(default_factory=dict)


def commit_save(manifest: Manifest, path: Path) -> None:
    """Makes the save whose parts were written under `path` the latest, and only then deletes the earlier ones."""
    work = path / manifest.folder
    for folder in (*(work / part for part in PARTS), work):
        flush(folder)
    contents = {_metadata(part): read_small(work / _metadata(part)) for part in PARTS}
    contents["state"] = json.dumps(manifest.state).encode()
    checksums = {name: zlib.crc32(data) for name, data in contents.items()}
    write_text(path / MANIFEST, json.dumps(asdict(replace(manifest, checksums=checksums))))
    flush(path)
    for old in uncommitted_saves(path):
        shutil.rmtree(old, ignore_errors=True)


def uncommitted_saves(path: Path) -> list[Path]:
    """The saves that the manifest does not name: earlier ones, and those whose writing never ended."""
    named = (path / MANIFEST).read_bytes() if (path / MANIFEST).is_file() else b""
    return [
        save for save in path.glob("save-*") if SAVE_FOLDER.fullmatch(save.name) and save.name.encode() not in named
    ]


def _metadata(part: str) -> str:
    return f"{part}/.metadata"


def is_training_checkpoint(path: Path) -> bool:
    return (path / MANIFEST).is_file() and any(path.glob("save-*/model"))


def read_manifest(path: Path) -> Manifest:
    if not (path / MANIFEST).is_file():
        raise InputError(f"{path} is not a training checkpoint: it has no {MANIFEST}.")
    document = read_json(path / MANIFEST)
    if isinstance(document, dict) and document.get("format", FORMAT) != FORMAT:
        raise InputError(f"{path}: the checkpoint has format {document['format']!r:.20}. Upgrade Shardwright.")
    manifest = validate(Manifest, document, str(path / MANIFEST))
    if not SAVE_FOLDER.fullmatch(manifest.folder):
        raise InputError(f"{path / MANIFEST}: {manifest.folder!r:.60} is not the name of a save.")
    if "state" in manifest.checksums:
        require_checksum(json.dumps(manifest.state).encode(), manifest.checksums["state"], path / MANIFEST)
    return manifest


def read_part(path: Path, manifest: Manifest, part: str) -> Checkpoint:
    metadata = path / manifest.folder / _metadata(part)
    with reading(metadata, "distributed checkpoint"):
        if _metadata(part) in manifest.checksums:
            require_checksum(read_small(metadata), manifest.checksums[_metadata(part)], metadata)
        return read_torch_distributed(metadata)


def read_trained_model(path: Path) -> Checkpoint:
    """The model's state dict, with tied tensors under each of their names."""
    manifest = read_manifest(path)
    checkpoint = read_part(path, manifest, "model")
    ties = [t._replace(name=alias, tied_to=t.name) for t in checkpoint.tree for alias in manifest.tied.get(t.name, ())]
    pieces = {**checkpoint.pieces, **{tensor.name: checkpoint.pieces[str(tensor.tied_to)] for tensor in ties}}
    return replace(checkpoint, tree=replace(checkpoint.tree, tensors=(*checkpoint.tree, *ties)), pieces=pieces)


def latest_save(path: Path) -> str:
    """The name of the folder's latest training save; empty if it has none that can be read."""
    try:
        return read_manifest(path).folder
    except InputError:
        return ""


def pretrained_files(path: Path) -> list[Path]:
    return [path / name for name in WEIGHT_FILES if not name.startswith("flax") and (path / name).is_file()]


def saved_later(path: Path) -> Path | None:
    """The weights that `save_pretrained` wrote into a training checkpoint's folder after its latest save, if any.

    Ours say which save they follow, since a copy loses the files' times. For others, those times are all there is.
    """
    save, saved_at_ns = latest_save(path), (path / MANIFEST).stat().st_mtime_ns
    for file in pretrained_files(path):
        follows = _follows(file)
        if file.stat().st_mtime_ns > saved_at_ns if follows is None or not save else follows == save:
            return file
    return None


def _follows(file: Path) -> str | None:
    try:
        with reading(file, "checkpoint"):
            if file.suffix == ".json":
                file = beside(file, next(iter(read_json(file)["weight_map"].values())))
            return read_header(file)[0]["__metadata__"][FOLLOWS_KEY]
    except InputError:  # another tool's file, or a damaged one, which is reported if it turns out to be the later
        return None
