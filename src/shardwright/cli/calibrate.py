"""`shardwright calibrate`, which measures devices and links."""

import os
from typing import Annotated

from typer import Option

from shardwright.cli.options import Json, Output, require_folder
from shardwright.cli.terminal import progress, show_result
from shardwright.core.errors import InputError
from shardwright.core.files import format_json, write_text


def calibrate(
    output: Output = None,
    devices: Annotated[
        int | None, Option(metavar="COUNT", help="Ranks to start. Default: one for each GPU, or 2 to 4 on a CPU.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Measure this machine's devices and links, or under torchrun the job's, and write a cluster file."""
    in_job = "WORLD_SIZE" in os.environ and "RANK" in os.environ
    if in_job and devices is not None:
        raise InputError("Under torchrun, its ranks are the devices. Leave out --devices.")
    if in_job and os.environ["RANK"] != "0":
        from shardwright.torch.calibrate.launch import calibrate_job

        calibrate_job(lambda message: None)
        return
    require_folder(output)
    with progress() as say:
        say("Loading torch")
        from shardwright.report.calibration import render_calibration
        from shardwright.torch.calibrate.launch import calibrate_job, calibrate_locally

        result = calibrate_job(say) if in_job else calibrate_locally(devices, say)
    show_result(result, render_calibration, as_json)
    if output:
        write_text(output, format_json(result.to_dict()) + "\n")
