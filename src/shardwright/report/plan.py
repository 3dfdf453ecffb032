"""A plan in the terminal."""

from rich.console import Group, RenderableType
from rich.text import Text

from shardwright.core.names import abridge, fold, size_text
from shardwright.core.plan import Plan, Stage
from shardwright.report.text import counted, duration, plain, table

STAND_IN = (
    "The model returns no loss, so a stand-in was used: the mean squared distance of each output from a fixed wave. "
    "To train, pass loss=fn."
)


def heading(plan: Plan) -> list[Text]:
    work = plan.workload
    lengths = "/".join(str(length) for length in (work.seq, work.target_seq) if length)
    microbatches = counted(-(-work.batch // plan.microbatch), "microbatch", "microbatches")
    parts = [
        f"batch {work.batch} as {microbatches} of {plan.microbatch}",
        *([f"length {lengths}"] if lengths else []),
        work.precision,
        work.optimizer,
        *(["compiled"] * work.compile),
        plan.schedule,
    ]
    lines = [plain(f"{plan.model.name} on {plan.cluster}, {plan.split} split", "bold"), plain(", ".join(parts))]
    if plan.model.mixing and plan.microbatch < work.batch:
        lines.append(
            plain(f"The model mixes examples ({plan.model.mixing}), so training accumulates over microbatches.")
        )
    return lines + [plain(STAND_IN)] * (plan.model.loss == "stand-in")


def render_plan(plan: Plan) -> RenderableType:
    estimate = plan.estimate
    rows = table("device", "stages", "weights", "busy", "peak", "capacity", left=("stages",))
    for index, device in enumerate(estimate.devices):
        capacity = plan.cluster.device(index).memory_bytes
        stages = [_stage(number, stage) for number, stage in enumerate(plan.stages) if stage.device == index]
        peak = plain(size_text(device.peak_bytes), "red" if device.peak_bytes > capacity else "")
        weights, busy = size_text(device.weight_bytes), duration(device.busy_s)
        rows.add_row(str(index), Text("\n").join(stages), weights, busy, peak, size_text(capacity))
    gap = max(estimate.step_s / plan.lower_bound_s - 1, 0.0) if plan.lower_bound_s else 0.0
    lines = [
        f"Predicted step: {duration(estimate.step_s)} from {plan.costs} costs, {gap:.1%} above the lower bound of "
        f"{duration(plan.lower_bound_s)}.",
        f"Sent forward per microbatch: {size_text(estimate.forward_bytes_between_devices)}.",
    ]
    if plan.copied:
        lines.append(f"Copied to every device, to send less: {abridge(plan.copied)}.")
    for other in plan.baselines:
        name = {"even": "an even split", "parameters": "a split by parameters"}.get(other.split, other.split)
        figures = duration(other.step_s) + ("" if other.fits else ", does not fit")
        lines.append(f"Gain over {name} with {other.schedule}: {other.step_s / estimate.step_s:.2f}x ({figures}).")
    shortage = [] if estimate.fits else [plain(_shortage(plan), "bold red"), plain(plan.remedy or "")]
    return Group(*heading(plan), rows, *map(plain, lines), *shortage)


def _shortage(plan: Plan) -> str:
    excesses = [peak - plan.cluster.device(at).memory_bytes for at, peak in enumerate(plan.estimate.peak_bytes)]
    index = excesses.index(max(excesses))
    device = plan.estimate.devices[index]
    parts = {
        "weights": device.weight_bytes,
        "gradients": device.gradient_bytes,
        "optimizer state": device.optimizer_bytes,
        "activations and temporaries": device.activation_bytes,
    }
    listed = ", ".join(
        f"{size_text(parts[name])} of {name}" for name in sorted(parts, key=lambda n: -parts[n]) if parts[name]
    )
    return f"Does not fit: device {index} needs {size_text(excesses[index])} more than it has. It holds {listed}."


def _stage(number: int, stage: Stage) -> Text:
    """By its first and last modules. The plan file lists them all."""
    modules, folded = stage.modules, fold(stage.modules)
    span = ", ".join(folded) if len(folded) <= 2 else f"{modules[0]} ... {modules[-1]}"
    recomputed = f" (recomputes {counted(sum(stage.recompute), 'block')})" if stage.recompute else ""
    return plain(f"{number}: {span}{recomputed}")
