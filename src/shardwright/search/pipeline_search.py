"""Searches microbatch size, cuts, placement, schedule and recomputation together."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from shardwright.core.errors import InputError
from shardwright.core.schedule import is_asynchronous
from shardwright.pipeline.balancer import Balancer, Layout, Outlook, looped, v_shaped
from shardwright.pipeline.baselines import even_cuts, parameter_cuts
from shardwright.pipeline.cost_tables import narrow_cuts
from shardwright.pipeline.module_assignment import assign
from shardwright.pipeline.performance_model import PerformanceModel
from shardwright.search.evaluator import DEAR, Candidate, Evaluator
from shardwright.search.local_search import MOST_LAPS, Refiner, tidy
from shardwright.search.minimum_memory_split import squeeze
from shardwright.search.pinned_options import Pins
from shardwright.search.whole_block_split import best_of_whole_blocks

BASELINES = {"even": even_cuts, "parameters": parameter_cuts}
FEWEST_UNITS, MOST_UNITS = 240, 1536  # the tables grow as the square of this
BUDGET = 110_000  # ops and passes that each of the search's parts may visit. That takes about a second.


class Start(NamedTuple):
    rough_s: float
    layout: Layout
    balancer: Balancer


def best_pipeline(problems: Sequence[PerformanceModel], evaluator: Evaluator, budget: int = BUDGET) -> Candidate:
    """There is a problem for each microbatch size, the smallest first."""
    pins = evaluator.pins
    if pins.stages is not None:
        return min((_given(evaluator, problem) for problem in problems), key=lambda candidate: candidate.badness)
    devices, laps = problems[0].cluster.size, pins.laps
    if pins.split in BASELINES:
        found = [c for problem in problems if (c := by_hand(evaluator, problem, pins.split, looped(devices, laps)))]
    elif pins.split == "blocks":
        found = [c for problem in problems if (c := best_of_whole_blocks(evaluator, problem, budget // len(problems)))]
    else:
        found = _searched(evaluator, problems, laps, budget) if devices * laps <= len(problems[0].cuts) + 1 else []
    if not found:
        raise InputError(f"This model has too few layers to make {devices * laps} stages. Use fewer devices.")
    return min(found, key=lambda candidate: candidate.badness)


def quick_pipeline(problem: PerformanceModel, evaluator: Evaluator) -> Candidate:
    """One balanced contiguous split, to compare grids by."""
    pins, devices, laps = evaluator.pins, problem.cluster.size, evaluator.pins.laps
    if pins.split in (None, "mixed", "contiguous") and pins.stages is None:
        balancer = _balancer(problem, laps, 4 * laps)
        outlook = Outlook(pins.recompute, pins.schedule == "gpipe", 0, 0.95)
        for _, layout in sorted(balancer.patterned(looped(devices, laps), outlook)):
            return evaluator.thoroughly(evaluator.stage(problem, layout), layout, briefly=True)
    return best_pipeline([problem], evaluator, budget=0)


def by_hand(evaluator: Evaluator, problem: PerformanceModel, split: str, placement: Sequence[int]) -> Candidate | None:
    cuts = BASELINES[split](problem.graph, len(placement))
    if cuts is None:
        return None
    layout = Layout(tuple(cuts), tuple(placement))
    return evaluator.thoroughly(evaluator.stage(problem, layout), layout)


def _balancer(problem: PerformanceModel, laps: int, cuts_per_device: int) -> Balancer:
    """Over so many cuts, as far as the tables' size allows, and over two for each stage in any case."""
    devices = problem.cluster.size
    units = max(FEWEST_UNITS, min(cuts_per_device * devices, MOST_UNITS), 2 * laps * devices)
    return Balancer(problem, narrow_cuts(problem.graph, problem.cuts, units))


def _given(evaluator: Evaluator, problem: PerformanceModel) -> Candidate:
    pieces = evaluator.pins.stages or ()
    assignment = assign(problem.graph, [piece.modules for piece in pieces])
    idle = set(range(len(pieces))).difference(assignment)
    if idle:
        raise InputError(f"Stage {min(idle)} has nothing to run: no module that it lists contributes to the loss.")
    layout = Layout((), tuple(piece.device for piece in pieces))
    return evaluator.thoroughly(evaluator.stage(problem, layout, assignment), layout)


