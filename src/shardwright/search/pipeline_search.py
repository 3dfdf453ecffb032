"""Searches microbatch size, cuts, placement, schedule and recomputation together."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from shardwright.core.errors import InputError
from shardwright.core.graph import Graph
from shardwright.pipeline.balancer import Assumptions, Balancer, Layout, looped, v_shaped
from shardwright.pipeline.module_assignment import assign
from shardwright.pipeline.performance_model import PerformanceModel
from shardwright.pipeline.stage_cost_tables import narrow_cuts
from shardwright.search.evaluator import EXPENSIVE, Candidate, Evaluator
from shardwright.search.local_search import MOST_LOOPS, LocalSearch, canonical
from shardwright.search.pinned_options import Pins
from shardwright.search.whole_block_split import BASELINES, best_of_whole_blocks, evaluate_baseline

FEWEST_UNITS, MOST_UNITS = 240, 1536  # the tables grow as the square of this
MEMORY_ROUNDS = 4
BUDGET = 110_000  # ops and passes that each of the search's parts may visit. That takes about a second.


class Start(NamedTuple):
    rough_s: float
    layout: Layout
    balancer: Balancer


def best_pipeline(models: Sequence[PerformanceModel], evaluator: Evaluator, budget: int = BUDGET) -> Candidate:
    """There is a performance model for each microbatch size, the smallest first."""
    pins = evaluator.pins
    if pins.stages is not None:
        return min((_given(evaluator, model) for model in models), key=lambda candidate: candidate.score)
    devices, loops = models[0].cluster.size, pins.loops
    if pins.split in BASELINES:
        found = [
            c for model in models if (c := evaluate_baseline(evaluator, model, pins.split, looped(devices, loops)))
        ]
    elif pins.split == "blocks":
        found = [c for model in models if (c := best_of_whole_blocks(evaluator, model, budget // len(models)))]
    else:
        found = _searched(evaluator, models, loops, budget) if devices * loops <= len(models[0].cuts) + 1 else []
    if not found:
        raise _too_few_layers(models[0].graph, devices * loops)
    return min(found, key=lambda candidate: candidate.score)


def _too_few_layers(graph: Graph, stages: int) -> InputError:
    largest = max(graph.ops, key=lambda op: len(op.parameters))
    if largest.opaque is None:
        return InputError(f"This model has too few layers to make {stages} stages. Use fewer devices.")
    return InputError(
        f"This model cannot be cut into {stages} stages, since an opaque call is never cut: "
        f"{largest.opaque.rstrip('.')}. Use fewer stages, and more replicas."
    )


def quick_pipeline(model: PerformanceModel, evaluator: Evaluator) -> Candidate:
    """One balanced contiguous split, to compare meshes by."""
    pins, devices, loops = evaluator.pins, model.cluster.size, evaluator.pins.loops
    if pins.split in (None, "mixed", "contiguous") and pins.stages is None:
        balancer = _balancer(model, loops, 4 * loops)
        assumed = Assumptions(pins.recompute, pins.schedule_type, 0, 0.95)
        for _, layout in sorted(balancer.patterned(looped(devices, loops), assumed)):
            return evaluator.with_best_schedule(evaluator.costs_of(model, layout), layout, briefly=True)
    return best_pipeline([model], evaluator, budget=0)


def _balancer(model: PerformanceModel, loops: int, cuts_per_device: int) -> Balancer:
    """Over so many cuts, as far as the tables' size allows, and over two for each stage in any case."""
    devices = model.cluster.size
    units = max(FEWEST_UNITS, min(cuts_per_device * devices, MOST_UNITS), 2 * loops * devices)
    return Balancer(model, narrow_cuts(model.graph, model.cuts, units))


def _given(evaluator: Evaluator, model: PerformanceModel) -> Candidate:
    pieces = evaluator.pins.stages or ()
    assignment = assign(model.graph, [piece.modules for piece in pieces])
    idle = set(range(len(pieces))).difference(assignment)
    if idle:
        raise InputError(f"Stage {min(idle)} has nothing to run: no module that it lists contributes to the loss.")
    layout = Layout((), tuple(piece.device for piece in pieces))
    return evaluator.with_best_schedule(evaluator.costs_of(model, layout, assignment), layout)


