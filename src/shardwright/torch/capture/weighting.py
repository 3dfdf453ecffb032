"""Rewrites the end of the loss so that the microbatches' losses add up to the whole batch's.

We walk back from the loss through linear ops to the reductions over the batch. A sum needs nothing. A mean over rows is
scaled by the microbatch's share of the rows. A mean over labels becomes a sum over the whole batch's count of labels,
which needs no parameter and so is known before the first microbatch runs. Where the walk cannot go on, the model mixes
examples, and the loss is left as it was.
"""

import operator
from typing import Any

import sympy
import torch
from torch import fx

from shardwright.torch.batch import Batch
from shardwright.torch.capture.families import (
    CLASS_LOSSES,
    COPIES,
    ELEMENTWISE_LOSSES,
    MOVES,
    PRODUCTS,
    QUOTIENTS,
    RESHAPES,
)
from shardwright.torch.capture.growth import is_mean
from shardwright.torch.capture.indivisible import why_indivisible
from shardwright.torch.capture.nodes import (
    add,
    add_source,
    ancestors,
    from_batch_alone,
    op_name,
    operations,
    prune,
    size_argument,
    spec,
    where,
)
from shardwright.torch.capture.rows import Pooled, RowFlow, Rows
from shardwright.torch.internals import arguments
from shardwright.torch.program import ALL_ROWS, MEAN, ROWS, SUM, Mixing, Signature, Source, Spec, facts

aten = torch.ops.aten
_POOLS = dict.fromkeys(("sum", "nansum", "count_nonzero", "count_labels"), "sum") | {"mean": "mean"}
_POOLS |= dict.fromkeys(("max", "amax", "any"), "max") | dict.fromkeys(("min", "amin", "all"), "min")


def weigh_loss(graph: fx.Graph, signature: Signature, batch: Batch) -> tuple[Mixing | None, bool]:
    """How the model mixes examples, if it does, and whether its loss is a mean.

    Afterwards the graph's outputs are the loss and whatever must be computed from the batch beforehand.
    """
    output = graph.output_node()
    loss, flow = output.all_input_nodes[0], RowFlow(graph, signature)
    if not signature.has_rows:
        return _with_fixed_rows(graph, batch, flow)
    walk, mean = _Walk(graph, flow), is_mean(loss, flow)
    share, cause = walk.share(loss), None
    if walk.causes:
        origin = walk.causes[0]
        cause = where(origin) if origin.op == "call_function" else "it depends on the number of examples"
    cause = cause or _stateful(graph, loss, flow)
    if cause is None:
        output.args = ((share, *walk.totals),)
        _mark_pools(walk)
        return None, mean
    labels = next(iter(walk.counts), None)
    output.args = ((loss, *walk.counts[:1]),)
    prune(graph)
    whole = why_indivisible(graph, batch, flow, has_rows=True)
    return Mixing(whole or cause, labels, indivisible=whole is not None), walk.averaged


def _with_fixed_rows(graph: fx.Graph, batch: Batch, flow: RowFlow) -> tuple[Mixing, bool]:
    """Nothing tells which sizes count examples here. So a batch is cut only if the loss ends in a mean over them."""
    cause = "its ops depend on the number of examples, as they do after a Python loop over them"
    last = loss = graph.output_node().all_input_nodes[0]
    while op_name(last) in RESHAPES | COPIES:
        last = last.all_input_nodes[0]
    named, labels = arguments(last), None
    divisor = last.args[1] if op_name(last) in QUOTIENTS else None
    if isinstance(divisor, fx.Node) and (size := facts(divisor).source) and size.kind == "size":
        divisor = flow.sizes[size.key]
    mean = op_name(last) == "mean" or named.get("reduction") == MEAN
    mean = mean or (isinstance(divisor, int | float) and divisor % batch.rows == 0)
    if mean and op_name(last) in CLASS_LOSSES and not spec(named["target"]).dtype.is_floating_point:
        counted = named["target"], named["weight"], named["ignore_index"]
        if mean := from_batch_alone(graph).issuperset(filter(None, counted[:2])):
            with graph.inserting_before(last):
                labels = add(graph, count_labels, counted, facts(last), spec=spec(last)._replace(dtype=torch.float64))
            graph.output_node().args = ((loss, labels),)
    whole = why_indivisible(graph, batch, flow, has_rows=False)
    return Mixing(whole or cause, labels, indivisible=whole is not None or not mean), mean


def _mark_pools(walk: "_Walk") -> None:
    """The ops behind the totals that first bring rows together. Replicas join their results, and go on from there."""
    for node in ancestors(walk.totals):
        reads_rows = any(isinstance(walk.flow.state.get(operand), Rows) for operand in node.all_input_nodes)
        if reads_rows and not isinstance(walk.flow.state.get(node), Rows):
            facts(node).pools = _POOLS.get(op_name(node), "other") if facts(node).spec else "other"


def _stateful(graph: fx.Graph, loss: fx.Node, flow: RowFlow) -> str | None:
    read = ancestors([loss])
    for node in operations(graph):
        if facts(node).updates and (node in read or node in flow.state):
            return f"its forward pass changes {facts(node).updates[0]}"
    return None


def count_labels(target: torch.Tensor, weight: torch.Tensor | None, ignore_index: int) -> torch.Tensor:
    """What cross entropy divides by."""
    counted = target != ignore_index
    return counted.sum() if weight is None else (weight[target * counted] * counted).sum(dtype=torch.float64)


