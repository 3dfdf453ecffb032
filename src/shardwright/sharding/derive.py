"""Derives rules from a model's graph, or from its shapes alone; and checks other rules against the graph."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache, cached_property
from itertools import chain
from math import gcd, prod

from shardwright.core.check_findings import Check
from shardwright.core.cluster import Cluster
from shardwright.core.dimension_relations import Relations
from shardwright.core.errors import InputError
from shardwright.core.files import PathLike
from shardwright.core.graph import Parameter
from shardwright.core.names import abridge, size_text
from shardwright.core.param_tree import ParamTree
from shardwright.core.partition_specs import Mesh, Roles, Spec, degree, parse_axes
from shardwright.core.sharding_rules import Rules
from shardwright.core.workload import Optimizer, require_choice
from shardwright.cost.device_catalogue import parse_cluster
from shardwright.cost.optimizer import resident_bytes
from shardwright.sharding.check import check_rules
from shardwright.sharding.collective_traffic import batch_shares, price
from shardwright.sharding.dimension_groups import Regions
from shardwright.sharding.finding_text import sized
from shardwright.sharding.fsdp import quiet_dims, with_fsdp
from shardwright.sharding.ilp_solver import REPLICATED_SHARE, Selection, Setting, select
from shardwright.sharding.model_faults import heads_message, model_faults, unsplit_heads
from shardwright.sharding.op_propagation import Follower
from shardwright.sharding.rule_matching import apply_rules
from shardwright.sharding.specs_to_rules import fold_specs
from shardwright.sharding.tensor_faults import may_be_misaligned

FEW_RULES = 12


def cluster_for(mesh: Mesh, devices: PathLike | None) -> Cluster:
    """Without `devices`, an A100 for each place in the mesh."""
    return parse_cluster(f"{prod(mesh.values())}xa100-80gb" if devices is None else str(devices))


def derive_from_shapes(tree: ParamTree, mesh: Mesh, roles: Roles, optimizer: Optimizer) -> tuple[Rules, Check]:
    """Every axis but the data axes shards the weights. If there is no other, they do."""
    axes = tuple(axis for axis in roles.fsdp + roles.model if mesh[axis] > 1) or roles.data
    rules = _folded(with_fsdp(tree, {}, axes, mesh), tree)
    note = (
        f"These are FSDP specs over {' and '.join(axes) or 'one device'}, from shapes alone. Tensor parallelism needs "
        "the model: give its config, Hub id or file.py:function, or call shardwright.jax.derive."
    )
    check = check_rules(tree, rules, mesh, optimizer)
    return rules, replace(check, notes=(*check.notes, note))


class Deriver:
    """For one model on one mesh. `cluster` and `optimizer` are what times and memory are predicted for."""

    def __init__(
        self, graph: Relations, tree: ParamTree, mesh: Mesh, roles: Roles, cluster: Cluster, optimizer: Optimizer
    ) -> None:
        require_choice("optimizer", optimizer, Optimizer)
        self.optimizer = optimizer
        self.graph, self.tree, self.mesh, self.roles, self.cluster = graph, tree, mesh, roles, cluster
        self.model_axes = tuple(axis for axis in roles.model if mesh[axis] > 1)
        self.parts = degree(self.model_axes, mesh)
        self.regions = cache(lambda parts: Regions(Follower(graph, parts)))
        self.batch_share = batch_shares(graph, degree(roles.data + roles.fsdp, mesh))

    @cached_property
    def selection(self) -> Selection:
        if self.parts == 1:
            return Selection({}, ())
        device, link = self.cluster.device(0), self.cluster.link(0, min(self.parts, self.cluster.size) - 1)
        values = [self.graph.values[value] for value in self.graph.parameters.values()]
        training_bytes = sum(resident_bytes(Parameter(each.shape, each.size_bytes), self.optimizer) for each in values)
        weights_share = sum(each.size_bytes for each in values) / max(training_bytes, 1)
        room_bytes = weights_share * device.memory_bytes * degree(self.roles.fsdp, self.mesh)
        return select(self.regions(self.parts), Setting(device, link, self.optimizer, room_bytes, self.batch_share))

    @cached_property
    def specs(self) -> dict[str, Spec]:
        axes = parse_axes(self.model_axes)
        split = {name: (*(None,) * shard.dim, axes) for name, shard in self.selection.shards.items()}
        split |= {tensor.name: split[tensor.tied_to] for tensor in self.tree if tensor.tied_to in split}
        fsdp = tuple(axis for axis in self.roles.fsdp if self.mesh[axis] > 1)
        if not (fsdp and self.graph.compiled):
            return with_fsdp(self.tree, split, fsdp, self.mesh)
        quiet = quiet_dims(self.graph, degree(fsdp, self.mesh) * self.parts)
        return min(
            (with_fsdp(self.tree, split, fsdp, self.mesh, allowed) for allowed in (quiet, None)),
            key=lambda specs: price(self.regions, self.graph, specs, self.mesh, self.roles, {}).bytes_per_device,
        )

    def derive(self) -> tuple[Rules, Check]:
        shapes = {name: self.graph.values[value].shape for name, value in self.graph.parameters.items()}
        fused = any(not shard.is_plain(shapes[name]) for name, shard in self.selection.shards.items())
        rules = replace(_folded(self.specs, self.tree), by_segment=fused and not self.graph.compiled)
        check = self.check(rules)
        findings = tuple(finding for finding in check.findings if finding.code != "large-replicated")
        return rules, replace(check, findings=findings, notes=(*check.notes, *self._notes(check)))

    def check(self, rules: Rules) -> Check:
        """What the shapes tell, and what only the graph can."""
        check = check_rules(self.tree, rules, self.mesh, self.optimizer, self.specs)
        faults = model_faults(self.regions, self.graph, self.tree, check, rules, self.roles)
        findings = sorted((*check.findings, *faults), key=lambda finding: (finding.severity, finding.code))
        own, derived = (
            price(self.regions, self.graph, each, self.mesh, self.roles, self.batch_share)
            for each in (check.specs, self.specs)
        )
        notes = (*check.notes, *unknown_ops(self.graph))
        return replace(check, findings=tuple(findings), notes=notes, traffic=own, derived_traffic=derived)

    def for_checkpoint(self, tree: ParamTree, rules: Rules) -> "Deriver":
        """For a checkpoint's tensors, unless the rules fit the model's own better.

        A checkpoint may hold buffers, and its names may lack the first component of the model's.
        """
        graph, shapes, parameters = self.graph, {tensor.name: tensor.shape for tensor in tree}, {}
        for name, value in graph.parameters.items():
            spellings = (
                each for each in (name, name.partition(".")[2]) if shapes.get(each) == graph.values[value].shape
            )
            parameters[next(spellings, name)] = value
        others = [name for name in shapes if name not in parameters]
        built, stored = (sum(m.spec is None for m in apply_rules(each, rules, self.mesh)) for each in (self.tree, tree))
        if built < stored:
            notes = [f"Not checked, as they are no parameters of the model: {abridge(others)}."] * bool(others)
            return self._with(graph, replace(self.tree, notes=tuple(notes)))
        if absent := [
            name for name, value in parameters.items() if name not in shapes and graph.values[value].shape[1:]
        ]:
            raise InputError(
                f"The checkpoint has {abridge(absent)} in another form. To check all, give its config.json."
            )
        if not others:  # they are just the parameters, so whatever the reader left out does not matter
            tree = replace(tree, notes=())
        return self._with(replace(graph, parameters=parameters), tree)

    def _with(self, graph: Relations, tree: ParamTree) -> "Deriver":
        return Deriver(graph, tree, self.mesh, self.roles, self.cluster, self.optimizer)

    def _notes(self, check: Check) -> Iterator[str]:
        over = sized(self.model_axes, self.mesh)
        unsplit = unsplit_heads(self.regions(self.parts)) if self.parts > 1 else {}
        for heads, names in unsplit.items():
            yield f"{heads_message(names, heads, over, gcd(*unsplit))} for less traffic. These rules keep heads whole."
        for name in self.selection.unpadded:
            size = max(self.graph.values[self.graph.parameters[name]].shape)
            padded = size + -size % self.parts
            yield f"{name} stays whole over {over}, which does not divide {size}. Pad that to {padded} to split it."
        explained = {*self.selection.shards, *self.selection.unpadded, *chain.from_iterable(unsplit.values())}
        values = {name: self.graph.values[value] for name, value in self.graph.parameters.items()}
        whole = {name: each for name, each in values.items() if name not in explained and len(each.shape) > 1}
        share = sum(each.size_bytes for each in whole.values()) / sum(each.size_bytes for each in values.values())
        if share > REPLICATED_SHARE and self.parts > 1:
            largest = sorted(whole, key=lambda name: -whole[name].size_bytes)
            yield (
                f"{share:.0%} of the model stays whole over {over}: {abridge(largest)}. Their sizes do not divide, or "
                "the ops that use them cannot be split."
            )
        device = self.cluster.device(0)
        if check.training_bytes_per_device > device.memory_bytes:
            yield (
                f"Training takes {size_text(check.training_bytes_per_device)} a device before activations, and one "
                f"{device.name} has {size_text(device.memory_bytes)}. Use a larger fsdp or model axis."
            )


def _folded(specs: Mapping[str, Spec], tree: ParamTree) -> Rules:
    """Where tensors have several ranks, specs without their trailing `None`s can share a rule."""
    trimmed = {}
    for tensor in tree:
        spec = specs[tensor.name]
        last = max((dim for dim, axes in enumerate(spec) if axes), default=-1)
        unclear = tensor.shape[:1] == (1,) or may_be_misaligned(spec[: last + 1], tensor.shape)
        trimmed[tensor.name] = spec if unclear else spec[: last + 1]
    in_full = fold_specs(specs)
    return in_full if len(in_full) <= FEW_RULES else min(in_full, fold_specs(trimmed), key=len)


def unknown_ops(graph: Relations) -> list[str]:
    """A note on those that a split could reach."""
    learned = Follower(graph, 1).learned if any(op.strategies is None for op in graph.ops) else set()
    counts = Counter(op.kind for op in graph.ops if op.strategies is None and not learned.isdisjoint(op.operands))
    listed = ", ".join(f"{kind} ({count})" for kind, count in counts.most_common())
    return [f"These ops have no rule for their dimensions, so they get whole tensors: {listed}."] * bool(counts)
