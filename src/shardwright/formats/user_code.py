"""Imports `file.py:name` from the user's own code. This runs the file, as the user has asked us to."""

import importlib.util
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import Any

from shardwright.core.errors import InputError, suggestion, summary


def names_python(source: str) -> bool:
    return source.endswith(".py") or source.rpartition(":")[0].endswith(".py")


def import_object(source: str) -> tuple[Any, ModuleType]:
    """The object, and the module that holds it."""
    file, _, name = source.rpartition(":")
    if source.endswith(".py") or not name:
        raise InputError(f"{source}: say which name in it to use, as in {source.rstrip(':')}:build.")
    path = Path(file).resolve()
    if not path.is_file():
        raise InputError(f"{file}: no such file.")
    spec = importlib.util.spec_from_file_location(f"_user_{path.stem}", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    if str(path.parent) not in sys.path:  # as `python file.py` does, so that it can import its neighbours
        sys.path.insert(0, str(path.parent))
    with blaming(source):
        spec.loader.exec_module(module)
    try:
        return attrgetter(name)(module), module
    except AttributeError:
        raise InputError(f"{file} defines no {name!r}.{suggestion(name, vars(module))}") from None


@contextmanager
def blaming(source: str) -> Iterator[None]:
    """Reports an error in the user's file by its line."""
    file = source.rpartition(":")[0]
    try:
        yield
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f":{frame.lineno}" for frame in frames if Path(frame.filename) == Path(file).resolve()]
        raise InputError(f"{file}{lines[-1] if lines else ''}: {summary(error)}") from error
