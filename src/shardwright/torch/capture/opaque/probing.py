"""Learns all that the trace must know of each opaque call, from runs on the batch and on small variants of it."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from shardwright.core.errors import ShardwrightError
from shardwright.torch.batch import Batch
from shardwright.torch.capture.fake_tensors import refusal
from shardwright.torch.capture.opaque.call_sites import WHOLE_LOSS, Site, WidenError
from shardwright.torch.capture.opaque.independence import Finding, counts_in, is_looked_for
from shardwright.torch.capture.opaque.made_up_values import LARGE, tensors_in, wider
from shardwright.torch.capture.opaque.optional_results import sites_to_defer
from shardwright.torch.capture.opaque.probe_batches import PROBE_ROWS, probe_batches
from shardwright.torch.capture.opaque.probe_run import ProbedCall, ProbeRun, Subject
from shardwright.torch.capture.opaque.result_shapes import Observed
from shardwright.torch.capture.opaque.shared_state import State, states_of
from shardwright.torch.frozen_models import frozen_owner
from shardwright.torch.internals import has_values
from shardwright.torch.program import Lengths

_CPU = torch.device("cpu")


class KnownCall(NamedTuple):
    probed: ProbedCall  # on the batch itself
    runs: list[Observed]  # that one first
    rows_varied: bool  # in those runs
    state: State
    parameters: list[str]  # that it may use
    finding: Finding
    indivisible: bool  # it cannot be given only some of the examples
    names_cuda: bool


def probe(subject: Subject, batch: Batch, lengths: Lengths) -> list[KnownCall]:
    """The opaque calls of one pass, in order."""
    deferred = subject.sites.deferred = set()
    while True:
        run, states = _on_batch(subject, batch)
        variants = _on_variants(subject, batch, lengths, run.calls) if run.calls else {}
        if not (further := sites_to_defer(run, batch, states, variants.values())):
            break
        deferred |= further
    known = []
    for at, (call, state, parameters) in enumerate(zip(run.calls, states, _parameters(run), strict=True)):
        _require_usable(call)
        others = {rows: calls[at] for rows, calls in variants.items() if _is_alike(calls[at], call)}
        tried = [each for each in others.values() if each.finding]
        finding = (tried[0].finding if tried else None) or _without_trial(call)
        if state.is_private and tried and (tried[0].only_caches or not (call.writes or tried[0].writes)):
            state = state._replace(names=(), has_effects=state.has_effects and not tried[0].only_caches)
        # No trial takes every branch, and these could be taken for one number of examples and not for another.
        doubtful = bool(state.names) or any(each.log.reads_statistic for each in (call, *others.values()))
        finding = finding._replace(independent=finding.independent and not doubtful)
        indivisible = call.log.scatters_by_mask or (batch.rows > 1 and not {1, 2} & {*variants, *others})
        runs = [each.observed for each in (call, *others.values())]
        rows_varied = any(rows != batch.rows for rows in others)
        known.append(KnownCall(call, runs, rows_varied, state, parameters, finding, indivisible, run.cuda.was_named))
    return known


def _ways_to_compute(subject: Subject, batch: Batch) -> list[bool]:
    """Computing every activation is quickest for a small model, and the last resort for a large one."""
    entries = sum(slot.get().numel() for slot in subject.slots.values())
    return [True] if entries <= LARGE and max(map(Tensor.numel, batch.tensors)) ** 2 <= LARGE else [False, True]


def _on_batch(subject: Subject, batch: Batch) -> tuple[ProbeRun, list[State]]:
    for computes in _ways_to_compute(subject, batch):
        run = ProbeRun(subject, computes, measures=True)
        try:
            with run.having_run(batch) as writes:
                return run, states_of(run, writes)
        except ShardwrightError:
            raise
        except Exception as error:
            failure = error
    if WHOLE_LOSS in subject.sites.reasons:
        raise refusal(failure) from failure
    raise run.running.widened() if run.running else WidenError(next(iter(subject.sites.reasons)), [WHOLE_LOSS])


def _on_variants(
    subject: Subject, batch: Batch, lengths: Lengths, expected: Sequence[ProbedCall]
) -> dict[int, list[ProbedCall]]:
    """The calls on the first variant that the model takes, and on one row of that, by the number of rows.

    They run on the CPU. A variant may put an index out of range, after which a GPU would run nothing more.
    """
    if not all(map(has_values, batch.tensors)):
        return {}
    subject, batch = subject._replace(device=_CPU), batch.to(_CPU)
    dtypes = {each.dtype for each in (*batch.tensors, *(slot.get() for slot in subject.slots.values()))}
    is_narrow = torch.is_autocast_enabled(subject.device.type) or any(wider(each) != each for each in dtypes)

    def calls_on(variant: Batch, **options: Any) -> list[ProbedCall] | None:
        is_short = max(map(Tensor.numel, variant.tensors)) <= LARGE and _longest(variant) ** 2 <= LARGE // 16
        for computes in [True] if is_short else [False, True]:
            run = ProbeRun(subject, computes, measures=False, seed=variant.rows, **options)  # a draw may set a size
            with suppress(Exception, WidenError), run.having_run(variant):
                return run.calls if [call.site for call in run.calls] == [call.site for call in expected] else None
        return None

    for variant in probe_batches(batch, lengths):
        for widened in [True, False] if is_narrow else [False]:  # in 16 bits, rounding would hide a slight mixing
            first_row = variant.picked([0], variant.may_be_batched)
            alone = calls_on(first_row, widened=widened) if variant.rows == PROBE_ROWS else None
            if together := calls_on(variant, widened=widened, experiment=alone and _trial_against(alone)):
                return {variant.rows: together} | ({1: alone} if alone else {})
    return {}


def _longest(batch: Batch) -> int:
    return max((size for each in batch.tensors if not each.is_floating_point() for size in each.shape), default=0)


def _trial_against(alone: Sequence[ProbedCall]) -> Any:
    explored: set[tuple[Site, frozenset[CodeType]]] = (
        set()
    )  # of the calls that run the same functions, one stands for all

    def experiment(run: ProbeRun, call: ProbedCall, run_again: Any) -> None:
        other, kind = alone[len(run.calls) - 1], (call.site, frozenset(call.tracer.frames))
        if run.values.computes and other.given.tree == call.given.tree and not call.log.communicates:
            with suppress(Exception):  # then nothing is known
                finding = (trial := run.trial(call, other, run_again)).finding(call.log)
                if finding.independent and kind not in explored:
                    finding = finding._replace(independent=trial.holds_for_unusual_arguments(call.log))
                    explored.add(kind)
                call.finding = finding

    return experiment


def _without_trial(call: ProbedCall) -> Finding:
    """A loss is taken for a mean over labels if the call has counted those, and otherwise for one over the examples."""
    given = call.given.tensors
    marked = (each for each in counts_in(given, call.log) if is_looked_for(each, call.log))
    counted = (each for each in marked if each.of(given) in call.log.counts)
    rule = "mean" if call.log.communicates else next(counted, "mean")  # then it has its own way to pool counts
    return Finding(False, {at: rule for at, result in enumerate(call.results) if result.numel() == 1})  # type: ignore[misc]


def _is_alike(one: ProbedCall, other: ProbedCall) -> bool:
    forms = [
        (call.returned, call.overwritten, len(call.observed.sizes), list(map(len, call.observed.shapes)))
        for call in (one, other)
    ]
    return forms[0] == forms[1]


def _require_usable(call: ProbedCall) -> None:
    """Traced code would take a Python value from it for a constant. And a call without results is there to set one."""
    is_constant = (type(leaf) in (type(None), torch.dtype, torch.device) for leaf in call.returned.leaves)
    has_values_only = sum(is_constant) + len(call.results) - len(call.overwritten) == len(call.returned.leaves)
    is_dense = all(each.layout == torch.strided for each in (*call.results, *call.given.tensors))
    may_change_state = not call.results and any(map(_is_mutable, call.given.leaves))
    if not has_values_only or not is_dense or may_change_state:
        raise call.widened()


def _is_mutable(leaf: Any) -> bool:
    return (not tensors_in(leaf) and not callable(leaf) and hasattr(leaf, "__dict__")) or isinstance(leaf, nn.Module)


def _parameters(run: ProbeRun) -> Iterator[list[str]]:
    """Those that each call has used, and those that it could use in a branch that it has not taken.

    For a module's call that is all of the module's. A function may be handed the whole model, so it gets only those of
    its modules' that nothing else uses, and only if a gradient passes through it. Of a frozen model that it
    calls, it gets all that nothing else uses.
    """
    slots = run.subject.slots
    names = {id(slot.get()): name for name, slot in slots.items() if slot.kind == "parameter"}
    within = [
        {names[id(p)] for module in call.modules for p in module.parameters() if id(p) in names} for call in run.calls
    ]
    sure = [
        call.log.read | (own if call.site.calls_module or call.site == WHOLE_LOSS else set())
        for call, own in zip(run.calls, within, strict=True)
    ]
    used = run.log.read.union(*sure)
    for call, own, found in zip(run.calls, within, sure, strict=True):
        trains = any(tensor.requires_grad for tensor in (*call.given.tensors, *call.results))
        called = set(map(frozen_owner, found)) - {None}
        frozen = {name for name in names.values() if frozen_owner(name) in called}
        found = found | (own - used if trains else set()) | (frozen - used)
        yield [name for name in names.values() if name in found]
