"""A plan in the terminal."""

from rich.console import Group, RenderableType
from rich.text import Text

from shardwright.core.names import fold, size_text
from shardwright.core.plan import Plan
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
    rows = table("device", "modules", "weights", "busy", "peak", "capacity", left=("modules",))
    overflows = []
    for index, device in enumerate(estimate.devices):
        capacity = plan.cluster.device(index).memory_bytes
        stages = [_span(stage.modules) for stage in plan.stages if stage.device == index]
        peak = plain(size_text(device.peak_bytes), "red" if device.peak_bytes > capacity else "")
        rows.add_row(
            str(index),
            Text("\n").join(stages),
            size_text(device.weight_bytes),
            duration(device.busy_s),
            peak,
            size_text(capacity),
        )
        overflows.append((device.peak_bytes - capacity, index))
    lines = [
        plain(
            f"Predicted step: {duration(estimate.step_s)}, with {size_text(estimate.forward_bytes_between_devices)} "
            "sent forward per microbatch."
        )
    ]
    for baseline in plan.baselines:
        name = {"even": "an even split", "parameters": "a split by parameters"}.get(baseline.split, baseline.split)
        fit = "" if baseline.fits else ", does not fit"
        lines.append(
            plain(f"Gain over {name}: {baseline.step_s / estimate.step_s:.2f}x ({duration(baseline.step_s)}{fit}).")
        )
    if not estimate.fits:
        excess, index = max(overflows)
        lines.append(plain(f"Does not fit: device {index} needs {size_text(excess)} more than it has.", "bold red"))
    return Group(*heading(plan), rows, *lines)


def _span(modules: tuple[str, ...]) -> Text:
    """A stage by its first and last modules. The plan file lists them all."""
    folded = fold(modules)
    return plain(", ".join(folded) if len(folded) <= 2 else f"{modules[0]} ... {modules[-1]}")
