"""Cuts a captured program into the stages that one rank runs."""

import zlib
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from torch import fx

from shardwright.core.errors import InputError
from shardwright.core.names import abridge
from shardwright.core.plan import Plan, Stage
from shardwright.core.schedule import Phase
from shardwright.pipeline.block_collectives import WeightUse, match_blocks
from shardwright.pipeline.cuts import block_bounds
from shardwright.pipeline.module_assignment import assign
from shardwright.pipeline.recomputable_ops import RecomputableOps
from shardwright.pipeline.recompute_instead_of_send import with_copies
from shardwright.pipeline.recompute_segments import Checkpointing, Segment, split_stage, stage_blocks
from shardwright.pipeline.stage_contents import partition
from shardwright.torch.kernels.liveness import Liveness
from shardwright.torch.ops import Trait, has
from shardwright.torch.program import Program, Spec, facts
from shardwright.torch.runtime.stage_codegen import Function, Functions


class Crossing(NamedTuple):
    """A tensor that goes from one stage to another."""

    op: int
    spec: Spec
    differentiable: bool
    memory_order: tuple[int, ...]  # it travels in this order of dimensions, so it needs no copy and keeps its layout


class LocalSegment(NamedTuple):
    function: Function
    received: tuple[int, ...]
    results: tuple[int, ...]
    recomputed: bool  # as a whole. A selective segment's function does its own recomputing
    block: int  # of the plan's, under FSDP
    opaque_parameters: tuple[str, ...]  # those that its opaque calls look for in the model
    keeps_state: bool  # one of those calls does, and so may do in one step what it does not in another


class LocalStage(NamedTuple):
    segments: tuple[LocalSegment, ...]
    results: tuple[int, ...]
    frees_weights: bool

    def within(self, block: int) -> list[LocalSegment]:
        return [segment for segment in self.segments if segment.block == block]


