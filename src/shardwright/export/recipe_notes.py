"""Says how an exported recipe differs from its plan, and what each is predicted to cost."""

from collections.abc import Iterable, Iterator
from textwrap import wrap

from shardwright.core.names import size_text
from shardwright.core.plan import Estimate, degrees_text
from shardwright.core.schedule import is_asynchronous
from shardwright.core.state_sharding import StateSharding
from shardwright.export.nearest_recipe import as_planned, planned_layers, recomputes_every_block
from shardwright.export.recipe import Recipe, Tool

STATE_NAMES = {"replicated": "replicated state", "sharded": "ZeRO-1", "fully-sharded": "FSDP"}


def recipe_notes(tool: Tool, recipe: Recipe, estimate: Estimate) -> list[str]:
    parts = (_layout, _stages, _batch, _memory, _workload)
    differences = [note for part in parts for note in part(tool, recipe)]
    return [*_predictions(tool, estimate), *differences, *tool.remarks(recipe)]


def as_comments(notes: Iterable[str]) -> str:
    """No line break in a note can end its comment."""
    lines = (wrap(" ".join(note.split()), 116, subsequent_indent="  ", break_on_hyphens=False) for note in notes)
    return "".join(f"# {line}\n" for own in lines for line in own)


def _predictions(tool: Tool, estimate: Estimate) -> Iterator[str]:
    def figures(estimate: Estimate) -> str:
        rate = f"{estimate.tokens_per_s:,.0f} tokens/s, " if estimate.tokens_per_s else ""
        verdict = "fits" if estimate.fits else "does not fit"
        return f"{estimate.step_s:.3g} s a step, {rate}a peak of {size_text(max(estimate.peak_bytes))}. It {verdict}."

    yield f"Predicted for this export on {tool.plan.cluster}: {figures(estimate)}"
    yield f"Predicted for the plan in Shardwright: {figures(tool.plan.estimate)}"
    if not estimate.fits:
        yield "No layout near the plan's fits, so this is the leanest. Plan again with more --devices or a lower --seq."
    yield (
        f"The export is priced with whole logits, since {tool.name} lacks Shardwright's chunked loss, and with "
        "Shardwright's model of PyTorch's kernels and collectives. It is not a measurement."
    )


def _state_text(sharding: StateSharding) -> str:
    return STATE_NAMES[sharding.state] + (f" over {sharding.degree} replicas" if sharding.degree > 1 else "")


def _layout(tool: Tool, recipe: Recipe) -> Iterator[str]:
    plan, mesh = tool.plan, recipe.mesh
    if (mesh, recipe.ep, recipe.sharding) != (plan.mesh, plan.ep, plan.state_sharding):
        causes = list(tool.obstacles(as_planned(tool)))
        yield from causes or [f"In {tool.name}, the plan's layout does not fit in memory, or cannot be pipelined."]
        further = "".join(f" {axis}={degree}" for axis, degree in (("cp", mesh.cp), ("ep", recipe.ep)) if degree > 1)
        yield (
            f"The plan has {degrees_text(plan)} with {_state_text(plan.state_sharding)}. "
            f"The export has pp={mesh.pp} tp={mesh.tp} dp={mesh.dp}{further} with {_state_text(recipe.sharding)}."
        )
    if mesh.tp > 1:
        yield f"{tool.name} splits each layer by its own rules, which may differ from the plan's splits."
    if mesh.cp > 1:
        yield f"{tool.name} passes keys and values between cp ranks in its own way, which is priced as Shardwright's."


def _stages(tool: Tool, recipe: Recipe) -> Iterator[str]:
    plan = tool.plan
    if recipe.mesh.pp > 1 and (own := planned_layers(plan)) != recipe.layers:
        cause = (
            f"{tool.name} takes stages of whole layers that go round the devices in order, unlike the plan's"
            if own is None
            else f"The plan's stages have {', '.join(map(str, own))} layers, which leaves {tool.name} short of "
            "memory or of microbatches"
        )
        yield f"{cause}. The exported stages have {', '.join(map(str, recipe.layers))} layers."
    schedule = "interleaved" if recipe.stages_per_device > 1 else "1f1b"
    if plan.schedule != schedule and (recipe.mesh.pp > 1 or plan.schedule not in ("1f1b", "interleaved")):
        exported = f"uses {schedule}" if recipe.mesh.pp > 1 else "has no pipeline"
        staleness = ", so no weights are stale" if is_asynchronous(plan.schedule) else ""
        yield f"The plan's schedule is {plan.schedule}. The export {exported}{staleness}."


def _batch(tool: Tool, recipe: Recipe) -> Iterator[str]:
    plan = tool.plan
    if recipe.workload.batch != plan.workload.batch:
        yield (
            f"{tool.name} gives each replica equally many examples, so the batch is {recipe.workload.batch} and not "
            f"{plan.workload.batch}."
        )
    if recipe.microbatch != plan.microbatch:
        rows = recipe.workload.rows(recipe.mesh.dp)
        yield (
            f"The microbatch is {recipe.microbatch} and not {plan.microbatch}. It must fit in memory, and divide a "
            f"replica's {rows} examples into {'enough ' if recipe.layers else ''}equal parts."
        )


def _memory(tool: Tool, recipe: Recipe) -> Iterator[str]:
    stages, some = tool.plan.stages, f"{recipe.recomputed} of {'each stage' if recipe.layers else 'the model'}'s layers"
    exported = {0: "nothing", "all": "every layer"}.get(recipe.recomputed, some)
    if not any(stage.recompute or stage.selective for stage in stages):
        if recipe.recomputed:
            yield f"The plan recomputes nothing. The export recomputes {exported}, for want of memory."
    elif not recomputes_every_block(tool):
        chosen = "chosen ops" if any(stage.selective for stage in stages) else "chosen blocks"
        yield f"The plan recomputes {chosen}, which {tool.name} cannot name. The export recomputes {exported}."
    blocks = [block for stage in stages for block in stage.blocks]
    weights, gradients = sum(each.keeps_weights for each in blocks), sum(each.keeps_gradients for each in blocks)
    keeps = tool.priced_as(recipe).keeps
    alike = {"nothing": (min(weights, len(stages)), 0), "weights": (len(blocks), 0), "gradients": (len(blocks),) * 2}
    if blocks and recipe.sharding.is_full and (weights, gradients) != alike[keeps]:
        kept = {"nothing": "no weights", "weights": "all weights", "gradients": "all weights and gradients"}
        yield (
            f"Of its {len(blocks)} FSDP blocks, the plan keeps the weights of {weights} and the gradients of "
            f"{gradients} whole between passes. {tool.name} treats all alike, and the export keeps "
            f"{kept[keeps]} whole."
        )


def _workload(tool: Tool, recipe: Recipe) -> Iterator[str]:
    plan, own, exported = tool.plan, tool.plan.workload, recipe.workload
    if own.optimizer != exported.optimizer:
        yield f"The plan's optimizer is {own.optimizer}. The export uses {tool.name}'s fused AdamW."
    if own.precision != exported.precision:
        yield f"The plan's precision is {own.precision}. {tool.name} keeps fp32 main weights, so the export is bf16."
    if own.compile and not exported.compile:
        yield f"{tool.name} has no setting for torch.compile, so the export is not compiled."
    if own.lengths and not exported.lengths:
        yield (
            f"The plan is for rows of real lengths. The export is for full rows of {exported.seq:,} tokens, so its "
            "step holds more tokens."
        )
    elif (skips := plan.unpadding) and skips.enabled and skips.mean.tokens < skips.mean.positions - 1:  # or the last
        yield f"The plan skips padding, and {tool.name} computes it."
