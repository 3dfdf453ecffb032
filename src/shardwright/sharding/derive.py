"""Derives sharding rules from a model's graph or from its shapes alone, and checks other rules against the graph."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache, cached_property
from itertools import chain
from math import gcd

from shardwright.core.check_findings import Check, Traffic
from shardwright.core.dimension_relations import Relations
from shardwright.core.errors import InputError
from shardwright.core.graph import Parameter
from shardwright.core.names import abridge, size_text, starred
from shardwright.core.param_tree import ParamTree
from shardwright.core.partition_specs import EXPERT_AXES, Spec, parse_axes
from shardwright.core.placement import Shard
from shardwright.core.sharding_rules import Rules
from shardwright.cost.optimizer import resident_bytes
from shardwright.sharding.check import Target, check_rules
from shardwright.sharding.collective_traffic import total_traffic
from shardwright.sharding.experts import find_experts
from shardwright.sharding.finding_text import sized
from shardwright.sharding.fsdp import non_propagating_dims, with_fsdp
from shardwright.sharding.op_propagation import OpPropagator, parameter_values, sharded_dims
from shardwright.sharding.region_selection_ilp import REPLICATED_SHARE, Selection, Setting, select
from shardwright.sharding.rule_matching import apply_rules, sharded_by_segment
from shardwright.sharding.runtime_propagation import batch_sharded_values, dp_collectives, tp_collectives
from shardwright.sharding.specs_to_rules import compact_rules
from shardwright.sharding.tensor_parallel import heads_message, model_faults
from shardwright.sharding.tensor_parallel_regions import Regions
from shardwright.sharding.xla_partitioner import xla_collectives
from shardwright.sharding.xla_propagation import xla_layouts

MOST_TRIALS = 8  # of a mix of FSDP and tensor splits. Each takes a prediction of the whole step's traffic
CLEAR_GAIN = 0.2  # a smaller one may be the prediction's error


def derive_from_shapes(tree: ParamTree, target: Target) -> tuple[Rules, Check]:
    """FSDP rules over every axis but the data axes, or over those if there is no other."""
    axes = target.fsdp_axes + target.model_axes or target.roles.data
    rules = compact_rules(with_fsdp(tree, {}, axes, target.mesh), tree)
    note = (
        f"These are FSDP specs over {' and '.join(axes) or 'one device'}, from shapes alone. Tensor parallelism needs "
        "the model: give its config, Hub id or file.py:function, or call shardwright.jax.derive."
    )
    return rules, check_rules(tree, rules, target.mesh, target.optimizer).with_notes(note)


class Deriver:
    """Derives, checks and prices rules for one model, whether its graph is from torch or from JAX."""

    def __init__(self, graph: Relations, tree: ParamTree, target: Target) -> None:
        self.graph, self.tree, self.target, self.mesh = graph, tree, target, target.mesh
        self.parameters, self.device = parameter_values(graph), target.cluster.device(0)
        self.regions = cache(lambda degree: Regions(OpPropagator(graph, degree)))
        # A model without experts takes an expert axis as one more model axis.
        named = tuple(axis for axis in target.mesh if axis in EXPERT_AXES and axis not in target.fsdp_axes)
        self.experts = find_experts(graph, self.regions) if self.mesh.degree(*named) > 1 else {}
        self.expert_axes = named if self.experts else ()
        self.model_axes = tuple(axis for axis in target.model_axes if axis not in self.expert_axes)
        self.tp = self.mesh.degree(*self.model_axes)

    @cached_property
    def batch_share(self) -> dict[int, float]:
        """One replica's fraction of each value that is sharded by batch."""
        axes = self.target.roles.batch
        if (replicas := self.mesh.degree(*axes)) == 1:
            return {}
        if not self.graph.compiled:
            return dict.fromkeys(batch_sharded_values(self.graph), 1 / replicas)
        # A jaxpr's backward pass starts from a scalar, so the batch dimension must be propagated in both directions.
        layouts = xla_layouts(self.graph, {}, self.mesh, axes)
        return {value: 1 / replicas for value, layout in enumerate(layouts) if any(layout)}

    @cached_property
    def selection(self) -> Selection:
        return self._select(self.tp)

    def _select(self, tp: int) -> Selection:
        cluster, optimizer = self.target.cluster, self.target.optimizer
        if tp == 1:
            return Selection({}, ())
        values, link = self.parameters.values(), cluster.link(0, min(tp, cluster.size) - 1)
        training_bytes = sum(resident_bytes(Parameter(each.shape, each.size_bytes), optimizer) for each in values)
        weights_share = sum(each.size_bytes for each in values) / max(training_bytes, 1)
        room_bytes = (
            weights_share * self.device.memory_bytes * self.mesh.degree(*self.target.fsdp_axes, *self.expert_axes)
        )
        return select(
            self.regions(tp), Setting(self.device, link, optimizer, room_bytes, self.batch_share, self.experts)
        )

    @cached_property
    def specs(self) -> dict[str, Spec]:
        fsdp, specs = self.target.fsdp_axes, self._split(self.selection.shards, self.model_axes)
        anywhere = with_fsdp(self.tree, specs, fsdp, self.mesh)
        if not (fsdp and self.graph.compiled):
            return anywhere
        allowed = non_propagating_dims(self.graph, self.mesh.degree(*fsdp) * self.tp)
        restricted = with_fsdp(self.tree, specs, fsdp, self.mesh, allowed)
        return self._with_tensor_splits(min(restricted, anywhere, key=self._sent_bytes))

    def _split(self, shards: Mapping[str, Shard], axes: tuple[str, ...]) -> dict[str, Spec]:
        """The specs of tensor splits over these axes, and of the experts over theirs."""
        specs: dict[str, Spec] = {}
        for name, value in self.parameters.items():
            dims = {shards[name].dim: axes} if name in shards else {}
            if name in self.experts and value.shape[self.experts[name]] % self.mesh.degree(*self.expert_axes) == 0:
                dims[self.experts[name]] = self.expert_axes
            if dims:
                specs[name] = tuple(parse_axes(dims.get(dim)) for dim in range(len(value.shape)))
        return specs | {tensor.name: specs[tensor.tied_to] for tensor in self.tree if tensor.tied_to in specs}

    def _with_tensor_splits(self, specs: dict[str, Spec]) -> dict[str, Spec]:
        """An FSDP axis may split layers as a model axis does. XLA can then send activations in place of weights."""
        axes = self.model_axes + self.target.fsdp_axes
        shards, regions = self._select(degree := self.mesh.degree(*axes)).shards, self.regions(degree)
        split, names = self._split(shards, axes), {value: name for name, value in self.graph.parameters.items()}
        kinds: dict[frozenset[str], set[str]] = defaultdict(set)  # the same region of every layer
        for name, shard in shards.items():
            region = regions.of(self.graph.parameters[name], shard.dim)
            kinds[
                frozenset(starred(names[each]) for each in region.shards if each in names) if region else frozenset()
            ].add(name)
        least_bytes = self._sent_bytes(specs)
        for own in [set(split), *kinds.values()][: MOST_TRIALS if len(kinds) > 1 else 1]:
            trial = specs | {
                tensor.name: split[tensor.name] for tensor in self.tree if {tensor.name, tensor.tied_to} & own
            }
            if (sent_bytes := self._sent_bytes(trial)) < (1 - CLEAR_GAIN) * least_bytes:
                specs, least_bytes = trial, sent_bytes
        return specs

    def _sent_bytes(self, specs: Mapping[str, Spec]) -> int:
        return self.traffic(specs).bytes_per_device

    def derive(self) -> tuple[Rules, Check]:
        fused = any(not shard.is_plain(self.parameters[name].shape) for name, shard in self.selection.shards.items())
        rules = replace(compact_rules(self.specs, self.tree), by_segment=fused and not self.graph.compiled)
        check = self.check(rules)
        findings = tuple(finding for finding in check.findings if finding.code != "large-replicated")
        return rules, replace(check, findings=findings).with_notes(*self._notes(check))

    def check(self, rules: Rules) -> Check:
        """The faults that the shapes and the graph show, and the traffic of these rules and of the derived ones."""
        check = check_rules(self.tree, rules, self.mesh, self.target.optimizer, self.specs)
        sharded = sharded_dims(self.graph, check.specs, self.mesh, self.model_axes)
        faults = model_faults(sharded, self.regions, self.mesh, sharded_by_segment(self.tree, rules, self.mesh))
        check = check.with_findings(*faults).with_notes(*self._unknown_ops())
        return replace(check, traffic=self.traffic(check.specs), derived_traffic=self.traffic(self.specs))

    def traffic(self, specs: Mapping[str, Spec]) -> Traffic:
        """The collectives of one step. For torch, each set of model axes is priced on one replica's batch by itself."""
        graph, mesh, batch_axes = self.graph, self.mesh, self.target.roles.batch
        if graph.compiled:
            return total_traffic(xla_collectives(graph, xla_layouts(graph, specs, mesh, batch_axes)))
        shards: dict[tuple[str, ...], dict[str, Shard]] = defaultdict(dict)
        for (name, dim), axes in sharded_dims(graph, specs, mesh, self.model_axes).items():
            if region := self.regions(mesh.degree(*axes)).of(graph.parameters[name], dim):
                shards[axes][name] = region.shards[graph.parameters[name]]
        values = list(graph.values)
        for at, share in self.batch_share.items():
            values[at] = values[at]._replace(size_bytes=int(values[at].size_bytes * share))
        collectives = list(dp_collectives(graph, specs, mesh, batch_axes))
        for axes, own in shards.items():
            collectives += tp_collectives(OpPropagator(replace(graph, values=values), mesh.degree(*axes)), own)
        return total_traffic(collectives)

    def for_checkpoint(self, tree: ParamTree, rules: Rules) -> "Deriver":
        """A deriver under a checkpoint's names, unless the rules match the model's own names better.

        A checkpoint may hold buffers, and its names may lack the first component of the model's.
        """
        graph, shapes, parameters = self.graph, {tensor.name: tensor.shape for tensor in tree}, {}
        for name, value in graph.parameters.items():
            shape, short = self.parameters[name].shape, name.partition(".")[2]
            parameters[short if shapes.get(name) != shape and shapes.get(short) == shape else name] = value
        others = [name for name in shapes if name not in parameters]
        built, stored = (sum(m.spec is None for m in apply_rules(each, rules, self.mesh)) for each in (self.tree, tree))
        if built < stored:
            notes = (f"Not checked, as they are no parameters of the model: {abridge(others)}.",) if others else ()
            return Deriver(graph, replace(self.tree, notes=notes), self.target)
        if absent := [name for name, at in parameters.items() if name not in shapes and graph.values[at].shape[1:]]:
            raise InputError(
                f"The checkpoint has {abridge(absent)} in another form. To check all, give its config.json."
            )
        if not others:  # they are just the parameters, so whatever the reader left out does not matter
            tree = replace(tree, notes=())
        return Deriver(replace(graph, parameters=parameters), tree, self.target)

    def _notes(self, check: Check) -> Iterator[str]:
        tp, over = self.tp, sized(self.model_axes, self.mesh)
        unsplit = self.regions(tp).unsplit_heads() if tp > 1 else {}
        for heads, names in unsplit.items():
            yield f"{heads_message(names, heads, over, gcd(*unsplit))} for less traffic. These rules keep heads whole."
        for count in {self.parameters[name].shape[dim] for name, dim in self.experts.items()}:
            if count % self.mesh.degree(*self.expert_axes):
                yield f"{count} experts stay whole over {sized(self.expert_axes, self.mesh)}. Use a divisor of that."
        for name in self.selection.unpadded:
            size = max(self.parameters[name].shape)
            padded = size + -size % tp
            yield f"{name} stays whole over {over}, which does not divide {size}. Pad that to {padded} to split it."
        explained = {
            *self.experts,
            *self.selection.shards,
            *self.selection.unpadded,
            *chain.from_iterable(unsplit.values()),
        }
        whole = {name: each for name, each in self.parameters.items() if name not in explained and len(each.shape) > 1}
        share = sum(each.size_bytes for each in whole.values()) / sum(v.size_bytes for v in self.parameters.values())
        if share > REPLICATED_SHARE and tp > 1:
            largest = sorted(whole, key=lambda name: -whole[name].size_bytes)
            yield (
                f"{share:.0%} of the model stays whole over {over}: {abridge(largest)}. Their sizes do not divide, or "
                "the ops that use them cannot be split."
            )
        if check.training_bytes_per_device > self.device.memory_bytes:
            yield (
                f"Training takes {size_text(check.training_bytes_per_device)} a device before activations, and one "
                f"{self.device.name} has {size_text(self.device.memory_bytes)}. Use a larger fsdp or model axis."
            )

    def _unknown_ops(self) -> Iterator[str]:
        """A note on the ops without sharding strategies that a sharded tensor could reach."""
        unknown = [op for op in self.graph.ops if op.strategies is None]
        learned = OpPropagator(self.graph, 1).learned if unknown else set()
        if counts := Counter(op.kind for op in unknown if not learned.isdisjoint(op.operands)):
            listed = ", ".join(f"{kind} ({count})" for kind, count in counts.most_common())
            yield f"These ops have no rule for their dimensions, so they get whole tensors: {listed}."