class LocalPipeline:
    """One program under one plan, as one rank sees it."""

    def __init__(self, program: Program, plan: Plan, device: int) -> None:
        self.program, self.liveness = program, Liveness.of(program)
        self._graph = graph = with_copies(program.graph, plan.copied)
        assignment = assign(graph, [stage.modules for stage in plan.stages])
        split = partition(graph, assignment, [stage.device for stage in plan.stages])
        self.edges, self._devices = split.edges, [None if at is None else split.placement[at] for at in assignment]
        uses = Counter(name for op in graph.ops for name in op.parameters)
        self.used_once = {name for name, count in uses.items() if count == 1 and graph.parameters[name].trained}
        self.used_once.difference_update(plan.copied)
        opaque = {op: known for op, node in enumerate(program.nodes) if (known := facts(node).opaque)}
        self.used_once -= {name for op in opaque if opaque[op].has_own_backward for name in graph.ops[op].parameters}
        self.ignored_arguments = {op: vars(program.nodes[op].target)["kernel"].ignored for op in opaque}
        self.draws = any(known.draws and self._devices[op] == device for op, known in opaque.items())
        # Autograd may adopt a view of an activation's gradient as a parameter's first, and later add to it in place,
        # while a weight pass or a transfer still needs it. These start from zeros instead. The others never adopt one.
        self.start_from_zeros = {
            name
            for op in graph.ops
            for name in op.parameters
            if op.differentiable and not has(op.kind, Trait.OWN_GRADIENT)
            if not (op.defers and len(graph.parameters[name].shape) > 1)
            if not op.opaque or plan.stages[1:] or plan.stages[0].pace.deferred
        }
        self.pools = [node for node in program.nodes if facts(node).pools]
        self.crossings: dict[tuple[Phase, int, int], list[Crossing]] = {}
        for (source, target), ops in split.crossings.items():
            values = self.crossings["forward", source, target] = list(map(self._crossing, ops))
            self.crossings["backward", target, source] = [value for value in values if value.differentiable]
        self.trained = frozenset(name for name, parameter in graph.parameters.items() if parameter.trained)
        self.opaque_only = self.trained.difference(
            *(op.parameters for op in graph.ops if op.differentiable and not op.opaque)
        )
        self.updaters: dict[str, int] = {}  # the device that changes each buffer
        self.stages: dict[int, LocalStage] = {}
        self._functions = Functions(program, plan.workload.compile)
        has_blocks = any(Checkpointing.of(stage) or stage.blocks for stage in plan.stages)
        moves = enumerate(facts(node).redistribute for node in program.nodes)
        collectives = {index for index, op in moves if op and op.move.collective}
        collectives.update(index for index, op in enumerate(graph.ops) if has(op.kind, Trait.ALL_TO_ALL))
        exchanges = []
        self._recomputable = RecomputableOps(graph, block_bounds(graph) if has_blocks else (), collectives)
        self.weight_use = WeightUse()  # under FSDP
        for index, (stage, ops) in enumerate(zip(plan.stages, split.ops, strict=True)):
            held = {name for other in plan.stages if other.device == stage.device for name in other.parameters}
            strays = [name for op in ops for name in graph.ops[op].parameters if name not in held]
            if strays:
                raise InputError(
                    f"For this batch stage {index} uses {abridge(strays)}, which the plan did not put on device "
                    f"{stage.device}. Plan again, with this loss and an example that has the same arguments."
                )
            self.updaters.update((name, stage.device) for op in ops for name in graph.ops[op].updates)
            results = split.sent(index) | {graph.loss, *program.outputs.values()}.intersection(ops)
            if stage.device == device or plan.fully_sharded:
                segments = self._segments(stage, ops, results)
                blocks, use = match_blocks(graph, segments, stage.blocks)
                self.weight_use = WeightUse.union([self.weight_use, use]) if plan.fully_sharded else WeightUse()
            if stage.device == device:
                exchanges += [
                    (index, block, segment.recomputed, graph.ops[op].differentiable)
                    for segment, block in zip(segments, blocks, strict=True)
                    for op in segment.ops
                    if graph.ops[op].kind in ("dispatch", "combine")
                ]
                local = (self._local(stage, *each) for each in zip(segments, blocks, strict=True))
                self.stages[index] = LocalStage(tuple(local), tuple(sorted(results)), plan.fully_sharded)
        functions = (segment.function for stage in self.stages.values() for segment in stage.segments)
        self.masks = {key: None for function in functions for kind, key in function.sources if kind == "pattern"}.keys()
        form = [op.kind for op in graph.ops], split.crossings, sorted(self.trained), program.mixing is None
        self.digest, self.exchanges = (zlib.crc32(repr(each).encode()) for each in (form, exchanges))
        self._from_batch: dict[tuple[fx.Node, ...], Function] = {}

    def device_of(self, op: int) -> int:
        return self._devices[op] or 0

    def from_batch(self, node: fx.Node, *given: fx.Node) -> Function:
        """Computes a node that needs no parameter. It takes the values of the `given` nodes as they are."""
        if (node, *given) not in self._from_batch:
            result, *received = map(self.program.nodes.index, (node, *given))
            needed = {result}
            for op in range(result, -1, -1):
                needed.update(self.program.graph.ops[op].inputs if op in needed and op not in received else ())
            ops = sorted(needed.difference(received))
            self._from_batch[node, *given] = Functions(self.program, False).build(ops, received, [result], defers=False)
        return self._from_batch[node, *given]

    def _segments(self, stage: Stage, ops: Sequence[int], results: Collection[int]) -> list[Segment]:
        blocks = stage_blocks(self._graph, ops, self._recomputable.bounds)
        return split_stage(self._recomputable, blocks, results, Checkpointing.of(stage), by_block=bool(stage.blocks))

    def _local(self, stage: Stage, segment: Segment, block: int) -> LocalSegment:
        received, made = tuple(sorted(segment.received)), tuple(sorted(segment.results))
        unread = self._recomputable.unread_layers(segment.ops) if segment.recomputed_whole else ()
        defers = stage.pace.deferred > 0
        function = self._functions.build(segment.ops, received, made, defers, segment.selection, unread)
        ops = [self._graph.ops[op] for op in segment.ops]
        looked_for = tuple(dict.fromkeys(name for op in ops if op.opaque for name in op.parameters))
        keeps_state = not all(op.replayable for op in ops)
        return LocalSegment(function, received, made, segment.recomputed_whole, block, looked_for, keeps_state)

    def _crossing(self, op: int) -> Crossing:
        spec = facts(self.program.nodes[op]).spec
        assert spec is not None
        strides = self.program.signature.traced.shape(spec.strides)
        order = sorted(range(len(strides)), key=lambda dim: -strides[dim]) if all(strides) else range(len(strides))
        return Crossing(op, spec, self.program.graph.ops[op].differentiable, tuple(order))
