"""Makes trees of `PartitionSpec`s or `NamedSharding`s: for parameters from rules, and for optax states from those."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from shardwright.core.check_findings import Check
from shardwright.core.errors import InputError
from shardwright.core.param_tree import ParamTree, Tensor, checked_tree
from shardwright.core.partition_specs import Spec, padded, parse_mesh
from shardwright.core.sharding_rules import Rules
from shardwright.formats.in_memory import describe, is_boxed, is_shape, key_names
from shardwright.formats.rules import read_rules
from shardwright.sharding.check import check_rules
from shardwright.sharding.region_selection_ilp import REPLICATED_SHARE
from shardwright.sharding.rule_matching import unit_mesh

# Adafactor's factors are means over the parameter's largest dimension and over its second largest.
_FACTOR_DROPS = {"v_row": -1, "v_col": -2}


def named_leaves(tree: Any, is_leaf: Callable[[Any], bool] = is_boxed) -> list[tuple[str, Any]]:
    """Each leaf with its name, in the order of `jax.tree.leaves`. A Flax box is a leaf, and adds nothing to a name."""
    flat, _ = jax.tree_util.tree_flatten_with_path(tree, is_leaf=is_leaf)
    return [
        ("/".join(key_names(path)) or "tensor", leaf)
        for path, leaf in flat
        if not is_boxed(leaf) or jax.tree.leaves(leaf)
    ]


def param_tree(params: Any, is_leaf: Callable[[Any], bool] = is_boxed) -> ParamTree:
    leaves = named_leaves(params, is_leaf)
    return checked_tree("params", (describe(name, leaf) or Tensor(name, ()) for name, leaf in leaves))


def partition_specs(params: Any, rules: Any, mesh: Any = None) -> Any:
    """A `PartitionSpec` for each leaf of `params`, which may be abstract, in a tree of the same structure.

    The rules are checked first: errors raise, all at once, and the rest is warned about. Without a mesh, what depends
    on its axes cannot be checked.
    """
    return _specs(params, rules, mesh)


def shardings(params: Any, rules: Any, mesh: Mesh) -> Any:
    """The same as `NamedSharding`s, for `jax.device_put`, `jax.jit` or `load`.

    Rules say nothing of activations, and XLA splits those only over Auto axes. So the Explicit axes that
    `jax.make_mesh` makes become Auto ones, unless `jax.set_mesh` has put the program in explicit mode.
    """
    if not isinstance(mesh, Mesh | AbstractMesh):
        raise InputError(f"Shardings need a jax.sharding.Mesh, not {mesh!r:.60}. partition_specs takes sizes alone.")
    if AxisType.Explicit in mesh.axis_types and AxisType.Explicit not in jax.sharding.get_abstract_mesh().axis_types:
        mesh = mesh.update(axis_types=(AxisType.Auto,) * len(mesh.axis_names))
    return jax.tree.map(lambda spec: NamedSharding(mesh, spec), _specs(params, rules, mesh))


def _specs(params: Any, rules: Any, mesh: Any) -> Any:
    only_shapes = all(type(leaf) is int for leaf in jax.tree.leaves(params))  # as in {"kernel": (8, 16)}
    tree, parsed = param_tree(params, is_shape if only_shapes else is_boxed), rules_of(rules)
    check = check_rules(tree, parsed, unit_mesh(tree, parsed) if mesh is None else parse_mesh(mesh))
    check.require_ok()
    _warn(check, tree)
    structure = jax.tree.structure(params, is_leaf=is_shape if only_shapes else None)
    return jax.tree.unflatten(structure, [PartitionSpec(*check.specs[tensor.name]) for tensor in tree])


def _warn(check: Check, tree: ParamTree) -> None:
    whole = {name for finding in check.findings if finding.code == "large-replicated" for name in finding.tensors}
    harmless = {
        "dead-rule": any(map(any, check.specs.values())),  # one list often serves several models, and activations too
        # Derived rules leave that much whole on purpose.
        "large-replicated": sum(t.size_bytes for t in tree if t.name in whole) < REPLICATED_SHARE * tree.size_bytes,
    }
    for finding in check.findings:
        if not harmless.get(finding.code):
            warnings.warn(f"{finding.code}: {finding.message}", stacklevel=4)


def rules_of(rules: Any) -> Rules:
    """Takes what `read_rules` does, or a list, a `TrainState` or any other pytree that holds only specs."""
    leaves = [] if isinstance(rules, Mapping) else jax.tree.leaves(rules)
    if leaves and all(isinstance(leaf, PartitionSpec | NamedSharding) for leaf in leaves):
        rules = dict(named_leaves(rules, lambda node: node is None or is_boxed(node)))
    return read_rules(rules)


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
