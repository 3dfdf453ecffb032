"""Joins a linear layer and the cross entropy of its logits into one op, which never holds all of the logits.

Between the two, a model may rearrange or select tokens, and change the logits entry by entry. The first kind of step is
applied to the layer's input instead. The second runs on each chunk of logits.

Label smoothing, class weights and a tied, frozen or split head all work. The logits stay whole with soft labels, with
LoRA on the head, and where they are sliced by class or assigned to.
"""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any, NamedTuple

import sympy
import torch
from torch import fx

from shardwright.torch.analysis.costs import sizes_at
from shardwright.torch.analysis.sharding_strategies import strategies
from shardwright.torch.internals import arguments
from shardwright.torch.kernels.cross_entropy import ChunkedLoss
from shardwright.torch.nodes import add, cast_to, contiguous, from_batch_alone, op_name, operations, size_argument, spec
from shardwright.torch.ops import OpCall, Trait, has
from shardwright.torch.ops.losses import count_labels
from shardwright.torch.ops.matmul import Linear, linear_layer
from shardwright.torch.passes.rewriting import PassContext, Subgraph, copy_graph, with_graph
from shardwright.torch.program import MEAN, ROWS, SUM, Facts, Mode, Program, Sizes, facts, results

aten = torch.ops.aten


class Head(NamedTuple):
    """A linear layer, and the steps from its result to a loss op."""

    layer: fx.Node
    operands: Linear
    steps: list[tuple[fx.Node, int]]  # in order, each with the dimension of its result that has the classes


def chunk_losses(program: Program, context: PassContext) -> Program:
    known = program.signature.traced
    finder = _Finder(sizes_at(program, known[ROWS]), known)
    losses = [at for at, op in enumerate(program.graph.ops) if has(op.kind, Trait.CLASS_LOSS) and not op.rematerialized]
    if not any(finder.head_of(program.nodes[at]) for at in losses):
        return program
    graph = copy_graph(program)
    nodes = operations(graph)
    for loss, head in [(nodes[at], head) for at in losses if (head := finder.head_of(nodes[at]))]:
        with graph.inserting_before(loss):
            _join(head, loss, known)
    return with_graph(program, graph)


class _Finder(NamedTuple):
    sizes: Sizes  # has a number for every size
    known: Sizes  # only for those that do not depend on values

    def head_of(self, loss: fx.Node) -> Head | None:
        """`None` unless the logits serve this loss alone, and are larger than the layer's input."""
        named = arguments(loss)
        node, dim = named["self"], 1
        if spec(named["target"]).dtype.is_floating_point or len(spec(node).shape) < 2 or facts(loss).mode.no_grad:
            return None
        classes = spec(node).shape[dim]
        steps: list[tuple[fx.Node, int]] = []
        needs_log_softmax = op_name(loss) != "cross_entropy_loss"
        while node.op == "call_function" and len(node.users) == 1 and not (facts(node).updates or _is_untracked(node)):
            if operands := linear_layer(node):
                last = dim == len(spec(node).shape) - 1
                large = classes.is_Integer and classes > self.sizes[spec(operands.operand).shape[-1]]
                return Head(node, operands, steps[::-1]) if last and large and not needs_log_softmax else None
            if needs_log_softmax and op_name(node) == "log_softmax":
                if arguments(node)["dim"] % len(spec(node).shape) != dim:
                    return None
                node, needs_log_softmax = node.all_input_nodes[0], False
                continue
            before = self._before(node, dim) if has(node, Trait.REARRANGES) or not needs_log_softmax else None
            if before is None:
                return None
            steps.append((node, dim))
            node, dim = before
        return None

    def _before(self, step: fx.Node, dim: int) -> tuple[fx.Node, int] | None:
        """The logits before the step, and their classes' dimension. `None` if the step cannot be moved or chunked."""
        shape, tensors = spec(step).shape, [operand for operand in step.all_input_nodes if facts(operand).spec]
        if has(step, Trait.REARRANGES):
            found = strategies(OpCall(step, [step], self.sizes, self.known)) or ()
            dims = [its.dims[0] for its in found if its.dims[-1] == dim and len(set(its.scales)) < 2 and not its.starts]
            whole = dims and dims[0] is not None and spec(tensors[0]).shape[dims[0]] == shape[dim]
            return (tensors[0], dims[0]) if whole else None  # type: ignore[return-value]
        per_token = [tensor for tensor in tensors if not _same_for_all_tokens(tensor, dim - len(shape))]
        if has(step, Trait.ELEMENTWISE) and len(per_token) == 1 and spec(per_token[0]).shape == shape:
            return (per_token[0], dim) if spec(per_token[0]).dtype.is_floating_point else None
        return None


