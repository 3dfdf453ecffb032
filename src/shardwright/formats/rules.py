"""What `--rules` takes: a JSON file, or `file.py:name`, where `name_MATCH` may name the dialect."""

import os
from typing import Any

from shardwright.core.errors import InputError
from shardwright.core.rules import Rules
from shardwright.formats.python import blaming, import_object, names_python


def read_rules(source: Any, match: str | None = None) -> Rules:
    """Also takes anything that `Rules.of` does, or a function that returns it."""
    if not isinstance(source, str | os.PathLike):
        return Rules.of(source() if callable(source) else source, match)
    source = os.fspath(source)
    if not names_python(source):
        return Rules.load(source, match)
    rules, module = import_object(source)
    match = match or getattr(module, f"{source.rpartition(':')[2]}_MATCH", None)
    if callable(rules):
        with blaming(source):
            rules = rules()
    try:
        return Rules.of(rules, match)
    except InputError as error:
        raise InputError(f"{source}: {error}") from None
