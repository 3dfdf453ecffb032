"""Runs one block of a program by itself, on made-up weights and inputs, with the runtime's own code."""

import hashlib
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import fx, nn

from shardwright.core.errors import InputError, summary
from shardwright.core.graph import Graph
from shardwright.pipeline.stage_contents import operands, with_rematerialized
from shardwright.torch.batch import Batch
from shardwright.torch.kernels.liveness import Liveness
from shardwright.torch.kernels.weight_gradients import Context
from shardwright.torch.model_state import find_slots
from shardwright.torch.profile.clock import Clock
from shardwright.torch.program import Program, Source, facts
from shardwright.torch.runtime.stage_codegen import Functions


class Bench:
    def __init__(
        self, graph: Graph, program: Program, model: nn.Module, batch: Batch, compiled: bool, clock: Clock
    ) -> None:
        self.graph, self.program, self.batch, self.clock = graph, program, batch, clock
        self.slots, self.functions = find_slots(model), Functions(program, compiled)
        self.sizes = program.signature.traced.at(batch.rows, batch.rows)
        liveness = Liveness.of(program)
        self.packing = liveness and liveness.find(self._source, batch.rows)
        self.sizes = self.sizes.with_symbols(self.packing.symbols if self.packing else {})
        self.last_use = {operand: index for index, op in enumerate(graph.ops) for operand in op.inputs}

    def describe(self, block: Sequence[int]) -> str:
        """Equal for blocks that do the same work."""
        numbers: dict[fx.Node, int] = {}

        def name(node: fx.Node) -> tuple[Any, ...]:
            spec = facts(node).spec
            shape = self.sizes.shape(spec.shape) if spec and self.sizes.knows(spec.shape) else None
            return numbers.setdefault(node, len(numbers)), shape, spec and spec.dtype

        lines = []
        for index in block:
            node, op = self.program.nodes[index], self.graph.ops[index]
            arguments = fx.map_arg((node.args, node.kwargs), name)
            flops = [work.flops for work in op.passes]  # they tell what is trained, and what a mask leaves
            lines.append((op.kind, arguments, name(node), facts(node).mode, op.differentiable, flops))
        return hashlib.sha256(repr(lines).encode()).hexdigest()

    def time(self, block: Sequence[int]) -> list[float]:
        """Of the forward, the backward and the weight pass."""
        try:
            return self.clock.means_s(self._passes(block))
        except Exception as error:
            where = self.graph.ops[block[0]].calls[:1] or ["the model's own code"]
            raise InputError(
                f"Cannot time the block in {where[0]} on a microbatch of {self.batch.rows}: {summary(error)} "
                "Pin a smaller --microbatch, or leave --profile out."
            ) from error

    def _passes(self, block: Sequence[int]) -> list[Callable[[], object]]:
        graph, device = self.graph, self.clock.device
        received = sorted(operands(graph, block))
        results = [index for index in block if self.last_use.get(index, 0) > block[-1] or index == graph.loss]
        function = self.functions.build(block, received, results, defers=True)
        sources, inputs = list(map(self._source, function.sources)), list(map(self._input, received))
        deferred: list[Callable[[], None]] = []
        anchor = torch.empty(0, device=device, requires_grad=True)
        context = Context(deferred.append, anchor, torch.empty_like, (), nullcontext, {})
        roots: list[torch.Tensor] = []
        gradients: list[torch.Tensor] = []

        def forward() -> None:
            leaves = [
                value.detach().requires_grad_() if graph.ops[op].differentiable else value
                for op, value in zip(received, inputs, strict=True)
            ]
            roots[:] = [result for result in function.run(context, *sources, *leaves) if result.requires_grad]
            gradients.extend(map(torch.randn_like, roots[len(gradients) :]))

        def backward() -> None:
            with torch.autocast(device.type, enabled=False):
                torch.autograd.backward(roots, gradients)
            roots.clear()

        @torch.no_grad()
        @torch.autocast(device.type, enabled=False)
        def weight() -> None:
            while deferred:
                deferred.pop()()

        return [forward, backward, weight]

    def _input(self, op: int) -> Any:
        """Masks and positions are the batch's own."""
        if self.graph.ops[op].rematerialized:
            function = Functions(self.program, False).build(
                with_rematerialized(self.graph, [op]), [], [op], defers=False
            )
            return function.run(None, *map(self._source, function.sources))[0]
        spec = facts(self.program.nodes[op]).spec
        assert spec is not None
        return _made_up(self.sizes.shape(spec.shape), spec.dtype, spec.device, 1.0)

    def _source(self, source: Source) -> Any:
        kind, key = source
        if kind == "size":
            return self.sizes[key]
        if kind == "total":
            return self._input(self.program.nodes.index(key))
        if kind == "pattern":
            return key.pattern(self._source)
        if kind == "selection":
            return self.packing and self.packing.selected[key[1]]
        if kind == "route":
            return self.packing and self.packing.routes[key]
        if kind == "constant":
            return key
        real = self.batch.tensors[key] if kind == "input" else self.slots[key].get()
        device = "cpu" if kind == "attribute" and not real.ndim else self.clock.device
        if kind == "parameter":
            scale = 1.0 if real.ndim < 2 else max(real.shape[1:].numel(), 1) ** -0.5  # so that values stay near 1
            parameter = self.graph.parameters[key]
            return nn.Parameter(_made_up(parameter.shape, real.dtype, device, scale), parameter.trained)
        return (
            _made_up(real.shape, real.dtype, device, 1.0).abs() if real.is_meta else real.detach().to(device, copy=True)
        )


def _made_up(shape: Sequence[int], dtype: torch.dtype, device: Any, scale: float) -> torch.Tensor:
    """Zero is a valid index into anything."""
    tensor = torch.zeros(shape, dtype=dtype, device=device)
    if dtype.is_floating_point:
        return tensor.uniform_(-scale, scale)
    return tensor.logical_not_() if dtype == torch.bool else tensor
