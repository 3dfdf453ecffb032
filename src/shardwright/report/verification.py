"""The outcome of `verify` in the terminal."""

from rich.console import Group, RenderableType

from shardwright.core.names import abridge, size_text
from shardwright.core.verification import Verification
from shardwright.report.plan import heading
from shardwright.report.text import counted, duration, plain, table


def render_verification(result: Verification) -> RenderableType:
    plan, first = result.plan, result.ranks[0]
    name, error = result.worst
    compared = counted(len({name for rank in result.ranks for name in rank.errors}), "parameter")
    lines = [
        plain(f"Ran with {result.weights} weights on {first.device}, over {first.backend}; compared with dropout off.")
    ]
    if result.mixing:
        lines.append(plain(f"The reference accumulates over microbatches of {plan.microbatch} too."))
    if plan.cluster.platform == "cuda" and first.device == "cpu":
        lines.append(plain(f"The predictions are for {plan.cluster}, which this machine does not have."))
    rows = table("", "predicted", "measured", left=("",))
    rows.add_row("step time", duration(plan.estimate.step_s), duration(max(rank.step_s for rank in result.ranks)))
    for device, (predicted, rank) in enumerate(zip(plan.estimate.peak_bytes, result.ranks, strict=True)):
        rows.add_row(f"peak memory, device {device}", size_text(predicted), size_text(rank.peak_bytes))
    findings = [
        plain(f"Loss: {first.loss:.7g} split, {result.reference_loss:.7g} unsplit (error {result.loss_error:.1e})."),
        plain(f"Worst gradient error: {error:.1e} in {name}."),
    ]
    if result.unequal_copies:
        findings.append(plain(f"The ranks hold different gradients for {abridge(result.unequal_copies)}."))
    if result.passed:
        verdict = f"PASSED: the loss and the gradients of {compared} agree within {result.tolerance:.0e}."
    else:
        verdict = f"FAILED: the split and the unsplit model differ (tolerance {result.tolerance:.0e})."
    return Group(*heading(plan), *lines, rows, *findings, plain(verdict, "bold green" if result.passed else "bold red"))
