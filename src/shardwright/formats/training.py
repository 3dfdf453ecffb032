"""A training checkpoint: a small file names the latest complete save's folder. Replacing it commits a save."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from shardwright.core.errors import InputError
from shardwright.core.files import read_json, validate
from shardwright.formats.checkpoint import Checkpoint, reading
from shardwright.formats.torch_distributed import read_torch_distributed

FORMAT = 1
MANIFEST = "checkpoint.json"
SAVE_FOLDER = re.compile(r"save-[0-9a-f]{16}")


@dataclass(frozen=True)
class Manifest:
    format: int
    folder: str  # holds two distributed checkpoints: `model` under the original names, and `state`
    fingerprint: str
    tied: dict[str, tuple[str, ...]]
    state: Any  # JSON in which each tensor is a key of `state`


def read_manifest(path: Path) -> Manifest:
    if not (path / MANIFEST).is_file():
        raise InputError(f"{path} is not a training checkpoint: it has no {MANIFEST}.")
    document = read_json(path / MANIFEST)
    if isinstance(document, dict) and document.get("format", FORMAT) != FORMAT:
        raise InputError(f"{path}: the checkpoint has format {document['format']!r:.20}. Upgrade Shardwright.")
    manifest = validate(Manifest, document, str(path / MANIFEST))
    if not SAVE_FOLDER.fullmatch(manifest.folder):
        raise InputError(f"{path / MANIFEST}: {manifest.folder!r:.60} is not the name of a save.")
    return manifest


def read_part(path: Path, manifest: Manifest, part: str) -> Checkpoint:
    metadata = path / manifest.folder / part / ".metadata"
    with reading(metadata, "distributed checkpoint"):
        return read_torch_distributed(metadata)


def read_trained_model(path: Path) -> Checkpoint:
    """The model's state dict, with tied tensors under each of their names."""
    manifest = read_manifest(path)
    checkpoint = read_part(path, manifest, "model")
    ties = [t._replace(name=alias, tied_to=t.name) for t in checkpoint.tree for alias in manifest.tied.get(t.name, ())]
    pieces = {**checkpoint.pieces, **{tensor.name: checkpoint.pieces[str(tensor.tied_to)] for tensor in ties}}
    return replace(checkpoint, tree=replace(checkpoint.tree, tensors=(*checkpoint.tree, *ties)), pieces=pieces)
