"""From the parameters' splits to how our runtime runs each op, and the collectives that this takes.

An op stays split if one of its operands is, and if it can. A sum over devices is completed at once. Every other tensor
is whole on each device, and so is its gradient.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from shardwright.core.dimension_relations import Relation, Relations
from shardwright.core.placement import PARTIAL, REPLICATE, CollectiveKind, Placement, Redistribution, Shard
from shardwright.sharding.op_propagation import Choice, Follower


class Collective(NamedTuple):
    kind: CollectiveKind
    size_bytes: int  # of the whole tensor
    repeats: int = 1


def propagate(follower: Follower, parameters: Mapping[str, Shard]) -> tuple[dict[int, Shard], list[Choice | None]]:
    """The values that are split, and each op's way. An op without one runs whole."""
    graph = follower.graph
    shards = {graph.parameters[name]: shard for name, shard in parameters.items()}
    gathered: set[int] = set()
    summed: set[int] = set()  # the whole results of split products, and what light ops make of them
    choices: list[Choice | None] = []
    for index, op in enumerate(graph.ops):
        heavy = bool(op.flops or op.lookup)
        # What is at hand whole does not keep a light op split, or a residual stream would be gathered in every block.
        leaders = [
            (heavy and value not in follower.activations, graph.values[value].size_bytes, -end)
            for end, value in enumerate(op.operands)
            if value in shards and (heavy or value not in gathered)
        ]
        sizes = {graph.values[value].size_bytes for value in op.results}
        joins = not heavy and any(value in summed and graph.values[value].size_bytes in sizes for value in op.operands)
        if joins:  # nor does a block's output go back to being split
            leaders.clear()
        options = (follower.follow(index, -end, shards[op.operands[-end]]) for *_, end in sorted(leaders)[::-1])
        choices.append(choice := next(filter(None, options), None))
        if joins or (choice and choice.strategy.sums and op.flops):
            summed.update(op.results)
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
    """The steps that bring each operand to where the op needs it. The runtime takes them, and the solver prices them.

    An op that runs on shards finds only one term of a replicated operand's gradient. A bias, which joins after the
    sum, is the exception.
    """
    moves: list[list[Redistribution]] = []
    for end, (value, wanted) in enumerate(zip(op.operands, _placements(op, choice)[0], strict=True)):
        held = shards.get(value, REPLICATE)
        moves.append([] if held == wanted else [Redistribution(held, wanted)])
        if choice and wanted == REPLICATE and end != choice.strategy.added:
            moves[-1].append(Redistribution(REPLICATE, REPLICATE, partial_gradient=True))
    return moves


def exchanges(
    graph: Relations, op: Relation, choice: Choice | None, shards: Mapping[int, Shard]
) -> Iterator[tuple[tuple[object, int], Collective]]:
    """What one op takes, forward and backward. Ops that need the same thing give it the same key, and share it."""
    sums = [[Redistribution(PARTIAL, REPLICATE)] if its == PARTIAL else [] for its in _placements(op, choice)[1]]
    for value, moves in zip(op.ends, [*operand_moves(op, choice, shards), *sums], strict=True):
        _, size_bytes, differentiable = graph.values[value]
        for move in moves:
            if move.collective:
                yield (move.target, value), Collective(move.collective, size_bytes, op.repeats)
            if differentiable and move.backward.collective:
                yield (move, value), Collective(move.backward.collective, size_bytes, op.repeats)


def runtime_collectives(follower: Follower, parameters: Mapping[str, Shard]) -> list[Collective]:
    shards, choices = propagate(follower, parameters)
    pairs = zip(follower.graph.ops, choices, strict=True)
    return list(dict(each for op, choice in pairs for each in exchanges(follower.graph, op, choice, shards)).values())
