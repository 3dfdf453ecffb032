"""Turns ops of a captured program into straight-line Python that drops each tensor after its last use."""

import operator
from collections.abc import Callable, Collection, Sequence, Set
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.utils.checkpoint import checkpoint

from shardwright.pipeline.recomputable_ops import Selection
from shardwright.torch.internals import may_return_view
from shardwright.torch.kernels import matmul, weight_gradients
from shardwright.torch.nodes import producer
from shardwright.torch.ops.matmul import Linear, linear_layer
from shardwright.torch.ops.registry import must_round_like_torch
from shardwright.torch.program import Mode, Program, Source, facts
from shardwright.torch.runtime.selective_checkpointing import checkpoint_selectively


class Function(NamedTuple):
    """`run(context, *sources, *received)` returns the results that were asked for."""

    run: Callable[..., tuple[Any, ...]]
    sources: tuple[Source, ...]
    changes: tuple[int, ...]  # the positions of the sources that it updates


class Functions:
    """With `compiled`, the ops between one product with a weight and the next go through `torch.compile`.

    The compiler would call the same kernels for the products. Leaving them out lets their weight gradients be deferred,
    and makes pieces that repeat from block to block, so each is compiled once.
    """

    def __init__(self, program: Program, compiled: bool) -> None:
        self.program, self.compiled = program, compiled
        self.like_torch = must_round_like_torch(program.graph)
        self._pieces: dict[Any, Callable[..., tuple[Any, ...]]] = {}

    def build(
        self,
        ops: Sequence[int],
        received: Sequence[int],
        results: Sequence[int],
        defers: bool,
        selection: Selection | None = None,
        unread_layers: Collection[int] = (),
    ) -> Function:
        groups = (ops, received, results, *(selection or Selection()), unread_layers)
        nodes, inputs, outputs, again, casts, unread = ([self.program.nodes[op] for op in group] for group in groups)
        read = dict.fromkeys(value for node in nodes for value in node.all_input_nodes)
        sources = {value: source for value in read if (source := self.program.source(value))}
        code = _Code([*sources, *inputs], defers, self.like_torch, set(again), set(casts), set(unread))
        # Masks and positions are cheap, and their padded sizes would only cause more compilations.
        eager = {node for op, node in zip(ops, nodes, strict=True) if self.program.graph.ops[op].rematerialized}

        def kind(node: fx.Node) -> tuple[bool, bool]:
            return self.compiled and node not in eager and _may_compile(node), node in code.again

        compiled = []
        for (compiles, replays), group in groupby(nodes, kind):
            piece = list(group)
            if compiles and sum(not facts(node).view for node in piece) > 1:
                others = {*nodes, *outputs}.difference(piece)
                compiled.append(self._add_compiled(code, piece, others, outputs, replays))
            else:
                for node in piece:
                    code.add(node)
        updated = {name for node in nodes for name in facts(node).updates}
        changes = [at for at, (_, key) in enumerate(sources.values()) if isinstance(key, str) and key in updated]
        return Function(code.finish(outputs, compiled, sources).forward, tuple(sources.values()), tuple(changes))

    def _add_compiled(
        self,
        code: "_Code",
        piece: list[fx.Node],
        others: Collection[fx.Node],
        outputs: Collection[fx.Node],
        replays: bool,
    ) -> fx.Node:
        members = set(piece)
        inputs = list(dict.fromkeys(value for node in piece for value in node.all_input_nodes if value not in members))
        results = [node for node in piece if node in outputs or any(user in others for user in node.users)]
        inner = _Code(inputs, defers=False, like_torch=True)
        for node in piece:
            inner.add(node)
        module = inner.finish(results)
        key = (module.code, replays, *(node.target for node in piece), *(facts(value).spec for value in inputs))
        if key not in self._pieces:
            forward = _saving_only_inputs(module.forward, 1 + len(inputs)) if replays else module.forward
            # torch's own random numbers are the same whichever way a piece is compiled, which a replay relies on.
            self._pieces[key] = torch.compile(forward, options={"fallback_random": True})
        compiled = self._pieces[key]

        def run_compiled(*args: Any) -> Any:
            return compiled(None, *args)

        call = code.call(run_compiled, tuple(code.copies[value] for value in inputs), replays)
        for position, node in enumerate(results):
            code.copies[node] = code.call(operator.getitem, (call, position), replays)
            code.outside.add(node)
        return call


def _saving_only_inputs(function: Callable[..., Any], arguments: int) -> Callable[..., Any]:
    """It has code of its own, since the compiler allows each piece of code only a few compilations."""

    def checkpointed(*args: Any) -> Any:
        return checkpoint(function, *args, use_reentrant=False)

    graph = fx.Graph()
    graph.output(graph.call_function(checkpointed, tuple(graph.placeholder(f"input_{at}") for at in range(arguments))))
    return fx.GraphModule(torch.nn.Module(), graph).forward


