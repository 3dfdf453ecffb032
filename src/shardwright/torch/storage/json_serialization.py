"""Nested Python values as JSON, with their tensors set apart. Unlike a pickle, this holds nothing that can run."""

import base64
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from shardwright.core.errors import InputError

DEEPEST = 16


def pack(value: Any, key: str, tensors: dict[str, torch.Tensor], depth: int = 0) -> Any:
    """Adds the tensors to `tensors`, under names that start with `key`."""
    if depth > DEEPEST:
        raise InputError(f"{key}: nested deeper than the limit of {DEEPEST} levels.")
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, torch.Tensor):
        while key in tensors:  # 1 and "1" are different keys of a dict
            key += "'"
        tensors[key] = value.detach()
        return {"tensor": key}
    if isinstance(value, bytes):
        return {"bytes": base64.b64encode(value).decode()}
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return {"array": pack(torch.from_numpy(value.copy()), key, tensors, depth + 1)}
    if isinstance(value, Mapping):
        pairs = [
            [pack(k, key, tensors, depth + 1), pack(v, f"{key}/{k}", tensors, depth + 1)] for k, v in value.items()
        ]
        return {"counter" if isinstance(value, Counter) else "dict": pairs}
    if isinstance(value, list | tuple | set):
        kind = next(kind for kind in (list, tuple, set) if isinstance(value, kind))
        return {kind.__name__: [pack(item, f"{key}/{at}", tensors, depth + 1) for at, item in enumerate(value)]}
    raise InputError(
        f"{key} is a {type(value).__name__}. A checkpoint holds tensors, arrays, numbers and strings, and lists and "
        "dicts of them. Pass its state_dict()."
    )


def unpack(packed: Any, read: Callable[[str], torch.Tensor]) -> Any:
    if not isinstance(packed, dict):
        return packed
    [(kind, content)] = packed.items()
    match kind:
        case "tensor":
            return read(content)
        case "bytes":
            return base64.b64decode(content)
        case "array":
            return unpack(content, read).numpy()
        case "dict" | "counter":
            members = {unpack(key, read): unpack(value, read) for key, value in content}
            return Counter(members) if kind == "counter" else members
    return {"list": list, "tuple": tuple, "set": set}[kind](unpack(item, read) for item in content)
