"""A stand-in for a value that traced code cannot have, such as one from other processes, and only reports."""

from collections.abc import Iterator
from typing import Any

_OPERATORS = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or")
_OTHERS = ("call", "getitem", "neg", "abs", "invert", "round", "lt", "le", "gt", "ge", "eq", "ne")


class Reported:
    """All that is computed from it is itself. A place that the code stores it in is a statistic, which gets no guard.

    Any test of it is true. So whoever hands it out must check, on real values, that the loss is the captured one.
    """

    def __getattr__(self, name: str) -> "Reported":
        if name.startswith("_"):
            raise AttributeError(name)
        return self

    def __iter__(self) -> Iterator["Reported"]:
        yield self

    def __setitem__(self, key: Any, value: Any) -> None:
        pass

    def __format__(self, specification: str) -> str:
        return ""

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> "Reported":
        return REPORTED


REPORTED = Reported()
for _name in *_OPERATORS, *(f"r{name}" for name in _OPERATORS), *_OTHERS:
    setattr(Reported, f"__{_name}__", lambda *_, **__: REPORTED)
