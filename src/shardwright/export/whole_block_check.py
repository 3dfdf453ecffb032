"""Checks that a plan places whole blocks, as the tools that it is exported to need."""

import re
from collections import defaultdict
from itertools import pairwise

from shardwright.core.errors import InputError
from shardwright.core.plan import Plan

ADVICE = "Plan again with --split blocks."


def block_of(name: str) -> str | None:
    """The outermost numbered module that holds this module or tensor, or is it."""
    found = re.match(r"(?s)(?:.*?\.)??[0-9]+(?=[.@]|$)", name)
    return found[0] if found else None


def require_whole_blocks(plan: Plan, target: str) -> None:
    """Refuses a cut that is not at a block's call: these tools know nothing of the ops between calls."""
    parameters = {name for stage in plan.stages for name in stage.parameters}.union(*plan.model.tied.values())
    for number, (before, stage) in enumerate(pairwise(plan.stages), 1):
        first = stage.modules[0]
        if before.device == stage.device:
            continue
        if first in parameters or re.search(r"@[0-9]+$", first):
            raise InputError(f"Stage {number} starts at a use of {first}, which {target} cannot name. {ADVICE}")
        earlier = [*before.modules, *(name for name in before.parameters if name not in stage.parameters)]
        if block_of(first) and block_of(first) in map(block_of, earlier):
            raise InputError(
                f"Stage {number} starts inside {block_of(first)}, and {target} needs whole blocks. {ADVICE}"
            )
        if number == 1 and not any(map(block_of, (*before.modules, first))) and any(map(block_of, parameters)):
            raise InputError(f"Stage 1 starts at {first}, before the first block, where {target} cannot cut. {ADVICE}")


def holders(plan: Plan) -> dict[str, list[int]]:
    """The devices that have each parameter, in the order of their stages."""
    devices: dict[str, list[int]] = defaultdict(list)
    for stage in plan.stages:
        for name in stage.parameters:
            if stage.device not in devices[name]:
                devices[name].append(stage.device)
    return devices