def _searched(evaluator: Evaluator, models: Sequence[PerformanceModel], loops: int, budget: int) -> list[Candidate]:
    """The best contiguous split, and a mixed one if it wins despite its traffic. If none fits, the leanest."""
    pins, devices = evaluator.pins, models[0].cluster.size
    balancers = [_balancer(model, loops, 4 * max(loops, 2)) for model in models]
    plain = _screen(evaluator, balancers, loops, False, budget // 3)
    # Each further hop makes an asynchronous pipeline's weights older, so it is mixed only on request.
    may_mix = pins.split == "mixed" or (pins.split is None and pins.schedule_type.drains)
    mixed = _screen(evaluator, balancers, loops, True, budget) if may_mix and devices > 1 else []
    if not plain:
        return []
    leader = min((candidate for candidate, _ in plain + mixed), key=lambda candidate: candidate.score_with_traffic)
    fullness, step_s = leader.score
    found = []
    if not mixed or plain[0][0].score <= (1.25 * fullness, 1.1 * step_s) or not leader.estimate.fits:
        found += _finish(evaluator, plain, False, budget // 2)
        affordable = evaluator.price(found[0].model, devices * loops) <= EXPENSIVE
        baselines = (
            evaluate_baseline(evaluator, found[0].model, split, looped(devices, loops))
            for split in BASELINES
            if affordable
        )
        found += filter(None, baselines)
    if mixed:
        both = sorted(plain + mixed, key=lambda entry: entry[0].score_with_traffic)
        best = min(_finish(evaluator, both, True, budget), key=lambda candidate: candidate.score_with_traffic)
        if all(best.score_with_traffic < other.score_with_traffic for other in found):
            found.append(best)
    if not any(each.estimate.fits for each in found) and (
        lean := _minimum_memory_split(evaluator, balancers[0], looped(devices, loops))
    ):
        found += _finish(evaluator, [(lean, balancers[0])], False, budget // 2) if lean.estimate.fits else [lean]
    return found


def _screen(
    evaluator: Evaluator, balancers: Sequence[Balancer], loops: int, mixed: bool, budget: int
) -> list[tuple[Candidate, Balancer]]:
    """Simulates the starting points, the most promising first. Returns them with the best first."""
    found: list[tuple[Candidate, Balancer]] = []
    tried: set[tuple[Layout, Balancer]] = set()
    for usable_share in 1.0, 0.85, 0.7:
        until = evaluator.spent + budget
        starts = (
            start for balancer in balancers for start in _starts(evaluator.pins, balancer, loops, mixed, usable_share)
        )
        for rough_s, layout, balancer in sorted(starts, key=lambda start: start.rough_s):
            if found and (evaluator.spent >= until or found[0][0].score < (1.0, 0.8 * rough_s)):
                break
            if (layout, balancer) not in tried:
                tried.add((layout, balancer))
                found.append((evaluator.with_one_schedule(balancer.model, layout), balancer))
                found.sort(key=lambda entry: entry[0].score_with_traffic if mixed else entry[0].score)
        if not found or not 1.0 < found[0][0].score[0] < 1.4:
            break
    return found


def _starts(pins: Pins, balancer: Balancer, loops: int, mixed: bool, usable_share: float) -> Iterator[Start]:
    model, devices = balancer.model, balancer.model.cluster.size
    # Later devices idle while the pipeline fills and, unless weight passes fill that time, while it drains.
    lags = (1, 2) if mixed else (0, 1)
    assumptions = [Assumptions(pins.recompute, pins.schedule_type, lag, usable_share) for lag in lags]
    counts = range(2, MOST_LOOPS + 1) if mixed and not pins.stages_per_device else [loops]
    placements = [shape(devices, count) for count in counts for shape in ((looped, v_shaped) if mixed else (looped,))]
    layouts = [
        layout for each in assumptions for placement in placements for layout in balancer.patterned(placement, each)
    ]
    if mixed and not pins.stages_per_device:
        layouts += [layout for count in counts for layout in balancer.packed(count * devices, assumptions[0])]
    for rough_s, layout in layouts:
        layout = canonical(model, layout, merge=mixed and not pins.stages_per_device)
        if pins.schedule != "interleaved" or len(layout.placement) > devices:
            yield Start(rough_s, layout, balancer)


def _finish(
    evaluator: Evaluator, screened: Sequence[tuple[Candidate, Balancer]], mixed: bool, budget: int
) -> list[Candidate]:
    """Refines the best few, for as long as the budget lasts."""
    until = evaluator.spent + budget
    searches: dict[Balancer, LocalSearch] = {}
    refined = []
    for start, balancer in screened[:4]:
        if balancer not in searches:
            searches[balancer] = LocalSearch(evaluator, balancer.model, balancer.units.cuts, mixed, until)
        refined.append(searches[balancer].refine(start))
    best = min(refined, key=lambda candidate: candidate.score_with_traffic if mixed else candidate.score)
    rescheduled = evaluator.with_best_schedule(best.costs, best.layout)
    search = next(search for search in searches.values() if search.model is best.model)
    if rescheduled.choice.schedule == best.choice.schedule and rescheduled.score >= best.score:
        return [rescheduled]
    search.tried.clear()  # under another schedule, other cuts may be better
    best = search.refine(rescheduled)
    return (
        [rescheduled] if best is rescheduled else [rescheduled, evaluator.with_best_schedule(best.costs, best.layout)]
    )


def _minimum_memory_split(evaluator: Evaluator, balancer: Balancer, placement: Sequence[int]) -> Candidate | None:
    """The tables leave out temporaries, which differ by device. So each round's simulated peaks correct the next."""
    pins, model = evaluator.pins, balancer.model
    assumed, aside = Assumptions(pins.recompute, pins.schedule_type), Evaluator(pins)
    # A device with room spends it on speed. Without any, its peak is the least that it needs.
    devices = tuple(replace(kind, memory_bytes=1) for kind in model.cluster.devices)
    starved = replace(model, cluster=replace(model.cluster, devices=devices))
    unforeseen_bytes = [0.0] * len(balancer.capacities)
    fullness: dict[Layout, float] = {}
    for _ in range(MEMORY_ROUNDS):
        layout = balancer.leanest(placement, assumed, unforeseen_bytes)
        if layout is None or layout in fullness:
            break
        peaks = aside.with_best_schedule(aside.costs_of(starved, layout), layout, briefly=True).estimate.peak_bytes
        fullness[layout] = max(peak / capacity for peak, capacity in zip(peaks, balancer.capacities, strict=True))
        unforeseen_bytes = [peak - own for peak, own in zip(peaks, balancer.least_bytes(layout, assumed), strict=True)]
    best = min(fullness, key=fullness.__getitem__, default=None)
    return best and evaluator.with_best_schedule(evaluator.costs_of(model, best), best)
