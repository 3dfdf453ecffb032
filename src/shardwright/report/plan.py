"""A plan in the terminal. All of it reads at 80 columns and without colour."""

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from shardwright.core.names import size_text
from shardwright.core.plan import Plan
from shardwright.core.timeline import Timeline, length_s, occupancy
from shardwright.report import summary
from shardwright.report.choices import choices
from shardwright.report.text import duration, plain, table

_MARKS = {"forward": ("F", "blue"), "backward": ("B", "green"), "weight": ("W", "cyan"), "ties": ("S", "magenta")}
_MARKS |= {"update": ("U", "yellow"), "idle": (".", "dim")}


def heading(plan: Plan) -> list[Text]:
    return [plain(summary.title(plan), "bold"), plain(summary.work(plan)), *map(plain, summary.caveats(plan))]


def render_plan(plan: Plan) -> RenderableType:
    """What `plan` prints. The speeds of other plans that do not fit would only hide the verdict."""
    pipeline = _pipeline(plan) if plan.pp > 1 else []
    return Group(*_answer(plan), *pipeline, *(_runners_up(plan) if plan.estimate.fits else []))


def render_details(plan: Plan, timeline: Timeline) -> RenderableType:
    """What `show` prints."""
    estimate = plan.estimate
    stages = table("device", "busy", "idle", "stages and their modules", left=("stages and their modules",))
    memory = table("device", "weights", "gradients", "optimizer", "activations", "peak", "capacity")
    for index, device in enumerate(estimate.devices):
        idle = f"{1 - device.busy_s / (estimate.step_s or 1.0):.0%}"
        stages.add_row(str(index), duration(device.busy_s), idle, _stages(plan, index, most=8))
        tensors = device.weight_bytes, device.gradient_bytes, device.optimizer_bytes, device.activation_bytes
        memory.add_row(str(index), *map(size_text, tensors), *_peak_and_capacity(plan, index))
    alternatives = [_alternatives(plan)] if plan.baselines or plan.alternatives else []
    return Group(
        *_answer(plan),
        stages,
        memory,
        *render_timeline(timeline, plan.pp),
        "",
        *map(plain, [*_rows_note(plan), *summary.details(plan), *summary.limit(plan)]),
        *alternatives,
        *_runners_up(plan),
    )


def _answer(plan: Plan) -> list[RenderableType]:
    """Whether it fits and how fast it is, and then what was chosen."""
    first, *rest = summary.verdict(plan)
    chosen = Table.grid(padding=(0, 2))
    for topic, text in choices(plan).items():
        chosen.add_row(plain(topic, "bold"), plain(text))
    notes = [*summary.unpadding(plan), *summary.caveats(plan)]
    return [
        plain(summary.title(plan), "bold"),
        plain(first, "green" if plan.estimate.fits else "bold red"),
        *map(plain, [*rest, *summary.prediction(plan)]),
        "",
        chosen,
        *map(plain, ["", *notes] if notes else []),
    ]


def _pipeline(plan: Plan) -> list[RenderableType]:
    rows = table("device", "peak", "stages and their modules", left=("stages and their modules",))
    for index in range(plan.pp):
        rows.add_row(str(index), _peak_and_capacity(plan, index)[0], _stages(plan, index, most=2))
    lines = _rows_note(plan)
    for other in plan.baselines if plan.estimate.fits else ():
        name = {"even": "an even split", "parameters": "a split by parameters"}.get(other.split, other.split)
        figures = duration(other.step_s) + ("" if other.fits else ", does not fit")
        lines.append(f"Gain over {name} with {other.schedule}: {other.step_s / plan.estimate.step_s:.2f}x ({figures}).")
    return [rows, *map(plain, lines)]


def render_timeline(timeline: Timeline, devices: int, columns: int = 72) -> list[Text]:
    total_s, lines = length_s(timeline), []
    for device, cells in enumerate(occupancy(timeline, devices, columns, total_s)):
        lines.append(Text(f"{device:>6} ", no_wrap=True))
        owed = dict.fromkeys(_MARKS, 0.0)  # carried over, so that short passes and gaps get their share of the marks
        for shares in cells:
            present = shares | {"idle": 1 - sum(shares.values())}
            owed |= {kind: owed[kind] + share for kind, share in present.items()}
            kind = max((kind for kind, share in present.items() if share > 1e-3), key=owed.__getitem__)
            owed[kind] -= 1
            lines[-1].append(*_MARKS[kind])
    legend = "F forward  B backward  W weight gradients  S sums  U update  . idle"
    return [Text(f"device 0{duration(total_s):>{columns - 1}}"), *lines, Text(f"{'':7}{legend}", "dim")]


def _stages(plan: Plan, device: int, most: int) -> Text:
    own = ((number, stage) for number, stage in enumerate(plan.stages) if stage.device == device)
    return Text("\n").join(plain(f"{number}: {summary.modules(stage, most)}") for number, stage in own)


def _peak_and_capacity(plan: Plan, device: int) -> tuple[Text, str]:
    peak, capacity = plan.estimate.peak_bytes[device], plan.pipeline.device(device).memory_bytes
    return plain(f"{size_text(peak)}!", "red") if peak > capacity else plain(size_text(peak)), size_text(capacity)


def _alternatives(plan: Plan) -> Table:
    headers = "alternative", "stages", "microbatch", "schedule", "step", "over ours", "fits"
    rows = table(*headers, left=("alternative", "schedule"))
    for other in sorted((*plan.baselines, *plan.alternatives), key=lambda other: (not other.fits, other.step_s)):
        figures = duration(other.step_s), f"{other.step_s / plan.estimate.step_s:.2f}x", "yes" if other.fits else "no"
        name = plain(summary.split_name(other))
        rows.add_row(name, str(other.stages), str(other.microbatch), other.schedule, *figures)
    return rows


def _runners_up(plan: Plan) -> list[RenderableType]:
    rows = table(*summary.RUNNER_UP_COLUMNS, left=summary.RUNNER_UP_COLUMNS[:2])
    for row in summary.runners_up(plan):
        rows.add_row(*row)
    return [Text(), plain("Runners-up, predicted:"), rows] if rows.row_count else []


def _rows_note(plan: Plan) -> list[str]:
    width, axes = plan.mesh.stride("pp"), "tp x dp x cp" if plan.cp > 1 else "tp x dp"
    return [f"Each row stands for {width:,} devices ({axes}), and gives the figures of one."] if width > 1 else []
