"""Finds the recipe that is nearest to a plan, among those that a tool takes and that are predicted to fit."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from itertools import islice, product
from math import gcd, isqrt, log2
from typing import Literal

from shardwright.core.errors import InputError
from shardwright.core.mesh import Mesh
from shardwright.core.plan import Estimate, Plan, degrees_text
from shardwright.core.state_sharding import REPLICATED, Keeping, StateSharding
from shardwright.export.recipe import Recipe, Tool
from shardwright.export.whole_block_check import block_of, require_whole_blocks
from shardwright.pipeline.memory_fitting import RECOMPUTING_SHARE

Predict = Callable[[Recipe], Estimate]
"""It raises an `InputError` if the model cannot be split that way."""

MOST_MESHES = 8  # each may take seconds to price
HEAD_WEIGHTS = (0, 1, 2)  # the layers that a head is taken to be worth


def nearest_recipe(tool: Tool, predict: Predict) -> tuple[Recipe, Estimate]:
    """The fastest variant of the nearest mesh, state and stages that fit. If none fits, the leanest of those tried."""
    estimate = cache(lambda recipe: predict(tool.priced_as(recipe)))
    room_bytes = RECOMPUTING_SHARE * min(kind.memory_bytes for kind in tool.plan.cluster.devices)

    def has_room(recipe: Recipe) -> bool:
        return max(estimate(recipe).peak_bytes) <= room_bytes

    def preference(recipe: Recipe) -> tuple[bool, bool, float]:
        return not has_room(recipe), recipe.layers != planned_layers(tool.plan), estimate(recipe).step_s

    leanest: list[Recipe] = []
    refusal = " ".join(tool.obstacles(as_planned(tool)))
    for layouts in islice(filter(None, _layouts_by_mesh(tool)), MOST_MESHES):
        try:
            for layout in layouts:
                variants = [_fitted(tool, each, has_room) for each in _variants(tool, layout)]
                if fitting := [each for each in variants if estimate(each).fits]:
                    best = min(fitting, key=preference)
                    return best, estimate(best)
                leanest += variants
        except InputError as error:
            refusal = refusal or str(error)
    if not leanest:
        raise InputError(
            f"{tool.name} can run neither {degrees_text(tool.plan)} nor a layout near it. {refusal} Plan again with "
            "other --devices, --seq or --microbatch, or with --pp 1 --tp 1."
        )
    best = min(leanest, key=lambda each: max(estimate(each).peak_bytes))
    return best, estimate(best)


def as_planned(tool: Tool) -> Recipe:
    plan = tool.plan
    return Recipe(tool.workload(plan), plan.mesh, plan.ep, plan.state_sharding, plan.microbatch)


def planned_layers(plan: Plan) -> tuple[int, ...] | None:
    """The layers of each stage, if the stages have whole ones and go round the devices in order."""
    try:
        require_whole_blocks(plan, "the tool")
    except InputError:
        return None
    layers = tuple(len(set(map(block_of, stage.parameters)) - {None}) for stage in plan.stages)
    in_order = plan.placement == list(range(plan.pp)) * (len(layers) // plan.pp)
    return layers if in_order and all(layers) else None


def recomputes_every_block(tool: Tool) -> bool:
    return sum(sum(stage.recompute) for stage in tool.plan.stages) >= max(tool.model.blocks, 1)


def _layouts_by_mesh(tool: Tool) -> Iterator[list[Recipe]]:
    """The nearest mesh comes first, and within it the nearest state. `cp` and `ep` never grow."""
    plan, planned = tool.plan, as_planned(tool)
    size, rows = plan.cluster.size, planned.workload.rows
    meshes = [
        (Mesh(pp=pp, dp=size // (pp * tp * cp), cp=cp, tp=tp), ep)
        for pp, tp, cp, ep in product(_divisors(size), _divisors(size), _divisors(plan.cp), _divisors(plan.ep))
        if size % (pp * tp * cp) == 0 and size // pp % ep == 0 and tp <= max(plan.tp, plan.cluster.devices_per_node)
    ]

    def distance(mesh: Mesh, ep: int) -> tuple[bool, float]:
        """Another batch changes the training itself. An axis that grows costs more than one that gives way to `dp`."""
        steps = [log2(mesh.pp / plan.pp), log2(mesh.tp / plan.tp), log2(mesh.cp / plan.cp), log2(ep / plan.ep)]
        changes_batch = rows(mesh.dp) * mesh.dp not in (planned.workload.batch, rows(plan.dp) * plan.dp)
        return changes_batch, sum(2 * step if step > 0 else -step for step in steps)

    for mesh, ep in sorted(meshes, key=lambda each: distance(*each)):
        workload = replace(planned.workload, batch=rows(mesh.dp) * mesh.dp)
        layouts = (Recipe(workload, mesh, ep, sharding) for sharding in _shardings(plan, mesh))
        yield [layout for layout in layouts if not any(tool.obstacles(layout))]


def _shardings(plan: Plan, mesh: Mesh) -> list[StateSharding]:
    """The plan's own, then those that shard more, then those that shard less."""
    own, replicas = plan.state_sharding, mesh.replicas
    degree = replicas if own.degree == plan.mesh.replicas else gcd(own.degree, replicas)
    found = [REPLICATED] if own == REPLICATED else [StateSharding(own.state, degree)]
    found += [] if own.is_full else [StateSharding("sharded", replicas)]
    found += [StateSharding("fully-sharded", degree), StateSharding("fully-sharded", replicas)]
    found += [StateSharding("sharded", replicas), REPLICATED]
    return [each for each in dict.fromkeys(found) if each == REPLICATED or each.degree > 1]


