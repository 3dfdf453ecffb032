"""What opaque calls need of a step: the weights where their code looks for them, and a meeting on what they did."""

import random
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial, reduce
from operator import or_
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from shardwright.core.errors import CaptureError, InputError
from shardwright.core.names import abridge
from shardwright.torch.internals import members_of
from shardwright.torch.model_state import Slot
from shardwright.torch.program import facts
from shardwright.torch.runtime.local_stages import LocalPipeline
from shardwright.torch.runtime.local_weights import Weights
from shardwright.torch.runtime.step_metadata import StepMetadata, as_bits, from_bits
from shardwright.torch.runtime.unforeseen_writes import stamp_buffers
from shardwright.torch.source_lines import source_line


@contextmanager
def lending(names: Collection[str], slots: Mapping[str, Slot], working: Callable[[str], Tensor]) -> Iterator[None]:
    """Within the block the model has these parameters' working tensors in place of the user's DTensors.

    That is for backward passes too, in which checkpointing runs the model's code again.
    """
    lent = []
    for name in names:
        tensor = working(name)
        for _, module, attribute in slots[name].places:
            if (own := members_of(module)[0])[attribute] is not tensor:
                lent.append((own, attribute, own[attribute]))
                own[attribute] = tensor
    try:
        yield
    finally:
        for own, attribute, parameter in lent:
            own[attribute] = parameter


class _Argument(NamedTuple):
    """A tensor that an opaque call is given."""

    program: int  # its digest
    op: int
    position: int


class _Outcome(NamedTuple):
    """On one rank."""

    reached: int  # a bit for each slot that autograd has added to
    ignored: set[_Argument]  # by the opaque calls that it has run
    changed: str | None  # a value that captured code had taken for a constant
    generators: Any  # their states, if it has drawn from them
    buffers: dict[str, torch.Size]  # that have changed, unforeseen, with their shapes now


class OpaqueStep:
    """Only running the user's Python shows which parameters it uses and what it draws, so the ranks meet after it."""

    def __init__(self, weights: Weights, shares: Sequence[StepMetadata], trained: Collection[str]) -> None:
        self.weights, self.trained = weights, trained
        certain = reduce(or_, (share.trained & ~share.opaque_only for share in shares))
        self.doubtful = set(weights.local).difference(from_bits(certain, weights.slots)) if trained else set()
        self.without_gradient = [name for name in weights.local if weights.slots[name].get().grad is None]
        self.reached: set[str] = set()
        self.first_replica = next(replica for replica, share in enumerate(shares) if share.rows)
        foreseen = from_bits(reduce(or_, (bits for _, bits in shares[self.first_replica].updated), 0), weights.slots)
        self.stamps = stamp_buffers(weights.slots, foreseen) if any(share.keeps_state for share in shares) else {}
        if any(share.communicates for share in shares):
            _require_lockstep(shares, weights.ranks.size)

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Around the passes."""
        with ExitStack() as hooks:
            self.weights.in_opaque_step = True
            hooks.callback(setattr, self.weights, "in_opaque_step", False)
            for name in self.doubtful:
                if (weight := self.weights.working(name)).requires_grad:
                    hooks.enter_context(weight.register_post_accumulate_grad_hook(partial(self._reach, name)))
            yield

    def conclude(self, pipelines: Sequence[LocalPipeline]) -> None:
        """As under plain autograd, a parameter that no rank has used gets no gradient. An optimizer can tell."""
        ranks, slots = self.weights.ranks, self.weights.slots
        traced = (
            each.program for each in pipelines if not any(call.is_whole_pass for call in each.program.opaque_calls)
        )
        read = next(filter(None, (program.guards.changed() for program in traced)), None)
        states = (random.getstate(), np.random.get_state()) if any(each.draws for each in pipelines) else None
        changed = read and f"{read.name}, which {source_line(read.line)} reads"
        ignored = {argument for pipeline in pipelines for argument in _take_ignored(pipeline)}
        buffers = {
            name: slots[name].get().shape for name, old in self.stamps.items() if not old.holds_for(slots[name].get())
        }
        outcomes = ranks.share(_Outcome(as_bits(self.reached, slots), ignored, changed, states, buffers))
        self._spread_buffers([each.buffers for each in outcomes])
        reached = set(from_bits(reduce(or_, (each.reached for each in outcomes)), slots))
        if unforeseen := sorted(reached.difference(self.trained)):
            raise _unforeseen(f"used {abridge(unforeseen)}, outside its own module")
        if changed := next((each.changed for each in outcomes if each.changed), None):
            raise _unforeseen(f"changed {changed}")
        unused = self.doubtful - reached
        if any(each.ignored for each in outcomes):
            ignored = ignored.union(*(outcomes[rank].ignored for rank in ranks.pp_ranks))
            own = {name for pipeline in pipelines for name in _reaching_the_loss(pipeline, ignored)}
            unused |= set(self.trained).difference(*ranks.share(own))
        for name in unused.intersection(self.without_gradient):
            slots[name].get().grad = None
        for states in filter(None, (outcomes[rank].generators for rank in ranks.pp_ranks)):
            random.setstate(states[0])  # so that the pipeline's data loaders stay in step
            np.random.set_state(states[1])

    def _spread_buffers(self, changed: Sequence[Mapping[str, torch.Size]]) -> None:
        """`changed` is by rank. The first replica's values count, as with those that the capture has seen change."""
        for name in self.stamps:
            shapes = {rank: own[name] for rank, own in enumerate(changed) if name in own}
            if set(shapes.values()) == {self.stamps[name].shape}:  # a table that grows stays where it is used
                self.weights.spread(name, self.weights.ranks.mesh.coordinate(min(shapes), "pp"), self.first_replica)

    def _reach(self, name: str, weight: Tensor) -> None:
        self.reached.add(name)


def _require_lockstep(shares: Sequence[StepMetadata], ranks: int) -> None:
    """A collective in the user's code is written for DDP, where every rank calls it, and all weigh the same."""
    if len(shares) < ranks or len({(share.rows, share.microbatches, share.communicates) for share in shares}) > 1:
        raise InputError(
            "The forward pass calls a collective of its own, so every rank must run all of it, on equally many "
            f"examples. Plan with dp={ranks}, and give each replica an equal share."
        )


def _take_ignored(pipeline: LocalPipeline) -> Iterator[_Argument]:
    """Those that were ignored in every microbatch."""
    for op, runs in pipeline.ignored_arguments.items():
        yield from (_Argument(pipeline.digest, op, at) for at in (set.intersection(*runs) if runs else ()))
        runs.clear()


def _reaching_the_loss(pipeline: LocalPipeline, ignored: Collection[_Argument]) -> set[str]:
    """The parameters that do so other than through the `ignored` arguments."""
    program = pipeline.program
    reaching = {program.nodes[program.graph.loss]}
    for op, node in reversed(list(enumerate(program.nodes))):
        if node in reaching and program.graph.ops[op].differentiable:
            if op in pipeline.ignored_arguments:
                tensors, *_, parameters = cast(Any, node.args)
                used = (each for at, each in enumerate(tensors) if (pipeline.digest, op, at) not in ignored)
                reaching.update(used, parameters)
            else:
                reaching.update(node.all_input_nodes)
    return {name for node in reaching if (name := facts(node).parameter)}


def _unforeseen(what: str) -> CaptureError:
    return CaptureError(
        f"An opaque call {what}. It had not done so when it was captured, so this step's gradients are wrong. "
        "Move that code into one module with all that it uses."
    )
