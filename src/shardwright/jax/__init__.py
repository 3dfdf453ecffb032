"""Derive sharding rules and apply them in JAX.

rules = swj.derive(loss_fn, params, batch, mesh=mesh)
shardings = swj.shardings(params, rules, mesh)
params = swj.load("checkpoint", shardings)
"""

from importlib.util import find_spec

from shardwright.core.errors import MissingExtraError

if find_spec("jax") is None:
    raise MissingExtraError("jax", "jax")

from shardwright.jax.checkpoint_loading import load
from shardwright.jax.derive_rules import check, derive
from shardwright.jax.named_shardings import optimizer_shardings, partition_specs, shardings

__all__ = ["check", "derive", "load", "optimizer_shardings", "partition_specs", "shardings"]
