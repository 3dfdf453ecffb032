"""`shardwright verify`, which compares the split model with the unsplit one."""

from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from shardwright.cli.options import Html, Json, Model, Trace, require_distinct, require_other_file
from shardwright.cli.planning import Flags, choices_of, load_current, plan_from_flags, with_flags
from shardwright.cli.terminal import FAILED, progress, show_result
from shardwright.core.errors import InputError
from shardwright.core.files import write_text
from shardwright.core.plan import Plan
from shardwright.core.workload import Workload
from shardwright.report.chrome_trace import trace_json
from shardwright.report.verification import render_dry_run, render_verification


@with_flags
def verify(
    model: Model,
    flags: Flags,
    plan_file: Annotated[Path | None, typer.Option("--plan", metavar="FILE", help="Verify this plan.")] = None,
    dry_run: Annotated[
        int | None, typer.Option(metavar="RANK", help="Only step this rank, on fake tensors, and count its memory.")
    ] = None,
    html: Html = None,
    trace: Trace = None,
    as_json: Json = False,
) -> None:
    """Run the model split and unsplit, and compare loss, gradients, time and memory."""
    for file in html, trace:
        require_other_file(file, model, str(plan_file), str(flags.lengths or model))
    require_distinct(html, trace)
    if dry_run is not None:
        if html or trace:
            raise InputError("A dry run measures no times. Leave out --html and --trace, or use `shardwright show`.")
        _dry_run(model, flags, plan_file, dry_run, as_json)
        return
    with progress() as say:
        plan = _find_plan(model, flags, plan_file, say)
        say("Preparing the comparison")
        from shardwright.torch.verify.launch import verify as run

        result = run(model, plan, say)
    show_result(result, render_verification, as_json)
    if html:
        from shardwright.pipeline.timeline import predicted_timeline
        from shardwright.report.html_page import render_page

        write_text(html, render_page(plan, predicted_timeline(plan), result))
    if trace:
        write_text(trace, trace_json(result.timeline, "measured"))
    if not result.passed:
        raise typer.Exit(FAILED)


def _dry_run(model: str, flags: Flags, plan_file: Path | None, rank: int, as_json: bool) -> None:
    with progress() as say:
        say("Loading torch")
        from shardwright.torch.api import find_cluster
        from shardwright.torch.verify.dry.run import dry_run, require_rank

        if flags.devices:  # before any time goes into planning
            require_rank(rank, find_cluster(flags.devices))
        result = dry_run(model, _find_plan(model, flags, plan_file, say), rank, say)
    show_result(result, render_dry_run, as_json)
    if not result.passed:
        raise typer.Exit(FAILED)


def _find_plan(model: str, flags: Flags, plan_file: Path | None, say: Callable[[str], None]) -> Plan:
    if plan_file is None:
        return plan_from_flags(model, flags, say)
    plan = load_current(str(plan_file), model, say)
    _require_agreement(flags, plan)
    return plan


def _require_agreement(flags: Flags, plan: Plan) -> None:
    """Beside `--plan`, a flag may only repeat what the plan says."""
    from shardwright.torch.api import find_cluster

    if flags.devices and (processes := find_cluster(flags.devices).size) != plan.cluster.size:
        raise InputError(
            f"The plan is for {plan.cluster.size} processes, but --devices {flags.devices} asks for {processes}."
        )
    planned = {
        **asdict(plan.workload),
        **choices_of(plan),
        "lora": plan.model.lora,
        "split": plan.split,
        "recompute": _recomputation(plan, flags.recompute),
        "profile": plan.costs == "profiled",
        "stages_per_device": len(plan.stages) / plan.pp,
    }
    if flags.lengths and _has_planned_lengths(flags.lengths, flags, plan.workload):
        planned |= {"lengths": flags.lengths, "seq": flags.seq, "target_seq": flags.target_seq}
    for name, value in asdict(flags).items():
        if name != "devices" and value is not None and value != planned.get(name):
            raise InputError(f"--{name.replace('_', '-')} {value} differs from the plan. Leave it out, or plan again.")


def _recomputation(plan: Plan, asked: str | None) -> str:
    """`selective` recomputes as much as memory needs, so any plan may have come from it."""
    if asked != "selective" and any(stage.recompute for stage in plan.stages):
        return "full"
    return "selective" if asked == "selective" or any(stage.selective for stage in plan.stages) else "none"


def _has_planned_lengths(file: Path, flags: Flags, work: Workload) -> bool:
    from shardwright.formats.lengths import read_lengths
    from shardwright.torch.models.length_sample import sample_lengths

    limits = flags.seq or work.seq, flags.target_seq or work.target_seq
    return sample_lengths(read_lengths(file), *limits, encoder_decoder=work.target_seq is not None) == work.lengths
