"""The sentences and figures about a plan that the terminal and the HTML page share."""

from collections import defaultdict

from shardwright.core.names import abridge, fold, size_text
from shardwright.core.plan import Alternative, Plan, Stage, degrees_text
from shardwright.report.choices import batch, state_name, training
from shardwright.report.text import counted, duration

STAND_IN = (
    "The model returns no loss, so a stand-in was used: the mean squared distance of each output from a fixed wave. "
    "To train, pass loss=fn."
)
NOTABLE_GAIN = 1.05
RUNNER_UP_COLUMNS = ("pp x tp x dp", "with", "micro", "step", "tokens/s", "MFU", "peak")


def title(plan: Plan) -> str:
    return f"{plan.model.name} on {plan.cluster}: {degrees_text(plan)}"


def work(plan: Plan) -> str:
    """The batch and how it is trained, in one line."""
    parts = [batch(plan), training(plan), plan.schedule if plan.stages[1:] else ""]
    return "; ".join(filter(None, [*parts, state_name(plan) if plan.dp * plan.cp > 1 else ""]))


def caveats(plan: Plan) -> list[str]:
    lines = ["The plan was edited by hand, so its predictions are stale."] if plan.edits else []
    lines += [f"Opaque call, run as it is and never split: {call}." for call in plan.model.opaque]
    lines += [f"The loss calls {name}, which is placed and sharded too, and not saved." for name in plan.model.frozen]
    if plan.model.mixing and plan.workload.batch > 1:
        is_cut = plan.microbatch < plan.workload.batch and plan.microbatch_pinned
        outcome = "training accumulates over microbatches" if is_cut else "a batch stays whole"
        if plan.model.opaque and not is_cut:
            outcome += ", and each replica has a loss of its own" if plan.dp_pinned else ". Pin dp for replicas"
        lines.append(f"The model mixes examples ({plan.model.mixing}), so {outcome}.")
    lines += _further_axes(plan)
    if staleness := max(stage.staleness for stage in plan.stages):
        lines.append(f"Every stage's gradients are {counted(staleness, 'update')} stale. Train with split.stream.")
    return [*lines, STAND_IN] if plan.model.loss == "stand-in" else lines


def _further_axes(plan: Plan) -> list[str]:
    lines = []
    if plan.cp_attention:
        how = "an all-to-all over heads" if plan.cp_attention == "all-to-all" else "gathering keys and values"
        lines.append(f"Context-parallel ranks reach attention by {how}.")
    if plan.expert_load:
        lines.append(
            f"Experts are placed over {plan.ep} ranks, and no token is dropped. Times assume even routing. Memory "
            f"allows for {plan.expert_load:g} times a rank's even share of the tokens."
        )
    if plan.expert_load and plan.model.mixing:
        lines.append(
            f"A balance loss is taken over all the tokens of one microbatch of {plan.microbatch}, as without ep."
        )
    return lines


def gap(plan: Plan) -> float:
    return max(plan.estimate.step_s / plan.lower_bound_s - 1, 0.0) if plan.lower_bound_s else 0.0


def prediction(plan: Plan) -> list[str]:
    """How fast it is, and how that compares."""
    estimate = plan.estimate
    examples_per_s = plan.workload.batch / (estimate.step_s or 1.0)
    speed = f"{estimate.tokens_per_s:,.0f} tokens" if estimate.tokens_per_s else f"{examples_per_s:,.1f} examples"
    likely = f", likely {' to '.join(map(duration, estimate.step_range_s))}" if estimate.step_range_s else ""
    return [
        f"Predicted speed: {speed} a second, at {estimate.utilisation:.1%} MFU.",
        f"Predicted step: {duration(estimate.step_s)}{likely}{', from a profile' if plan.costs == 'profiled' else ''}.",
        *_over_plain_fsdp(plan),
    ]


def details(plan: Plan) -> list[str]:
    lines = [f"The step is {gap(plan):.1%} above the lower bound of {duration(plan.lower_bound_s)}."]
    if plan.pp > 1:
        lines.append(f"Sent forward per microbatch: {size_text(plan.estimate.forward_bytes_between_devices)}.")
    if plan.copied:
        lines.append(f"Copied to every device, to send less: {abridge(plan.copied)}.")
    return lines


def _over_plain_fsdp(plan: Plan) -> list[str]:
    if (plain := plan.plain_fsdp) is None:
        return []
    name = "plain FSDP" if plan.cluster.size > 1 else "the plain model"
    recipe = f"microbatch {plain.microbatch}, {'full' if plain.recomputes else 'no'} checkpointing"
    if not plain.fits:
        return [f"{name[0].upper()}{name[1:]} does not fit: it needs {size_text(plain.peak_bytes)} ({recipe})."]
    return [f"Gain over {name}: {plain.step_s / plan.estimate.step_s:.2f}x ({duration(plain.step_s)}; {recipe})."]


def unpadding(plan: Plan) -> list[str]:
    """What is skipped and what that gains. An example that has nothing to speak of gets no line."""
    if (found := plan.unpadding) is None:
        return []
    if not found.enabled:
        return [f"Padding is computed: skipping it would take {1 / found.gain:.2f}x as long, in many small kernels."]
    positions, tokens, labels, _ = found.mean
    if found.gain < NOTABLE_GAIN:
        return []
    if tokens:
        parts = f"{tokens:,.0f} are computed, and {labels:,.0f} after the last attention"
    else:
        parts = f"{labels:,.0f} are computed in the last layers"
    lines = [f"Unpadding: of a row's {positions:,.0f} positions, {parts}. Gain over padded rows: {found.gain:.2f}x."]
    budget = found.budget(plan.microbatch).tokens
    return (
        [*lines, f"A microbatch holds up to about {budget:,.0f} tokens."] if budget and not plan.model.mixing else lines
    )


