"""Derive sharding rules and apply them in JAX.

rules = swj.derive(loss_fn, params, batch, mesh=mesh)
shardings = swj.shardings(params, rules, mesh)
params = swj.load("checkpoint", shardings)

`derive` flattens the jaxpr of a whole step, and gives each op its sharding strategies. The solver that serves PyTorch
then chooses the shards, without looking at names. The batch's arrays with the commonest leading size are taken to be
split over the data and FSDP axes. Experts are split by expert in an einsum, and by hidden unit in `ragged_dot`.

An FSDP axis goes on each weight's largest free dimension, or on an embedding's rows where that is cheaper. `derive`
also tries it as a further model axis, for all layers and for each kind of layer, and keeps what is predicted to send a
fifth less.

Traffic is predicted in the compiler's own two steps, Shardy's propagation and then the SPMD partitioner. Nothing is
compiled and no constant is fitted. Gradients are taken to be split like their parameters. A sum whose result is split
counts as an all-reduce, as XLA compiles it for CPUs; a backend that makes it a reduce-scatter sends half as much. XLA
on CPUs also widens bfloat16 collectives, which the prediction does not.
"""

from importlib.util import find_spec

from shardwright.core.errors import MissingExtraError

if find_spec("jax") is None:
    raise MissingExtraError("jax", "jax")

from shardwright.jax.checkpoint_loading import load
from shardwright.jax.derive_rules import check, derive
from shardwright.jax.named_shardings import optimizer_shardings, partition_specs, shardings

__all__ = ["check", "derive", "load", "optimizer_shardings", "partition_specs", "shardings"]
