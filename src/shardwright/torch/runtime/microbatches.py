"""Cuts a batch into microbatches, each with the program that runs it and the weight of its loss."""

import warnings
import zlib
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import fx, nn

from shardwright.core.errors import InputError
from shardwright.core.graph import require_replicable
from shardwright.core.names import abridge
from shardwright.core.plan import Plan
from shardwright.torch.batch import Batch
from shardwright.torch.guards import Line, Read
from shardwright.torch.internals import has_values
from shardwright.torch.kernels.liveness import Packing
from shardwright.torch.kernels.masks import Mask
from shardwright.torch.kernels.segments import Pattern
from shardwright.torch.model_state import Slot, checksum, find_slots
from shardwright.torch.program import Lengths, LossFunction, Program, Sizes, Source, facts, results
from shardwright.torch.runtime.load_balancing import cut_by_work
from shardwright.torch.runtime.local_stages import LocalPipeline

Capture = Callable[[nn.Module, LossFunction, Batch, Lengths], Program]
KEPT_PROGRAMS = 16
COMPARED_BYTES = 2**22  # of buffers and constants, at every step
CHANGES_BEFORE_WARNING = 5


class Term(NamedTuple):
    """Names one of several batches that have a loss each: by the rank that has brought it, and its place there."""

    rank: int
    number: int


@dataclass
class Microbatch:
    pipeline: LocalPipeline
    batch: Batch
    sizes: Sizes
    tensor_of: Callable[[str], torch.Tensor]  # the model's
    slots: Mapping[str, Slot]
    weight: float = 1.0
    whole: "Microbatch | None" = None  # the batch whose counts of labels the loss divides by
    totals: dict[fx.Node, Any] = field(default_factory=dict)
    pooled: dict[fx.Node, torch.Tensor] = field(default_factory=dict)  # over all the replicas
    patterns: dict[Mask, Pattern] = field(default_factory=dict)
    packing: Packing | None = None
    rows: Sequence[int] = ()  # its places in the batch that it is a part of
    term: Term | None = None
    is_filler: bool = False  # it has no weight, and runs all its passes for the sake of other replicas

    def with_packing(self) -> "Microbatch":
        """Finds the tokens that can reach the loss, if the program skips the others."""
        if self.packing or not self.pipeline.liveness:
            return self
        return replace(self, packing=self.pipeline.liveness.find(self.value_of, self.batch.rows))

    def prepared(self) -> "Microbatch":
        """With all that its passes must know of its masks and labels, so that none has to wait for the device."""
        return replace(
            self.with_packing(), patterns={mask: mask.pattern(self.value_of) for mask in self.pipeline.masks}
        )

    def part(self, batch: Batch, rows: Sequence[int]) -> "Microbatch":
        """`batch` has those of its rows."""
        packing = self.packing if batch.rows == self.batch.rows else None
        return replace(self, batch=batch, sizes=self.sizes.at(batch.rows), totals={}, packing=packing, rows=rows)

    @cached_property
    def packed_sizes(self) -> Sizes:
        return self.sizes.with_symbols(self.packing.symbols if self.packing else {})

    def digest_of_settings(self) -> int | None:
        """Equal on two replicas if either would compute the same for the other's rows. `None` if we cannot tell."""
        program = self.pipeline.program
        sources = (facts(node).source for node in program.fx_graph.find_nodes(op="placeholder"))
        values = (self.value_of(each) for each in sources if each and each.kind in ("buffer", "attribute", "constant"))
        tensors = list(filter(torch.is_tensor, values))
        if not all(map(has_values, tensors)) or sum(each.nbytes for each in tensors) > COMPARED_BYTES:
            return None
        sums = list(map(checksum, tensors))
        return zlib.crc32(repr((self.pipeline.digest, program.literals, self.batch.layout, sums)).encode())

    def count_labels(self) -> float:
        """That the loss averages over; 0 if it has none."""
        labels = results(self.pipeline.program.fx_graph).labels
        return float(self.total(labels)) if labels else 0.0

    def total(self, node: fx.Node) -> Any:
        if node not in self.totals:
            function = self.pipeline.from_batch(node, *self.pooled)
            self.totals[node] = function.run(None, *map(self.value_of, function.sources), *self.pooled.values())[0]
        return self.totals[node]

    def value_of(self, source: Source) -> Any:
        match source.kind:
            case "parameter":
                parameter = self.tensor_of(source.key)
                return parameter if source.key in self.pipeline.trained else parameter.detach()
            case "buffer" | "attribute":
                return self.tensor_of(source.key)
            case "input":
                return self.batch.tensors[source.key]
            case "size":
                return self.packed_sizes[source.key]
            case "total":
                return (self.whole or self).total(source.key)
            case "pattern":
                return self.patterns[source.key]
            case "selection":
                return self.packing and self.packing.selected[source.key[1]]
            case "route":
                return self.packing and self.packing.routes[source.key]
        return source.key


