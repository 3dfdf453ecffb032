"""Reads sharding rules from JSON, YAML or `file.py:name`, with the dialect in `name_MATCH`, if there is one."""

import os
from dataclasses import replace
from typing import Any

from shardwright.core.errors import InputError
from shardwright.core.sharding_rules import Rules
from shardwright.formats.user_code import blaming, import_object, names_python


def read_rules(source: Any, match: str | None = None) -> Rules:
    """`source` is a path, anything that `Rules.of` takes, or a function that returns that."""
    if not isinstance(source, str | os.PathLike):
        return Rules.of(source() if callable(source) else source, match)
    source = os.fspath(source)
    if not names_python(source):
        return Rules.load(source, match)
    rules, module = import_object(source)
    name = source.rpartition(":")[2]
    match, axis = match or getattr(module, f"{name}_MATCH", None), getattr(module, f"{name}_AXIS", None)
    if callable(rules):
        with blaming(source):
            rules = rules()
    try:
        parsed = Rules.of(rules, match, axis)
    except InputError as error:
        raise InputError(f"{source}: {error}") from None
    return replace(parsed, by_segment=True) if getattr(module, f"{name}_BY_SEGMENT", False) else parsed
