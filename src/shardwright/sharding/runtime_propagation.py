"""Forward sharding propagation for the torch runtime: each op's strategy, and the collectives that a step takes.

An op runs on shards if one of its operands is sharded and it has a strategy for that. A `Partial` result is
all-reduced at once. Every other tensor is replicated, and so is its gradient.
"""

from collections.abc import Iterator, Mapping, Sequence

from shardwright.core.dimension_relations import Relation, Relations
from shardwright.core.mesh import Mesh
from shardwright.core.partition_specs import Spec, placements_of
from shardwright.core.placement import PARTIAL, REPLICATE, Placement, Redistribution, Shard
from shardwright.sharding.collective_traffic import Collective, redistribute
from shardwright.sharding.op_propagation import Choice, OpPropagator, parameter_values

CollectiveKey = tuple[Placement | Redistribution, int]
"""A target placement or a gradient's redistribution, and a value. Ops that need the same one share the collective."""


def propagate(
    propagator: OpPropagator, parameters: Mapping[str, Shard]
) -> tuple[dict[int, Shard], list[Choice | None]]:
    """The sharded values, and each op's strategy. An op without one runs on replicated tensors."""
    graph = propagator.graph
    shards = {graph.parameters[name]: shard for name, shard in parameters.items()}
    gathered: set[int] = set()
    reduced: set[int] = set()  # the all-reduced results of products, and what cheap ops compute from them
    choices: list[Choice | None] = []
    for index, op in enumerate(graph.ops):
        costly = bool(op.flops or op.lookup)
        # A cheap op ignores shards that are already gathered, or a residual stream would be gathered in every block.
        priorities = [
            (costly and value not in propagator.activations, graph.values[value].size_bytes, -end)
            for end, value in enumerate(op.operands)
            if value in shards and (costly or value not in gathered)
        ]
        sizes = {graph.values[value].size_bytes for value in op.results}
        residual = not costly and any(at in reduced and graph.values[at].size_bytes in sizes for at in op.operands)
        if residual:  # a block's all-reduced output is not sharded again
            priorities.clear()
        options = (propagator.follow(index, -end, shards[op.operands[-end]]) for *_, end in sorted(priorities)[::-1])
        choices.append(choice := next(filter(None, options), None))
        if residual or (choice and choice.strategy.sums and op.flops):
            reduced.update(op.results)
        operands, results = _placements(op, choice)
        for value, wanted in zip(op.operands, operands, strict=True):
            if value in shards and Redistribution(shards[value], wanted).collective == "all-gather":
                gathered.add(value)
        shards |= {value: its for value, its in zip(op.results, results, strict=True) if isinstance(its, Shard)}
    return shards, choices


def _placements(op: Relation, choice: Choice | None) -> tuple[Sequence[Placement], Sequence[Placement]]:
    placements = choice.placements if choice else (REPLICATE,) * len(op.ends)
    return placements[: len(op.operands)], placements[len(op.operands) :]


def operand_moves(op: Relation, choice: Choice | None, shards: Mapping[int, Shard]) -> list[list[Redistribution]]:
    """The redistributions of each operand before the op. The runtime runs them, and the solver prices them.

    An op that runs on shards gives a replicated operand a `Partial` gradient. A bias that is added after the
    all-reduce is the exception.
    """
    moves: list[list[Redistribution]] = []
    for end, (value, wanted) in enumerate(zip(op.operands, _placements(op, choice)[0], strict=True)):
        held = shards.get(value, REPLICATE)
        moves.append([] if held == wanted else [Redistribution(held, wanted)])
        if choice and wanted == REPLICATE and end != choice.strategy.added:
            moves[-1].append(Redistribution(REPLICATE, REPLICATE, partial_gradient=True))
    return moves


def op_collectives(
    propagator: OpPropagator, op: Relation, choice: Choice | None, shards: Mapping[int, Shard]
) -> Iterator[tuple[CollectiveKey, Collective]]:
    """The collectives of one op, in the forward and the backward pass."""
    sums = [[Redistribution(PARTIAL, REPLICATE)] if its == PARTIAL else [] for its in _placements(op, choice)[1]]
    for value, moves in zip(op.ends, [*operand_moves(op, choice, shards), *sums], strict=True):
        _, size_bytes, differentiable = propagator.graph.values[value]
        for move in moves:
            if move.collective:
                yield (move.target, value), Collective(move.collective, size_bytes, propagator.degree, op.repeats)
            if differentiable and move.backward.collective:
                yield (move, value), Collective(move.backward.collective, size_bytes, propagator.degree, op.repeats)


def tp_collectives(propagator: OpPropagator, parameters: Mapping[str, Shard]) -> list[Collective]:
    """The collectives on activations and their gradients, in one tensor-parallel group."""
    shards, choices = propagate(propagator, parameters)
    pairs = zip(propagator.graph.ops, choices, strict=True)
    return list(dict(each for op, choice in pairs for each in op_collectives(propagator, op, choice, shards)).values())


def dp_collectives(
    graph: Relations, specs: Mapping[str, Spec], mesh: Mesh, axes: Sequence[str]
) -> Iterator[Collective]:
    """Over the batch's `axes`, a weight is gathered for each of the two passes, and its gradient is summed."""
    for name, (shape, size_bytes, trained) in parameter_values(graph).items():
        stored = placements_of(specs.get(name, ()), shape, mesh)
        yield from 2 * redistribute(stored, stored | dict.fromkeys(axes, REPLICATE), mesh.degree, size_bytes)
        if trained:
            yield from redistribute(stored | dict.fromkeys(axes, PARTIAL), stored, mesh.degree, size_bytes)


def batch_sharded_values(graph: Relations) -> set[int]:
    """The values that the inputs' batch dimension reaches."""
    batch_dims = dict.fromkeys(graph.inputs, 0)
    for op in graph.ops:
        for strategy in op.strategies or ():
            if not batch_dims.items().isdisjoint(zip(op.operands, strategy.dims, strict=False)):
                pairs = zip(op.results, strategy.dims[len(op.operands) :], strict=True)
                batch_dims |= {value: dim for value, dim in pairs if dim is not None and value not in batch_dims}
    return set(batch_dims)
