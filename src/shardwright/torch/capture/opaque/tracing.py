"""Puts one op in a trace for each opaque call.

Export can record only operators, so the call and each of its results are first an operator of ours that does nothing.
"""

import operator
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, fx

from shardwright.core.graph import Call
from shardwright.torch.capture.opaque.arguments import Existed, arguments_of, can_be_kept, sizes_of
from shardwright.torch.capture.opaque.call_sites import WHOLE_LOSS, Invocation, WidenError
from shardwright.torch.capture.opaque.probe_run import Subject
from shardwright.torch.capture.opaque.probing import KnownCall
from shardwright.torch.capture.opaque.result_shapes import result_shapes
from shardwright.torch.capture.python.bytecode_tracer import Tracer
from shardwright.torch.device_redirection import CudaMeaning
from shardwright.torch.internals import assume_equal, example_value, function_modes, tree_leaves, tree_unflatten
from shardwright.torch.kernels.opaque_call import (
    ANY_SIZE,
    Arguments,
    LabelCount,
    OpaqueKernel,
    Result,
    blanked,
    configs_with_cache,
    filled,
)
from shardwright.torch.nodes import operations
from shardwright.torch.program import Opaque, facts


@torch.library.custom_op("shardwright::traced_call", mutates_args=())
def _traced_call(
    number: int, tensors: list[Tensor], sizes: list[int], shapes: list[int], parameters: list[Tensor]
) -> Tensor:
    raise NotImplementedError


