"""`shardwright show`, which reports on a saved plan."""

from pathlib import Path
from typing import Annotated

import typer

from shardwright.cli import terminal
from shardwright.cli.options import Html, Json, PlanFile, Recapture, Trace, require_distinct, require_other_file
from shardwright.cli.planning import load_current
from shardwright.core.files import write_text


def show(
    plan_file: PlanFile,
    html: Html = None,
    trace: Trace = None,
    model: Recapture = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="Save the plan, as estimated again.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Show a plan's memory and timeline."""
    from shardwright.pipeline.timeline import predicted_timeline
    from shardwright.report.chrome_trace import trace_json
    from shardwright.report.html_page import render_page
    from shardwright.report.plan import render_details

    for file in html, trace:
        require_other_file(file, plan_file)
    require_distinct(html, trace, output)
    with terminal.progress() as say:
        plan = load_current(plan_file, model, say)
        say("Playing the schedule")
        timeline = predicted_timeline(plan) if html or trace or not as_json else []
        if html:
            write_text(html, render_page(plan, timeline))
        if trace:
            write_text(trace, trace_json(timeline, "predicted"))
    if output:
        plan.save(output)
    if as_json:
        print(plan.to_json(), end="")
    else:
        terminal.show(render_details(plan, timeline))
    if not plan.estimate.fits:
        raise typer.Exit(terminal.FAILED)
