"""Names and values as Python source. Whatever comes from the model ends up in a string literal or a comment."""

import keyword
import math
import re
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import fx

from shardwright.core.errors import CaptureError
from shardwright.report.text import printable

LARGEST_CONSTANT = 2**20  # values
RESERVED = frozenset(
    ("self", "aten", "torch", "nn", "math", "operator", "device", "device_of", "require", "parameter", "buffer")
) | {"min", "max", "abs", "round", "int", "float", "tensor", "batch_size"}


def comment(text: str) -> str:
    return "# " + re.sub(r"coding(?=[:=])", "coding ", printable(text))  # or it could declare the file's encoding


def identifier(words: str, taken: Collection[str]) -> str:
    """In snake case, and numbered if it is taken."""
    spaced = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", words)
    name = re.sub(r"[^a-z0-9]+", "_", spaced.lower()).strip("_") or "value"
    name = f"x_{name}" if name[0].isdigit() else f"{name}_" if keyword.iskeyword(name) or name in RESERVED else name
    number, numbered = 1, name
    while numbered in taken:
        number += 1
        numbered = f"{name.rstrip('_')}_{number}"
    return numbered


class Literals:
    def __init__(self) -> None:
        self.constants: list[str] = []  # the module's own lines
        self._names: dict[str, str] = {}

    def write(self, value: Any, name_of: Callable[[fx.Node], str]) -> str:
        if isinstance(value, fx.Node):
            return name_of(value)
        if isinstance(value, list | tuple):
            return f"[{', '.join(self.write(item, name_of) for item in value)}]"
        if isinstance(value, float) and not math.isfinite(value):
            return "math.nan" if math.isnan(value) else "math.inf" if value > 0 else "-math.inf"
        if isinstance(value, torch.device):
            return "device"
        if isinstance(value, complex):
            return f"complex({self.write(value.real, name_of)}, {self.write(value.imag, name_of)})"
        if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
            return str(value)
        if isinstance(value, bool | int | float | str | None):
            return repr(value)
        raise CaptureError(f"Cannot write the model's {type(value).__name__} as code.")

    def constant(self, tensor: torch.Tensor) -> str:
        if tensor.numel() > LARGEST_CONSTANT or tensor.is_meta:
            raise CaptureError(
                f"The model uses a tensor of shape {list(tensor.shape)} that it does not hold, and whose values cannot "
                "be written out. Register it as a buffer."
            )
        values = self.write(tensor.tolist(), str)
        code = f"torch.tensor({values}, dtype={tensor.dtype}, device='cpu').reshape({list(tensor.shape)})"
        if code not in self._names:
            self._names[code] = f"CONSTANT_{len(self._names)}"
            self.constants.append(f"{self._names[code]} = {code}")
        return f"{self._names[code]}.to(device)"
