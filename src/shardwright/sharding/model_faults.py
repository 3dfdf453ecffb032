"""Faults that only the model's graph shows: splits through a head, or across fused pieces."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from math import gcd

from shardwright.core.check_findings import Check, Finding
from shardwright.core.dimension_relations import Relations
from shardwright.core.names import abridge
from shardwright.core.param_tree import ParamTree
from shardwright.core.partition_specs import Roles, degree, names_in
from shardwright.core.sharding_rules import Rules
from shardwright.sharding.dimension_groups import Regions
from shardwright.sharding.finding_text import either, sized
from shardwright.sharding.rule_matching import apply_rules


def model_faults(
    regions_at: Callable[[int], Regions], graph: Relations, tree: ParamTree, check: Check, rules: Rules, roles: Roles
) -> Iterator[Finding]:
    specs, mesh = check.specs, check.mesh
    matches = apply_rules(tree, rules, mesh) if rules.match == "tp_plan" else ()
    packed = {match.tensor.name for match in matches for at in match.winners if "packed" in rules.rules[at].spec}
    found: dict[tuple[str, int, str], list[str]] = defaultdict(list)
    for name, value in graph.parameters.items():
        for dim, entry in enumerate(specs.get(name, ())[: len(graph.values[value].shape)]):
            if axes := tuple(axis for axis in names_in(entry) if axis in roles.model and mesh[axis] > 1):
                regions, over = regions_at(degree(axes, mesh)), sized(axes, mesh)
                if heads := regions.cut_heads(value, dim):
                    found["split-head", heads, over].append(name)
                if (pieces := regions.pieces(value, dim)) > 1 and not (rules.by_segment or name in packed):
                    found["split-fused", pieces, over].append(name)
    common = gcd(*(count for code, count, _ in found if code == "split-head"))
    for (code, count, over), names in found.items():
        if code == "split-head":
            message = f"{heads_message(names, count, over, common)}, or replicate it."
            yield Finding(code, "error", tuple(names), message)
        else:
            message = (
                f"{abridge(names)}: the model cuts this dimension into {count} pieces, such as q, k and v. A plain "
                f"split over {over} gives a device unlike pieces, so XLA moves activations, and code on local "
                "shards goes wrong. Store the pieces apart, or split each one, as `shardwright plan --tp` does."
            )
            yield Finding(code, "warning", tuple(names), message)


def unsplit_heads(regions: Regions) -> dict[int, list[str]]:
    """For each number of heads that does not divide, the parameters that have it."""
    found: dict[int, list[str]] = defaultdict(list)
    for name, value in regions.graph.parameters.items():
        shape = regions.graph.values[value].shape
        for dim in range(len(shape) * (len(shape) > 1)):
            if (heads := regions.cut_heads(value, dim)) > 1:
                found[heads].append(name)
    return found


def heads_message(names: list[str], heads: int, over: str, common: int) -> str:
    degrees = [degree for degree in range(1, common + 1) if common % degree == 0]
    setting = "a product of " if " x " in over else over.partition("=")[0] + "="
    return (
        f"{abridge(names)}: {heads} head{'s' * (heads > 1)} cannot be split over {over}. Use {setting}{either(degrees)}"
    )