def _is_untracked(node: fx.Node) -> bool:
    return facts(node).mode.no_grad or op_name(node) == "detach"


def _same_for_all_tokens(tensor: fx.Node, class_dim: int) -> bool:
    """`class_dim` counts from the end."""
    shape = spec(tensor).shape
    return all(size == 1 for dim, size in enumerate(shape, -len(shape)) if dim != class_dim)


def _join(head: Head, loss: fx.Node, known: Sizes) -> None:
    """The new op belongs to the layer's module. The reduction stays with the loss's, so that a plan may name both."""
    named, like = arguments(loss), facts(head.layer)
    _, weight, bias, transposed = head.operands
    if has(weight, Trait.PERMUTE) and _transposes(weight):  # as a tied head is often written
        weight, transposed = weight.all_input_nodes[0], not transposed
    hidden = _tokens(head, known)
    target = _reshaped(named["target"], spec(hidden).shape[:1], [-1], like)
    transform, operands = _transform(head)
    each = contiguous(spec(target).shape, spec(loss)._replace(dtype=torch.promote_types(spec(loss).dtype, torch.float)))
    losses = add(loss.graph, aten.alias.default, (head.layer,), like, spec=each, kernel="with context")  # for now
    loss.replace_all_uses_with(_reduced(losses, target, loss))
    token_gradients, sources = _token_gradients(losses)
    classes = int(spec(head.layer).shape[-1])
    smoothing = named.get("label_smoothing", 0.0)
    chunked = ChunkedLoss(
        transposed, named["ignore_index"], smoothing, (0, classes, classes), transform, token_gradients
    )
    losses.target = chunked.linear_cross_entropy
    losses.args = (hidden, weight, bias, target, named["weight"], operands, sources)


def _transposes(view: Any) -> bool:
    if len(spec(view.args[0]).shape) != 2 or _is_untracked(view):
        return False
    return view.target(torch.empty(2, 3, device="meta"), *view.args[1:], **view.kwargs).shape == (3, 2)


def _tokens(head: Head, known: Sizes) -> fx.Node:
    """The layer's input as a matrix in the layer's dtype, with a row for each label."""
    hidden, like = head.operands.operand, facts(head.layer)
    graph, width, dim = hidden.graph, spec(hidden).shape[-1], len(spec(hidden).shape) - 1
    for step, dim in head.steps:
        if not has(step, Trait.REARRANGES):
            continue
        shape = [width if at == dim else size for at, size in enumerate(spec(step).shape)]
        if has(step, Trait.RESHAPE):
            sizes = [size_argument(graph, size) if known.knows([size]) else -1 for size in shape]
            hidden = _reshaped(hidden, shape, sizes, like)
        else:
            result, args = contiguous(shape, spec(hidden)), (hidden, *step.args[1:])
            hidden = add(graph, step.target, args, like, step.kwargs, spec=result, view=facts(step).view)
    others = [size for at, size in enumerate(spec(hidden).shape) if at != dim]
    if dim != len(others):
        result = contiguous([*others, width], spec(hidden))
        hidden = add(graph, aten.movedim.int, (hidden, dim, -1), like, spec=result, view=True)
    hidden = _reshaped(hidden, (sympy.prod(others), width), [-1, size_argument(graph, width)], like)
    return cast_to(hidden, spec(head.layer).dtype, like)


def _reshaped(tensor: fx.Node, shape: Sequence[sympy.Expr], sizes: Sequence[Any], like: Facts) -> fx.Node:
    if len(shape) == len(spec(tensor).shape) == 1 or tuple(shape) == spec(tensor).shape:
        return tensor
    result = contiguous(shape, spec(tensor))
    return add(tensor.graph, aten.reshape.default, (tensor, list(sizes)), like, spec=result, view=True)


