"""The `split_spec` of `torch.distributed.pipelining.pipeline`."""

from shardwright.core.errors import InputError
from shardwright.core.files import format_json
from shardwright.core.plan import Plan
from shardwright.export.whole_block_check import ADVICE, holders, require_whole_blocks

TARGET = "torch's pipelining"
INSTEAD = "Use shardwright.torch.parallelize, or export --to python."


def split_points(plan: Plan) -> list[str]:
    """The module with which each stage but the first begins."""
    tied = [name for name, devices in holders(plan).items() if len(devices) > 1 and name not in plan.copied]
    tied += [name for name in plan.model.tied if sum(name in stage.parameters for stage in plan.stages) > 1]
    if tied:
        raise InputError(
            f"{tied[0]} is used by several stages, and {TARGET} would give it a wrong gradient. No flags avoid that: "
            f"untie it (tie_word_embeddings=False) and plan with --split blocks. Or: {INSTEAD}"
        )
    if [stage.device for stage in plan.stages] != list(range(plan.pp)):
        raise InputError(f"A split spec gives device n stage n, but this plan places its stages otherwise. {ADVICE}")
    if plan.copied:
        raise InputError(f"This plan copies {plan.copied[0]} to every device, which {TARGET} cannot do. {ADVICE}")
    require_whole_blocks(plan, TARGET)
    for number, stage in enumerate(plan.stages[1:], 1):
        if skipped := [source for source in stage.sources if 0 <= source < number - 1]:
            raise InputError(
                f"Stage {number} needs a value of stage {skipped[0]}, such as a mask or a skip, and {TARGET} trains "
                f"only with values between neighbours. Plan for 2 devices with --split blocks. Or: {INSTEAD}"
            )
        if -1 in stage.sources:
            raise InputError(
                f"Stage {number} reads an input of the model, and {TARGET} gives inputs to the first stage only. Move "
                f"the first cut after that use with --stages. Or: {INSTEAD}"
            )
    return [stage.modules[0] for stage in plan.stages[1:]]


def split_spec_text(plan: Plan, as_python: bool) -> str:
    if not as_python:
        return format_json(dict.fromkeys(split_points(plan), "BEGINNING")) + "\n"
    entries = "".join(f"    {name!r}: SplitPoint.BEGINNING,\n" for name in split_points(plan))
    return f"from torch.distributed.pipelining import SplitPoint\n\nsplit_spec = {{\n{entries}}}\n"
