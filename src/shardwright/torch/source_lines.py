"""Finds the user's own line in a stack."""

import linecache
import re
import traceback
from collections.abc import Iterable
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


def model_line(frames: Iterable[str], otherwise: str = "the forward pass") -> str:
    """`file:line (code)` for the innermost of the formatted frames that is neither torch's nor ours."""
    found = re.findall(r'File "(.+)", line (\d+).*(?:\n    (.*))?', "".join(frames))
    own = [frame for frame in found if is_users(frame[0])]
    if not own:
        return otherwise
    file, line, code = own[-1]
    return f"{file}:{line}" + (f" ({code.strip()})" if code.strip() else "")


def source_line(line: tuple[str, int]) -> str:
    """The same for a file and a line's number."""
    return model_line([f'File "{line[0]}", line {line[1]}\n    {linecache.getline(*line)}'])