def _searched(evaluator: Evaluator, problems: Sequence[PerformanceModel], laps: int, budget: int) -> list[Candidate]:
    """The best contiguous split, and a mixed one if that is better even with its toll. Failing those, the leanest."""
    pins, devices = evaluator.pins, problems[0].cluster.size
    balancers = [_balancer(problem, laps, 4 * max(laps, 2)) for problem in problems]
    plain = _screen(evaluator, balancers, laps, False, budget // 3)
    # Each further hop makes an asynchronous pipeline's weights older, so it is mixed only on request.
    may_mix = pins.split == "mixed" or (pins.split is None and not is_asynchronous(pins.schedule))
    mixed = _screen(evaluator, balancers, laps, True, budget) if may_mix and devices > 1 else []
    if not plain:
        return []
    leader = min((candidate for candidate, _ in plain + mixed), key=lambda candidate: candidate.tolled)
    fullness, step_s = leader.badness
    found = []
    if not mixed or plain[0][0].badness <= (1.25 * fullness, 1.1 * step_s) or not leader.estimate.fits:
        found += _finish(evaluator, plain, False, budget // 2)
        affordable = evaluator.price(found[0].problem, devices * laps) <= DEAR
        by_others = (
            by_hand(evaluator, found[0].problem, split, looped(devices, laps)) for split in BASELINES if affordable
        )
        found += filter(None, by_others)
    if mixed:
        both = sorted(plain + mixed, key=lambda entry: entry[0].tolled)
        best = min(_finish(evaluator, both, True, budget), key=lambda candidate: candidate.tolled)
        found += [best] * all(best.tolled < other.tolled for other in found)
    if not any(each.estimate.fits for each in found) and (
        lean := squeeze(evaluator, balancers[0], looped(devices, laps))
    ):
        found += _finish(evaluator, [(lean, balancers[0])], False, budget // 2) if lean.estimate.fits else [lean]
    return found


def _screen(
    evaluator: Evaluator, balancers: Sequence[Balancer], laps: int, mixed: bool, budget: int
) -> list[tuple[Candidate, Balancer]]:
    """Simulates the starting points, the most promising first. Returns them with the best first."""
    found: list[tuple[Candidate, Balancer]] = []
    tried: set[tuple[Layout, Balancer]] = set()
    for usable_share in 1.0, 0.85, 0.7:
        until = evaluator.spent + budget
        starts = (
            start for balancer in balancers for start in _starts(evaluator.pins, balancer, laps, mixed, usable_share)
        )
        for rough_s, layout, balancer in sorted(starts, key=lambda start: start.rough_s):
            if found and (evaluator.spent >= until or found[0][0].badness < (1.0, 0.8 * rough_s)):
                break
            if (layout, balancer) not in tried:
                tried.add((layout, balancer))
                found.append((evaluator.quickly(balancer.problem, layout), balancer))
                found.sort(key=lambda entry: entry[0].tolled if mixed else entry[0].badness)
        if not found or not 1.0 < found[0][0].badness[0] < 1.4:
            break
    return found


def _starts(pins: Pins, balancer: Balancer, laps: int, mixed: bool, usable_share: float) -> Iterator[Start]:
    problem, devices = balancer.problem, balancer.problem.cluster.size
    # Later devices idle while the pipeline fills and, unless weight passes fill that time, while it drains.
    lags = (1, 2) if mixed else (0, 1)
    outlooks = [Outlook(pins.recompute, pins.schedule == "gpipe", lag, usable_share) for lag in lags]
    counts = range(2, MOST_LAPS + 1) if mixed and not pins.stages_per_device else [laps]
    placements = [shape(devices, count) for count in counts for shape in (looped, v_shaped)[: 1 + mixed]]
    layouts = [
        layout for each in outlooks for placement in placements for layout in balancer.patterned(placement, each)
    ]
    if mixed and not pins.stages_per_device:
        layouts += [layout for count in counts for layout in balancer.packed(count * devices, outlooks[0])]
    for rough_s, layout in layouts:
        layout = tidy(problem, layout, merge=mixed and not pins.stages_per_device)
        if pins.schedule != "interleaved" or len(layout.placement) > devices:
            yield Start(rough_s, layout, balancer)


def _finish(
    evaluator: Evaluator, screened: Sequence[tuple[Candidate, Balancer]], mixed: bool, budget: int
) -> list[Candidate]:
    """Refines the best few, for as long as the budget lasts."""
    until = evaluator.spent + budget
    refiners: dict[Balancer, Refiner] = {}
    refined = []
    for start, balancer in screened[:4]:
        if balancer not in refiners:
            refiners[balancer] = Refiner(evaluator, balancer.problem, balancer.units.cuts, mixed, until)
        refined.append(refiners[balancer].refine(start))
    best = min(refined, key=lambda candidate: candidate.tolled if mixed else candidate.badness)
    paced = evaluator.thoroughly(best.staging, best.layout)
    refiner = next(refiner for refiner in refiners.values() if refiner.problem is best.problem)
    if paced.tempo.schedule == best.tempo.schedule and paced.badness >= best.badness:
        return [paced]
    refiner.tried.clear()  # at another tempo, other cuts may be better
    best = refiner.refine(paced)
    return [paced] if best is paced else [paced, evaluator.thoroughly(best.staging, best.layout)]
