"""The geometry of the page's figures. The template turns it into SVG, and escapes every name."""

from collections import defaultdict
from itertools import groupby
from math import floor, log10
from statistics import median
from typing import NamedTuple

from shardwright.core.names import size_text
from shardwright.core.plan import Plan
from shardwright.core.timeline import PASSES, Timeline, occupancy
from shardwright.report import summary
from shardwright.report.text import duration

WIDTH = 1040  # of a figure that fits the page
MARGIN = 34  # for the devices' numbers
MOST_SPANS = 8000  # that one view of a schedule draws one by one
MOST_WIDTH = 12_000


class Box(NamedTuple):
    x: float
    y: float
    width: float
    height: float
    style: str  # a class of the page, or a colour
    label: str = ""
    tip: str = ""


class Label(NamedTuple):
    x: float
    y: float
    text: str
    anchor: str = "start"


class Figure(NamedTuple):
    width: float
    height: float
    boxes: list[Box]
    labels: list[Label]
    caption: str = ""
    scrolls: bool = False


def device_colour(device: int) -> str:
    """A colour that differs widely from the neighbouring devices', however many there are."""
    return f"oklch({52 + 4 * (device % 3)}% 0.105 {(250 + 137.5 * device) % 360:.0f})"


def strip(plan: Plan) -> Figure:
    """The stages in order, each as wide as its time."""
    times_s = [stage.pace.passes_s for stage in plan.stages]
    least = min(4.0, WIDTH / 2 / len(times_s))
    scale, x, boxes = (WIDTH - least * len(times_s)) / (sum(times_s) or 1.0), 0.0, []
    for number, (stage, time_s) in enumerate(zip(plan.stages, times_s, strict=True)):
        width, tip = least + scale * time_s, f"Stage {number}, device {stage.device}: {summary.modules(stage, 8)}"
        label = _first_that_fits(width, f"device {stage.device}", str(stage.device))
        boxes.append(Box(x, 0, width, 38, device_colour(stage.device), label, tip))
        x += width
    return Figure(WIDTH, 56, boxes, [Label(0, 53, "inputs"), Label(WIDTH, 53, "loss", "end")])


def memory(plan: Plan) -> Figure:
    capacities = [plan.pipeline.device(index).memory_bytes for index in range(plan.pp)]
    # A model that is small beside its devices would leave nothing to see.
    most = max(*plan.estimate.peak_bytes, min(max(capacities), 4 * max(plan.estimate.peak_bytes)), 1)
    row, scale = _row_height(plan.pp), (WIDTH - MARGIN - 150) / most
    boxes, labels = [], _device_labels(plan.pp, row, 0)
    for index, (device, capacity) in enumerate(zip(plan.estimate.devices, capacities, strict=True)):
        x, y = float(MARGIN), index * row
        boxes.append(Box(x, y + 1, scale * min(capacity, most), row - 3, "idle"))
        for name, size_bytes in device.parts_bytes.items():
            label = _first_that_fits(scale * size_bytes, size_text(size_bytes)) if row > 18 else ""
            tip = f"{name}: {size_text(size_bytes)}"
            boxes.append(Box(x, y + 1, scale * size_bytes, row - 3, name.split()[0], label, tip))
            x += scale * size_bytes
        if capacity <= most:
            style = "over" if device.peak_bytes > capacity else "capacity"
            boxes.append(Box(MARGIN + scale * capacity - 1, y, 2, row, style))
        labels.append(Label(WIDTH, y + row / 2 + 3, f"{size_text(device.peak_bytes)} of {size_text(capacity)}", "end"))
    return Figure(WIDTH, plan.pp * row, boxes, labels)


def schedule(timeline: Timeline, devices: int, total_s: float) -> list[Figure]:
    """The whole step and, if its passes are then too narrow to number, closer views."""
    spans = [span for span in timeline if span.kind != "transfer"]
    digits = len(str(max((span.microbatch for span in spans), default=0)))
    usual_s = median([span.end_s - span.start_s for span in spans if span.kind in PASSES] or [0.0]) or total_s or 1.0
    scale = (7 * digits + 6) / usual_s
    if scale * total_s <= WIDTH - MARGIN and len(spans) <= MOST_SPANS:
        return [_passes(spans, devices, 0.0, total_s, (WIDTH - MARGIN) / (total_s or 1.0))]
    if scale * total_s <= MOST_WIDTH and len(spans) <= MOST_SPANS:
        views = {"Every pass; scroll sideways": (0.0, total_s)}
    else:
        window_s = min(MOST_WIDTH / scale, total_s * MOST_SPANS / len(spans), total_s) / 2
        views = {"The start; scroll sideways": (0.0, window_s), "The end": (total_s - window_s, total_s)}
    if usual_s * WIDTH > 3 * total_s and len(spans) <= MOST_SPANS:  # passes can still be told apart
        whole = _passes(spans, devices, 0.0, total_s, (WIDTH - MARGIN) / total_s)
    else:
        whole = _overview(spans, devices, total_s)
    figures = [whole._replace(caption="The whole step")]
    for caption, (start_s, end_s) in views.items():
        closer = _passes(spans, devices, start_s, end_s, max(scale, (WIDTH - MARGIN) / (end_s - start_s)))
        figures.append(closer._replace(caption=caption, scrolls=True))
    return figures


