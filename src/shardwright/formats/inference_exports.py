"""Recognizes models that were exported for inference, as GGUF or ONNX, and says what to give in their place."""

from collections.abc import Collection
from pathlib import Path, PurePath

from shardwright.core.errors import InputError

_FORMATS = {".gguf": "GGUF", ".onnx": "ONNX"}
_ADVICE = (
    "an export for inference that we can neither read nor train. Give the model that it was made from: its Hub id, "
    "its folder or, to plan, only its config.json."
)


def refuse_export(path: Path) -> None:
    """GGUF is known by its first bytes, whatever its name. ONNX has no such mark."""
    kind = _FORMATS.get(path.suffix.lower())
    if path.is_file():  # a pipe can be read only once
        with path.open("rb") as file:
            kind = "GGUF" if file.read(4) == b"GGUF" else kind
    if kind:
        raise InputError(f"{path} is in {kind} format, {_ADVICE}")


def refuse_exports_among(names: Collection[str], source: object) -> None:
    """For a folder or a repository in which nothing else of use was found."""
    for suffix, kind in _FORMATS.items():
        if any(PurePath(name).suffix.lower() == suffix for name in names):
            raise InputError(f"{source} has the model only in {kind} format, {_ADVICE}")
