"""How a plan splits each parameter over the devices that share a layer: as derived, or by the user's rules."""

from shardwright.core.dimension_relations import Relations
from shardwright.core.errors import InputError
from shardwright.core.param_tree import ParamTree, Tensor
from shardwright.core.partition_specs import Roles, axes_of, names_in
from shardwright.core.placement import Shard
from shardwright.core.sharding_rules import Rules
from shardwright.sharding.check import check_rules
from shardwright.sharding.dimension_groups import Regions
from shardwright.sharding.ilp_solver import Setting, select
from shardwright.sharding.model_faults import heads_message, unsplit_heads
from shardwright.sharding.op_propagation import Follower
from shardwright.sharding.rule_matching import apply_rules


def layer_splits(graph: Relations, parts: int, setting: Setting, rules: Rules | None) -> dict[str, Shard]:
    regions = Regions(Follower(graph, parts, uneven=True))
    if rules is not None:
        return _by_rules(regions, rules)
    unsplit, shards = unsplit_heads(regions), select(regions, setting).shards
    if unsplit and all(heads % parts for heads in regions.heads.values()):
        heads = max(unsplit)  # fewer key heads can be repeated
        raise InputError(f"{heads_message(unsplit[heads], heads, f'tp={parts}', heads)}.")
    if not shards:
        raise InputError(f"No layer of this model can be split over tp={parts}. Use another tp.")
    return shards


def _by_rules(regions: Regions, rules: Rules) -> dict[str, Shard]:
    """Replicas and their state are the plan's own business, so the rules' data and FSDP axes count for nothing."""
    graph, parts = regions.graph, regions.follower.parts
    tree = ParamTree(tuple(Tensor(name, graph.values[value].shape) for name, value in graph.parameters.items()))
    mesh = {axis: 1 for match in apply_rules(tree, rules) for axis in axes_of(match.spec or ())}
    model_axes = set(Roles.of(mesh).model)
    if len(model_axes) != 1:
        found = " and ".join(sorted(model_axes)) or "none, or match no parameter"
        raise InputError(f"For tp, the rules must split over one model axis. They use {found}.")
    check = check_rules(tree, rules, mesh)
    check.require_ok()
    shards: dict[str, Shard] = {}
    cut: dict[str, int] = {}  # through so many heads
    for name, spec in check.specs.items():
        for dim in (dim for dim, axes in enumerate(spec) if model_axes.intersection(names_in(axes))):
            value = graph.parameters[name]
            if heads := regions.cut_heads(value, dim):
                cut[name] = heads
                continue
            region = regions.of(value, dim)
            if region is None:
                size = graph.values[value].shape[dim]
                raise InputError(f"{name}: a dimension of {size} cannot be split over tp={parts}. Replicate it.")
            shards[name] = region.shards[value]
    if cut:
        heads = min(cut.values())
        names = [name for name in cut if cut[name] == heads]
        raise InputError(f"{heads_message(names, heads, f'tp={parts}', heads)}, or replicate it.")
    return shards
