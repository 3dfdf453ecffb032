"""How a plan splits each parameter over the devices that share a layer: as derived, or by the user's rules."""

from shardwright.core.errors import InputError
from shardwright.core.relations import Relations, Slicing
from shardwright.core.rules import Rules
from shardwright.core.specs import Roles, axes_of, names_in
from shardwright.core.tree import ParamTree, Tensor
from shardwright.sharding.check import check_rules
from shardwright.sharding.following import Follower
from shardwright.sharding.matching import apply_rules
from shardwright.sharding.model_faults import heads_message, unsplit_heads
from shardwright.sharding.regions import Regions
from shardwright.sharding.selection import Setting, select


def layer_splits(graph: Relations, parts: int, setting: Setting, rules: Rules | None) -> dict[str, Slicing]:
    regions = Regions(Follower(graph, parts, uneven=True))
    if rules is not None:
        return _by_rules(regions, rules)
    unsplit, slicings = unsplit_heads(regions), select(regions, setting).slicings
    if unsplit and all(heads % parts for heads in regions.heads.values()):
        heads = max(unsplit)  # fewer key heads can be repeated
        raise InputError(f"{heads_message(unsplit[heads], heads, f'tp={parts}', heads)}.")
    if not slicings:
        raise InputError(f"No layer of this model can be split over tp={parts}. Use another tp.")
    return slicings


def _by_rules(regions: Regions, rules: Rules) -> dict[str, Slicing]:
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
    slicings: dict[str, Slicing] = {}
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
            slicings[name] = region.slicings[value]
    if cut:
        heads = min(cut.values())
        names = [name for name in cut if cut[name] == heads]
        raise InputError(f"{heads_message(names, heads, f'tp={parts}', heads)}, or replicate it.")
    return slicings