def _variants(tool: Tool, layout: Recipe) -> Iterator[Recipe]:
    plan = tool.plan
    recomputing: tuple[Literal[0, "all"], ...] = ("all",) if recomputes_every_block(tool) else (0, "all")
    keepings: tuple[Keeping, ...] = ("weights", "nothing") if layout.sharding.is_full else ("nothing",)
    kept = [block.keeps_weights for stage in plan.stages for block in stage.blocks]
    if 2 * sum(kept) < len(kept):
        keepings = ("nothing",)
    for layers, recomputed, keeps in product(_splits(tool, layout.mesh.pp), recomputing, keepings):
        variant = replace(layout, layers=layers, recomputed=recomputed, keeps=keeps)
        if _microbatch_sizes(plan, variant):
            yield variant


def _splits(tool: Tool, pp: int) -> list[tuple[int, ...]]:
    """The plan's own if it has whole layers, and even ones with its number of stages and with one a device."""
    if pp == 1:
        return [()]
    plan, layers = tool.plan, tool.model.blocks
    own = planned_layers(plan) if pp == plan.pp else None
    counts = (pp * round(len(plan.stages) / plan.pp), pp)
    even = list(filter(all, (_even_split(layers, stages, head) for stages in counts for head in HEAD_WEIGHTS)))
    return list(dict.fromkeys([own, *even] if own and sum(own) == layers else even))


def _even_split(layers: int, stages: int, head: int) -> tuple[int, ...]:
    """The head counts as `head` layers. The first stage holds the most microbatches, so it gets a spare layer last."""
    each, spare = divmod(layers + head, stages)
    larger = [*range(1, stages - 1), 0][:spare]
    return (*(each + 1 if stage in larger else each for stage in range(stages - 1)), max(each - head, 0))


def _microbatch_sizes(plan: Plan, recipe: Recipe) -> list[int]:
    """Other tools need equal microbatches, enough to fill a pipeline, and whole rounds of them to interleave."""
    rows, pp = recipe.workload.rows(recipe.mesh.dp), recipe.mesh.pp
    least = plan.microbatch if plan.model.mixing else 1  # the size is part of what such a model computes
    sizes = [size for size in _divisors(rows) if least <= size <= plan.microbatch and rows // size >= pp]
    return [size for size in sizes if recipe.stages_per_device == 1 or rows // size % pp == 0]


def _fitted(tool: Tool, variant: Recipe, has_room: Callable[[Recipe], bool]) -> Recipe:
    """With the largest microbatch that has room, and then with as little recomputation as that allows."""

    def first_with_room(recipes: list[Recipe]) -> Recipe:
        """Each needs less than the one before it. If none has room, the last."""
        return recipes[0] if has_room(recipes[0]) else recipes[bisect_left(recipes[:-1], True, key=has_room)]

    sizes = reversed(_microbatch_sizes(tool.plan, variant))
    variant = first_with_room([replace(variant, microbatch=size) for size in sizes])
    if not variant.recomputed or recomputes_every_block(tool) or not has_room(variant):
        return variant
    counts = (0, *tool.recomputable_counts(variant))
    return first_with_room([*(replace(variant, recomputed=count) for count in counts), variant])


def _divisors(number: int) -> list[int]:
    factors = (factor for factor in range(1, isqrt(number) + 1) if number % factor == 0)
    return sorted({each for factor in factors for each in (factor, number // factor)})