def _passes(spans: Timeline, devices: int, start_s: float, end_s: float, scale: float) -> Figure:
    row, width = _row_height(devices), MARGIN + scale * (end_s - start_s)
    boxes = _idle_rows(devices, width - MARGIN)
    for span in spans:
        if span.end_s > start_s and span.start_s < end_s:
            left, right = max(span.start_s, start_s) - start_s, min(span.end_s, end_s) - start_s
            own = f" of microbatch {span.microbatch}, stage {span.stage}" if span.kind in PASSES else ""
            label = _first_that_fits(scale * (right - left), str(span.microbatch) if own else span.kind)
            tip = f"{span.kind}{own}: {duration(span.end_s - span.start_s)}"
            x, y = MARGIN + scale * left, 18 + span.device * row
            boxes.append(Box(x, y, scale * (right - left), row - 2, span.kind, label, tip))
    return Figure(width, 18 + devices * row, boxes, _device_labels(devices, row, 18) + _ticks(start_s, end_s, scale))


def _overview(spans: Timeline, devices: int, total_s: float) -> Figure:
    """Draws a long schedule in slivers of time, with the kinds of work stacked by share. The rest is bubble."""
    row, columns = _row_height(devices), max(min(250, 6000 // devices), 20)
    step = (WIDTH - MARGIN) / columns
    boxes = _idle_rows(devices, WIDTH - MARGIN)
    for device, cells in enumerate(occupancy(spans, devices, columns, total_s)):
        x = float(MARGIN)
        for shares, same in groupby({kind: round(share, 1) for kind, share in cell.items()} for cell in cells):
            width, y = step * len(list(same)), 16.0 + (device + 1) * row
            for kind in (*PASSES, "ties", "update"):
                if height := min(shares.get(kind, 0.0) * (row - 2), y - 18 - device * row):
                    y -= height
                    boxes.append(Box(x, y, width + 0.3, height, f"{kind} flush"))
            x += width
    labels = _device_labels(devices, row, 18) + _ticks(0.0, total_s, (WIDTH - MARGIN) / total_s)
    return Figure(WIDTH, 18 + devices * row, boxes, labels)


def traffic(plan: Plan) -> Figure:
    """A matrix of the bytes between devices, with a row for each sender and a column for each receiver."""
    totals = {ends: size_bytes for ends, (size_bytes, _) in summary.traffic(plan).items()}
    most, row = max(totals.values(), default=1), _row_height(plan.pp)
    column = min((WIDTH - MARGIN) / plan.pp, 110.0)
    every = max(round(26 / column), 1)
    boxes = _idle_rows(plan.pp, column * plan.pp)
    for (sender, receiver), size_bytes in totals.items():
        colour, text = f"hsl(212 55% {60 - 28 * size_bytes / most:.0f}%)", size_text(size_bytes)
        tip = f"From device {sender} to device {receiver}: {text}"
        x, y = MARGIN + receiver * column, 18 + sender * row
        boxes.append(Box(x, y, column, row - 2, colour, _first_that_fits(column, text), tip))
    to = "to " if column > 50 else ""
    heads = [Label(MARGIN + (at + 0.5) * column, 12, f"{to}{at}", "middle") for at in range(0, plan.pp, every)]
    return Figure(WIDTH, 18 + plan.pp * row, boxes, _device_labels(plan.pp, row, 18) + heads)


def comparison(plan: Plan) -> Figure:
    rows: dict[str, list[tuple[str, float, bool]]] = defaultdict(list)
    rows["ours"].append(("this plan", plan.estimate.step_s, plan.estimate.fits))
    for other in (*plan.baselines, *plan.alternatives):
        name = f"{summary.split_name(other)}, {other.stages} stages, microbatch {other.microbatch}, {other.schedule}"
        rows["theirs" if other in plan.baselines else "tried"].append((name, other.step_s, other.fits))
    bars = [(style, *row) for style, own in rows.items() for row in own]
    scale, boxes, labels = (WIDTH - 520) / (max(step_s for _, _, step_s, _ in bars) or 1.0), [], []
    for at, (style, name, step_s, fits) in enumerate(bars):
        ratio = "" if style == "ours" else f", {step_s / plan.estimate.step_s:.2f}x"
        boxes.append(Box(330, 24 * at + 2, scale * step_s, 19, style))
        figures = duration(step_s) + ratio + ("" if fits else ", does not fit")
        labels += [Label(320, 24 * at + 16, name, "end"), Label(338 + scale * step_s, 24 * at + 16, figures)]
    return Figure(WIDTH, 24 * len(bars), boxes, labels)


def _idle_rows(devices: int, width: float) -> list[Box]:
    row = _row_height(devices)
    return [Box(MARGIN, 18 + device * row, width, row - 2, "idle") for device in range(devices)]


def _row_height(devices: int) -> int:
    return 26 if devices <= 16 else 15


def _first_that_fits(width: float, *texts: str) -> str:
    return next((text for text in texts if 6.2 * len(text) + 1 <= width), "")


def _device_labels(devices: int, row: int, top: int) -> list[Label]:
    return [Label(MARGIN - 8, top + (device + 0.5) * row + 3, str(device), "end") for device in range(devices)]


def _ticks(start_s: float, end_s: float, scale: float) -> list[Label]:
    power = 10.0 ** floor(log10(110 / scale))
    step_s = next(factor * power for factor in (1, 2, 5, 10) if factor * power * scale >= 109)
    times_s = (step_s * at for at in range(int(start_s / step_s), int(end_s / step_s) + 1))
    unit, factor = ("s", 1.0) if step_s >= 0.1 or start_s >= 1 else ("ms", 1e3)
    return [
        Label(MARGIN + scale * (time_s - start_s), 11, f"| {time_s * factor:.7g} {unit}")
        for time_s in times_s
        if start_s <= time_s <= end_s - 60 / scale
    ]
