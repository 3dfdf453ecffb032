"""The file behind `--stages`: `{"stages": [{"device": 0, "modules": [...]}, ...]}`. A plan file is one too."""

from dataclasses import dataclass

from shardwright.core.errors import InputError
from shardwright.core.files import PathLike, read_json, validate
from shardwright.core.plan import Piece


@dataclass(frozen=True)
class _StagesFile:
    stages: tuple[Piece, ...]


def read_stages(path: PathLike) -> tuple[Piece, ...]:
    return parse_stages(read_json(path), str(path))


def parse_stages(document: object, where: str) -> tuple[Piece, ...]:
    """Takes the file's content, or just its list of stages."""
    if isinstance(document, list | tuple):
        document = {"stages": document}
    pieces = validate(_StagesFile, document, where).stages
    for index, piece in enumerate(pieces):
        if not piece.modules:
            raise InputError(f"{where}: stage {index} lists no module.")
    return pieces
