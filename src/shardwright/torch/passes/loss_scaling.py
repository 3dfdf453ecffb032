"""Rewrites the end of the loss so that the microbatches' losses add up to the whole batch's.

We walk back from the loss through linear ops to the reductions over the batch. A sum needs nothing. A mean over rows is
scaled by the microbatch's share of the rows. A mean over labels becomes a sum over the whole batch's count of labels,
which needs no parameter and so is known before the first microbatch runs. Where the walk cannot go on, the model mixes
examples, and the loss is left as it was.
"""

import operator
from dataclasses import replace
from functools import cache
from itertools import zip_longest
from typing import Any, Literal, cast

import sympy
import torch
from torch import fx

from shardwright.core.errors import InputError
from shardwright.torch.analysis.dimension_flow import DimensionFlow, Layout, Pooled
from shardwright.torch.analysis.expert_routing import mark_routing
from shardwright.torch.analysis.indivisible_batches import why_indivisible
from shardwright.torch.internals import arguments, tree_leaves
from shardwright.torch.nodes import (
    add,
    add_source,
    ancestors,
    from_batch_alone,
    op_name,
    operations,
    producer,
    prune,
    set_argument,
    size_argument,
    spec,
    where,
)
from shardwright.torch.ops import Trait, entry, has
from shardwright.torch.ops.losses import count_labels
from shardwright.torch.passes.rewriting import PassContext, copy_graph, with_graph
from shardwright.torch.program import (
    ALL_ROWS,
    MEAN,
    ROWS,
    SUM,
    Mixing,
    Program,
    Source,
    Spec,
    facts,
    results,
    set_results,
)

aten = torch.ops.aten
_NEGLIGIBLE = 1e-5  # as is added to a count, so as not to divide by zero


def scale_loss(program: Program, context: PassContext) -> Program:
    """Also finds out how the model mixes examples, if it does, and whether its loss is a mean."""
    graph, signature = copy_graph(program), program.signature
    (loss, _, _, outputs, _), flow = results(graph), DimensionFlow.of_examples(graph, signature)
    if signature.has_rows:
        mark_routing(flow)
        walk, mean = _Walk(graph, flow), _is_mean(loss, flow)
        share = walk.share(loss)
        cause = _explain(walk.causes[0]) if walk.causes else _stateful(graph, loss, flow)
        set_results(graph, labels=next(iter(walk.counts), None))
        if cause is None:
            outputs = {name: _share_of_output(name, node, walk) for name, node in outputs.items()}
            set_results(graph, loss=share, totals=tuple(walk.totals), outputs=outputs)
            _mark_pools(walk)
            guards = (*signature.guards, *sorted(flow.guards - {sympy.true}, key=str))
            return with_graph(program, graph, averaged=mean, signature=replace(signature, guards=guards, _bound={}))
        mixing, mean = Mixing(cause), walk.averaged
    else:
        mixing, mean = _with_fixed_rows(graph, flow)
    set_results(graph, mixing=mixing)
    prune(graph)
    if reason := why_indivisible(graph, signature, flow):
        set_results(graph, mixing=mixing._replace(cause=reason, indivisible=True))
    return with_graph(program, graph, averaged=mean)


def _share_of_output(name: str, node: fx.Node, walk: "_Walk") -> fx.Node:
    """A metric must not decide how the model is trained, so one that needs the whole batch at once is refused."""
    causes, share = len(walk.causes), walk.share(node)
    if walk.causes[causes:] and not spec(node).shape:
        raise InputError(
            f"The metric {name} is not a sum or a mean over the examples ({_explain(walk.causes[-1])}), so it would "
            "depend on the microbatches. Return the sums or means that it is made of."
        )
    return share


def _explain(origin: fx.Node) -> str:
    if origin.op != "call_function":
        return "it depends on the number of examples"
    if facts(producer(origin)).opaque:
        return f"{where(origin)} is not known to keep them apart"
    if entry(origin).factors is None:
        return f"that is only assumed, because Shardwright does not know the op {where(origin)}"
    return where(origin)


