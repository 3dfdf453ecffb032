"""Reading JSON within limits, and writing files atomically."""

import json
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from shardwright.core.errors import InputError

MAX_TEXT_BYTES = 128 * 2**20
MAX_NESTING = 64

T = TypeVar("T")
PathLike = str | os.PathLike[str]


def cache_folder(name: str) -> Path:
    """Where measurements of one sort are kept between runs. It may not exist yet."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "shardwright" / name


def read_small(path: PathLike, max_bytes: int = MAX_TEXT_BYTES) -> bytes:
    """The bytes of a file that is meant to be text."""
    try:
        with Path(path).open("rb") as file:
            data = file.read(max_bytes + 1)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from None
    if len(data) > max_bytes:
        raise InputError(f"{path}: larger than the {max_bytes // 2**20} MiB limit for such a text file.")
    if not data.strip():
        raise InputError(f"{path}: the file is empty.")
    return data


def is_yaml(path: PathLike) -> bool:
    return Path(path).suffix.lower() in (".yml", ".yaml")


def read_json(path: PathLike) -> Any:
    return parse_json(read_small(path), str(path))


def parse_json(data: bytes | str, where: str) -> Any:
    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        members: dict[str, Any] = {}
        for key, value in pairs:
            if key in members:
                raise InputError(f"{where}: the name {key!r} appears twice.")
            members[key] = value
        return members

    too_deep = InputError(f"{where}: nested deeper than the limit of {MAX_NESTING} levels.")
    try:
        document = json.loads(data, object_pairs_hook=unique)
    except InputError:
        raise
    except RecursionError:
        raise too_deep from None
    except json.JSONDecodeError as error:
        raise InputError(f"{where}, line {error.lineno}, column {error.colno}: not JSON ({error.msg}).") from None
    except ValueError as error:
        raise InputError(f"{where}: not JSON text ({error}).") from None
    level = [document]
    for _ in range(MAX_NESTING + 1):
        containers = (item.values() if isinstance(item, dict) else item for item in level if type(item) in (dict, list))
        level = [child for container in containers for child in container]
    if level:
        raise too_deep
    return document


def validate(kind: type[T], document: Any, where: str) -> T:
    """Turns parsed JSON into the dataclass `kind`, or says which field is wrong."""
    from pydantic import TypeAdapter, ValidationError  # slow to import, and only files need it

    try:
        return TypeAdapter(kind).validate_python(document)
    except ValidationError as error:
        first = error.errors()[0]
        field = ".".join(map(str, first["loc"])) or "top level"
        problem = first["msg"].removeprefix("Value error, ").rstrip(".")
        raise InputError(f"{where}: {field}: {problem}.") from None


@contextmanager
def writing(path: object) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror or error}.") from error


def flush(path: Path) -> None:
    """Syncs a file's bytes or a folder's names to the disk, so that they outlast a power cut."""
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def require_free(path: PathLike) -> None:
    if os.path.lexists(path):
        raise InputError(f"{path} already exists. To replace it, pass --overwrite (overwrite=True in Python).")


@contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Yields a temporary file that takes the place of `path` once the block has succeeded. A private file stays so."""
    target = Path(path).resolve()
    temporary = target.with_name(f".{target.name[:100]}.{secrets.token_hex(4)}.tmp")
    with writing(path):
        if target.exists() and not target.is_file():
            raise InputError(f"Cannot write {path}: it is not a regular file.")
        try:
            temporary.touch(target.stat().st_mode & 0o777 | 0o600 if target.exists() else 0o666)
            yield temporary
            flush(temporary)
            temporary.replace(target)
        finally:
            temporary.unlink(missing_ok=True)


def write_text(path: PathLike, text: str) -> None:
    with replacing(path) as temporary:
        temporary.write_text(text, encoding="utf-8")


def format_json(value: Any, indent: str = "") -> str:
    """Indented JSON in which whatever is short stays on one line."""
    if not isinstance(value, dict | list | tuple):
        return json.dumps(value)
    if len(value) < 40 and len(flat := json.dumps(value)) + len(indent) <= 100:
        return flat
    inner = indent + "  "
    if isinstance(value, dict):
        brackets, items = "{}", [f"{json.dumps(key)}: {format_json(item, inner)}" for key, item in value.items()]
    else:
        brackets, items = "[]", [format_json(item, inner) for item in value]
    return f"{brackets[0]}\n{inner}" + f",\n{inner}".join(items) + f"\n{indent}{brackets[1]}"
