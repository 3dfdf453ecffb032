"""Goes back from the loss, and finds the ops that are needed for some tokens only.

An op such as a loss with ignored labels, a slice or a product with a mask reads only some tokens of its operand. Ops
that keep the tokens apart hand that demand on, and attention adds the keys that those tokens see. Any other op needs
all of its operands. So padding is computed wherever it can reach the loss.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import sympy
from torch import Tensor, fx

from shardwright.torch.analysis.costs import sizes_at
from shardwright.torch.analysis.expert_routing import routed_ops, sorted_ops
from shardwright.torch.analysis.partial_reads import every_token, known_before_step, labelled, partial_read
from shardwright.torch.analysis.score_masks import mask_term, softmax_behind
from shardwright.torch.analysis.token_layouts import (
    ONE,
    Axis,
    Shape,
    TokenLayout,
    along,
    count,
    operand_layouts,
    simplified,
    spans,
)
from shardwright.torch.internals import arguments
from shardwright.torch.kernels.attention import attention
from shardwright.torch.nodes import from_batch_alone, ndim, op_name, operations, producer, spec
from shardwright.torch.ops import OpCall, Trait, entry, has
from shardwright.torch.ops.matmul import linear_layer
from shardwright.torch.program import ROWS, Program, facts


@dataclass(eq=False)
class Sequence:
    """Tokens that are numbered alike in several tensors, such as all of an encoder's."""

    size: sympy.Expr
    joined: "Sequence | None" = None

    @property
    def root(self) -> "Sequence":
        sequence = self
        while sequence.joined:
            sequence = sequence.joined
        return sequence

    def join(self, other: "Sequence") -> None:
        if other.root is not self.root:
            other.root.joined = self.root


@dataclass(eq=False)
class Attention:
    """The pairs of a query and a key that one attention needs."""

    queries: Sequence
    keys: Sequence
    mask: Hashable  # a pattern, a `Mask`, or a term of `score_masks`
    scores: fx.Node  # or what is added to them
    shape: tuple[sympy.Expr, sympy.Expr, sympy.Expr]  # the numbers of rows, queries and keys
    softmax: fx.Node | None = None  # if the attention is written out


class Demand(NamedTuple):
    """Which entries of a tensor are needed."""

    layout: TokenLayout
    among: Sequence | Attention
    attended: bool = False  # an attention comes after it, and so it is needed for more tokens than the loss reads


class Read(NamedTuple):
    """An op reads only some tokens of a sequence. The fields are as those of a `PartialRead`."""

    sequence: Sequence
    flags: Callable[..., Tensor]
    shape: Shape
    arguments: tuple[Any, ...]  # its nodes depend on the batch alone
    needed: Demand | None = None  # of its result


class Packed(NamedTuple):
    """An op that runs on packed operands."""

    demand: Demand
    operands: dict[fx.Node, Demand]
    attention: Attention | None = None  # if it is one, or a step of one that is not elementwise
    is_loss: bool = False  # it has its own demand, and its users get a whole result
    routed_tokens: sympy.Expr | None = None  # between sorting and restoring: the padded number that its sizes count
    mixture: int | None = None  # and a number that those ops share