def runners_up(plan: Plan) -> list[tuple[str, ...]]:
    """Plain FSDP and the best plans of the other meshes, as rows under `RUNNER_UP_COLUMNS`."""
    rows: list[tuple[str, ...]] = []
    for other in (*plan.runners_up, *filter(None, [plan.plain_fsdp])):
        is_plain = other is plan.plain_fsdp
        state = "plain FSDP" if is_plain else state_name(other)
        uses = {f"cp={other.cp}": other.cp > 1, f"ep={other.ep}": other.ep > 1}
        uses |= {other.schedule: other.pp > 1, state: other.sharded or is_plain, "checkpointing": other.recomputes}
        choices = f"{other.pp} x {other.tp} x {other.dp}", ", ".join(name for name, used in uses.items() if used)
        tokens = f"{other.tokens_per_s:,.0f}" if other.tokens_per_s else "-"
        peak = size_text(other.peak_bytes) + ("" if other.fits else "!")
        rows.append((*choices, str(other.microbatch), duration(other.step_s), tokens, f"{other.utilisation:.0%}", peak))
    return rows


def verdict(plan: Plan) -> list[str]:
    """Whether it fits. If not, what fills the memory and what would help."""
    device, capacity = plan.estimate.devices[plan.fullest], plan.pipeline.device(plan.fullest).memory_bytes
    needs = f"the fullest device is predicted to need {size_text(device.peak_bytes)} of its {size_text(capacity)}."
    if plan.estimate.fits:
        return [f"Fits: {needs}"]
    names = {"weights": "weights and their bf16 copies"} if plan.workload.precision == "bf16" else {}
    names = {"activations": "activations and gathered blocks"} if plan.fully_sharded else names
    names |= {"activations": "the optimizer's temporaries"} if device.peaks_in_update else {}
    parts = sorted(device.parts_bytes.items(), key=lambda part: -part[1])
    listed = ", ".join(f"{size_text(size)} of {names.get(name, name)}" for name, size in parts if size)
    excess = size_text(device.peak_bytes - capacity)
    return [f"Does not fit: {needs}", f"That is {excess} too much. It holds {listed}.", *filter(None, [plan.remedy])]


def traffic(plan: Plan) -> dict[tuple[int, int], tuple[int, float]]:
    """Bytes and seconds per microbatch, from each device to each other."""
    totals: dict[tuple[int, int], tuple[int, float]] = defaultdict(lambda: (0, 0.0))
    for flow in plan.flows:
        ends = plan.stages[flow.source].device, plan.stages[flow.target].device
        sends = (ends, flow.forward_bytes, flow.forward_s), (ends[::-1], flow.backward_bytes, flow.backward_s or 0.0)
        for (sender, receiver), size_bytes, time_s in sends:
            if sender != receiver and size_bytes:
                before_bytes, before_s = totals[sender, receiver]
                totals[sender, receiver] = before_bytes + size_bytes, before_s + time_s
    return dict(totals)


def limit(plan: Plan) -> list[str]:
    """What limits the step, and where the rest of it goes."""
    devices, step_s = plan.estimate.devices, plan.estimate.step_s or 1.0
    busiest = max(range(len(devices)), key=lambda at: devices[at].busy_s)
    own, mean_s = devices[busiest], sum(device.busy_s for device in devices) / len(devices)
    links_s: dict[tuple[int, ...], float] = defaultdict(float)
    for ends, (_, time_s) in traffic(plan).items():
        links_s[tuple(sorted(ends))] += time_s * plan.microbatches
    ties_s = max(device.ties_s for device in devices)
    idle_s = max(step_s - own.busy_s - ties_s, 0.0)
    link = max(links_s, key=links_s.__getitem__, default=None)
    if link and links_s[link] > own.busy_s:
        share = links_s[link] / step_s
        cause = f"the link between devices {link[0]} and {link[1]}, which is busy for {share:.0%} of it"
    elif ties_s > max(own.busy_s, idle_s):
        cause = "summing gradients over data-parallel replicas and tied weights"
    elif idle_s > 0.25 * step_s:
        cause = "filling and draining the pipeline, and waiting within it. More microbatches would help"
    elif own.busy_s > 1.1 * mean_s:
        cause = f"device {busiest}, which has {own.busy_s / mean_s - 1:.0%} more work than the mean"
    else:
        cause = "the work itself, which is spread evenly"
    shares = {
        "its passes": own.busy_s - own.update_s,
        "the optimizer": own.update_s,
        "collectives": ties_s,
        "idle": idle_s,
    }
    listed = ", ".join(f"{name} {time_s / step_s:.0%}" for name, time_s in shares.items() if time_s >= 0.005 * step_s)
    return [f"The step is limited by {cause}.", f"On the busiest device, {busiest}: {listed}."]


def modules(stage: Stage, most: int) -> str:
    """A stage's modules, folded. If those are more than `most`, only the first and the last."""
    folded = fold(stage.modules)
    span = ", ".join(folded) if len(folded) <= most else f"{stage.modules[0]} ... {stage.modules[-1]}"
    return f"{span} (checkpointed)" if stage.recompute or stage.selective else span


def split_name(other: Alternative) -> str:
    names = {"parameters": "by parameters", "blocks": "whole layers", "mixed": "several stages a device"}
    return names.get(other.split, other.split)
