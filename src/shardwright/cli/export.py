"""`shardwright export`, which writes a plan for other tools."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Literal, get_args

from typer import Option

from shardwright.cli.options import Output, PlanFile, Recapture, require_folder, require_other_file
from shardwright.cli.planning import load_current
from shardwright.cli.terminal import progress, show_notes
from shardwright.core.errors import InputError
from shardwright.core.files import format_json, write_text
from shardwright.core.plan import Plan
from shardwright.core.workload import require_choice

TrainingTool = Literal["accelerate", "torchtitan", "megatron"]
Target = Literal["python", "torch-pipelining", "device-map", TrainingTool]


def export(
    plan_file: PlanFile,
    to: Annotated[str, Option(metavar="TARGET", help=f"One of {', '.join(get_args(Target))}.")],
    output: Output = None,
    model: Recapture = None,
) -> None:
    """Write a plan as stage code, or as another tool's configuration."""
    require_choice("--to", to, Target)
    require_other_file(output, plan_file, model or plan_file)
    require_folder(output)
    with progress() as say:
        plan = load_current(plan_file, model, say)
        if to in get_args(TrainingTool):
            text, notes = _settings(plan, to, model, say)
        else:
            text, notes = _placement(plan, to, model, output, say), []
    if output:
        write_text(output, text)
    else:
        print(text, end="")
    show_notes(notes)


def _settings(plan: Plan, to: str, model: str | None, say: Callable[[str], None]) -> tuple[str, list[str]]:
    """The file for a training tool, and the notes that it starts with."""
    from shardwright.export.accelerate import Accelerate
    from shardwright.export.megatron import Megatron
    from shardwright.export.recipe import Tool
    from shardwright.export.recipe_notes import as_comments, recipe_notes
    from shardwright.export.torchtitan import Torchtitan

    tools: dict[str, type[Tool]] = {"accelerate": Accelerate, "torchtitan": Torchtitan, "megatron": Megatron}
    tools[to].workload(plan)  # so that it refuses before the wait for torch
    say(f"Capturing the model, and predicting it in {tools[to].name}")
    from shardwright.torch.recipe_prediction import predicted_recipe

    tool, recipe, estimate = predicted_recipe(plan, tools[to], model)
    notes = recipe_notes(tool, recipe, estimate)
    return f"{as_comments(notes)}\n{tool.text(recipe)}", notes


def _placement(plan: Plan, to: str, model: str | None, output: Path | None, say: Callable[[str], None]) -> str:
    """The file for a target that only places whole layers."""
    from shardwright.export.device_map import device_map
    from shardwright.export.torch_pipelining import split_spec_text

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

        return generate(plan, load_planned(plan, model))
    if to == "torch-pipelining":
        return split_spec_text(plan, as_python=output is not None and output.suffix == ".py")
    return format_json(device_map(plan)) + "\n"
