"""Finds the user's own line in a stack."""

import linecache
import re
import sysconfig
import traceback
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path

import sympy
import torch

_NOT_THE_MODEL = (
    *(f"{Path(str(package.__file__)).parent}/" for package in (torch, sympy)),
    f"{Path(__file__).parents[1]}/",
    traceback.__file__.removesuffix("traceback.py") + "contextlib.py",
    "torch/",
    "<frozen",
    "<eval_with_key",
)


def is_users(file: str) -> bool:
    """Whether the file is neither torch's nor ours."""
    return not file.startswith(_NOT_THE_MODEL)


def find_line(frames: Iterable[str]) -> tuple[str, int] | None:
    """The file and the line of the innermost of the formatted frames that is neither torch's nor ours."""
    found = re.findall(r'File "(.+)", line (\d+)', "".join(frames))
    return next(((file, int(number)) for file, number in reversed(found) if is_users(file)), None)


def source_line(line: tuple[str, int]) -> str:
    """`file:line (code)`."""
    code = linecache.getline(*line).strip()
    return f"{line[0]}:{line[1]}" + (f" ({code})" if code else "")


def model_line(frames: Iterable[str], otherwise: str = "the forward pass") -> str:
    line = find_line(frames)
    return source_line(line) if line else otherwise


@lru_cache(maxsize=4096)
def is_library(file: str) -> bool:
    """Whether the file is installed, and not part of the user's own project."""
    return "site-packages" in file or "dist-packages" in file or file.startswith(sysconfig.get_path("stdlib"))
