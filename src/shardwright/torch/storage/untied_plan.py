"""Carries a plan over to its model once a tied parameter has become several. The stages and their cuts stay.

The new plan's memory counts the untied parts, but its times remain those of the tied model.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import prod

from torch import nn

from shardwright.core.graph import Parameter
from shardwright.core.plan import DeviceEstimate, Plan, Stage
from shardwright.cost import optimizer
from shardwright.torch.model_state import model_record

Parts = Sequence[Sequence[str]]  # the names of each parameter that a tie has become. The first name is the tie's


def calls_owner(stage: Stage, path: str) -> bool:
    """Whether the stage lists a module that has this tensor within it."""
    return any(f"{path}.".startswith(f"{call.partition('@')[0]}.") for call in stage.modules)


def untied_plan(plan: Plan, model: nn.Module, untied: Mapping[str, Parts]) -> Plan:
    """The model has been untied already. Each part is sharded as its tie was."""
    for tie, parts in untied.items():
        names, weight = [part[0] for part in parts], model.get_parameter(tie)
        held = _held_parts(plan, tie, parts)
        shard = plan.shards({tie: weight.shape}).get(tie)
        shape = tuple(shard.local_shape(weight.shape, 0, plan.tp) if shard else weight.shape)
        plan = replace(
            plan,
            stages=tuple(_holding(stage, tie, own) for stage, own in zip(plan.stages, held, strict=True)),
            splits=plan.splits | (dict.fromkeys(names, shard) if shard else {}),
            copied=_replaced(plan.copied, tie, names),
        )
        plan = _with_memory_of(plan, names, Parameter(shape, prod(shape) * weight.itemsize, weight.requires_grad))
    record = model_record(model, plan.model.name)
    return replace(plan, model=replace(plan.model, fingerprint=record.fingerprint, tied=record.tied))


def _held_parts(plan: Plan, tie: str, parts: Parts) -> list[list[str]]:
    """For each stage. Where the plan does not show which parts a stage uses, it holds them all, which is still exact.

    The planner lists every module call of a stage, but a user may list only the first.
    """
    holders = [stage for stage in plan.stages if tie in stage.parameters]
    callers = [[stage for stage in holders if any(calls_owner(stage, path) for path in part)] for part in parts]
    is_shown = all(callers) and all(any(stage in its for its in callers) for stage in holders)
    if not is_shown or plan.split == "given" or tie in plan.copied:
        callers = [holders] * len(parts)
    return [[part[0] for part, its in zip(parts, callers, strict=True) if stage in its] for stage in plan.stages]


def _holding(stage: Stage, tie: str, names: Sequence[str]) -> Stage:
    blocks = tuple(replace(block, parameters=_replaced(block.parameters, tie, names)) for block in stage.blocks)
    return replace(stage, parameters=_replaced(stage.parameters, tie, names), blocks=blocks)


def _replaced(names: Sequence[str], old: str, new: Sequence[str]) -> tuple[str, ...]:
    return tuple(each for name in names for each in (new if name == old else [name]))


def _with_memory_of(plan: Plan, names: Sequence[str], part: Parameter) -> Plan:
    """A device's estimate counts one of the parts, as the tie. This adds the others that it holds."""
    devices = []
    for at, estimate in enumerate(plan.estimate.devices):
        held = {name for stage in plan.stages if stage.device == at for name in stage.parameters if name in names}
        for _ in range(len(held) - 1):
            estimate = _with_parameter(estimate, part, plan)
        devices.append(estimate)
    changes = zip(plan.estimate.peak_bytes, plan.estimate.devices, devices, strict=True)
    peaks = tuple(peak + new.peak_bytes - old.peak_bytes for peak, old, new in changes)
    fits = plan.estimate.fits and all(peak <= plan.pipeline.device(at).memory_bytes for at, peak in enumerate(peaks))
    return replace(plan, estimate=replace(plan.estimate, devices=tuple(devices), peak_bytes=peaks, fits=fits))


def _with_parameter(estimate: DeviceEstimate, part: Parameter, plan: Plan) -> DeviceEstimate:
    degree, kind = plan.state_sharding.degree, plan.workload.optimizer
    shards = degree if plan.fully_sharded else 1
    gradient_bytes = optimizer.gradient_bytes(part)
    # Under FSDP it stays gathered during the passes, as the tie did.
    passing_bytes = part.size_bytes + gradient_bytes if plan.fully_sharded else 0
    if estimate.peaks_in_update and optimizer.updates_all_at_once(kind, plan.cluster.platform):
        passing_bytes = max(passing_bytes, optimizer.scratch_bytes([part], kind, plan.cluster.platform) // degree)
    return replace(
        estimate,
        weight_bytes=estimate.weight_bytes + part.size_bytes // shards,
        gradient_bytes=estimate.gradient_bytes + gradient_bytes // shards,
        optimizer_bytes=estimate.optimizer_bytes + optimizer.state_bytes(part, kind) // degree,
        activation_bytes=estimate.activation_bytes + passing_bytes,
    )