class DeadPositions:
    def __init__(self, program: Program, graph: fx.Graph, every_layer: bool = False) -> None:
        """`graph` is a copy of the program's. With `every_layer`, a layer is packed even if all its tokens are read."""
        self._every_layer = every_layer
        self.known, self.sizes = program.signature.traced, sizes_at(program, program.signature.traced[ROWS])
        self.plain, self.before_step = from_batch_alone(graph), known_before_step(graph)
        self.packed: dict[fx.Node, Packed] = {}
        self.reads: list[Read] = []
        self._wanted: dict[fx.Node, dict[fx.Node, Demand]] = defaultdict(dict)  # of each node, by its users
        self._sorted = sorted_ops(graph)
        for node in reversed(operations(graph)):
            is_settled = node in self.plain or node in self.packed or producer(node) is not node
            if not (is_settled or facts(node).updates):
                self._visit(node)
        self._drop_unprofitable()

    def _visit(self, node: fx.Node) -> None:
        results = [node] if facts(node).spec else list(node.users)
        demands = [self._demand(result) for result in results]
        if self._every_layer and demands == [None] and linear_layer(node):
            demands = [self._all_tokens(node)]
        if facts(node).routing == "restored" and demands[0] and self._routed(node, demands[0]):
            return
        step = None
        if has(node, Trait.CLASS_LOSS | Trait.FUSED_LOSS):
            step = self._loss(node, demands[0])
        elif demands and None not in demands:
            step = self._attention(node, demands[0]) or self._by_token(node, results, demands)  # type: ignore[arg-type]
        layouts = (demand.layout for demand in step.operands.values()) if step else ()
        step = step if all(self.known.knows([axis.size]) for layout in layouts for axis in layout) else None
        reaches_operand = step is not None and (not has(node, Trait.LOOKUP) or node.args[0] in step.operands)
        if not reaches_operand and facts(node).spec and self._reads_part(node, demands[0]):
            return
        if step:
            self.packed[node] = step
            for result in results if results != [node] else ():
                layout = next(iter(self._wanted[result].values())).layout
                self.packed[result] = Packed(step.demand._replace(layout=layout), {})
            for operand, demand in step.operands.items():
                rank = broadcast_rank(operand, node)
                if ndim(operand) == rank and all(spans(operand, rank, demand.layout)):
                    self._wanted[operand][node] = demand

    def _demand(self, node: fx.Node) -> Demand | None:
        """`None` if any user needs all of it."""
        wanted = list(self._wanted[node].values())
        if not wanted or len(wanted) < len(node.users) or not self.known.knows(spec(node).shape):
            return None
        return self._joined(wanted)

    def _all_tokens(self, layer: fx.Node) -> Demand | None:
        """The users that are not packed get the whole result."""
        shape, wanted = spec(layer).shape[:-1], self._wanted[layer]
        tokens, others = sympy.Mul(*shape), (self.packed.get(user) for user in layer.users if user not in wanted)
        if not (self.known.knows(shape) and tokens.has(ROWS) and self.known[tokens] > self.known[ROWS]):
            return None
        if any(step and layer in step.operands for step in others):
            return None
        sequence = Sequence(tokens)
        if demand := self._joined([Demand(along(shape, range(len(shape))), sequence), *wanted.values()]):
            self.reads.append(Read(sequence, every_token, shape, ()))
        return demand

    def _joined(self, demands: list[Demand]) -> Demand | None:
        first = demands[0]
        if len({(each.layout, isinstance(each.among, Attention) and each.among) for each in demands}) > 1:
            return None
        for other in demands:
            if isinstance(first.among, Sequence) and isinstance(other.among, Sequence):
                first.among.join(other.among)
        return first._replace(attended=any(each.attended for each in demands))

    def _by_token(self, node: fx.Node, results: list[fx.Node], demands: list[Demand]) -> Packed | None:
        calls = [OpCall(node, [result], self.sizes, self.known) for result in results]
        layouts = [operand_layouts(call, demand.layout) for call, demand in zip(calls, demands, strict=True)]
        if not layouts[0] or any(other != layouts[0] for other in layouts):
            return None
        joined = self._joined([demand._replace(layout=demands[0].layout) for demand in demands])
        return joined and Packed(joined, {each: joined._replace(layout=own) for each, own in layouts[0].items()})

    def _routed(self, end: fx.Node, demand: Demand) -> bool:
        """Packs all the ops of a mixture's experts, or none."""
        tokens = count(demand.layout)
        members = routed_ops(end, self._sorted, tokens) if isinstance(demand.among, Sequence) else None

        def of(node: fx.Node) -> Demand:
            shape = tensor.shape if (tensor := facts(node).spec) else ()
            return demand._replace(layout=(Axis(0, shape[0] / tokens, tokens),) if shape and shape[0].has(ROWS) else ())

        if not members or of(end) != demand or not self.plain.isdisjoint(members):
            return False
        outside = {each for member in members for each in member.all_input_nodes if of(each).layout}.difference(members)
        if any(each in self.plain and not is_factory(each) for each in outside):  # it might hold the tokens' places
            return False
        mixture = 1 + len(self.packed)
        for member in members:
            operands = {each: of(each) for each in member.all_input_nodes if each in outside or each in members}
            self.packed[member] = Packed(of(member), operands, routed_tokens=tokens, mixture=mixture)
            for operand in outside.intersection(operands):
                self._wanted[operand][member] = of(operand)
        return True

    # Ops that read only some tokens.

    def _loss(self, node: fx.Node, needed: Demand | None) -> Packed | None:
        named, fused = arguments(node), has(node, Trait.FUSED_LOSS)
        logits: Any = node.args[0]
        target: Any = node.args[3] if fused else named["target"]
        shape = spec(target).shape
        per_token = self.known.knows(shape) and self.known[sympy.Mul(*shape)] > self.known[ROWS]
        if not per_token or target not in self.before_step or spec(target).dtype.is_floating_point:
            return None
        demand = Demand(along(shape, range(len(shape))), Sequence(sympy.Mul(*shape)))
        ignored = node.target.__self__.ignore_index if fused else named["ignore_index"]  # type: ignore[union-attr]
        needed = needed if needed and self._lies_along(needed, node, len(shape)) else None
        self.reads.append(Read(demand.among, labelled, shape, (target, ignored), needed))  # type: ignore[arg-type]
        of_logits = along(spec(logits).shape, (dim for dim in range(ndim(logits)) if dim != 1))
        return Packed(demand, {logits: demand._replace(layout=of_logits), target: demand}, is_loss=True)

    def _reads_part(self, node: fx.Node, needed: Demand | None) -> bool:
        """If so, the op stays as it is, and gets zeros for the tokens that it does not read."""
        read = partial_read(OpCall(node, [node], self.sizes, self.known), self.before_step, needed is not None)
        if read is None or not self.known.knows(shape := spec(read.operand).shape[: read.dims]):
            return False
        if layout := along(shape, range(read.dims)):
            usable = needed and read.result_dims is not None and self._lies_along(needed, node, read.result_dims)
            sequence = Sequence(count(layout))
            self.reads.append(Read(sequence, read.flags, shape, read.arguments, needed if usable else None))
            self._wanted[read.operand][node] = Demand(layout, sequence)
        return bool(layout)

    def _lies_along(self, demand: Demand, node: fx.Node, dims: int) -> bool:
        own = along(spec(node).shape, range(dims))
        return isinstance(demand.among, Sequence) and demand.layout == own

    # Attention.

    def _attention(self, node: fx.Node, demand: Demand) -> Packed | None:
        if isinstance(demand.among, Attention):
            return self._scores(node, demand, demand.among)
        is_fused = node.target is attention
        softmax = softmax_behind(node, self.plain) if not is_fused else None
        if not (is_fused or softmax):
            return None
        args: list[Any] = list(node.args)
        rank, keys = ndim(node), args[1:3] if is_fused else args[1:2]
        queries, length = spec(node).shape[-2], spec(keys[0]).shape[-2]
        *rows, last = demand.layout
        if not self._is_by_row_and_query(demand.layout, node, keys) or length == 1 or not self.known.knows([length]):
            return None
        shape = count(tuple(rows)), queries, length
        of_keys = Demand((*rows, last._replace(size=length)), Sequence(shape[0] * length), attended=True)
        of_pairs = (*rows, last, Axis(rank - 1, ONE, length))
        demand, operands = demand._replace(attended=True), dict.fromkeys(keys, of_keys)
        found = partial(Attention, demand.among, of_keys.among, shape=shape)  # type: ignore[arg-type]
        if softmax:
            scores = softmax.all_input_nodes[0]
            own = found(mask_term(scores, self.before_step) or "full", scores, softmax=softmax)
            return Packed(demand, operands | {args[0]: Demand(of_pairs, own)}, own)
        bias, pattern = args[3:5]
        if isinstance(pattern, fx.Node) or bias is None:
            own = found(facts(pattern).source.key if bias else pattern, node)  # type: ignore[union-attr]
        elif pattern == "dense" and bias not in args[:3] and any(spans(bias, rank, of_pairs)):
            own = found(mask_term(bias, self.before_step) or "dense", bias)
            operands[bias] = Demand(of_pairs, own)
        else:
            return None
        if args[0] in keys:
            own.queries.join(own.keys)
        return Packed(demand, operands | {args[0]: demand}, own)

    def _is_by_row_and_query(self, layout: TokenLayout, node: fx.Node, operands: list[fx.Node]) -> bool:
        """Of attention's result. With three dimensions, the first may have the heads within each row."""
        shape, (*rows, last) = spec(node).shape, layout
        heads = rows[0].stride if rows and len(shape) == 3 else ONE
        expected = simplified([Axis(0, heads, shape[0] / heads), Axis(len(shape) - 2, ONE, shape[-2])])
        alike = all(ndim(each) == len(shape) and spec(each).shape[0] == shape[0] for each in (node.args[0], *operands))  # type: ignore[arg-type]
        return alike and last.dim == len(shape) - 2 and layout == expected

    def _scores(self, node: fx.Node, demand: Demand, own: Attention) -> Packed | None:
        """The softmax of an attention that is written out, or the product of its queries and keys."""
        *rows, queries, keys = demand.layout
        if node is own.softmax:
            return Packed(demand, {node.all_input_nodes[0]: demand}, own)
        if op_name(node) not in ("matmul", "bmm") or len(node.all_input_nodes) != 2:
            return None
        rank, (left, right) = ndim(node), node.all_input_nodes
        in_place = (queries, keys) == along(spec(node).shape, [rank - 2, rank - 1]) and all(a.dim == 0 for a in rows)
        if not in_place or any(
            ndim(each) != rank or spec(each).shape[0] != spec(node).shape[0] for each in (left, right)
        ):
            return None
        operands = {left: Demand((*rows, queries), own.queries, True), right: Demand((*rows, keys), own.keys, True)}
        return Packed(demand, operands, own)

    def _drop_unprofitable(self) -> None:
        """Packing costs a copy. It pays only in a sequence that has a product, or that comes after such a one."""
        steps = self.packed.items()
        kept = {_sequence(step.demand) for node, step in steps if step.attention or entry(node).terms}
        kept |= {step.attention.keys.root for _, step in steps if step.attention}
        while more := {_sequence(r.needed) for r in self.reads if r.needed and r.sequence.root in kept} - kept:
            kept |= more
        self.packed = {node: step for node, step in steps if _sequence(step.demand) in kept}
        self.reads = [read for read in self.reads if read.sequence.root in kept]


def broadcast_rank(operand: fx.Node, user: fx.Node) -> int:
    """The number of dimensions that the operand's layout counts with."""
    return ndim(user if has(user, Trait.ELEMENTWISE) or user.target is attention else operand)


def is_factory(node: fx.Node) -> bool:
    """Whether it makes a tensor from sizes and numbers alone."""
    return node.op == "call_function" and not any(facts(operand).spec for operand in node.all_input_nodes)


def _sequence(demand: Demand) -> Sequence:
    return (demand.among.queries if isinstance(demand.among, Attention) else demand.among).root
