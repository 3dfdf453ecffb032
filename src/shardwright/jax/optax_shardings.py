"""Shardings for an optax state that follow those of its parameters."""

from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from shardwright.core.errors import InputError
from shardwright.core.partition_specs import Spec, padded
from shardwright.formats.objects import key_names

# Adafactor's factors are means over the parameter's largest dimension and over its second largest.
_FACTOR_DROPS = {"v_row": -1, "v_col": -2}


def optimizer_shardings(state: Any, params: Any, shardings: Any) -> Any:
    """A `NamedSharding` for each leaf of `state`, or a `PartitionSpec` if given those. The trees may be abstract.

    A leaf that belongs to a parameter is split like it, a factor of Adafactor's like the dimensions that it keeps, and
    anything else, such as a step count, is replicated.
    """
    if len({jax.tree.structure(params), jax.tree.structure(shardings)}) > 1:
        raise InputError("shardings must have the same tree structure as params.")
    pairs = zip(jax.tree.leaves_with_path(params), jax.tree.leaves(shardings), strict=True)
    owners = {key_names(path): (np.shape(leaf), sharding) for (path, leaf), sharding in pairs}
    replicated = _respecified(jax.tree.leaves(shardings)[0], ())

    def sharding_of(path: Any, leaf: Any) -> Any:
        keys = key_names(path)
        start = next((start for start in range(len(keys) + 1) if keys[start:] in owners), None)
        if start is None:
            return replicated
        shape, sharding = owners[keys[start:]]
        if np.shape(leaf) == shape:
            return sharding
        if start and keys[start - 1] in _FACTOR_DROPS and len(shape) > 1:
            dropped = int(np.argsort(shape)[_FACTOR_DROPS[keys[start - 1]]])
            if np.shape(leaf) == shape[:dropped] + shape[dropped + 1 :]:
                spec = padded(tuple(getattr(sharding, "spec", sharding)), len(shape))
                return _respecified(sharding, spec[:dropped] + spec[dropped + 1 :])
        return replicated

    return jax.tree.map_with_path(sharding_of, state)


def _respecified(like: NamedSharding | PartitionSpec, spec: Spec) -> NamedSharding | PartitionSpec:
    return like.update(spec=PartitionSpec(*spec)) if isinstance(like, NamedSharding) else PartitionSpec(*spec)
