"""One capture, described for each size of microbatch and each way to split the layers that the search asks about."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache, cached_property
from typing import Any, Literal

import torch
from torch import nn

from shardwright.core.cluster import Cluster
from shardwright.core.errors import InputError
from shardwright.core.graph import CpAttention, Graph
from shardwright.core.mesh import LayerAxes
from shardwright.core.placement import Shard
from shardwright.core.unpadding import Unpadding
from shardwright.core.workload import Workload
from shardwright.cost.compile_fusion import fuse
from shardwright.cost.time import work_s
from shardwright.pipeline.cuts import possible_cuts
from shardwright.pipeline.layer_expansion import NotRepeatingError, repeated
from shardwright.search.pinned_options import Pins
from shardwright.sharding.region_selection_ilp import Setting
from shardwright.sharding.tensor_parallel import layer_splits
from shardwright.torch.analysis.costs import with_costs
from shardwright.torch.analysis.example_rows import ExampleRows
from shardwright.torch.analysis.expert_regions import find_expert_regions
from shardwright.torch.analysis.sharding_strategies import Related, relate
from shardwright.torch.batch import Batch
from shardwright.torch.capture import capture
from shardwright.torch.capture.export import visits
from shardwright.torch.capture.external_tensors import Constants
from shardwright.torch.capture.layer_truncation import require_repeats, shortened
from shardwright.torch.capture.opaque.call_sites import OpaqueSites
from shardwright.torch.collectives import AxisGroup
from shardwright.torch.device_redirection import values_on
from shardwright.torch.frozen_models import find_frozen_models, frozen_owner, with_frozen_models
from shardwright.torch.kernels.liveness import Liveness
from shardwright.torch.model_state import find_slots
from shardwright.torch.models.losses import NoLossError, own_loss, stand_in_loss
from shardwright.torch.ops.cost_types import Cost
from shardwright.torch.passes import PassContext, chunk_losses, run_passes, split_layers, split_positions, unpad
from shardwright.torch.passes.expert_parallel import obstacle_to_placing
from shardwright.torch.profile import profiled
from shardwright.torch.program import ROWS, LossFunction, Program, Source

TYPICAL_ROWS = 8  # of a replica's batch; splits are chosen before it is known how many replicas there are
MOST_ROWS = 64


def capture_with_loss(
    model: nn.Module, loss: LossFunction, example: Batch, **options: Any
) -> tuple[Program, LossFunction]:
    """A model that has no loss is captured with a stand-in."""
    try:
        return capture(model, loss, example, **options), loss
    except NoLossError:
        return capture(model, stand_in_loss, example, **options), stand_in_loss


class PlanningGraphs:
    def __init__(
        self,
        model: nn.Module,
        stacks: Mapping[str, int],
        loss: LossFunction | None,
        example: Batch,
        device: torch.device,
        cluster: Cluster,
        workload: Workload,
        pins: Pins,
        made_up: bool = False,
        chunks_loss: bool = True,
    ) -> None:
        """Of the `stacks`, only the first layers are captured and costed.

        A `made_up` example may lack inputs that real batches have, such as images. So every parameter that is not
        frozen then counts as trained, whether the example reaches it or not.
        """
        self.loss, self.example, self.device = loss or own_loss, example, device
        self.cluster, self.workload, self.pins = cluster, workload, pins
        self._left_out = () if chunks_loss else (chunk_losses,)
        self.loss_kind: Literal["model", "custom", "stand-in"] = "custom" if loss else "model"
        self._program, self._costed = cache(self._split), cache(self._with_costs)
        self._rows, self._chosen = cache(self._example_rows), cache(self._choose)
        self._layers, self._shards = cache(self._split_layers), cache(self._choose_shards)
        self._metered: dict[Any, Cost] = {}
        self._presumed_trained = {name for name, each in model.named_parameters() if made_up and each.requires_grad}
        self._stacks, short_model = stacks, shortened(model, stacks)
        self.frozen = find_frozen_models(model, loss)
        while True:  # the loss may name a frozen model that it does not call, which is left alone
            self.model, self.short_model = (with_frozen_models(each, self.frozen) for each in (model, short_model))
            self._constants, self._sites = Constants(self.model, device), OpaqueSites(self.short_model)
            self.whole, self._exact = self._captures()
            called = {frozen_owner(name) for op in self.whole.graph.ops for name in op.parameters}
            if called.issuperset(self.frozen):
                break
            self.frozen = {name: each for name, each in self.frozen.items() if name in called}
        slots = find_slots(self.model).values()
        self._buffer_bytes = sum(slot.get().nbytes for slot in slots if slot.kind != "parameter")
        self.pins = self._demanded(pins)
        if stacks:
            parameters = self.whole.graph.parameters
            if any(
                each.requires_grad and not parameters[name].trained
                for name, each in self.short_model.named_parameters()
            ):
                raise NotRepeatingError  # a later layer may be what it is for
            # This also finds the constants of the layers that were left out.
            whole, short = (
                visits(each, self.loss, example, device, self._constants) for each in (self.model, self.short_model)
            )
            require_repeats(whole, short, stacks)

    def graph(self, rows: int, axes: LayerAxes) -> Graph:
        return self._grown(self._short(rows, axes), self._chosen(axes))

    def profiled(self, rows: int, axes: LayerAxes) -> Graph:
        return self._grown(self._profiled(self._chosen(axes), self._short(rows, axes), rows), self._chosen(axes))

    def plain(self, rows: int, profile: bool) -> Graph:
        """As other tools run the model: with its padding, and with whole logits."""
        short = self._timed(self._plain_program, rows)
        return self._grown(self._profiled(self._plain_program, short, rows) if profile else short)

    def packed_or_padded(self, rows: int, axes: LayerAxes, packs: bool) -> Graph:
        """Like `graph`, but the caller chooses whether the tokens are packed."""
        return self._grown(self._timed(self._program(axes, packs), rows))

    def _demanded(self, pins: Pins) -> Pins:
        """With those that keep the result from depending on the planner's choice."""
        mixing, calls = self.whole.mixing, self.whole.opaque_calls
        if any(call.draws for call in calls):
            pins = replace(pins, tp=pins.tp or 1)
        if not (mixing and (mixing.indivisible or (calls and pins.microbatch is None))):
            return pins
        # Only the user may give each replica a part of the batch. A model without cuts gets idle replicas until then.
        spare = self.cluster.size // ((pins.tp or 1) * (pins.cp or 1))
        has_stages = not calls or pins.pp or len(possible_cuts(self.whole.graph)) + 1 >= spare
        dp = pins.dp or (1 if has_stages else spare)
        return replace(pins, dp=dp, microbatch=self.workload.microbatches(1, dp))

    def _profiled(self, program: Program, short: Graph, rows: int) -> Graph:
        example = self.example.picked(self._rows(program).typical_rows(rows), self.whole.signature.batched)
        return profiled(short, program, self.model, example, self.cluster, self.workload, self.device)

    def _captures(self) -> tuple[Program, Program]:
        """The programs of the example and of a microbatch. They differ only if the model mixes examples."""
        whole = self._capture(self.example)
        if whole.mixing and not whole.mixing.indivisible and self.pins.microbatch:
            part = self.example.resized(self.pins.microbatch, whole.signature.batched)
            return whole, self._capture(part) if whole.signature.bind(part) is None else whole
        return whole, whole

    def _capture(self, example: Batch) -> Program:
        program, self.loss = capture_with_loss(
            self.short_model, self.loss, example, device=self.device, constants=self._constants, sites=self._sites
        )
        if self.loss is stand_in_loss:
            self.loss_kind = "stand-in"
        self._as_written = program  # the last capture is that of a microbatch
        return run_passes(program, PassContext(), stop=split_layers, without=self._left_out)

    @cached_property
    def _plain_program(self) -> Program:
        return run_passes(self._as_written, PassContext(), without=(chunk_losses, unpad))

    def _short(self, rows: int, axes: LayerAxes) -> Graph:
        """Its times are those of an average microbatch, and its memory is that of the fullest."""
        program = self._chosen(axes)
        typical, example = self._timed(program, rows), self._rows(program)
        if example.fullest(rows) == example.typical(rows):
            return typical
        pairs = zip(self._costed(program, rows, fullest=True).ops, typical.ops, strict=True)
        works = ("forward", "backward", "weight", "repeated_flops")
        ops = tuple(replace(op, **{name: getattr(its, name) for name in works}) for op, its in pairs)
        return replace(typical, ops=ops, example_bytes=2 * typical.example_bytes)  # rows are copied to be dealt out

    def _timed(self, program: Program, rows: int) -> Graph:
        graph = self._costed(program, rows)
        return fuse(graph) if self.workload.compile else graph

    def _grown(self, short: Graph, program: Program | None = None) -> Graph:
        graph, unpadding = repeated(short, self._stacks), self._unpadding
        if unpadding and program and Liveness.of(program):
            unpadding = replace(unpadding, enabled=True)
        computed = unpadding.mean.tokens / unpadding.mean.positions if unpadding and unpadding.enabled else 0
        return replace(
            graph,
            buffer_bytes=self._buffer_bytes + self._constants.size_bytes,
            mixing=self.whole.graph.mixing,
            example_tokens=round(graph.example_tokens * (computed or 1)),
            example_flops=self._example_flops,
            unpadding=unpadding,
        )

    @cached_property
    def _unpadding(self) -> Unpadding | None:
        """Judged on the unsplit model, in the largest microbatch that the search is likely to choose."""
        program = self._program(LayerAxes(), True)
        if not (example := self._rows(program)).liveness:
            return None
        rows = self.pins.microbatch or min(self.workload.rows(self.pins.dp or self.cluster.size), MOST_ROWS)
        short = self._timed(program, rows)
        ops = (replace(op, kind=example.kind(node) or "") for op, node in zip(short.ops, program.nodes, strict=True))
        unpadded = repeated(replace(short, ops=tuple(ops)), self._stacks)
        padded = repeated(self._timed(self._program(LayerAxes(), False), rows), self._stacks)
        return example.unpadding(unpadded, padded, rows, self.cluster.device(0))

    @property
    def _unpads(self) -> bool:
        return self._unpadding is None or self._unpadding.enabled

    @cached_property
    def _related(self) -> Related:
        return relate(self._exact, self.pins.microbatch or min(self.workload.batch, TYPICAL_ROWS))

    @cached_property
    def _example_flops(self) -> float:
        rows = self.pins.microbatch or 1
        ops = repeated(self._costed(self._program(LayerAxes(), self._unpads), rows), self._stacks).ops
        return sum(sum(work.flops for work in op.passes) - op.repeated_flops for op in ops) / rows

    def _with_costs(self, program: Program, rows: int, fullest: bool = False) -> Graph:
        cluster, example = self.cluster, self._rows(program)
        contents = example.fullest(rows) if fullest else example.typical(rows)
        tp, cp, ep = program.graph.axes
        links = {"tp": cluster.link_among(tp), "cp": cluster.all_to_all_link(cp, tp), "ep": cluster.all_to_all_link(ep)}
        graph = with_costs(program, rows, cluster.platform, links, contents, self._metered)
        parameters = {
            name: replace(
                parameter,
                trained=parameter.trained or name in self._presumed_trained,
                experts=self._experts.get(name, 0),
            )
            for name, parameter in graph.parameters.items()
        }
        return replace(graph, parameters=parameters)

    def _example_rows(self, program: Program) -> ExampleRows:
        """A plan is priced for batches whose masks and labels are like the example's."""
        slots, sizes = find_slots(self.short_model), program.signature.traced
        example = self.example.resized(sizes[ROWS], program.signature.batched)

        def value_of(source: Source) -> Any:
            kind, key = source
            if kind in ("size", "constant"):
                return sizes[key] if kind == "size" else key
            return example.tensors[key] if kind == "input" else values_on(self.device, slots[key].get())

        return ExampleRows(program, value_of)

    @cached_property
    def _experts(self) -> dict[str, int]:
        """The parameters that `ep` could cut, each with the number of its experts."""
        program, parameters = self._exact, self._exact.graph.parameters
        regions = (
            [] if obstacle_to_placing(program) else find_expert_regions(program.fx_graph, program.signature.traced)
        )
        return {name: parameters[name].shape[0] for region in regions for name in region.parameters}

    def _choose(self, axes: LayerAxes) -> Program:
        """With the faster way to reach attention under `cp`. Tokens can be dealt out only if they are packed."""
        if axes.cp == 1 and (self._unpads or axes.tp == 1):
            return self._program(axes, self._unpads)
        if axes.cp == 1:  # sequence parallelism saves memory that is worth some launches, but not slower kernels
            return min(self._program(axes, True), self._program(axes, False), key=self._computing_s)
        program = self._program(axes, True, self.pins.cp_attention)
        if Liveness.of(program) is None:
            raise InputError(
                f"cp={axes.cp} shares out the positions of a row, and no layer keeps those apart. Use cp=1."
            )
        if self.pins.cp_attention or program.graph.cp_attention != "all-to-all":
            return program

        def time_s(program: Program) -> float:
            ops = self._costed(program, self.pins.microbatch or 1).ops
            return sum(work_s(work, self.cluster.device(0)) for op in ops for work in op.passes)

        return min(program, self._program(axes, True, "all-gather"), key=time_s)

    def _computing_s(self, program: Program) -> float:
        works = (
            work
            for op in self._timed(program, self.pins.microbatch or 1).ops
            for work in op.passes
            if not work.waiting_s
        )
        return sum(work_s(replace(work, kernels=0), self.cluster.device(0)) for work in works)

    def _split(self, axes: LayerAxes, unpads: bool, attention: CpAttention | None = None) -> Program:
        """What the first rank of each group runs, whose shards are the largest."""
        if axes.ep > 1 and not self._experts:
            cause = (
                "The model has no experts whose weights are stacked for a grouped product, and used for nothing else"
            )
            raise InputError(f"{obstacle_to_placing(self._exact) or cause}. Use ep=1.")
        if uneven := [count for count in self._experts.values() if count % axes.ep]:
            raise InputError(f"{uneven[0]} experts cannot be shared among ep={axes.ep}. Use a divisor of that.")
        tp, cp, ep = map(AxisGroup, axes)
        context = PassContext(tp, unpad=unpads, cp_group=cp, cp_attention=attention, ep_group=ep)
        context = replace(context, experts=self._experts if axes.ep > 1 else ())
        return run_passes(self._layers(axes.tp, axes.ep > 1, unpads, min(axes.cp, 2)), context, start=split_positions)

    def _split_layers(self, tp: int, places_experts: bool, unpads: bool, cp: int) -> Program:
        """The passes that many choices share. They ask only whether `cp` is above 1."""
        context = PassContext(unpad=unpads, cp_group=AxisGroup(cp))
        if tp > 1:
            placed = {name.rpartition(".")[0] for name in self._experts if places_experts}  # with the experts' biases
            shards = {name: each for name, each in self._shards(tp).items() if name.rpartition(".")[0] not in placed}
            context = replace(context, tp_group=AxisGroup(tp), shards=shards, related=self._related)
        return run_passes(self._exact, context, start=split_layers, stop=split_positions)

    def _choose_shards(self, tp: int) -> Mapping[str, Shard]:
        if isinstance(self.pins.rules, Mapping):
            return self.pins.rules
        setting = Setting(self.cluster.device(0), self.cluster.link_among(tp), self.workload.optimizer)
        return layer_splits(self._related.relations, tp, setting, self.pins.rules)
