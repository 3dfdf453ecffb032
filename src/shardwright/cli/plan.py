"""`shardwright plan`, which searches for the best split."""

import typer

from shardwright.cli.options import Json, Model, Output, require_other_file
from shardwright.cli.planning import Flags, plan_from_flags, with_flags
from shardwright.cli.terminal import FAILED, progress, show
from shardwright.report.plan import render_plan


@with_flags
def plan(model: Model, flags: Flags, output: Output = None, as_json: Json = False) -> None:
    """Choose the split, and predict its time and memory."""
    require_other_file(output, model, str(flags.lengths or model))
    with progress() as say:
        result = plan_from_flags(model, flags, say)
    if as_json:
        print(result.to_json(), end="")
    else:
        show(render_plan(result))
    if output:
        result.save(output)
    if not result.estimate.fits:
        raise typer.Exit(FAILED)
