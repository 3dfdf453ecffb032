"""Chooses the tensor-parallel regions to shard, with an integer linear program."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

from shardwright.core.cluster import Device, Link
from shardwright.core.dimension_relations import Relation, Relations
from shardwright.core.errors import ShardwrightError
from shardwright.core.graph import Parameter, Work
from shardwright.core.placement import REPLICATE, Placement, Shard, collective_between
from shardwright.core.workload import Optimizer
from shardwright.cost import optimizer
from shardwright.cost.time import collective_s, work_s
from shardwright.sharding.collective_traffic import Collective
from shardwright.sharding.op_propagation import OpPropagator, parameter_values
from shardwright.sharding.runtime_propagation import CollectiveKey, op_collectives
from shardwright.sharding.tensor_parallel_regions import Region, Regions

REPLICATED_SHARE = 0.03  # of the parameters' bytes, which may stay replicated
# A parameter that is sharded without its neighbours leaves an activation sharded, which costs other ops collectives.
SINGLE_PARAMETER_PENALTY = 3


class Setting(NamedTuple):
    """The hardware, optimizer and batch that times are predicted for."""

    device: Device
    link: Link
    optimizer: Optimizer
    room_bytes: float = float("inf")  # for the parameters on one device
    batch_share: Mapping[int, float] = {}  # one replica's fraction of each value that is sharded by batch
    taken: Mapping[str, int] = {}  # dimensions of parameters that another axis splits


class Selection(NamedTuple):
    shards: dict[str, Shard]
    unpadded: tuple[str, ...]  # large parameters that stay replicated because their vocabulary does not divide


class _Option(NamedTuple):
    region: Region
    names: frozenset[str]
    time_s: float  # the change in step time if it is sharded


def select(regions: Regions, setting: Setting) -> Selection:
    """The fastest shards that fit in memory and, as far as shapes allow, leave under 3% of the bytes replicated."""
    graph, degree = regions.graph, regions.propagator.degree
    sizes = {name: value.size_bytes for name, value in parameter_values(graph).items()}
    options, weights, indivisible = _options(regions, setting)
    usual = [option for option in options if not option.names & indivisible]
    counted = weights.intersection(name for option in usual for name in option.names)
    if graph.compiled:  # where heads do not divide, sharding a weight's other dimension would double XLA's traffic
        with_cut_heads = {value for value, _ in regions.cut_heads}
        counted = {name for name in counted if graph.parameters[name] not in with_cut_heads}

    def needs_with(spare_bytes: float) -> list[tuple[Mapping[str, int], float]]:
        return [({name: sizes[name] for name in counted}, sum(sizes[name] for name in counted) - max(spare_bytes, 0))]

    # Which vectors stay replicated is known only once the weights are chosen.
    spare_bytes = REPLICATED_SHARE * sum(sizes.values()) - 1
    chosen = _solve(usual, needs := needs_with(spare_bytes))
    whole = set(sizes).difference(*(option.names for option in chosen))
    vector_bytes = sum(sizes[name] for name in whole - weights)
    if sum(sizes[name] for name in whole & counted) > max(spare_bytes - vector_bytes, 0):
        chosen = _solve(usual, needs := needs_with(spare_bytes - vector_bytes))
    excess_bytes = (sum(sizes.values()) - setting.room_bytes) * degree / (degree - 1)
    sharded_bytes = sum(sizes[name] for option in chosen for name in option.names)
    if sharded_bytes < excess_bytes < sum(sizes.values()) - vector_bytes:
        chosen = _solve(options, [*needs, (sizes, excess_bytes)])
    shards = {name: option.region.shards[graph.parameters[name]] for option in chosen for name in option.names}
    ordered = {name: shards[name] for name in sizes if name in shards}
    return Selection(ordered, tuple(name for name in sizes if name in indivisible and name not in shards))


def _options(regions: Regions, setting: Setting) -> tuple[list[_Option], set[str], set[str]]:
    """The candidate regions, the weights of products and lookups, and those whose vocabulary does not divide."""
    graph, propagator = regions.graph, regions.propagator
    names = {value: name for name, value in graph.parameters.items()}
    found = [region for region in regions.all if not (region.conflicting or region.cuts_heads or region.fused)]
    weights, indivisible = set(), set()
    total_bytes = sum(graph.values[value].size_bytes for value in names)
    for value, shard in regions.seeds():
        shape, best = graph.values[value].shape, regions.of(value, shard.dim)
        alone = regions.grow(value, shard, single_parameter=True)
        uses = [graph.ops[index] for index in alone.choices]
        if len(shape) < 2 or not any(op.flops or op.lookup for op in uses):
            continue
        weights.add(names[value])
        suits_model = best and not best.fused and best.shards[value] == shard
        if suits_model and (value, shard.dim) not in regions.cut_heads and not alone.conflicting:
            found.append(alone)
        # Sharding its width instead would sum logits over the devices, which takes many times a block's traffic.
        longest = max(range(len(shape)), key=shape.__getitem__)
        large = graph.values[value].size_bytes > REPLICATED_SHARE * total_bytes and shape[longest] > shape[shard.dim]
        if large and not propagator.plain(value, longest):
            logits = any(graph.ops[at].flops and choice.strategy.sums for at, choice in alone.choices.items())
            if logits or (graph.compiled and any(op.lookup for op in uses)):
                indivisible.add(names[value])
    options = []
    for region in found:
        own = frozenset(names[value] for value in region.shards if value in names)
        saves_work = any(graph.ops[index].flops or graph.ops[index].lookup for index in region.choices)
        is_free = all(region.shards[graph.parameters[name]].dim != setting.taken.get(name) for name in own)
        if own and own.isdisjoint(graph.fixed) and saves_work and is_free:
            options.append(_Option(region, own, _time_s(regions, region, own, setting)))
    return options, weights, indivisible


def _time_s(regions: Regions, region: Region, names: Iterable[str], setting: Setting) -> float:
    """The change in step time from sharding a region: its collectives, less the computation that it saves."""
    communication_s = sum(
        repeats * collective_s(kind, int(size_bytes * setting.batch_share.get(value, 1.0)), ranks, setting.link)
        for (_, value), (kind, size_bytes, ranks, repeats) in _collectives(regions.propagator, region).items()
    )
    saved_s = _compute_s(regions.graph, region, names, setting) * (1 - 1 / regions.propagator.degree)
    if not region.single_parameter:
        return communication_s - saved_s
    contained = not regions.graph.compiled and all(choice.strategy.sums for choice in region.choices.values())
    return max((1 if contained else SINGLE_PARAMETER_PENALTY) * communication_s - saved_s, communication_s)


def _collectives(propagator: OpPropagator, region: Region) -> dict[CollectiveKey, Collective]:
    """The collectives of a region's ops, and those that replicate what leaves it: values, and its inputs' gradients."""
    graph = propagator.graph
    needed: dict[CollectiveKey, Collective] = {}
    leaving: list[tuple[Relation, int, Placement]] = []
    for index, choice in region.choices.items():
        op = graph.ops[index]
        needed.update(op_collectives(propagator, op, choice, region.shards))
        for value, its in zip(op.results, choice.placements[len(op.operands) :], strict=True):
            if isinstance(its, Shard) and value not in region.shards and value in propagator.learned:
                leaving.append((op, value, its))
    for index, end in region.boundary:
        op = graph.ops[index]
        if end < len(op.operands) or graph.values[op.ends[end]].differentiable:
            leaving.append((op, op.ends[end], region.shards[op.ends[end]]))
    for op, value, placement in leaving:
        if kind := collective_between(placement, REPLICATE):
            needed[REPLICATE, value] = Collective(kind, graph.values[value].size_bytes, propagator.degree, op.repeats)
    return needed


def _compute_s(graph: Relations, region: Region, names: Iterable[str], setting: Setting) -> float:
    """The time of a region's products and of its parameters' update, on one device without sharding."""
    total_s, passes = 0.0, 1 if graph.compiled else 3  # a jaxpr lists the two backward products as ops of their own
    for op in (graph.ops[index] for index in region.choices if graph.ops[index].flops):
        work = Work(op.flops, sum(graph.values[value].size_bytes for value in op.ends), dtype=op.dtype)
        share = min(setting.batch_share.get(value, 1.0) for value in op.ends)
        total_s += op.repeats * share * passes * work_s(work, setting.device)
    for shape, size_bytes, trained in (graph.values[graph.parameters[name]] for name in names):
        whole_s, launches_s = (
            optimizer.update_s(Parameter(shape, each, trained or graph.compiled), setting.optimizer, setting.device)
            for each in (size_bytes, 0)
        )
        total_s += whole_s - launches_s
    return total_s


def _solve(options: Sequence[_Option], needs: Sequence[tuple[Mapping[str, int], float]]) -> list[_Option]:
    """The cheapest compatible options. Each need is a soft constraint: some parameters, and the bytes to shard."""
    if not options:
        return []
    try:  # imported late, so that plans whose shards are given run without it
        from highspy import Highs
    except ImportError as error:
        raise ShardwrightError(
            "Deriving how to split layers needs highspy, which is not installed. "
            "Run `pip install highspy`, or plan with tp=1 or with rules."
        ) from error
    conflicts = _conflicts(options)
    groups = _layer_groups(options, conflicts)
    group_of = {member: number for number, group in enumerate(groups) for member in group}
    costs = [sum(options[member].time_s for member in group) for group in groups]
    scale = sum(map(abs, costs)) or 1.0
    program = Highs()
    program.silent()
    program.setOptionValue("mip_rel_gap", 1e-4)
    picks = [program.addBinary(1e3 * cost / scale) for cost in costs]
    for clique in sorted({tuple(sorted({group_of[member] for member in members})) for members in conflicts}):
        program.addConstr(program.qsum(picks[number] for number in clique) <= 1)
    for sizes, least_bytes in needs:
        total = sum(sizes.values()) or 1
        shares = [sum(sizes.get(n, 0) for member in group for n in options[member].names) / total for group in groups]
        split = program.qsum(share * pick for share, pick in zip(shares, picks, strict=True) if share > 1e-8)
        program.addConstr(split + program.addVariable(obj=1e6) >= least_bytes / total)
    program.run()
    taken = program.getSolution().col_value
    return [options[member] for number, group in enumerate(groups) if taken[number] > 0.5 for member in group]


def _conflicts(options: Sequence[_Option]) -> set[tuple[int, ...]]:
    """The sets of mutually exclusive options, which share an op or a parameter."""
    claims: dict[Hashable, list[int]] = defaultdict(list)
    for number, option in enumerate(options):
        for claim in (*option.region.choices, *option.names):
            claims[claim].append(number)
    return {tuple(members) for members in claims.values() if len(members) > 1}


def _layer_groups(options: Sequence[_Option], conflicts: Collection[tuple[int, ...]]) -> list[list[int]]:
    """Groups the same option of each layer, by its shapes and its conflicts. One variable a group gives few rules."""
    keys = []
    for region, names, time_s in options:
        segments = frozenset(shard.segments for shard in region.shards.values())
        keys.append((region.single_parameter, len(names), segments, f"{time_s:.3g}"))
    against: list[set[int]] = [set() for _ in options]
    for members in conflicts:
        for member in members:
            against[member].update(other for other in members if other != member)
    groups: dict[Hashable, list[int]] = defaultdict(list)
    for number, key in enumerate(keys):
        groups[key, frozenset(keys[other] for other in against[number])].append(number)
    apart = [group for group in groups.values() if any(not against[member].isdisjoint(group) for member in group)]
    return [group for group in groups.values() if group not in apart] + [[m] for group in apart for m in group]
