"""From rules to a tree of `PartitionSpec`s or `NamedSharding`s."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import jax
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from shardwright.core.check_findings import Check
from shardwright.core.errors import InputError
from shardwright.core.param_tree import ParamTree, Tensor, checked_tree
from shardwright.core.partition_specs import axes_of, parse_mesh
from shardwright.core.sharding_rules import Rules
from shardwright.formats.objects import describe, is_boxed, is_shape, key_names
from shardwright.formats.rules import read_rules
from shardwright.sharding.check import check_rules
from shardwright.sharding.ilp_solver import REPLICATED_SHARE
from shardwright.sharding.rule_matching import apply_rules, without_boxes


def named_leaves(tree: Any, is_leaf: Callable[[Any], bool] = is_boxed) -> list[tuple[str, Any]]:
    """In the order of `jax.tree.leaves`. Flax's boxes stay whole, so that they add nothing to a name."""
    flat, _ = jax.tree_util.tree_flatten_with_path(tree, is_leaf=is_leaf)
    return [
        ("/".join(key_names(path)) or "tensor", leaf)
        for path, leaf in flat
        if not is_boxed(leaf) or jax.tree.leaves(leaf)
    ]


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
    leaves = named_leaves(params, is_shape if only_shapes else is_boxed)
    tensors = (describe(name, leaf) or Tensor(name, ()) for name, leaf in leaves)
    tree, parsed = checked_tree("params", tensors), rules_of(rules)
    check = check_rules(tree, parsed, _any_mesh(tree, parsed) if mesh is None else parse_mesh(mesh))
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
    return read_rules(_named_specs(rules))


def _named_specs(rules: Any) -> Any:
    """A list, a `TrainState` or any other pytree that holds only specs becomes a dict of them."""
    if isinstance(rules, Mapping):
        return rules
    leaves = jax.tree.leaves(rules)
    if not leaves or not all(isinstance(leaf, PartitionSpec | NamedSharding) for leaf in leaves):
        return rules
    return dict(named_leaves(rules, lambda node: node is None or is_boxed(node)))


def _any_mesh(tree: ParamTree, rules: Rules) -> dict[str, int]:
    matches = apply_rules(without_boxes(tree, rules), rules)
    return {axis: 1 for match in matches for axis in axes_of(match.spec or ())}