@dataclass(frozen=True)
class CutBatch:
    """A replica's share of a batch, cut, but not yet weighed against the other replicas' shares."""

    whole: Microbatch
    microbatches: list[Microbatch]
    labels: list[float]  # for a model that mixes examples: how many each microbatch's loss averages over
    needs_all_rows: bool  # it holds only if all the replicas together have as many rows as was assumed
    row_times_s: tuple[float, ...] = ()  # predicted, if its rows may go to another replica
    guests: "CutBatch | None" = None  # rows from another replica, which has counted their labels
    is_one_term: bool = False  # it is weighed as a whole, since another replica's share mixes examples

    @property
    def all_microbatches(self) -> list[Microbatch]:
        return self.microbatches + (self.guests.microbatches if self.guests else [])

    def as_one_term(self) -> "CutBatch":
        if self.whole.pipeline.program.mixing:
            return self
        return replace(self, labels=[self.whole.count_labels()], row_times_s=(), is_one_term=True)

    def pools(self) -> tuple[tuple[str, Any], ...]:
        nodes = () if self.is_one_term else self.whole.pipeline.pools
        return tuple((str(facts(node).pools), self.whole.total(node).tolist()) for node in nodes)

    def parcel(self, moved: Sequence[int]) -> tuple[torch.Tensor, ...]:
        """What another replica needs to run these rows."""
        return tuple(
            map(on_host, self.whole.batch.picked(moved, self.whole.pipeline.program.signature.batched).tensors)
        )

    def after_moves(
        self, microbatcher: "Microbatcher", gone: Sequence[int], parcel: Any, fewest: int, all_rows: int | None
    ) -> "CutBatch":
        """In at least `fewest` microbatches."""
        cut, batch, guests = self, self.whole.batch, None
        if parcel:
            rows = len(parcel[self.whole.pipeline.program.signature.batched.index(True)])
            guests = microbatcher.cut(replace(batch, tensors=parcel, rows=rows).to(batch.tensors[0].device), all_rows)
            fewest -= len(guests.microbatches)
        if gone or len(self.microbatches) < fewest:
            cut = microbatcher.cut_by_work(self.whole, [row for row in range(batch.rows) if row not in gone], fewest)
        return replace(cut, guests=guests, row_times_s=())

    def weighed(self, rows: int, labels: float, pooled: Sequence[torch.Tensor] = ()) -> list[Microbatch]:
        """The arguments are those of all the replicas together."""
        program = self.whole.pipeline.program
        if self.is_one_term:
            own_rows = self.whole.batch.rows
            weight = (self.labels[0] / labels if labels else own_rows / rows) if program.averaged else 1.0
            return [replace(each, weight=weight) for each in replace(self, is_one_term=False).weighed(own_rows, 0)]
        if program.mixing is None:
            specs = {node: spec for node in self.whole.pipeline.pools if (spec := facts(node).spec)}
            values = {
                node: value.to(specs[node].device, specs[node].dtype)
                for node, value in zip(specs, pooled, strict=False)
            }
            whole = replace(self.whole, sizes=self.whole.sizes.at(rows, rows), totals={}, pooled=values)
            own = [replace(each, sizes=whole.sizes.at(each.batch.rows), whole=whole) for each in self.microbatches]
            return own + (self.guests.weighed(rows, labels, pooled) if self.guests else [])
        if not program.averaged:
            return self.microbatches
        weights = (
            [count / labels for count in self.labels] if labels else [m.batch.rows / rows for m in self.microbatches]
        )
        return [replace(each, weight=weight) for each, weight in zip(self.microbatches, weights, strict=True)]