def _transform(head: Head) -> tuple[Callable[..., torch.Tensor] | None, list[fx.Node]]:
    """The steps that change the logits, as a function of a chunk of them and of vectors and numbers."""
    chain = [head.layer, *(step for step, _ in head.steps)]
    while len(chain) > 1 and (has(chain[-1], Trait.REARRANGES) or _widens(chain[-1])):  # the kernel computes in fp32
        chain.pop()
    if len(chain) == 1:
        return None, []
    function = Subgraph(leading=1)
    function.values[head.layer] = function.leading[0]
    for step in chain[1:]:
        if has(step, Trait.REARRANGES):
            function.values[step] = function.values[step.all_input_nodes[0]]
        else:
            function.copy(step)
    transform, operands = function.finish(chain[-1]), []
    for operand in function.inputs:
        shape = tensor.shape if (tensor := facts(operand).spec) else ()
        operands.append(_reshaped(operand, [sympy.prod(shape)], [-1], facts(head.layer)) if shape else operand)
    return transform, operands


def _widens(step: fx.Node) -> bool:
    is_cast = op_name(step) in ("to", "_to_copy")
    return is_cast and spec(step).dtype == torch.float32 and spec(step.all_input_nodes[0]).dtype.itemsize < 4


def _reduced(losses: fx.Node, target: fx.Node, loss: fx.Node) -> fx.Node:
    """What the loss op would have made of the tokens' losses."""
    named, graph, result = arguments(loss), loss.graph, spec(loss)
    new = partial(add, graph, like=facts(loss), spec=result._replace(dtype=spec(losses).dtype))
    if named["reduction"] in (MEAN, SUM):
        reduced = new(aten.sum.default, (losses,))
    else:
        reduced = new(aten.reshape_as.default, (losses, named["target"]), view=True)
    if named["reduction"] == MEAN:
        dtype = torch.int64 if named["weight"] is None else torch.float64
        args = target, named["weight"], named["ignore_index"]
        reduced = new(aten.div.Tensor, (reduced, new(count_labels, args, spec=result._replace(dtype=dtype))))
    exact = spec(reduced).dtype == result.dtype and named["weight"] is None
    return reduced if exact else new(aten.to.dtype, (reduced, result.dtype), spec=result)


def _token_gradients(losses: fx.Node) -> tuple[Callable[..., torch.Tensor] | None, list[fx.Node]]:
    """A function that gives the loss's gradient with respect to the tokens' losses, and the sources that it takes.

    There is one if the loss is linear in them, with factors that come from the batch alone.
    """
    plain, function = from_batch_alone(losses.graph), Subgraph(leading=1)
    node, function.values[losses] = losses, function.leading[0]
    while node is not results(losses.graph).loss:
        user = next(iter(node.users))
        if len(node.users) > 1 or user.op == "output" or facts(user).mode != Mode() or facts(user).updates:
            return None, []
        others = [operand for operand in user.all_input_nodes if operand is not node]
        if factor := _factor_in_sum(user, node):
            function.values[user] = function.call(torch.mul, function.values[node], factor)
        elif _is_linear_in(user, node, plain):
            function.copy_with_ancestors(others)
            function.copy(user)
        else:
            return None, []
        node = user
    total = function.finish(node)
    zeros = partial(torch.zeros, dtype=spec(losses).dtype, device=spec(losses).device, requires_grad=True)

    def token_gradients(tokens: int, *sources: Any) -> torch.Tensor:
        return torch.autograd.grad(total(point := zeros(tokens), *sources), point)[0]

    return token_gradients, function.inputs


def _factor_in_sum(user: fx.Node, term: fx.Node) -> float | None:
    """What the op multiplies the term by, if it is a sum or a difference. The other term does not matter then."""
    if op_name(user) not in ("add", "sub") or user.args.count(term) != 1 or spec(user).shape != spec(term).shape:
        return None
    alpha = arguments(user)["alpha"]
    if user.args[0] is term or isinstance(alpha, fx.Node):
        return 1 if user.args[0] is term else None
    return alpha if op_name(user) == "add" else -alpha


def _is_linear_in(user: fx.Node, operand: fx.Node, plain: Collection[fx.Node]) -> bool:
    name = op_name(user)
    if user.args.count(operand) != 1 or any(each not in plain for each in user.all_input_nodes if each is not operand):
        return False
    if has(user, Trait.DIVIDE) or name in ("index", "masked_fill", "masked_select"):
        return user.args[0] is operand and arguments(user).get("rounding_mode") is None
    return (has(user, Trait.LINEAR) or name == "where") and spec(user).dtype.is_floating_point
