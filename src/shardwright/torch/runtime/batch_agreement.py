"""How the ranks agree on a batch before a step, in one collective on the host."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch

from shardwright.core.errors import InputError
from shardwright.core.schedule import Edge
from shardwright.pipeline.block_collectives import WeightUse
from shardwright.torch.batch import Batch, has_examples
from shardwright.torch.model_state import mixed_precision
from shardwright.torch.runtime.batch_sharding import BatchSharder
from shardwright.torch.runtime.divergence_check import DivergenceCheck
from shardwright.torch.runtime.load_balancing import moves_between
from shardwright.torch.runtime.local_stages import LocalPipeline
from shardwright.torch.runtime.local_weights import Weights
from shardwright.torch.runtime.lockstep import require_same_exchanges, with_fillers
from shardwright.torch.runtime.loss_terms import CutTerms, Terms
from shardwright.torch.runtime.microbatches import CutBatch, Microbatch, Microbatcher
from shardwright.torch.runtime.outputs import Join, joined_metrics
from shardwright.torch.runtime.step_metadata import SAMPLED_VALUES, StepMetadata, as_bits, pooled, require_agreement

Cut = CutBatch | CutTerms


class Request(NamedTuple):
    """A call on a batch."""

    call: str
    read: Callable[[], Mapping[str, Any] | Terms | None]  # `None` if a stream's batches have run out. It may raise
    microbatcher: Microbatcher
    batch_sharder: BatchSharder | None  # if a batch that is the same on every rank may be sharded
    backward: bool
    join: Join = joined_metrics


class Agreed(NamedTuple):
    microbatches: list[Microbatch]
    edges: tuple[Edge, ...]
    shares: list[StepMetadata]  # one for each replica
    seed: int | None


class Agreement:
    """Everything that can go wrong before the first transfer. It raises on every rank, and leaves the split usable.

    How a batch is cut depends on things that take all ranks to know: which parameters are frozen, whether the batch is
    to be sharded, and for some models its number of rows. Each rank assumes that they are as they were, and sends its
    share with the evidence. Only if the assumption fails, or a rank does, do they cut again and meet once more.
    """

    def __init__(self, weights: Weights, divergence_check: DivergenceCheck, device: torch.device) -> None:
        self.weights, self.ranks, self.divergence_check, self.device = weights, weights.ranks, divergence_check, device
        self._trainable: int | None = None  # as last agreed
        self._all_rows: int | None = None

    def reach(self, request: Request) -> Agreed | None:
        """`None` if no rank has a batch."""
        ranks, batch_sharder, cut, share = self.ranks, request.batch_sharder, None, None
        with ranks.meeting(request.call) as meeting:
            given = request.read()
            keywords: Any = given or {}
            trainable = self.weights.trainable()
            summary = batch_sharder.summarise(keywords) if batch_sharder else None
            if trainable == self._trainable:  # a capture under a freezing that only this rank has would be wasted
                with suppress(Exception):  # if it is not the assumption's fault, it comes again below
                    cut, share = self._cut(request, keywords)
            meeting.note = given is not None, trainable, summary, share, self.divergence_check.note()
        have_batches, trainables, summaries, shares, digests = zip(*meeting.notes, strict=True)
        self.divergence_check.check(digests)
        if not any(have_batches):
            return None
        assumed = self._trainable, batch_sharder and batch_sharder.state
        if len(set(trainables)) > 1:
            self.weights.adopt_freezing(trainables)
            trainable = self.weights.trainable()
        self._trainable = trainable
        if batch_sharder:
            batch_sharder.decide(summaries, keywords)
        if None in shares or assumed != (trainable, batch_sharder and batch_sharder.state):
            self._all_rows = None
            cut, shares = self._cut_again(request, keywords)
        assumed_rows, self._all_rows = self._all_rows, sum(share.rows for share in ranks.mesh.along("dp", shares))
        if ranks.mesh.dp > 1 and assumed_rows != self._all_rows and any(share.needs_all_rows for share in shares):
            cut, shares = self._cut_again(request, keywords)
        if len({share.mixes for share in shares if share.rows}) > 1:  # as when only some replicas have images
            with ranks.all_or_none() as meeting:
                cut = cut and cut.as_one_term()
                meeting.note = self._describe(cut) if cut else shares[ranks.rank]
            shares = tuple(meeting.notes)
        require_agreement(shares, ranks.mesh)
        if cut and shares[0].settings is not None and len({share.settings for share in shares}) == 1:
            cut, shares = self._balance(request.microbatcher, cut, shares)
        agreed = self._join(cut, shares)
        return (
            self._in_lockstep(agreed, shares, request) if self.weights.plan.shares_experts_across_replicas else agreed
        )

    def _in_lockstep(self, agreed: Agreed, every: Sequence[StepMetadata], request: Request) -> Agreed:
        shares, microbatcher = agreed.shares, request.microbatcher

        def borrow(keywords: Mapping[str, Any]) -> Microbatch:
            with mixed_precision(microbatcher.plan.workload.precision, self.device):
                cut = microbatcher.cut_alone(self._batch(request, keywords))
            return cut.weighed(sum(share.rows for share in shares), 0, pooled(shares))[0]

        require_same_exchanges(every, self.ranks.mesh)
        own = with_fillers(agreed.microbatches, shares, self.ranks, borrow)
        edges = _distinct([*agreed.edges, *own[0].pipeline.edges])
        seeds = (agreed.seed, *(share.seed for share in shares))  # an empty replica has drawn none
        alike = [share._replace(microbatches=len(own), unlabelled=()) for share in shares]
        return Agreed(own, edges, alike, next((seed for seed in seeds if seed is not None), None))

    def _balance(
        self, microbatcher: Microbatcher, cut: Cut, every: tuple[StepMetadata, ...]
    ) -> tuple[Cut, tuple[StepMetadata, ...]]:
        """Moves rows from busy replicas to idle ones. The loss's counts stay with the replica that was given them."""
        ranks, plan = self.ranks, microbatcher.plan
        assert plan.unpadding is not None
        shares = ranks.mesh.along("dp", every)
        # Blocks that are gathered or reduced for each microbatch keep the replicas in step, microbatch by microbatch.
        # Moved rows are a microbatch of their own, for which all the others would wait.
        in_step = not plan.keeps_gradients or plan.shares_experts_across_replicas
        moves = [] if in_step else moves_between([share.row_times_s for share in shares], plan.unpadding.microbatch_s)
        # A GPU sums gradients behind its last pass only if all replicas have as many microbatches.
        counts = [share.microbatches + any(move.target == at for move in moves) for at, share in enumerate(shares)]
        fewest = 1 if self.device.type == "cpu" and not in_step else max(counts)
        if not moves and min(counts) >= fewest:
            return cut, every
        gone: Sequence[int] = ()
        received = None
        with ranks.connected():
            for source, target, moved in moves:
                if ranks.dp_rank == source:
                    ranks.send(cut.parcel(gone := moved), ranks.dp_ranks[target])
                elif ranks.dp_rank == target:
                    received = ranks.receive(ranks.dp_ranks[source])
        with ranks.all_or_none() as meeting, mixed_precision(plan.workload.precision, self.device):
            cut = cut.after_moves(microbatcher, gone, received, fewest, self._all_rows)
            meeting.note = self._describe(cut)
        require_agreement(meeting.notes, ranks.mesh)
        return cut, tuple(meeting.notes)

    def _cut_again(
        self, request: Request, keywords: Mapping[str, Any] | Terms
    ) -> tuple[Cut | None, tuple[StepMetadata, ...]]:
        with self.ranks.all_or_none() as meeting:
            cut, meeting.note = self._cut(request, keywords)
        return cut, tuple(meeting.notes)

    def _cut(self, request: Request, keywords: Mapping[str, Any] | Terms) -> tuple[Cut | None, StepMetadata]:
        self.weights.require_no_lost_hooks()
        microbatcher = request.microbatcher
        cut: Cut
        with mixed_precision(microbatcher.plan.workload.precision, self.device):
            if isinstance(keywords, Terms):
                batches = {term: self._batch(request, each) for term, each in keywords.batches.items()}
                cut = CutTerms({term: microbatcher.cut_alone(each) for term, each in batches.items()}, keywords.weight)
            else:
                keywords = request.batch_sharder.share_of(keywords) if request.batch_sharder else keywords
                if self.ranks.mesh.dp > 1 and not has_examples(keywords):
                    return None, StepMetadata(sample=0)
                cut = microbatcher.cut(
                    self._batch(request, keywords), self._all_rows if self.ranks.mesh.dp > 1 else None
                )
            share = self._describe(cut)
        if request.backward and not share.trained:
            raise InputError("The loss depends on no parameter that requires a gradient.")
        return cut, share

    def _batch(self, request: Request, keywords: Mapping[str, Any]) -> Batch:
        batch = Batch.of(keywords)
        if request.backward and any(tensor.requires_grad for tensor in batch.tensors):
            raise InputError("A tensor in the batch requires a gradient, which it would not get. Detach it.")
        return batch.to(self.device)

    def _describe(self, cut: Cut) -> StepMetadata:
        batch, pipelines, slots = cut.whole.batch, _pipelines(cut), self.weights.slots
        updated: dict[int, set[str]] = {}
        for pipeline in pipelines:
            for name, device in pipeline.updaters.items():
                updated.setdefault(device, set()).add(name)
        random = any(pipeline.program.random for pipeline in pipelines)
        opaque_calls = [call for pipeline in pipelines for call in pipeline.program.opaque_calls]
        metadata = StepMetadata(
            batch.digest(SAMPLED_VALUES),
            sum(pipeline.digest for pipeline in pipelines),
            batch.rows,
            as_bits(frozenset().union(*(pipeline.trained for pipeline in pipelines)), slots),
            _draw_seed(torch.default_generator.clone_state()) if random else None,
            tuple((device, as_bits(updated[device], slots)) for device in sorted(updated)),
            pipelines[0].program.loss_dtype,
            cut.pools() if self.ranks.mesh.dp > 1 else (),
            sum(cut.labels),
            len(cut.all_microbatches),
            tuple(at for at, count in enumerate(cut.labels) if not count),
            cut.needs_all_rows,
            cut.row_times_s,
            cut.whole.digest_of_settings() if cut.row_times_s else None,
            pipelines[0].program.mixing is not None,
            bool(pipelines[0].program.outputs),
            bool(opaque_calls),
            as_bits(frozenset().union(*(pipeline.opaque_only for pipeline in pipelines)), slots),
            exchanges=frozenset(pipeline.exchanges for pipeline in pipelines),
            keeps_state=not all(call.replayable for call in opaque_calls),
            communicates=any(call.communicates for call in opaque_calls),
        )
        if not self.weights.plan.fully_sharded:
            return metadata
        use = WeightUse.union(pipeline.weight_use for pipeline in pipelines)
        edges = tuple((*edge,) for pipeline in pipelines for edge in pipeline.edges)
        return metadata._replace(weight_use=tuple(as_bits(names, slots) for names in use), edges=edges)

    def _join(self, cut: Cut | None, every: tuple[StepMetadata, ...]) -> Agreed:
        ranks = self.ranks
        shares = ranks.mesh.along("dp", every)
        rows = sum(share.rows for share in shares)
        if not rows:
            raise InputError("The batch is empty on every replica.")
        if any(share.seed is not None for share in shares):
            _draw_seed(torch.default_generator)  # on every rank alike, so that their data loaders stay in step
        edges = [Edge(*edge) for share in shares for edge in share.edges]
        edges += [edge for pipeline in (_pipelines(cut) if cut else ()) for edge in pipeline.edges]
        distinct = _distinct(edges)
        if cut is None:
            return Agreed([], distinct, shares, None)
        microbatches = cut.weighed(rows, sum(share.labels for share in shares), pooled(shares))
        # Ranks that share a layer must drop the same entries of a whole tensor, so they take the first one's seed.
        return Agreed(microbatches, distinct, shares, every[ranks.stage_ranks[0]].seed)


def _distinct(edges: Sequence[Edge]) -> tuple[Edge, ...]:
    """An edge is differentiable if it is so in any program."""
    return tuple({edge[:2]: edge for edge in sorted(edges)}.values())


def _pipelines(cut: Cut) -> list[LocalPipeline]:
    return list(dict.fromkeys(microbatch.pipeline for microbatch in cut.all_microbatches))


def _draw_seed(generator: torch.Generator) -> int:
    return int(torch.randint(2**62, (), generator=generator, device="cpu"))