def on_host(value: Any) -> Any:
    """A copy to send. A view would be pickled with all of its base."""
    return value.to("cpu", copy=True) if torch.is_tensor(value) else value


class Microbatcher:
    """Captures the model again only for a batch or a setting that no earlier capture is valid for."""

    def __init__(
        self,
        model: nn.Module,
        loss: LossFunction,
        plan: Plan,
        device: int,
        capture: Capture,
        tensor_of: Callable[[str], torch.Tensor],
    ) -> None:
        self.model, self.loss, self.plan, self.device, self.capture = model, loss, plan, device, capture
        self.slots, self.tensor_of = find_slots(model), tensor_of
        self.first_sizes: dict[tuple[int, int], int] = {}
        self.lengths: set[tuple[int, int]] = set()
        self.conditions: Any = None
        self.changed: Callable[[LocalPipeline], Read | None]  # a value that outdates it, asked once for each batch
        self.changes: Counter[tuple[str, Line]] = Counter()
        self.captured: list[tuple[Any, LocalPipeline]] = []  # the most recently used first

    def cut(self, batch: Batch, all_rows: int | None = None) -> CutBatch:
        """`all_rows` is the number of examples on all the replicas, if others have some."""
        whole, all_rows = self.as_whole(batch), all_rows or batch.rows
        signature, mixing = whole.pipeline.program.signature, whole.pipeline.program.mixing
        if signature.branches_on_rows and not mixing and all_rows != batch.rows:
            whole = self._as_part_of(batch, all_rows, signature.batched)
        program = whole.pipeline.program
        if self.plan.dp > 1:
            require_replicable(program.graph)
        if self.plan.unpadding and whole.pipeline.liveness and program.mixing is None:
            return self.cut_by_work(whole.with_packing(), range(batch.rows))
        parts = batch.split(
            batch.rows if self.keeps_whole(program) else self.plan.microbatch, program.signature.batched
        )
        starts = accumulate((part.rows for part in parts), initial=0)
        microbatches = [whole.part(part, range(at, at + part.rows)) for at, part in zip(starts, parts, strict=False)]
        if program.mixing is None:
            return CutBatch(whole, [each.prepared() for each in microbatches], [], signature.branches_on_rows)
        was_chosen = self.plan.microbatch_pinned or bool(self.plan.dp_pinned and self.plan.model.mixing)
        if not was_chosen and (len(parts) > 1 or all_rows != batch.rows):
            if self.plan.model.mixing:
                raise InputError(
                    f"The model mixes the examples of a batch: {program.mixing.cause}. So its result depends on the "
                    f"replicas' shares. To train as DDP does, plan with dp={self.plan.dp}. Or pass the whole batch."
                )
            raise InputError(
                f"The model now mixes the examples of a batch: {program.mixing.cause}. It did not when it was "
                "planned, so nobody chose the microbatch size that the result depends on. Plan again with microbatch=."
            )
        alone = [self._as_one(part).prepared() for part in parts]
        counts = [each.count_labels() for each in (microbatches if program.signature.has_rows else alone)]
        return CutBatch(whole, alone, counts, not was_chosen or not mixing)

    def cut_alone(self, batch: Batch) -> CutBatch:
        """A batch that has a loss of its own. If the model mixes examples, it stays whole."""
        if self.as_whole(batch).pipeline.program.mixing is None:
            return self.cut(batch)
        whole = self._as_one(batch)
        return CutBatch(whole, [whole.prepared()], [], False)

    def keeps_whole(self, program: Program) -> bool:
        """Whether a replica's batch is one microbatch, of whatever size."""
        unasked = bool(program.opaque_calls or self.plan.model.opaque) and not self.plan.microbatch_pinned
        return program.mixing is not None and (program.mixing.indivisible or unasked)

    def cut_by_work(self, whole: Microbatch, rows: Sequence[int], fewest: int = 1) -> CutBatch:
        """These rows of a batch whose packing is known, in microbatches of equal work within the plan's memory."""
        plan, signature = self.plan, whole.pipeline.program.signature
        assert plan.unpadding and whole.packing
        costs, counts, own = plan.unpadding, whole.packing.by_row, np.array(rows)
        times_s, sizes_bytes = costs.times_s.dot(counts), costs.activation_bytes.dot(counts)
        budget_bytes = costs.activation_bytes.dot(costs.budget(plan.microbatch))
        parts = cut_by_work(times_s[own], sizes_bytes[own], budget_bytes, max(fewest, -(-len(own) // plan.microbatch)))
        picked = (own[part].tolist() for part in parts)
        microbatches = [whole.part(whole.batch.picked(its, signature.batched), its).prepared() for its in picked]
        movable_s = () if signature.branches_on_rows or plan.dp == 1 else tuple(times_s.tolist())
        return CutBatch(whole, microbatches, [], signature.branches_on_rows, movable_s)

    def as_whole(self, batch: Batch) -> Microbatch:
        """The batch, uncut, with the program that is valid for it now."""
        self.conditions = self._conditions(batch)
        self.changed = cache(lambda each: each.program.guards.changed() or each.program.opaque_guards.changed())
        # A capture of one row could not tell how it counts among others. But opaque calls need a real batch.
        if batch.rows == 1 and self.plan.dp > 1 and not (self.plan.model.opaque and self.plan.model.mixing):
            return self._as_part_of(batch, 2, batch.may_be_batched)
        return self._as_one(batch)

    def _as_part_of(self, batch: Batch, rows: int, batched: Sequence[bool]) -> Microbatch:
        larger = self._as_one(batch.resized(rows, batched))
        return replace(larger, batch=batch, sizes=larger.sizes.at(batch.rows, batch.rows))

    def _conditions(self, batch: Batch) -> Any:
        """What a capture takes for granted, besides sizes and the Python values that it has guards on."""
        tensors = [slot.get() for slot in self.slots.values()]
        kinds = [(t.requires_grad, t.dtype, t.shape) if torch.is_tensor(t) else None for t in tensors]
        platform = batch.tensors[0].device.type
        autocast = torch.is_autocast_enabled(platform) and torch.get_autocast_dtype(platform)
        arguments = batch.layout, list(map(type, batch.layout[1]))  # 1, 1.0 and True are equal
        return arguments, kinds, autocast, torch.get_default_dtype()

    def _lengths(self, batch: Batch) -> Lengths:
        """Those of tokens and masks, and any that has changed. Symbolic image sizes can take minutes to trace."""
        sizes = {(at, dim): size for at, tensor in enumerate(batch.tensors) for dim, size in enumerate(tensor.shape)}
        changed = {key for key, size in sizes.items() if self.first_sizes.setdefault(key, size) != size}
        self.lengths |= changed | {key for key in sizes if not batch.tensors[key[0]].is_floating_point()}
        return self.lengths

    def _note_change(self, read: Read) -> None:
        self.changes[read.name, read.line] += 1
        if self.changes[read.name, read.line] == CHANGES_BEFORE_WARNING:
            warnings.warn(
                f"{read.name}, which is read at {read.line[0]}:{read.line[1]}, keeps changing, and each change costs a "
                "new capture of the model. Pass it in the batch as a tensor.",
                stacklevel=1,
            )

    def _as_one(self, batch: Batch) -> Microbatch:
        outdated_by = None
        for position, (assumed, pipeline) in enumerate(self.captured):
            sizes = pipeline.program.signature.bind(batch) if assumed == self.conditions else None
            if sizes is not None and self.changed(pipeline) is None:
                self.captured.insert(0, self.captured.pop(position))
                return Microbatch(pipeline, batch, sizes, self.tensor_of, self.slots)
            outdated_by = outdated_by or (None if sizes is None else self.changed(pipeline))
        if outdated_by:
            self._note_change(outdated_by)
        changed = [name for name, slot in find_slots(self.model).items() if slot != self.slots.get(name)]
        if any(pipeline.program.opaque_calls for _, pipeline in self.captured):  # which may leave tensors behind
            parameters = dict(self.model.named_parameters())
            changed = [name for name in changed if name in parameters]
        if changed:
            raise InputError(f"{abridge(changed)}: added or replaced since parallelize. Plan and parallelize again.")
        pipeline = LocalPipeline(
            self.capture(self.model, self.loss, batch, self._lengths(batch)), self.plan, self.device
        )
        self.captured = [(self.conditions, pipeline), *self.captured[: KEPT_PROGRAMS - 1]]
        return Microbatch(pipeline, batch, pipeline.program.signature.traced, self.tensor_of, self.slots)