def _may_compile(node: fx.Node) -> bool:
    known = facts(node)
    return (
        not (
            known.product
            or known.kernel
            or facts(producer(node)).opaque
            or known.updates
            or known.redistribute
            or known.random_per_rank
        )
        and known.mode == Mode()
        and not _frozen_layer(node)
    )


def _frozen_layer(node: fx.Node) -> Linear | None:
    """A linear layer that gets no weight gradient from us, if we have a quicker kernel for it."""
    known = facts(node)
    usual = (
        known.spec
        and known.spec.device.type == "cpu"
        and known.mode == Mode()
        and not (known.in_place or known.product)
    )
    layer = linear_layer(node) if usual and matmul.prefers_onednn() else None
    return layer if layer and facts(layer.matrix).parameter else None


class _Code:
    def __init__(
        self,
        inputs: Sequence[fx.Node],
        defers: bool,
        like_torch: bool,
        again: Set[fx.Node] = frozenset(),
        casts: Set[fx.Node] = frozenset(),
        unread: Set[fx.Node] = frozenset(),
    ) -> None:
        """With `like_torch`, the forward pass of a linear layer rounds as the plain model's does.

        The backward pass runs the ops in `again` once more, and casts the inputs of the layers in `casts` once more.
        It never reads the results of the layers in `unread`.
        """
        self.again, self.casts, self.unread = again, casts, unread
        self.replayed: set[fx.Node] = set()  # the calls that do so
        self.graph, self.defers, self.outside, self.like_torch = fx.Graph(), defers, set(inputs), like_torch
        self.context = self.graph.placeholder("context")
        self.copies = {node: self.graph.placeholder(f"input_{position}") for position, node in enumerate(inputs)}

    def add(self, node: fx.Node) -> None:
        known, product = facts(node), facts(node).product
        target: Any = known.mode.apply(node.target)  # type: ignore[arg-type]
        target = known.random_per_rank.with_own_random_numbers(target) if known.random_per_rank else target
        args: Any
        args, kwargs = fx.map_arg((node.args, node.kwargs), self.copies.__getitem__)
        replays = node in self.again
        if known.in_place and not self._may_overwrite(node.all_input_nodes[0], replays):
            args = (self.call(torch.ops.aten.clone.default, args[:1], replays), *args[1:])
        if product and product.kind != "other":
            target = weight_gradients.lookup if product.kind == "lookup" else weight_gradients.linear
            layout = (
                ()
                if product.kind == "lookup"
                else (product.kind == "matmul", known.spec and known.spec.dtype, self.like_torch, node in self.unread)
            )
            operand, *weights = fx.map_arg(tuple(product[1:]), self.copies.__getitem__)
            if node in self.casts and layout:
                operand = self.call(torch.ops.aten.to.dtype, (operand, layout[1]), replays=True)
            args, kwargs = (self.context, operand, *weights, *layout), {}
        elif product and self.defers and self.again.isdisjoint(node.all_input_nodes):  # it would hold on to those
            target, args = weight_gradients.parted(target), (self.context, *args)
        elif layer := _frozen_layer(node):
            target, args, kwargs = (
                matmul.frozen_linear,
                fx.map_arg((*layer, self.like_torch), self.copies.__getitem__),
                {},
            )
        elif known.kernel == "with context":
            args = (self.context, *args)
        self.copies[node] = self.call(target, args, replays, kwargs)

    def call(self, target: Callable[..., Any], args: tuple[Any, ...], replays: bool, kwargs: Any = None) -> fx.Node:
        call = self.graph.call_function(target, args, kwargs)
        if replays:
            self.replayed.add(call)
        return call

    def finish(
        self, results: Sequence[fx.Node], compiled: Collection[fx.Node] = (), sources: Collection[fx.Node] = ()
    ) -> fx.GraphModule:
        self.graph.output(tuple(self.copies[node] for node in results))
        if self.replayed:
            checkpoint_selectively(self.graph, self.replayed, set(compiled), {self.copies[node] for node in sources})
        return fx.GraphModule(torch.nn.Module(), self.graph)

    def _may_overwrite(self, operand: fx.Node, replays: bool) -> bool:
        """A replay needs its inputs as they were, and what it restores must not have changed since it was made."""
        return is_spare(operand, self.outside) and replays == (operand in self.again)


def is_spare(node: fx.Node, outside: Collection[fx.Node]) -> bool:
    """Whether a tensor has memory of its own that only one op will ever look at."""
    if node in outside or len(node.users) > 1:
        return False
    return not (facts(node).view or facts(node).product or may_return_view(node.target))