@torch.library.custom_op("shardwright::traced_result", mutates_args=())
def _traced_result(call: Tensor, position: int, shape: list[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    raise NotImplementedError


@_traced_result.register_fake
def _(call: Tensor, position: int, shape: list[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    sizes = [
        torch.library.get_ctx().new_dynamic_size() if type(size) is int and size == ANY_SIZE else size for size in shape
    ]
    return torch.empty(sizes, dtype=dtype, device=device)


_traced_call.register_fake(lambda *_: torch.empty((), dtype=torch.float32, device="cpu"))
for _op in _traced_call, _traced_result:
    _op.register_autograd(lambda *_: None)  # so that the trace shows which parameters the loss reaches
fx.node.has_side_effect(torch.ops.shardwright.traced_call.default)


class OpaqueTracer:
    """For the traces of one set of opaque calls."""

    def __init__(self, subject: Subject, known: Sequence[KnownCall]) -> None:
        self.subject, self.known, self._configs = subject, known, configs_with_cache(subject.model)
        self._traced: list[tuple[OpaqueKernel, Opaque, str | None]] = []  # each with its module's path

    @contextmanager
    def tracing(self, tracer: Tracer) -> Iterator[Callable[[], None]]:
        """Around one pass. What it yields is called once all of our own torch function modes have been entered."""
        traced: list[Any] = []
        own_modes: list[Any] = []

        @tracer.paused()
        def handle(invocation: Invocation) -> Any:
            existed = tracer.reads.knows
            number, given = len(traced), arguments_of(invocation, existed)
            if not self._is_as_probed(number, invocation, given, existed):
                frames = [frame for frame, _ in traceback.walk_stack(sys._getframe())]
                raise WidenError(invocation.site, self.subject.sites.around(frames))
            traced.append(self._described(self.known[number], invocation, given, function_modes()[len(own_modes) :]))
            return self._results(number, given, traced[-1][0])

        with self.subject.sites.intercepted(handle):
            yield lambda: own_modes.extend(function_modes())
        if len(traced) < len(self.known):
            raise self.known[len(traced)].probed.widened()
        self._traced = self._traced or traced

    def _is_as_probed(self, number: int, invocation: Invocation, given: Arguments, existed: Existed) -> bool:
        if number >= len(self.known) or (known := self.known[number]).probed.site != invocation.site:
            return False
        objects = (leaf for leaf in given.leaves if not isinstance(leaf, Tensor | torch.SymInt))
        sizes = list(map(example_value, sizes_of(given)))
        pairs = zip(sizes, known.runs[0].sizes, strict=False)
        same_sizes = len(sizes) == len(known.runs[0].sizes) and all(own in (None, probed) for own, probed in pairs)
        return same_sizes and all(can_be_kept(leaf, existed) for leaf in objects)

    def _described(
        self, known: KnownCall, invocation: Invocation, given: Arguments, modes: list[Any]
    ) -> tuple[OpaqueKernel, Opaque, str | None]:
        call, rules, sites = known.probed, known.finding.reductions, self.subject.sites
        counts = {at: rule for at, rule in rules.items() if isinstance(rule, LabelCount)}
        results = tuple(Result(result.dtype, result.device, counts.get(at)) for at, result in enumerate(call.results))
        modes = [CudaMeaning(self.subject.device), *modes] if known.names_cuda else modes
        kernel = OpaqueKernel(
            call.site.name,
            invocation.function,
            blanked(given),
            call.overwritten,
            tuple(at for at, each in enumerate(call.given.tensors) if each.requires_grad and not each.is_leaf),
            call.returned,
            results,
            tuple(modes),
            self._configs,
        )
        # A branch that no run has taken may change a buffer or a value, as in a rotary embedding that grows.
        has_buffers = any(True for module in call.modules for _ in module.buffers())
        may_change = bool(call.modules) and (call.log.reads_statistic or (has_buffers and call.log.reads_values))
        assert call.cost is not None
        opaque = Opaque(
            f"{call.site.name}: {sites.reasons[call.site]}",
            call.cost,
            known.runs[0].shapes,
            known.state.names,
            independent=known.finding.independent,
            indivisible=known.indivisible,
            summed=frozenset(at for at, rule in rules.items() if rule == "sum" or at in counts),
            averaged=frozenset(at for at, rule in rules.items() if rule == "mean"),
            shared=frozenset(
                at for at, rule in rules.items() if rule == "same" and results[at].dtype.is_floating_point
            ),
            replayable=not (known.state.names or known.state.has_effects or may_change or call.log.communicates),
            has_own_backward=call.has_own_backward,
            draws=known.state.draws,
            is_whole_pass=call.site == WHOLE_LOSS,
            communicates=call.log.communicates,
        )
        return kernel, opaque, sites.paths.get(id(invocation.args[0])) if call.site.calls_module else None

    def _results(self, number: int, given: Arguments, kernel: OpaqueKernel) -> Any:
        known, sizes = self.known[number], sizes_of(given)
        call = known.probed
        if call.log.reads_values or len(known.runs) == 1:
            _fix_list_lengths(sizes, known)
        shapes = result_shapes(sizes, known.runs, call.log.reads_values or known.state.draws, known.rows_varied)
        symbolic = [leaf for leaf in given.leaves if isinstance(leaf, torch.SymInt)]
        parameters = [self.subject.slots[name].get() for name in known.parameters]
        handle = _traced_call(number, given.tensors, symbolic, tree_leaves(shapes), parameters)
        results = []
        for at, (shape, (dtype, device, mean_over)) in enumerate(zip(shapes, kernel.results, strict=True)):
            wide = torch.promote_types(dtype, torch.float32) if mean_over else dtype
            result = _traced_result(handle, at, shape, wide, device)
            results.append((result / mean_over.of(given.tensors).clamp(min=1e-12)).to(dtype) if mean_over else result)
        returned = len(results) - len(call.overwritten)
        for at, result in zip(call.overwritten, results[returned:], strict=True):
            given.tensors[at].copy_(result)
        return tree_unflatten(*filled(call.returned, results[:returned]))

    def put_in(self, graph: fx.Graph) -> None:
        """Turns our operators, in the first of the traces, into the ops that make the calls."""
        calls: dict[str, int] = {}
        for node in operations(graph):
            known = facts(node)
            if node.target is torch.ops.shardwright.traced_result.default:
                node.target, node.args = operator.getitem, node.args[:2]
            elif node.target is torch.ops.shardwright.traced_call.default:
                number, tensors, sizes, flat, parameters = node.args
                (kernel, known.opaque, path), remaining = self._traced[number], iter(flat)  # type: ignore[index, arg-type]
                shapes = [[next(remaining) for _ in each.shape] for each in self.known[number].probed.results]  # type: ignore[index]
                node.target, node.args = kernel.as_op(), (tensors, sizes, shapes, parameters)
                known.spec, known.updates = None, known.opaque.state
                if path and path not in (call.path for call in known.calls):  # it has a `__call__` of its own
                    calls[path] = calls.get(path, 0) + 1
                    known.calls += (Call(path, calls[path]),)
                for result in node.users:
                    facts(result).calls = known.calls


def _fix_list_lengths(sizes: Sequence[Any], known: KnownCall) -> None:
    """A list among the results may have an item for each of something, such as images. The trace is for that many."""
    result = tree_unflatten(*known.probed.returned)
    members = [result, *(result.values() if isinstance(result, dict) else result if isinstance(result, tuple) else ())]
    lengths = {len(member) for member in members if type(member) in (list, tuple)}
    for size, seen in zip(sizes, zip(*(run.sizes for run in known.runs), strict=True), strict=True):
        if len(set(seen)) == 1 and seen[0] in lengths and not known.rows_varied:
            assume_equal(size, seen[0])
