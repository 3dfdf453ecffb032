"""The framework-free `Relations` of a captured program."""

import operator
from math import prod
from typing import Any, NamedTuple

from torch import fx

from shardwright.core.dimension_relations import Relation, Relations, Value
from shardwright.torch.capture.costs import sizes_at
from shardwright.torch.capture.formulas import arithmetic
from shardwright.torch.capture.nodes import spec
from shardwright.torch.capture.strategies import Ends
from shardwright.torch.program import ROWS, Program, facts


class Related(NamedTuple):
    relations: Relations
    tensors: list[fx.Node | None]  # the node of each value; None for a parameter that the program does not use
    ops: list[fx.Node]  # and of each relation


def relate(program: Program, rows: int) -> Related:
    """Sizes in bytes and FLOPs are for that many examples. The ways hold for any sizes that the program does."""
    graph, traced, sizes = program.graph, sizes_at(program, program.signature.traced[ROWS]), sizes_at(program, rows)
    differentiable = {node for node, op in zip(program.nodes, graph.ops, strict=True) if op.differentiable}
    nodes = [node for node in program.nodes[0].graph.nodes if node.op != "output"]
    tensors: list[Any] = [node for node in nodes if facts(node).spec]
    position = {node: at for at, node in enumerate(tensors)}
    sources = {node: source for node in tensors if (source := facts(node).source)}
    used = {source.key: position[node] for node, source in sources.items() if source.kind == "parameter"}
    differentiable |= {tensors[at] for name, at in used.items() if graph.parameters[name].trained}
    values = [
        Value(
            tuple(int(size.as_coeff_Mul()[0]) if size.as_coeff_Mul()[0].is_Integer else 1 for size in spec(node).shape),
            prod(sizes.shape(spec(node).shape)) * spec(node).dtype.itemsize,
            node in differentiable,
        )
        for node in tensors
    ]
    for name, parameter in graph.parameters.items():
        if used.setdefault(name, len(values)) == len(values):
            values.append(Value(parameter.shape, parameter.size_bytes))
            tensors.append(None)

    ops = [node for node in program.nodes if not _is_one_of_several(node)]
    wanted_whole = {program.nodes[op] for op in program.outputs.values()}
    relations = []
    for node in ops:
        operands = [operand for operand in node.all_input_nodes if operand in position]
        results = [node] if node in position else [user for user in node.users if _is_one_of_several(user)]
        results = [result for result in results if result in position]
        ends = Ends(node, operands, results, traced, program.signature.traced)
        strategies = () if facts(node).updates else ends.strategies()
        if not wanted_whole.isdisjoint(operands):
            strategies = strategies and ()
        flops = 2 * ends.summed * prod(sizes.shape(spec(node).shape)) if ends.summed else 0
        dtype = arithmetic(spec(node).dtype) if flops else "fp32"  # under autocast, the operands may still be fp32
        read, written = (tuple(position[each] for each in group) for group in (operands, results))
        relations.append(Relation(ends.name, read, written, strategies, flops, ends.name == "embedding", dtype=dtype))
    batched = program.signature.batched
    inputs = [position[node] for node, source in sources.items() if source.kind == "input" and batched[source.key]]
    fixed = frozenset(name for op in graph.ops for name in op.updates)
    parameters = {name: used[name] for name in graph.parameters}
    return Related(Relations(values, relations, parameters, inputs, fixed=fixed), tensors, ops)


def _is_one_of_several(node: fx.Node) -> bool:
    return node.target is operator.getitem