class _Walk:
    def __init__(self, graph: fx.Graph, flow: RowFlow) -> None:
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
        if isinstance(state, Rows) and state.holds == "data":
            return node
        if self.flow.counts_rows(node):
            state = Pooled(node)
        if state is None:  # such as a penalty on the weights: every microbatch has all of it
            return self._scaled(node, node)
        shared = self._linear(node) if facts(node).spec and node.op == "call_function" else None
        if shared and self.flow.has_rows(node) and not isinstance(self.flow.visit(shared), Rows):
            shared = None
        if shared is None:
            self.causes.append(state.cause if isinstance(state, Pooled) else node)
            if not self.flow.has_rows(node):
                self.averaged = True
                for operand in node.all_input_nodes:  # to learn which labels the loss is a mean over
                    if operand in self.flow.state and not self.flow.has_rows(operand):
                        self.share(operand)
        return shared or node

    def _linear(self, node: fx.Node) -> fx.Node | None:
        name, named = op_name(node), arguments(node)
        args: list[Any] = list(node.args)
        has_rows = self.flow.has_rows(node)
        if not spec(node).dtype.is_floating_point and name != "sum":
            return None
        if name in ("sum", "nansum", "mean") or named.get("reduction") in (MEAN, SUM):
            return None if has_rows else self._reduction(node)
        if name in RESHAPES | COPIES | MOVES | {"neg", "select"} and has_rows == self.flow.has_rows(args[0]):
            return self._again(node, [self.share(args[0]), *args[1:]])
        if name in PRODUCTS | QUOTIENTS and named.get("rounding_mode") is None:
            for term, factor in ((0, 1), (1, 0))[: 1 if name in QUOTIENTS else 2]:
                if self._is_known(args[factor]) and args[term] in self.flow.state:
                    args[factor], args[term] = self._whole(args[factor]), self.share(args[term])
                    return self._again(node, args)
            if all(map(self.flow.has_rows, args[:2])):
                return self._again(node, [self.share(factor) for factor in args[:2]])
        if has_rows:
            return None
        if self.flow.sums_products(node) or self._squares_a_norm(node):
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
        return op_name(norm) == "linalg_vector_norm" and named["ord"] == 2 and isinstance(rows, Rows)

    def _reduction(self, node: fx.Node) -> fx.Node | None:
        name, named = op_name(node), arguments(node)
        operand: Any = node.args[0]
        if "reduction" in named:
            states = {
                operand: self.flow.state[operand] for operand in node.all_input_nodes if operand in self.flow.state
            }
            pooled = [state.cause for state in states.values() if isinstance(state, Pooled)]
            self.causes += pooled or ([] if self.flow.pairs_up(node) else [node])
            if named["reduction"] == SUM:
                return node
            mean = node
            summed = self._again(node, list(dict(named, reduction=SUM).values()))
            summed.kwargs = {}
            if name in CLASS_LOSSES and not spec(named["target"]).dtype.is_floating_point:
                return self._over_labels(node, summed)
        else:
            mean = self._again(node, [self.share(operand), *node.args[1:]])
            if name != "mean" or not self.flow.has_rows(operand):
                return mean
            sum_args = (mean.args[0], named.get("dim"), named.get("keepdim", False))
            summed = add(
                self.graph,
                aten.sum.dim_IntList,
                sum_args,
                facts(node),
                {"dtype": named["dtype"]},
                mode=facts(node).mode,
            )
        self.averaged = True
        shape = spec(operand).shape
        if self.flow.sizes.knows(shape):
            return self._scaled(mean, node)
        # A mean over `x[mask]`: this microbatch may have selected nothing.
        terms = sympy.prod(shape) / sympy.prod(spec(node).shape)
        length = next((length for length in self.flow.selections if self.flow.sizes.knows([terms / length])), None)
        mask = self.flow.selections.get(length)
        if mask not in self.plain or not (name == "mean" or name in ELEMENTWISE_LOSSES):
            return None
        count = self._count(aten.sum.default, (mask,), node, torch.int64)
        per_selected = add(
            self.graph, aten.div.Tensor, (summed, size_argument(self.graph, terms / length)), facts(node)
        )
        return add(self.graph, aten.div.Tensor, (per_selected, count), facts(node))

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
        self.totals.append(count)
        return add_source(self.graph, Source("total", count), spec(count))

    def _is_known(self, value: Any) -> bool:
        """Whether its value for the whole batch can be had while the first microbatch runs."""
        if not isinstance(value, fx.Node):
            return True
        return not self.flow.has_rows(value) and (value not in self.flow.state or value in self.plain)

    def _whole(self, value: Any) -> Any:
        if self.flow.counts_rows(value):
            self.averaged = True
            return size_argument(self.graph, facts(value).source.key.xreplace({ROWS: ALL_ROWS}))  # type: ignore[union-attr]
        state = self.flow.state.get(value) if isinstance(value, fx.Node) else None
        if not isinstance(state, Pooled):
            return value
        self.averaged = True
        self.totals.append(value)
        if op_name(state.cause) in ("sum", "count_nonzero") and not spec(state.cause).shape:
            self.counts.append(state.cause)
        return add_source(self.graph, Source("total", value), facts(value).spec)

    def _scaled(self, value: fx.Node, like: fx.Node) -> fx.Node:
        times = aten.mul.Tensor if facts(value).spec else operator.mul
        return add(self.graph, times, (value, size_argument(self.graph, ROWS / ALL_ROWS)), facts(like))

    def _again(self, node: fx.Node, args: list[Any]) -> fx.Node:
        known = facts(node)
        return add(
            self.graph,
            node.target,
            tuple(args),
            known,
            node.kwargs,
            mode=known.mode,
            view=known.view,
            in_place=known.in_place,
        )
