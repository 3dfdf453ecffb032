"""Checks sharding rules against a tree of shapes: all their faults, and the bytes that they leave on each device."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from math import prod
from typing import Any

from shardwright.core.check_findings import Check
from shardwright.core.graph import Parameter
from shardwright.core.mesh import Mesh
from shardwright.core.param_tree import ParamTree, Tensor
from shardwright.core.partition_specs import AxisNames, Roles, Spec, axes_of, padded, parse_mesh, shard_shape
from shardwright.core.sharding_rules import Rules
from shardwright.core.workload import Optimizer, require_choice
from shardwright.cost.device_catalogue import cluster_of, parse_cluster
from shardwright.cost.optimizer import state_bytes
from shardwright.sharding.finding_text import over_layers
from shardwright.sharding.rule_faults import dead_rules, loose_searches, loose_windows, shadowed_rules
from shardwright.sharding.rule_matching import apply_rules, without_boxes
from shardwright.sharding.tensor_faults import TensorFaults, tied_apart

_LOOSE = {"window": loose_windows, "search": loose_searches}


class Target:
    """What rules are derived or checked for: a mesh, its axes' roles, the hardware and the optimizer."""

    def __init__(
        self, mesh: Any, devices: Any, optimizer: Any, data_axes: AxisNames = None, fsdp_axes: AxisNames = None
    ) -> None:
        require_choice("optimizer", optimizer, Optimizer)
        self.optimizer: Optimizer = optimizer
        self.mesh = parse_mesh(mesh)
        self.roles = Roles.of(self.mesh, data_axes, fsdp_axes)
        self.model_axes = tuple(axis for axis in self.roles.model if self.mesh[axis] > 1)
        self.fsdp_axes = tuple(axis for axis in self.roles.fsdp if self.mesh[axis] > 1)
        self.cluster = cluster_of(self.mesh.size, "a100-80gb") if devices is None else parse_cluster(str(devices))


def check_rules(
    tree: ParamTree, rules: Rules, mesh: Mesh, optimizer: Optimizer = "adamw", derived: Mapping[str, Spec] | None = None
) -> Check:
    """Where a finding offers a spec, it is the `derived` one if there is one."""
    seen = without_boxes(tree, rules, mesh)
    stored = {bare.name: tensor.name for bare, tensor in zip(seen, tree, strict=True)}
    matches = apply_rules(seen, rules, mesh)
    total_bytes, findings = tree.size_bytes, list(dead_rules(matches, rules, derived or {}))
    explained = {name for finding in findings for name in finding.tensors}
    groups = over_layers((match for match in matches if match.tensor.name not in explained), rules)
    findings += TensorFaults(groups, rules, mesh, total_bytes, derived or {})
    findings += [*tied_apart(matches, rules), *shadowed_rules(matches, rules)]
    findings += _LOOSE[rules.match](matches, rules) if rules.match in _LOOSE else ()
    if seen is not tree:
        findings = [replace(found, tensors=tuple(stored[name] for name in found.tensors)) for found in findings]
    weight_bytes = training_bytes = 0
    kinds = Counter((m.tensor.shape, m.tensor.dtype, m.spec or ()) for m in matches if not m.tensor.tied_to)
    for (shape, dtype, spec), copies in kinds.items():
        shard = _shard(Tensor("", shape, dtype), spec, mesh)
        weight_bytes += copies * shard.size_bytes
        training_bytes += copies * (shard.size_bytes * (2 if shard.trained else 1) + state_bytes(shard, optimizer))
    return Check(
        findings=(),
        specs={stored[m.tensor.name]: padded(m.spec, len(m.tensor.shape)) for m in matches if m.spec is not None},
        mesh=dict(mesh),
        bytes_per_device=weight_bytes,
        total_bytes=total_bytes,
        optimizer=optimizer,
        training_bytes_per_device=training_bytes,
        notes=tree.notes,
    ).with_findings(*findings)


def _shard(tensor: Tensor, spec: Spec, mesh: Mesh) -> Parameter:
    usable = len(spec) <= len(tensor.shape) and len(set(axes_of(spec))) == len(axes_of(spec))
    shape = shard_shape(tensor.shape, spec if usable else (), mesh)
    return Parameter(shape, prod(shape) * tensor.item_bytes, trained="float" in (tensor.dtype or "float"))
