"""`shardwright selftest`, which checks this machine's GPU."""

import sys
import time
from typing import Annotated

import typer

from shardwright.cli.options import Output, require_folder
from shardwright.cli.terminal import FAILED, progress
from shardwright.core.files import write_text
from shardwright.report.selftest import render_selftest


def selftest(
    output: Output = None,
    only: Annotated[
        str, typer.Option(metavar="TEXT", help="Run only the checks with this in their name, such as nccl or speed.")
    ] = "",
) -> None:
    """Check gradients, speed and memory on this machine's GPU, and print a report. It downloads nothing."""
    start_s = time.monotonic()
    require_folder(output)
    with progress() as say:
        say("Loading torch")
        from shardwright.torch.selftest.launch import selftest as run

        result = run(only, start_s, say, lambda log: print(log, file=sys.stderr))
    report = render_selftest(result)
    print(report)
    if output:
        write_text(output, report + "\n")
    if result.failed:
        raise typer.Exit(FAILED)