def _with_fixed_rows(graph: fx.Graph, flow: DimensionFlow) -> tuple[Mixing, bool]:
    """Nothing tells which sizes count examples here. So a batch is cut only if the loss ends in a mean over them."""
    cause = "its ops depend on the number of examples, as they do after a Python loop over them"
    last = results(graph).loss
    while has(last, Trait.RESHAPE | Trait.COPY):
        last = last.all_input_nodes[0]
    named, labels = arguments(last), None
    divisor = last.args[1] if has(last, Trait.DIVIDE) else None
    if isinstance(divisor, fx.Node) and (size := facts(divisor).source) and size.kind == "size":
        divisor = flow.known[size.key]
    mean = op_name(last) == "mean" or named.get("reduction") == MEAN
    mean = mean or (isinstance(divisor, int | float) and divisor % flow.known[ROWS] == 0)
    if mean and has(last, Trait.CLASS_LOSS) and not spec(named["target"]).dtype.is_floating_point:
        counted = named["target"], named["weight"], named["ignore_index"]
        if mean := from_batch_alone(graph).issuperset(filter(None, counted[:2])):
            with graph.inserting_before(last):
                labels = add(graph, count_labels, counted, facts(last), spec=spec(last)._replace(dtype=torch.float64))
    if _is_opaque_result(last, "averaged"):
        mean = True
    elif isinstance(divisor, fx.Node) and _is_opaque_result(last.args[0], "summed") and op_name(divisor) == "clamp":
        mean, labels = divisor in from_batch_alone(graph), divisor.all_input_nodes[0]
    set_results(graph, labels=labels if mean else None)
    return Mixing(cause, indivisible=not mean), mean


def _is_opaque_result(node: Any, kind: Literal["summed", "averaged"]) -> bool:
    opaque = facts(producer(node)).opaque if isinstance(node, fx.Node) else None
    return opaque is not None and node.target is operator.getitem and node.args[1] in getattr(opaque, kind)


def _is_mean(loss: fx.Node, flow: DimensionFlow) -> bool:
    """Whether the loss stays as it is when every example is there twice. False when in doubt."""

    @cache  # a term may be used twice
    def power(value: Any) -> int | None:
        """Of the number of examples, that the value grows with."""
        if flow.counts_items(value):
            return 1 if ROWS not in (facts(value).source.key / ROWS).free_symbols else None  # type: ignore[union-attr]
        if not isinstance(value, fx.Node) or not isinstance(flow.state.get(value), Pooled):
            return 0
        if facts(producer(value)).opaque:
            return 1 if _is_opaque_result(value, "summed") else 0 if _is_opaque_result(value, "averaged") else None
        name, args = op_name(value), cast(Any, value.args)
        first = next(iter(args), None)
        if has(value, Trait.MULTIPLY | Trait.DIVIDE):
            left, right = power(args[0]), power(args[1])
            return None if left is None or right is None else left + (right if has(value, Trait.MULTIPLY) else -right)
        if name in ("add", "sub", "stack", "cat", "where"):
            terms = tree_leaves(args[0] if name in ("stack", "cat") else args[1:] if name == "where" else args[:2])
            found = {power(term) for term in terms if isinstance(term, fx.Node) or abs(term) > _NEGLIGIBLE}
            return found.pop() if len(found) == 1 else None
        if has(value, Trait.KEEPS_ENTRIES) or name in ("neg", "select", "mean", "clamp", "clamp_min"):
            return power(first)
        summed = name in ("sum", "nansum", "count_nonzero") or arguments(value).get("reduction") == SUM
        if summed and isinstance(first, fx.Node) and (inner := power(first)) is not None:
            return inner + 1 if flow.has_dim(first) and not flow.has_dim(value) else inner
        unchanged = arguments(value).get("reduction") == MEAN or not any(map(flow.has_dim, value.all_input_nodes))
        return 0 if unchanged and all(power(operand) == 0 for operand in value.all_input_nodes) else None

    return power(loss) == 0


def _mark_pools(walk: "_Walk") -> None:
    """Marks the ops that reduce over examples for the totals. Replicas join their results, and go on from there."""
    for node in ancestors(walk.totals):
        reads_rows = any(isinstance(walk.flow.state.get(operand), Layout) for operand in node.all_input_nodes)
        if reads_rows and not isinstance(walk.flow.state.get(node), Layout):
            facts(node).pools = entry(node).pools if facts(node).spec else "other"


def _stateful(graph: fx.Graph, loss: fx.Node, flow: DimensionFlow) -> str | None:
    read = ancestors([loss])
    for node in operations(graph):
        if facts(node).updates and (node in read or node in flow.state):
            return f"its forward pass changes {facts(node).updates[0]}"
    return None


def _entries(node: fx.Node) -> sympy.Expr:
    """How many entries an op's operands have once they are broadcast together."""
    shapes = [reversed(spec(operand).shape) for operand in node.all_input_nodes if facts(operand).spec]
    return sympy.Mul(*(next((size for size in sizes if size != 1), 1) for sizes in zip_longest(*shapes, fillvalue=1)))


