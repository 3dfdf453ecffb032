"""Renders the outcome of `verify`, and of `verify --dry-run`."""

from rich.console import Group, RenderableType

from shardwright.core.names import abridge, size_text
from shardwright.core.verification import DryRun, Verification
from shardwright.report.plan import heading
from shardwright.report.text import counted, duration, plain, table


def render_verification(result: Verification) -> RenderableType:
    plan, first = result.plan, result.ranks[0]
    lines = [f"Ran with {result.weights} weights on {first.device}, over {first.backend}; compared with dropout off."]
    if result.mixing:
        lines.append(f"The reference accumulates over microbatches of {plan.microbatch} too.")
    if plan.cluster.platform == "cuda" and first.device == "cpu":
        lines.append(f"The predictions are for {plan.cluster}, which this machine does not have.")
    rows = table("", "predicted", "measured", left=("",))
    for row in comparisons(result):
        rows.add_row(*row)
    *details, verdict = findings(result)
    style = "bold green" if result.passed else "bold red"
    return Group(*heading(plan), *map(plain, lines), rows, *map(plain, details), plain(verdict, style))


def comparisons(result: Verification) -> list[tuple[str, str, str]]:
    """Rows of a figure's name, its prediction and its measurement. Memory leaves out NCCL's buffers."""
    estimate = result.plan.estimate
    tensor_bytes = [device.tensor_bytes for device in estimate.devices]
    peaks = enumerate(zip(tensor_bytes, result.plan.mesh.along("pp", result.ranks), strict=True))
    return [
        ("step time", duration(estimate.step_s), duration(max(rank.step_s for rank in result.ranks))),
        *((f"peak memory, device {at}", size_text(peak), size_text(rank.peak_bytes)) for at, (peak, rank) in peaks),
    ]


def findings(result: Verification) -> list[str]:
    """The errors in sentences, with the verdict last."""
    name, error = result.worst
    lines = [
        f"Loss: {result.ranks[0].loss:.7g} split, {result.reference_loss:.7g} unsplit (error {result.loss_error:.1e}).",
        f"Worst gradient error: {error:.1e} in {name}.",
    ]
    if (own := result.rounding) and name in own.gradients:
        lines.append(
            f"The unsplit model's own error there, against {own.dtype}, is {own.gradients[name]:.1e}, "
            f"so the split's may be {result.allowed(name):.1e}, and that of its loss {result.allowed_loss_error:.1e}."
        )
    if result.unequal_copies:
        lines.append(f"The ranks hold different gradients for {abridge(result.unequal_copies)}.")
    if not result.passed:
        return [*lines, f"FAILED: the split and the unsplit model differ (tolerance {result.tolerance:.0e})."]
    excuse = " or rounding" if result.rounding else ""
    compared = counted(len({name for rank in result.ranks for name in rank.errors}), "parameter")
    return [*lines, f"PASSED: the loss and the gradients of {compared} agree within {result.tolerance:.0e}{excuse}."]


def render_dry_run(result: DryRun) -> RenderableType:
    plan, rank = result.plan, result.rank
    place = ", ".join(
        f"{axis} rank {plan.mesh.coordinate(rank, axis)}" for axis in plan.mesh if axis != "cp" or plan.cp > 1
    )
    lines = [f"Dry run of rank {rank} ({place}) on fake tensors."]
    if result.peak_bytes is None:
        verdict = plain(f"FAILED: rank {rank} does not execute. {result.error}", "bold red")
        return Group(*heading(plan), *map(plain, lines), verdict)
    if result.stepped_microbatches < plan.microbatches:
        planned = counted(plan.microbatches, "microbatch", "microbatches")
        lines.append(f"Stepped {result.stepped_microbatches} of {planned}; the others cannot raise the peak.")
    if plan.workload.compile:
        lines.append("The stages ran without compiling.")
    if nccl_bytes := plan.estimate.devices[result.device].nccl_bytes:
        lines.append(f"The figures are of tensors. They leave out the {size_text(nccl_bytes)} budgeted for NCCL.")
    rows = table("", "predicted", "measured", "capacity", left=("",))
    rows.add_row("peak memory", *map(size_text, (result.predicted_bytes, result.peak_bytes, result.capacity_bytes)))
    if result.passed:
        gap = result.peak_bytes / max(result.predicted_bytes, 1) - 1
        verdict = plain(f"PASSED: rank {rank} executes and fits, {gap:+.1%} from the prediction.", "bold green")
    else:
        excess = size_text(result.peak_bytes - result.capacity_bytes)
        verdict = plain(f"FAILED: rank {rank} executes, but takes {excess} more than its device has.", "bold red")
    return Group(*heading(plan), *map(plain, lines), rows, verdict)
