"""Finds the user's own line in a stack."""

import re
import traceback
from collections.abc import Iterable
from pathlib import Path

import sympy
import torch

_NOT_THE_MODEL = (
    *(f"{Path(str(package.__file__)).parent}/" for package in (torch, sympy)),
    f"{Path(__file__).parents[2]}/",
    traceback.__file__.removesuffix("traceback.py") + "contextlib.py",
    "torch/",
    "<",
)


def model_line(frames: Iterable[str], otherwise: str = "the forward pass") -> str:
    """`file:line (code)` for the innermost of the formatted frames that is neither torch's nor ours."""
    found = re.findall(r'File "(.+)", line (\d+).*(?:\n    (.*))?', "".join(frames))
    own = [frame for frame in found if not frame[0].startswith(_NOT_THE_MODEL)]
    if not own:
        return otherwise
    file, line, code = own[-1]
    return f"{file}:{line}" + (f" ({code.strip()})" if code.strip() else "")
