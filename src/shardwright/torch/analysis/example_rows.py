"""What the example's masks and labels say about a microbatch of rows like its own, and about what a row costs.

A microbatch's memory budget is one row that fills the example's shape, and average rows for the rest. Attention that is
written out can exceed it on packed documents, by a measured 28% on a tiny model.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import sympy
from torch import fx

from shardwright.core.cluster import Device
from shardwright.core.graph import EXPERT_LOAD, Graph
from shardwright.core.unpadding import PerRow, Unpadding
from shardwright.cost.time import pass_overhead_s, work_s
from shardwright.torch.kernels.liveness import Liveness
from shardwright.torch.kernels.masks import ValueOf
from shardwright.torch.kernels.segments import Segments
from shardwright.torch.ops.cost_types import Contents, SegmentCounts
from shardwright.torch.program import ROWS, Program, facts

TOLERATED_LOSS = 0.02  # of the passes' time. Real batches may well have more padding than the example
READ_KERNELS, MASK_KERNELS = 30, 150  # the calls that it takes to apply a rule before the step
WEIGHT_VISITS = 4  # for each microbatch, a weight is read twice, and its gradient is read and written


class ExampleRows:
    def __init__(self, program: Program, value_of: ValueOf) -> None:
        """The example has as many rows as the program was traced with."""
        self.program, self.rows, self.liveness = program, program.signature.traced[ROWS], Liveness.of(program)
        self.patterns = {mask: mask.pattern(value_of, estimate=True) for mask in program.sources("pattern")}
        self.packing = self.liveness.find(value_of, self.rows, estimate=True) if self.liveness else None

    def typical(self, rows: int) -> Contents:
        """It takes the time of an average microbatch."""
        return self._contents(rows, lambda mean, longest: rows * mean)

    def fullest(self, rows: int) -> Contents:
        """The runtime keeps every microbatch within this one's memory, unless it may not choose their rows."""
        is_fixed = self.program.mixing is not None
        contents = self._contents(rows, lambda mean, longest: longest + (rows - 1) * (longest if is_fixed else mean))
        return contents._replace(expert_load=EXPERT_LOAD) if self.program.graph.ep > 1 else contents

    @cached_property
    def _longest(self) -> dict[sympy.Symbol, float]:
        """Each symbol's part for one row. If the example has room for a longer row than its own, that counts."""
        assert self.liveness and self.packing
        sizes, kind = self.program.signature.traced, self.liveness.kind
        own = {symbol: float(lengths.max()) for symbol, lengths in self.packing.lengths.items()}
        room = {symbol: sizes[size] / self.rows for symbol, size in self.liveness.padded.items()}
        # The last position of a causal model predicts nothing.
        return room if any(kind(each) == "tokens" and own[each] < room[each] - 1 for each in own) else own

    def typical_rows(self, rows: int) -> list[int]:
        """Those of the example that are the closest to its mean."""
        if not self.packing:
            return [row % self.rows for row in range(rows)]
        tokens = np.add(self.packing.by_row.tokens, self.packing.by_row.labels)
        return np.resize(np.argsort(abs(tokens - tokens.mean()), kind="stable")[:rows], rows).tolist()

    def unpadding(self, unpadded: Graph, padded: Graph, rows: int, device: Device) -> Unpadding:
        """From the costs of a typical microbatch of so many rows. Each unpadded op has its `kind` for a name."""
        assert self.liveness and self.packing
        mean, kind = PerRow(*(float(np.mean(each)) for each in self.packing.by_row)), self.liveness.kind
        totals = (sum(own for each, own in self._longest.items() if kind(each) == name) for name in PerRow._fields[1:])
        longest = PerRow(mean.positions, *totals)
        times_s, sizes_bytes = Counter[Any](), Counter[Any]()
        saved = {index for op in unpadded.ops for index in op.saves}
        for index in reversed(range(len(unpadded.ops))):
            op = unpadded.ops[index]
            times_s[op.kind] += sum(work_s(replace(work, kernels=0), device) for work in op.passes)  # type: ignore[assignment]
            saved.update(op.inputs[:1] if op.view and index in saved else ())
            sizes_bytes[op.kind] += op.saved_bytes + (op.result_bytes if index in saved and not op.view else 0)

        def for_one(totals: Counter[Any]) -> PerRow:
            return PerRow(*(totals[kind] / (rows * count) if count else 0.0 for kind, count in mean._asdict().items()))

        kernels = sum(work.kernels for op in unpadded.ops for work in op.passes)
        weight_bytes = sum(parameter.size_bytes for parameter in unpadded.parameters.values())
        reading_s = WEIGHT_VISITS * weight_bytes / device.memory_bytes_per_s
        microbatch_s = kernels * device.op_overhead_s + 2 * pass_overhead_s(device) + reading_s
        before_s, after_s = (
            sum(work_s(w, device) for op in each.ops for w in op.passes) for each in (padded, unpadded)
        )
        after_s += (
            len(self.liveness.reads) * READ_KERNELS + len(self.liveness.attentions) * MASK_KERNELS
        ) * device.op_overhead_s
        enabled = after_s < (1 + TOLERATED_LOSS) * before_s
        return Unpadding(
            enabled, before_s / after_s, mean, longest, for_one(times_s), microbatch_s, for_one(sizes_bytes)
        )

    def kind(self, node: fx.Node) -> str | None:
        """The field of `PerRow` that an op's cost grows with."""
        assert self.liveness is not None
        sources = [source for operand in node.all_input_nodes if (source := facts(operand).source)]
        if any(kind == "selection" and self.liveness.kind(key[1]) == "pairs" for kind, key in sources):
            return "pairs"
        tensors = [tensor for each in (node, *node.all_input_nodes) if (tensor := facts(each).spec)]
        for tensor in tensors:
            symbols = sympy.Mul(*tensor.shape).free_symbols
            if packed := symbols & self.liveness.padded.keys():
                return self.liveness.kind(packed.pop())
            if ROWS in symbols:
                return "positions"
        return None

    def _contents(self, rows: int, total: Callable[[float, float], float]) -> Contents:
        if not self.packing:
            return Contents(self.patterns)
        symbols = {
            symbol: max(round(total(lengths.mean(), self._longest[symbol])), 1)
            for symbol, lengths in self.packing.lengths.items()
        }
        found = self.packing.selected.items()
        segments = {each: self._counts(own, rows, symbols[each]) for each, own in found if isinstance(own, Segments)}
        return Contents(self.patterns, symbols, segments)

    def _counts(self, segments: Segments, rows: int, pairs: int) -> SegmentCounts:
        by_pattern = Counter[str]()
        for bucket in segments.buckets:
            by_pattern[bucket.pattern] += bucket.segments * bucket.queries * bucket.keys
        causal, dense = (pairs * by_pattern[pattern] // max(by_pattern.total(), 1) for pattern in ("causal", "dense"))
        calls = 1 if len(segments.buckets) == 1 else max(round(len(segments.buckets) * rows / self.rows), 1)
        return SegmentCounts(pairs, causal, dense, calls, segments.boundaries is not None)
