"""Chooses the regions to split over the model axis, with an integer program."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from itertools import combinations
from typing import Any, NamedTuple

from shardwright.core.cluster import Device, Link
from shardwright.core.errors import ShardwrightError
from shardwright.core.graph import Parameter, Work
from shardwright.core.placement import REPLICATE, Shard
from shardwright.core.workload import Optimizer
from shardwright.cost import optimizer
from shardwright.cost.time import collective_s, work_s
from shardwright.sharding.dimension_groups import Region, Regions
from shardwright.sharding.propagation import Collective, exchanges

REPLICATED_SHARE = 0.03
# A parameter that is split without its neighbours leaves an activation split, which spreads to other ops.
LONE_TOLL = 3


class Setting(NamedTuple):
    """What the time is predicted for."""

    device: Device
    link: Link
    optimizer: Optimizer
    room_bytes: float = float("inf")  # for the parameters on one device
    batch_share: Mapping[int, float] = {}  # what the data axes leave of a value, if not all


class Selection(NamedTuple):
    shards: dict[str, Shard]
    unpadded: tuple[str, ...]  # large parameters that stay whole because their vocabulary does not divide


class _Option(NamedTuple):
    region: Region
    names: frozenset[str]
    time_s: float  # over leaving it whole


def select(regions: Regions, setting: Setting) -> Selection:
    """The least predicted time that leaves under 3% of the bytes whole, as far as shapes allow, and fits."""
    graph, parts = regions.graph, regions.follower.parts
    sizes = {name: graph.values[value].size_bytes for name, value in graph.parameters.items()}
    options, weights, awkward = _options(regions, setting)
    usual = [option for option in options if not option.names & awkward]
    counted = weights.intersection(name for option in usual for name in option.names)
    counted -= {name for name in counted if graph.compiled and _has_uncut_heads(regions, name)}

    def needs_with(spare_bytes: float) -> list[tuple[Mapping[str, int], float]]:
        return [({name: sizes[name] for name in counted}, sum(sizes[name] for name in counted) - max(spare_bytes, 0))]

    # Which vectors stay whole is known only once the weights are chosen.
    spare_bytes = REPLICATED_SHARE * sum(sizes.values()) - 1
    chosen = _solve(usual, needs := needs_with(spare_bytes))
    whole = set(sizes).difference(*(option.names for option in chosen))
    vector_bytes = sum(sizes[name] for name in whole - weights)
    if sum(sizes[name] for name in whole & counted) > max(spare_bytes - vector_bytes, 0):
        chosen = _solve(usual, needs := needs_with(spare_bytes - vector_bytes))
    excess_bytes = (sum(sizes.values()) - setting.room_bytes) * parts / (parts - 1)
    if (
        sum(sizes[name] for option in chosen for name in option.names)
        < excess_bytes
        < sum(sizes.values()) - vector_bytes
    ):
        chosen = _solve(options, [*needs, (sizes, excess_bytes)])
    shards = {name: option.region.shards[graph.parameters[name]] for option in chosen for name in option.names}
    ordered = {name: shards[name] for name in sizes if name in shards}
    return Selection(ordered, tuple(name for name in sizes if name in awkward and name not in shards))


def _has_uncut_heads(regions: Regions, name: str) -> bool:
    """XLA would spread a split of such a weight's other dimension over the residual stream, at twice the traffic."""
    value = regions.graph.parameters[name]
    return any(regions.cut_heads(value, dim) for dim in range(len(regions.graph.values[value].shape)))


def _options(regions: Regions, setting: Setting) -> tuple[list[_Option], set[str], set[str]]:
    """Also the weights, which products and lookups use, and those of them whose vocabulary does not divide."""
    graph, follower = regions.graph, regions.follower
    names = {value: name for name, value in graph.parameters.items()}
    found = [region for region in regions.all if not (region.tangled or region.cuts_heads or region.fused)]
    weights, awkward = set(), set()
    total_bytes = sum(graph.values[value].size_bytes for value in names)
    for value, shard in regions.seeds():
        shape, best = graph.values[value].shape, regions.of(value, shard.dim)
        lone = regions.lone(value, shard)
        uses = [graph.ops[index] for index in lone.choices]
        if len(shape) < 2 or not any(op.flops or op.lookup for op in uses):
            continue
        weights.add(names[value])
        whole_groups = (
            best is not None
            and not regions.cut_heads(value, shard.dim)
            and not best.fused
            and best.shards[value] == shard
        )
        found += [lone] * (whole_groups and not lone.tangled)
        # Splitting its width instead would sum logits over the devices, which takes many times a block's traffic.
        longest = max(range(len(shape)), key=shape.__getitem__)
        large = graph.values[value].size_bytes > REPLICATED_SHARE * total_bytes and shape[longest] > shape[shard.dim]
        if large and not follower.plain(value, longest):
            logits = any(graph.ops[at].flops and choice.strategy.sums for at, choice in lone.choices.items())
            awkward.update([names[value]] * (logits or (graph.compiled and any(op.lookup for op in uses))))
    options = []
    for region in found:
        own = frozenset(names[value] for value in region.shards if value in names)
        shares_work = any(graph.ops[index].flops or graph.ops[index].lookup for index in region.choices)
        if own and own.isdisjoint(graph.fixed) and shares_work:
            options.append(_Option(region, own, _time_s(regions, region, own, setting)))
    return options, weights, awkward


