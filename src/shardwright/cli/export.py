"""`shardwright export`, which writes a plan for other tools."""

from typing import Annotated, Literal

from typer import Option

from shardwright.cli.options import Output, PlanFile, Recapture, require_other_file
from shardwright.cli.planning import load_current
from shardwright.cli.terminal import progress
from shardwright.core.errors import InputError
from shardwright.core.files import format_json, write_text
from shardwright.core.workload import require_choice

Target = Literal["python", "torch-pipelining", "device-map"]


def export(
    plan_file: PlanFile,
    to: Annotated[str, Option(metavar="TARGET", help="python, torch-pipelining or device-map.")],
    output: Output = None,
    model: Recapture = None,
) -> None:
    """Write a plan as stage code, or as another tool's configuration."""
    from shardwright.export.device_map import device_map
    from shardwright.export.torch_pipelining import split_spec_text

    require_choice("--to", to, Target)
    require_other_file(output, plan_file, model or plan_file)
    with progress() as say:
        plan = load_current(plan_file, model, say)
        for axis, degree in plan.axes._asdict().items():
            if degree > 1:
                raise InputError(
                    f"{to} places whole layers, but the plan splits them over {axis}={degree}. Plan with --{axis} 1."
                )
        if plan.model.frozen:
            raise InputError(f"{to} places one model, but the plan also has {min(plan.model.frozen)}. Plan without it.")
        if to == "python":
            say("Capturing the model in training and in eval mode")
            from shardwright.torch.codegen import generate
            from shardwright.torch.models.loading import load_planned

            text = generate(plan, load_planned(plan, model))
        elif to == "torch-pipelining":
            text = split_spec_text(plan, as_python=output is not None and output.suffix == ".py")
        else:
            text = format_json(device_map(plan)) + "\n"
    if output:
        write_text(output, text)
    else:
        print(text, end="")