class _Walk:
    """Goes back from the loss, and adds the ops that compute one microbatch's share of it."""

    def __init__(self, graph: fx.Graph, flow: DimensionFlow) -> None:
        self.graph, self.flow, self.plain = graph, flow, from_batch_alone(graph)
        self.shares: dict[fx.Node, Any] = {}
        self.totals: list[fx.Node] = []  # computed on the whole batch
        self.counts: list[fx.Node] = []  # the numbers of labels that the loss averages over
        self.causes: list[fx.Node] = []  # where examples meet
        self.averaged = False

    def share(self, value: Any) -> Any:
        """This microbatch's part: its rows of a tensor that has rows, and a summand of anything else."""
        if not isinstance(value, fx.Node):
            return size_argument(self.graph, sympy.Float(value) * ROWS / ALL_ROWS) if value else value
        if value not in self.shares:
            with self.graph.inserting_before(value.next if value.op != "placeholder" else operations(self.graph)[0]):
                self.shares[value] = self._share(value)
        return self.shares[value]

    def _share(self, node: fx.Node) -> Any:
        state = self.flow.state.get(node)
        if isinstance(state, Layout) and state.holds == "data":
            return node
        if self.flow.counts_items(node):
            state = Pooled(node)
        if state is None:  # such as a penalty on the weights: every microbatch has all of it
            return self._scaled(node, node)
        shared = self._linear(node) if facts(node).spec and node.op == "call_function" else None
        if shared and self.flow.has_dim(node) and not isinstance(self.flow.visit(shared), Layout):
            shared = None
        if shared is None:
            self.causes.append(state.cause if isinstance(state, Pooled) else node)
            if not self.flow.has_dim(node):
                self.averaged = True
                for operand in node.all_input_nodes:  # to learn which labels the loss is a mean over
                    if operand in self.flow.state and not self.flow.has_dim(operand):
                        self.share(operand)
        return shared or node

    def _linear(self, node: fx.Node) -> fx.Node | None:
        """The op on its operands' shares; `None` unless it is linear in them."""
        name, named = op_name(node), arguments(node)
        args: list[Any] = list(node.args)
        has_rows = self.flow.has_dim(node)
        if facts(producer(node)).opaque:
            return self._of_opaque_call(node)
        if not spec(node).dtype.is_floating_point and name != "sum":
            return None
        if name in ("sum", "nansum", "mean") or named.get("reduction") in (MEAN, SUM):
            return None if has_rows else self._reduction(node)
        if (has(node, Trait.KEEPS_ENTRIES) or name in ("neg", "select", "detach")) and has_rows == self.flow.has_dim(
            args[0]
        ):
            return self._again(node, [self.share(args[0]), *args[1:]])
        if has(node, Trait.MULTIPLY | Trait.DIVIDE) and named.get("rounding_mode") is None:
            return self._product(node, args)
        return None if has_rows else self._sum_of_terms(node, args)

    def _of_opaque_call(self, node: fx.Node) -> fx.Node | None:
        is_mean = _is_opaque_result(node, "averaged")
        if not (is_mean or _is_opaque_result(node, "summed")):
            return None
        self.averaged |= is_mean
        if not self.flow.sums_items(node):
            self.causes.append(cast(Pooled, self.flow.state[node]).cause)
        return self._scaled(node, node) if is_mean else node

    def _product(self, node: fx.Node, args: list[Any]) -> fx.Node | None:
        for term, factor in [(0, 1)] if has(node, Trait.DIVIDE) else [(0, 1), (1, 0)]:
            if self._is_known(args[factor]) and args[term] in self.flow.state:
                args[factor], args[term] = self._whole(args[factor]), self.share(args[term])
                return self._again(node, args)
        by_row = all(map(self.flow.has_dim, args[:2]))
        return self._again(node, [self.share(factor) for factor in args[:2]]) if by_row else None

    def _sum_of_terms(self, node: fx.Node, args: list[Any]) -> fx.Node | None:
        name = op_name(node)
        if self.flow.sums_items(node) or self._squares_a_norm(node):
            return node
        if name in ("stack", "cat"):
            return self._again(node, [[self.share(term) for term in args[0]], *args[1:]])
        if name in ("add", "sub", "rsub"):
            return self._again(node, [self.share(args[0]), self.share(args[1]), *args[2:]])
        if name == "where" and self._is_known(args[0]):
            return self._again(node, [self._whole(args[0]), self.share(args[1]), self.share(args[2])])
        return None

    def _squares_a_norm(self, node: fx.Node) -> bool:
        if not (op_name(node) == "square" or (op_name(node) == "pow" and node.args[1] == 2)):
            return False
        norm = node.all_input_nodes[0]
        named = arguments(norm)
        rows = self.flow.state.get(named.get("self"))  # type: ignore[arg-type]
        return op_name(norm) == "linalg_vector_norm" and named["ord"] == 2 and isinstance(rows, Layout)

    def _reduction(self, node: fx.Node) -> fx.Node | None:
        name, named = op_name(node), arguments(node)
        operand: Any = node.args[0]
        if "reduction" in named:
            states = map(self.flow.state.get, node.all_input_nodes)
            pooled = [state.cause for state in states if isinstance(state, Pooled)]
            self.causes += pooled or ([] if self.flow.sums_items(node) else [node])
            if named["reduction"] == SUM:
                return node
            mean, summed = node, self._again(node, list(node.args))
            set_argument(summed, "reduction", SUM)
            if has(node, Trait.CLASS_LOSS) and not spec(named["target"]).dtype.is_floating_point:
                return self._over_labels(node, summed)
        else:
            mean = self._again(node, [self.share(operand), *node.args[1:]])
            if name != "mean" or not self.flow.has_dim(operand):
                return mean
            summed = self._again(node, [mean.args[0], named.get("dim"), named.get("keepdim", False)])
            summed.target, summed.kwargs = aten.sum.dim_IntList, {"dtype": named["dtype"]}
        self.averaged = True
        if self.flow.known.knows([_entries(node)]):
            return self._scaled(mean, node)
        return self._over_selection(node, summed) if name == "mean" or has(node, Trait.ELEMENTWISE_LOSS) else None

    def _over_selection(self, node: Any, summed: fx.Node) -> fx.Node | None:
        """A mean over `x[mask]`. This microbatch may have selected nothing."""
        terms = _entries(node) / sympy.prod(spec(node).shape)
        for length, (mask, entries) in self.flow.selections.items():
            if mask in self.plain and self.flow.known.knows([terms / length]):
                count = self._count(aten.sum.default, (mask,), node, torch.int64)
                each = size_argument(self.graph, entries * terms / length)
                per_selected = add(self.graph, aten.div.Tensor, (summed, each), facts(node))
                return add(self.graph, aten.div.Tensor, (per_selected, count), facts(node))
        return None

    def _over_labels(self, node: fx.Node, summed: fx.Node) -> fx.Node | None:
        named = arguments(node)
        self.averaged = True
        target, weight = named["target"], named["weight"]
        if target not in self.plain or (weight is not None and weight not in self.plain):
            return None
        dtype = torch.int64 if weight is None else torch.float64
        count = self._count(count_labels, (target, weight, named["ignore_index"]), node, dtype)
        mean = add(self.graph, aten.div.Tensor, (summed, count), facts(node))
        return mean if weight is None else add(self.graph, aten.to.dtype, (mean, spec(node).dtype), facts(node))

    def _count(self, counter: Any, args: tuple, node: fx.Node, dtype: torch.dtype) -> fx.Node:
        count = add(self.graph, counter, args, facts(node), spec=Spec((), (), dtype, spec(node).device))
        self.counts.append(count)
        return self._total(count)

    def _total(self, node: fx.Node) -> fx.Node:
        """A source that has the node's value for the whole batch."""
        self.totals.append(node)
        return add_source(self.graph, Source("total", len(self.totals) - 1), facts(node).spec)

    def _is_known(self, value: Any) -> bool:
        """Whether its value for the whole batch can be had while the first microbatch runs."""
        if not isinstance(value, fx.Node):
            return True
        return not self.flow.has_dim(value) and (value not in self.flow.state or value in self.plain)

    def _whole(self, value: Any) -> Any:
        """Its value for the whole batch."""
        if self.flow.counts_items(value):
            self.averaged = True
            return size_argument(self.graph, facts(value).source.key.xreplace({ROWS: ALL_ROWS}))  # type: ignore[union-attr]
        state = self.flow.state.get(value) if isinstance(value, fx.Node) else None
        if not isinstance(state, Pooled):
            return value
        self.averaged = True
        if op_name(state.cause) in ("sum", "count_nonzero") and not spec(state.cause).shape:
            self.counts.append(state.cause)
        return self._total(value)

    def _scaled(self, value: fx.Node, like: fx.Node) -> fx.Node:
        times = aten.mul.Tensor if facts(value).spec else operator.mul
        return add(self.graph, times, (value, size_argument(self.graph, ROWS / ALL_ROWS)), facts(like))

    def _again(self, node: fx.Node, args: list[Any]) -> fx.Node:
        """The same op on other arguments."""
        known = facts(node)
        kept = {"mode": known.mode, "view": known.view, "in_place": known.in_place}
        return add(self.graph, node.target, tuple(args), known, node.kwargs, **kept)
