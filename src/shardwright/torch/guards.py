"""Guards on the Python values that a capture took as constants. When one changes, the capture is out of date."""

import operator
from collections.abc import Callable, Iterable
from itertools import compress, count
from typing import Any, NamedTuple

import numpy as np
import torch

COMPARED_BY_VALUE = (bool, int, float, complex, str, bytes, type(None), np.generic, torch.device, range)
Line = tuple[str, int]  # a file, and a number


class Read(NamedTuple):
    """A place that traced code read a value from, such as an attribute, a global or a dict's item."""

    get: Callable[[], Any]  # what is there now. It runs none of the user's code.
    name: str
    line: Line


class Guards:
    """Remembers the value at each place that traced code has read, to notice when one changes."""

    def __init__(self, reads: Iterable[Read] = ()) -> None:
        self._reads = list(reads)
        self._getters = [read.get for read in self._reads]
        self._expected = list(map(operator.call, self._getters))

    def changed(self) -> Read | None:
        """The first place that holds something else by now. This runs at every step, so its loops are all in C."""
        values = list(map(operator.call, self._getters))
        replaced = compress(count(), map(operator.is_not, values, self._expected))
        return next((self._reads[at] for at in replaced if not same(values[at], self._expected[at])), None)


def same(one: Any, other: Any) -> bool:
    """Compares numbers, strings and tuples by value, and the rest by identity: their contents have own guards."""
    if one is other:
        return True
    if type(one) is not type(other):
        return False
    if isinstance(one, tuple):
        return len(one) == len(other) and (all(map(operator.is_, one, other)) or all(map(same, one, other)))
    return isinstance(one, COMPARED_BY_VALUE) and bool(one == other or (one != one and other != other))
