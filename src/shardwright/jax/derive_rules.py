"""Derives rules from a loss function, and checks other rules against it."""

import warnings
from collections.abc import Iterator
from typing import Any

import jax
from jax.sharding import AxisType

from shardwright.core.check_findings import Check
from shardwright.core.files import PathLike
from shardwright.core.partition_specs import AxisNames
from shardwright.core.sharding_rules import Rules
from shardwright.core.workload import Optimizer
from shardwright.jax.jaxpr_relations import LossFunction, trace
from shardwright.jax.named_shardings import rules_of
from shardwright.sharding.check import Target
from shardwright.sharding.derive import Deriver
from shardwright.sharding.finding_text import sized


def derive(
    loss_fn: LossFunction,
    params: Any,
    batch: Any,
    *,
    mesh: Any,
    data_axes: AxisNames = None,
    fsdp_axes: AxisNames = None,
    devices: str | PathLike | None = None,
    optimizer: Optimizer = "adamw",
) -> Rules:
    """Rules for `params`, from how `loss_fn(params, batch)` uses them. Nothing runs, so both trees may be abstract.

    `batch` is one whole step's, and `loss_fn` returns a scalar or `(loss, aux)`. Axes named `data`, `dp`, `batch` or
    `fsdp` have those roles unless `data_axes` and `fsdp_axes` say otherwise, and any other is a model axis. Times and
    memory are predicted for `optimizer` on `devices`: `COUNTxKIND` or a cluster file, by default A100s of 80 GB.
    """
    target = Target(mesh, devices, optimizer, data_axes, fsdp_axes)
    deriver = Deriver(*trace(loss_fn, params, batch, target.mesh), target)
    rules, result = deriver.derive()
    for note in (*result.notes, *_notes(deriver, batch)):
        warnings.warn(note, stacklevel=2)
    return rules


def check(
    loss_fn: LossFunction,
    params: Any,
    batch: Any,
    rules: Any,
    *,
    mesh: Any,
    data_axes: AxisNames = None,
    fsdp_axes: AxisNames = None,
    devices: str | PathLike | None = None,
    optimizer: Optimizer = "adamw",
) -> Check:
    """The faults of `rules`, with split heads and fused weights, and their predicted traffic beside the derived rules'.

    `rules` is anything that `shardings` takes. The other arguments are those of `derive`.
    """
    parsed, target = rules_of(rules), Target(mesh, devices, optimizer, data_axes, fsdp_axes)
    deriver = Deriver(*trace(loss_fn, params, batch, target.mesh), target)
    return deriver.check(parsed).with_notes(*_notes(deriver, batch))


def _notes(deriver: Deriver, batch: Any) -> Iterator[str]:
    graph, axes = deriver.graph, deriver.target.roles.batch
    meshes = [getattr(getattr(leaf, "sharding", None), "mesh", None) for leaf in jax.tree.leaves(batch)]
    if any(AxisType.Explicit in mesh.axis_types for mesh in (jax.sharding.get_abstract_mesh(), *meshes) if mesh):
        yield (
            "jax.set_mesh or the batch has a mesh with Explicit axes, on which the model must say how each activation "
            "is split. For XLA to do that, give jax.make_mesh axis_types=(AxisType.Auto, ...)."
        )
    if graph.inputs and (rows := graph.values[graph.inputs[0]].shape[0]) % deriver.mesh.degree(*axes):
        over = sized(axes, deriver.mesh)
        yield f"A batch of {rows} cannot be split over {over}. Pass the whole batch of one step, as its size matters."
    if any(op.kind == "sharding_constraint" for op in graph.ops):
        yield "loss_fn has sharding constraints of its own. The derived rules and the predicted traffic ignore them."
