"""Each op's sharding strategies, derived from its factors: the framework-free `Relations` of a program."""

from math import lcm, prod
from typing import Any, NamedTuple

import sympy
from torch import fx

from shardwright.core.dimension_relations import Relation, Relations, Strategy, Value
from shardwright.torch.analysis.costs import sizes_at
from shardwright.torch.nodes import producer, spec
from shardwright.torch.ops import Factor, OpCall, Trait, entry, has
from shardwright.torch.ops.cost_types import arithmetic
from shardwright.torch.program import ROWS, Program, Sizes, facts, results


class Related(NamedTuple):
    relations: Relations
    tensors: list[fx.Node]  # the node of each value
    ops: list[fx.Node]  # and of each relation


def relate(program: Program, rows: int) -> Related:
    """Sizes in bytes and FLOPs are for that many examples. The strategies hold for any sizes that the program does."""
    graph, known, batched = program.graph, program.signature.traced, program.signature.batched
    traced, sizes = sizes_at(program, known[ROWS]), sizes_at(program, rows)
    tensors = [node for node in program.fx_graph.nodes if node.op != "output" and facts(node).spec]
    position = {node: at for at, node in enumerate(tensors)}
    sources = {at: source for node, at in position.items() if (source := facts(node).source)}
    held = {source.key: at for at, source in sources.items() if source.kind == "parameter"}
    differentiable = {node for node, op in zip(program.nodes, graph.ops, strict=True) if op.differentiable}
    differentiable |= {tensors[at] for name, at in held.items() if graph.parameters[name].trained}
    values = [_value(node, sizes, node in differentiable) for node in tensors]

    ops = [node for node in program.nodes if producer(node) is node]
    wanted_whole = set(results(program.fx_graph).outputs.values())
    relations = []
    for node in ops:
        own = [each for each in (node, *node.users) if each in position and producer(each) is node]
        call = OpCall(node, own, traced, known)
        whole = bool(facts(node).updates) or not wanted_whole.isdisjoint(call.operands)
        relations.append(_relation(call, whole, sizes, position))
    inputs = [at for at, source in sources.items() if source.kind == "input" and batched[source.key]]
    fixed = frozenset(name for op in graph.ops for name in (*op.updates, *(op.parameters if op.opaque else ())))
    parameters = {name: held[name] for name in graph.parameters}
    return Related(Relations(values, relations, parameters, inputs, fixed=fixed), tensors, ops)


def _value(node: fx.Node, sizes: Sizes, differentiable: bool) -> Value:
    """A shard must divide a dimension at every size. So of a symbolic size, the solver sees the constant factor."""
    shape, _, dtype, _ = spec(node)
    constants = (size.as_coeff_Mul()[0] for size in shape)
    divisible = tuple(int(constant) if constant.is_Integer else 1 for constant in constants)
    return Value(divisible, prod(sizes.shape(shape)) * dtype.itemsize, differentiable)


def _relation(call: OpCall, whole: bool, sizes: Sizes, position: dict[fx.Node, int]) -> Relation:
    node, terms = call.node, entry(call.node).terms
    flops = 2 * int(sizes[terms(call)]) * prod(sizes.shape(spec(node).shape)) if terms else 0
    dtype = arithmetic(spec(node).dtype) if flops else "fp32"  # under autocast, the operands may still be fp32
    read, written = (tuple(position[each] for each in group) for group in (call.operands, call.results))
    found = () if whole else strategies(call)
    return Relation(call.name, read, written, found, flops, call.name == "embedding", dtype=dtype)


def strategies(call: OpCall) -> tuple[Strategy, ...] | None:
    """`None` for an op that the registry does not know."""
    if not call.operands or not call.results or has(call.node, Trait.UNSHARDED):
        return ()
    if (factors := entry(call.node).factors) is None:
        return None
    return tuple(strategy for factor in factors(call) if factor.shardable and (strategy := _strategy(call, factor)))


def _strategy(call: OpCall, factor: Factor) -> Strategy | None:
    """`None` if where a shard starts or ends would depend on the batch's sizes."""
    sums = all(dim is None for dim in factor.dims[len(call.operands) :])
    added = call.operands.index(factor.bias) if factor.bias else None
    strategy = Strategy(factor.dims, sums, added=added, plain=factor.vocabulary)
    if factor.scales:
        constant = all((scale / factor.scales[-1]).is_Rational for scale in factor.scales)
        return strategy._replace(scales=call.sizes.shape(factor.scales)) if constant else None
    if not (factor.groups or factor.starts):
        return strategy
    ends = zip((*call.operands, *call.results), factor.dims, strict=True)
    lengths: list[Any] = [factor.groups if dim is None else spec(end).shape[dim] for end, dim in ends]
    if not all(isinstance(size, int | sympy.Integer) for size in (*lengths, *factor.starts, factor.groups or 1)):
        return None
    if not factor.groups:
        return strategy._replace(starts=tuple(map(int, factor.starts)))
    common = lcm(*map(int, lengths))
    return strategy._replace(scales=tuple(common // int(size) for size in lengths), grain=common // factor.groups)
