"""A plan as one HTML page that needs no network and runs no script."""

from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from shardwright.core.plan import Plan
from shardwright.core.timeline import Timeline, length_s
from shardwright.core.verification import Verification
from shardwright.pipeline.timeline import predicted_timeline
from shardwright.report import summary, svg_figures, verification
from shardwright.report.choices import choices
from shardwright.report.text import duration, printable


def render_page(plan: Plan, timeline: Timeline, result: Verification | None = None) -> str:
    """The HTML page. With the `result` of `verify`, the measured schedule stands beside the predicted one."""
    return _render("page.html", summary.title(plan), body=Markup(_body(plan, timeline, result)))


def render_fragment(plan: Plan) -> str:
    """The page without its frame, for a notebook."""
    if plan.edits:
        return str(Markup("<p>{}. {}</p>").format(summary.title(plan), summary.caveats(plan)[0]))
    return _body(plan, predicted_timeline(plan), None)


def _body(plan: Plan, timeline: Timeline, result: Verification | None) -> str:
    estimate = plan.estimate
    timelines = {"Schedule": timeline}
    if result:  # the measured step ends before the optimizer
        passes = [span for span in timeline if span.kind != "update"]
        timelines = {"Predicted schedule": passes, "Measured schedule": result.timeline}
    total_s = max(map(length_s, timelines.values()))
    fullness = estimate.peak_bytes[plan.fullest] / plan.pipeline.device(plan.fullest).memory_bytes
    gains = [other.step_s / estimate.step_s for other in plan.baselines if other.split == "even"]
    tiles = [
        (duration(estimate.step_s), f"predicted step, from {plan.costs} costs"),
        *((f"{gain:.2f}x", "the speed of an even split") for gain in gains),
        (f"{summary.gap(plan):.1%}", "above the lower bound"),
        (f"{fullness:.0%}", "of the fullest device's memory"),
        (f"{estimate.utilisation:.0%}", "MFU"),
    ]
    return _render(
        "plan.html",
        summary.title(plan),
        work=summary.work(plan),
        tiles=tiles,
        alarms=[] if estimate.fits else summary.verdict(plan),
        notes=[
            *summary.caveats(plan),
            *summary.prediction(plan),
            *(f"{topic}: {text}." for topic, text in choices(plan).items()),
            *summary.unpadding(plan),
            *summary.details(plan)[1:],
            *summary.limit(plan),
        ],
        verdict=result and (result.passed, verification.findings(result), verification.comparisons(result)),
        runners_up=(summary.RUNNER_UP_COLUMNS, summary.runners_up(plan)),
        strip=svg_figures.strip(plan),
        stages=[
            (number, stage.device, svg_figures.device_colour(stage.device), summary.modules(stage, 8))
            for number, stage in enumerate(plan.stages)
        ],
        memory=svg_figures.memory(plan),
        memory_keys=[(name.split()[0], name) for name in estimate.devices[0].parts_bytes],
        schedules={name: svg_figures.schedule(each, plan.pp, total_s) for name, each in timelines.items()},
        traffic=svg_figures.traffic(plan) if plan.pp > 1 else None,
        comparison=svg_figures.comparison(plan),
    )


def _render(template: str, title: str, **values: Any) -> str:
    def finalize(value: Any) -> Any:
        return round(value, 1) if isinstance(value, float) else printable(value) if type(value) is str else value

    environment = Environment(
        loader=PackageLoader("shardwright.report"),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=finalize,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template(template).render(title=title, **values)