def _time_s(regions: Regions, region: Region, names: Iterable[str], setting: Setting) -> float:
    graph, parts, device = regions.graph, regions.follower.parts, setting.device
    needed: dict[tuple[object, int], Collective] = {}
    saved_s = 0.0
    for index, choice in region.choices.items():
        op = graph.ops[index]
        needed.update(exchanges(graph, op, choice, region.shards))
        for value, its in zip(op.results, choice.placements[len(op.operands) :], strict=True):
            if isinstance(its, Shard) and value not in region.shards and value in regions.follower.learned:
                needed[REPLICATE, value] = Collective("all-gather", graph.values[value].size_bytes, op.repeats)
        if op.flops:
            moved_bytes = sum(graph.values[value].size_bytes for value in op.ends)
            share = min(setting.batch_share.get(value, 1.0) for value in op.ends)
            product_s = work_s(Work(op.flops, moved_bytes, dtype=op.dtype), device)
            saved_s += op.repeats * share * (1 if graph.compiled else 3) * product_s
    for index, end in region.stops:
        op = graph.ops[index]
        _, size_bytes, differentiable = graph.values[op.ends[end]]
        if end < len(op.operands) or differentiable:
            needed[REPLICATE, op.ends[end]] = Collective("all-gather", size_bytes, op.repeats)
    for shape, size_bytes, trained in (graph.values[graph.parameters[name]] for name in names):
        whole_s, launches_s = (
            optimizer.update_s(Parameter(shape, each, trained or graph.compiled), setting.optimizer, device)
            for each in (size_bytes, 0)
        )
        saved_s += whole_s - launches_s
    talk_s = sum(
        repeats * collective_s(kind, int(size_bytes * setting.batch_share.get(key[1], 1.0)), parts, setting.link)
        for key, (kind, size_bytes, repeats) in needed.items()
    )
    saved_s *= 1 - 1 / parts
    contained = not graph.compiled and all(choice.strategy.sums for choice in region.choices.values())
    return max((1 if contained else LONE_TOLL) * talk_s - saved_s, talk_s) if region.lone else talk_s - saved_s


def _solve(options: Sequence[_Option], needs: Sequence[tuple[Mapping[str, int], float]]) -> list[_Option]:
    """Each need is so many bytes, of these parameters, to be split. One that cannot be met is come close to."""
    if not options:
        return []
    rivals = _rivals(options)
    groups = _alike(options, rivals)
    group_of = {member: number for number, group in enumerate(groups) for member in group}
    costs = [sum(options[member].time_s for member in group) for group in groups]
    scale = sum(map(abs, costs)) or 1.0
    program = _solver()
    program.silent()
    program.setOptionValue("mip_rel_gap", 1e-4)
    picks = [program.addBinary(1e3 * cost / scale) for cost in costs]
    for clique in sorted({tuple(sorted({group_of[member] for member in members})) for members in rivals}):
        program.addConstr(program.qsum(picks[number] for number in clique) <= 1)
    for sizes, least_bytes in needs:
        total = sum(sizes.values()) or 1
        shares = [sum(sizes.get(n, 0) for member in group for n in options[member].names) / total for group in groups]
        split = program.qsum(share * pick for share, pick in zip(shares, picks, strict=True) if share > 1e-8)
        program.addConstr(split + program.addVariable(obj=1e6) >= least_bytes / total)
    program.run()
    taken = program.getSolution().col_value
    return [options[member] for number, group in enumerate(groups) if taken[number] > 0.5 for member in group]


def _solver() -> Any:
    """Imported here, so that a clone on a machine without it can still run plans whose splits are given."""
    try:
        from highspy import Highs
    except ImportError as error:
        raise ShardwrightError(
            "Deriving how to split layers needs highspy, which is not installed. "
            "Run `pip install highspy`, or plan with tp=1 or with rules."
        ) from error
    return Highs()


def _rivals(options: Sequence[_Option]) -> set[tuple[int, ...]]:
    """The sets of options of which only one can be had, because they meet in an op or in a parameter."""
    claims: dict[Hashable, list[int]] = defaultdict(list)
    for number, option in enumerate(options):
        for claim in (*option.region.choices, *option.names):
            claims[claim].append(number)
    return {tuple(members) for members in claims.values() if len(members) > 1}


def _alike(options: Sequence[_Option], rivals: Collection[tuple[int, ...]]) -> list[list[int]]:
    """The same option in each layer, known by its shapes and its rivals'. One choice for all gives a few rules."""
    looks = [(o.region.lone, len(o.names), *sorted({s.segments for s in o.region.shards.values()})) for o in options]
    looks = [(*look, f"{option.time_s:.3g}") for look, option in zip(looks, options, strict=True)]
    against: list[set[int]] = [set() for _ in options]
    for first, second in (pair for members in rivals for pair in combinations(members, 2)):
        against[first].add(second)
        against[second].add(first)
    groups: dict[Hashable, list[int]] = defaultdict(list)
    for number, look in enumerate(looks):
        groups[look, frozenset(looks[other] for other in against[number])].append(number)
    apart = [group for group in groups.values() if any(not against[member].isdisjoint(group) for member in group)]
    return [group for group in groups.values() if group not in apart] + [[m] for group in apart for m in group]
