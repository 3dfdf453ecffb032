"""Tensor-parallel shards for a plan, derived or from the user's rules, and the faults that only the graph shows."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from math import gcd

from shardwright.core.check_findings import Finding
from shardwright.core.dimension_relations import Relations
from shardwright.core.errors import InputError
from shardwright.core.mesh import Mesh
from shardwright.core.names import abridge
from shardwright.core.param_tree import ParamTree, Tensor
from shardwright.core.partition_specs import Roles
from shardwright.core.placement import Shard
from shardwright.core.sharding_rules import Rules
from shardwright.sharding.check import check_rules
from shardwright.sharding.finding_text import either, sized
from shardwright.sharding.op_propagation import OpPropagator, ShardedDims, parameter_values, sharded_dims
from shardwright.sharding.region_selection_ilp import Setting, select
from shardwright.sharding.rule_matching import unit_mesh
from shardwright.sharding.tensor_parallel_regions import Regions


def layer_splits(graph: Relations, degree: int, setting: Setting, rules: Rules | None) -> dict[str, Shard]:
    regions = Regions(OpPropagator(graph, degree, uneven=True))
    if rules is not None:
        return _by_rules(regions, rules)
    unsplit, shards = regions.unsplit_heads(), select(regions, setting).shards
    if unsplit and regions.cut_heads == regions.heads:
        heads = max(unsplit)  # fewer key heads can be repeated
        raise InputError(f"{heads_message(unsplit[heads], heads, f'tp={degree}', heads)}.")
    if not shards:
        raise InputError(f"No layer of this model can be split over tp={degree}. Use another tp.")
    return shards


def _by_rules(regions: Regions, rules: Rules) -> dict[str, Shard]:
    """The rules' data and FSDP axes are ignored, because the plan chooses data parallelism and ZeRO itself."""
    graph, degree = regions.graph, regions.propagator.degree
    tree = ParamTree(tuple(Tensor(name, value.shape) for name, value in parameter_values(graph).items()))
    mesh = unit_mesh(tree, rules)
    model_axes = Roles.of(mesh).model
    if len(model_axes) != 1:
        found = " and ".join(sorted(model_axes)) or "none, or match no parameter"
        raise InputError(f"For tp, the rules must split over one model axis. They use {found}.")
    check = check_rules(tree, rules, mesh)
    check.require_ok()
    sharded: ShardedDims = dict.fromkeys(sharded_dims(graph, check.specs, mesh, model_axes), ("tp",))
    faults = model_faults(sharded, lambda _: regions, Mesh(tp=degree))
    if errors := [fault.message for fault in faults if fault.severity == "error"]:
        raise InputError(" ".join(errors))
    shards: dict[str, Shard] = {}
    for name, dim in sharded:
        value = graph.parameters[name]
        if (region := regions.of(value, dim)) is None:
            size = graph.values[value].shape[dim]
            raise InputError(f"{name}: a dimension of {size} cannot be split over tp={degree}. Replicate it.")
        shards[name] = region.shards[value]
    return shards


def model_faults(
    sharded: ShardedDims, regions_at: Callable[[int], Regions], mesh: Mesh, by_segment: Collection[str] = ()
) -> Iterator[Finding]:
    """Finds shards that cut through a head, or across the fused pieces of a parameter that is not in `by_segment`."""
    found: dict[tuple[str, int, str], list[str]] = defaultdict(list)
    for (name, dim), axes in sharded.items():
        regions = regions_at(mesh.degree(*axes))
        value, over = regions.graph.parameters[name], sized(axes, mesh)
        if heads := regions.cut_heads.get((value, dim)):
            found["split-head", heads, over].append(name)
        if (pieces := regions.pieces(value, dim)) > 1 and name not in by_segment:
            found["split-fused", pieces, over].append(name)
    common = gcd(*(count for code, count, _ in found if code == "split-head"))
    for (code, count, over), names in found.items():
        if code == "split-head":
            yield Finding(code, "error", tuple(names), f"{heads_message(names, count, over, common)}, or replicate it.")
        else:
            message = (
                f"{abridge(names)}: the model cuts this dimension into {count} pieces, such as q, k and v. A plain "
                f"split over {over} gives a device unlike pieces, so XLA moves activations, and code on local "
                "shards goes wrong. Store the pieces apart, or split each one, as `shardwright plan --tp` does."
            )
            yield Finding(code, "warning", tuple(names), message)


def heads_message(names: list[str], heads: int, over: str, common: int) -> str:
    degrees = [degree for degree in range(1, common + 1) if common % degree == 0]
    setting = "a product of " if " x " in over else over.partition("=")[0] + "="
    noun = "heads" if heads > 1 else "head"
    return f"{abridge(names)}: {heads} {noun} cannot be split over {over}. Use {setting}{either(degrees)}"
