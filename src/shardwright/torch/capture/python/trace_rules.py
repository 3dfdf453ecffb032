"""Decides which frames the tracer follows, by whose code they run."""

import sys
from functools import lru_cache
from typing import Literal

from shardwright.torch.source_lines import is_library

MACHINERY = ("shardwright", "torch", "sympy", "mpmath")
# The parts of torch whose objects hold the user's settings. The rest reads only its arguments.
_MODELLING = tuple(
    f"torch.{part}"
    for part in ("nn.modules", "nn.utils", "distributions", "ao", "optim", "amp.grad_scaler", "utils.data")
)
_SILENT = ("importlib", "_frozen_importlib", "inspect", "linecache", "logging", "traceback", "typing", "warnings")
_LOGGING = ("log", "print", "write", "put", "report", "track", "info", "debug", "warning", "add_text")
_LOGGING_PREFIXES = ("log_", "set_description", "set_postfix", "add_scalar", "add_histogram")


@lru_cache(maxsize=4096)
def kind_of_module(name: str | None) -> Literal["user", "standard", "machinery", "silent"]:
    """Classifies a module. A silent one gives no values to compute with, and nor does anything that it calls."""
    package = str(name).partition(".")[0]
    if package in _SILENT:
        return "silent"
    if package in MACHINERY and not str(name).startswith(_MODELLING):
        return "machinery"
    return "standard" if package in sys.stdlib_module_names and package != "__main__" else "user"


def is_logging(name: str, file: str) -> bool:
    """Whether a call whose result is dropped only reports something. The counters and clocks in it are its own."""
    return (name in _LOGGING or name.startswith(_LOGGING_PREFIXES)) and is_library(file)
