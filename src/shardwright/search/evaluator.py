"""Puts layouts before the simulator, within a budget of work that keeps the search quick and repeatable."""

from dataclasses import dataclass
from math import inf

from shardwright.core.plan import Alternative, Estimate
from shardwright.core.schedule import ScheduleName, is_asynchronous
from shardwright.pipeline.balancer import Layout
from shardwright.pipeline.cuts import assign_contiguous
from shardwright.pipeline.memory_fitting import Pacer, Tempo
from shardwright.pipeline.partition import Assignment, partition
from shardwright.pipeline.partition_costs import PartitionCosts
from shardwright.pipeline.performance_model import PerformanceModel
from shardwright.pipeline.schedules import textbook_limits
from shardwright.pipeline.simulator import Pacing, simulate
from shardwright.search.pinned_options import Pins

SLACKS = (0.7, 1.0, 1.5, 2.0, 3.0, 5.0)
DEAR = 10_000  # the price above which only the likeliest tempos are tried
NEGLIGIBLE = 0.002  # a share of the step that is not worth more memory
TRAFFIC_TOLL = 0.015  # the most of the step that a mixed plan gives up to send less


@dataclass(frozen=True)
class Candidate:
    staging: PartitionCosts
    layout: Layout  # without cuts if the user gave the stages
    tempo: Tempo
    pacing: Pacing
    estimate: Estimate

    @property
    def problem(self) -> PerformanceModel:
        return self.staging.problem

    @property
    def badness(self) -> tuple[float, float]:
        """First how far it is from fitting, then its time."""
        peaks, cluster = self.estimate.peak_bytes, self.problem.cluster
        fullest = max(peak / cluster.device(index).memory_bytes for index, peak in enumerate(peaks))
        return max(fullest, 1.0), self.estimate.step_s

    @property
    def tolled(self) -> tuple[float, float]:
        """Like `badness`, but transfers count a little even where they overlap, since real links are shared."""
        fullness, step_s = self.badness
        sending_s = self.problem.microbatches * sum(self.staging.traffic_s.values()) / self.problem.cluster.size
        return fullness, step_s + min(sending_s, TRAFFIC_TOLL * step_s)

    def as_alternative(self, split: str | None = None) -> Alternative:
        problem, placement = self.problem, self.layout.placement
        split = split or ("contiguous" if len(placement) == problem.cluster.size else "mixed")
        step_s, fits = self.estimate.step_s, self.estimate.fits
        return Alternative(split, len(placement), problem.microbatch, self.pacing.schedule, step_s, fits)


class Evaluator:
    def __init__(self, pins: Pins) -> None:
        self.pins = pins
        self.spent = 0  # ops and passes visited
        self.seen: dict[tuple[str, int, str], Alternative] = {}  # the best of each kind

    def price(self, problem: PerformanceModel, stages: int) -> int:
        """About what one simulation adds to `spent`."""
        played = min(problem.microbatches, 3 * max(32, 4 * problem.cluster.size))
        return len(problem.graph.ops) + 3 * stages * (played + 10)

    def stage(self, problem: PerformanceModel, layout: Layout, assignment: Assignment | None = None) -> PartitionCosts:
        self.spent += len(problem.graph.ops)
        assignment = assignment or assign_contiguous(problem.graph, layout.cuts)
        return PartitionCosts(problem, partition(problem.graph, assignment, layout.placement))

    def quickly(self, problem: PerformanceModel, layout: Layout, tempo: Tempo | None = None) -> Candidate:
        """At one tempo: the given one, or the most eager that memory allows."""
        staging = self.stage(problem, layout)
        tempo = tempo if tempo in self._tempos(staging) else None
        return self._fit(staging, layout, tempo or self._likely(staging), set(), inf)[0]

    def thoroughly(
        self, staging: PartitionCosts, layout: Layout, to_beat_s: float = inf, briefly: bool = False
    ) -> Candidate:
        """At every tempo. Of those that are about as fast, the one that takes the least memory."""
        seen: set[Pacing] = set()
        candidates: list[Candidate] = []
        dear = self.price(staging.problem, len(staging.placement)) > DEAR
        tempos = self._likeliest(staging) if dear or briefly else self._tempos(staging)
        if dear and not briefly:  # the next tempo may fit as well, though with little to spare
            eager = (other for other in self._tempos(staging) if other.schedule == tempos[0].schedule)
            tempos += [other for other in eager if tempos[0].slack < other.slack <= 3][:1]
        for tempo in tempos:
            to_beat_s = min([to_beat_s, *(c.estimate.step_s for c in candidates if c.estimate.fits)])
            candidates += self._fit(staging, layout, tempo, seen, to_beat_s * (1 + NEGLIGIBLE) if candidates else inf)
        fullness, step_s = min(candidate.badness for candidate in candidates)
        close = [c for c in candidates if c.badness <= (fullness, step_s * (1 + NEGLIGIBLE))]
        return min(close, key=lambda candidate: (sum(candidate.estimate.peak_bytes), candidate.badness))

    def _likely(self, staging: PartitionCosts) -> Tempo:
        tempos = self._tempos(staging)
        usual = [tempo for tempo in tempos if tempo.schedule == tempos[0].schedule and tempo.slack <= 3]
        roomy = (tempo for tempo in reversed(usual) if Pacer(staging, tempo, self.pins.runs).has_room())
        return next(roomy, usual[min(2, len(usual) - 1)])

    def _likeliest(self, staging: PartitionCosts) -> list[Tempo]:
        """Where memory is short, plain 1F1B often wins: it holds the fewest microbatches."""
        likely = self._likely(staging)
        plain = [tempo for tempo in self._tempos(staging) if tempo.schedule == "1f1b" and tempo.slack == SLACKS[0]]
        return [likely] if Pacer(staging, likely, self.pins.runs).has_room() else list(dict.fromkeys([likely, *plain]))

    def _tempos(self, staging: PartitionCosts) -> list[Tempo]:
        """The schedule that is usually fastest comes first."""
        several = len(staging.placement) > staging.problem.cluster.size
        plain: ScheduleName = "interleaved" if several else "1f1b"
        names: list[ScheduleName] = [self.pins.schedule] if self.pins.schedule else ["zero-bubble", plain, "gpipe"]
        names = [plain] if len(staging.placement) == 1 and not self.pins.schedule else names  # nothing to fill
        fixed = {name for name in names if is_asynchronous(name) or textbook_limits(name, staging.placement, (), 1)}
        return [Tempo(name, slack) for name in names for slack in SLACKS[: 1 if name in fixed else None]]

    def _fit(
        self, staging: PartitionCosts, layout: Layout, tempo: Tempo, seen: set[Pacing], to_beat_s: float
    ) -> list[Candidate]:
        """The best first. Where memory is short, the simulated peaks correct what the pacer expected."""
        pacer = Pacer(staging, tempo, self.pins.runs)
        unforeseen_bytes, found = [0] * len(staging.stages_on), []
        for _ in range(3):
            pacing, needs = pacer.fit(unforeseen_bytes)
            if pacing in seen or _busiest_s(staging, pacing) > to_beat_s:
                break
            seen.add(pacing)
            self.spent += self.price(staging.problem, len(staging.placement)) - len(staging.problem.graph.ops)
            estimate = simulate(staging, pacing)
            found.append(Candidate(staging, layout, tempo, pacing, estimate))
            self._note(found[-1])
            if estimate.fits and list(pacing.runs) == pacer.least:
                break
            unforeseen_bytes = [peak - need for peak, need in zip(estimate.peak_bytes, needs, strict=True)]
        return sorted(found, key=lambda candidate: candidate.badness)

    def _note(self, candidate: Candidate) -> None:
        new = candidate.as_alternative("given" if self.pins.stages else None)
        old = self.seen.setdefault((new.split, new.microbatch, new.schedule), new)
        self.seen[new.split, new.microbatch, new.schedule] = min(
            old, new, key=lambda each: (not each.fits, each.step_s)
        )


def _busiest_s(staging: PartitionCosts, pacing: Pacing) -> float:
    times_s = [pace.passes_s for pace in pacing.paces]
    return staging.problem.microbatches * max(sum(times_s[stage] for stage in stages) for stages in staging.stages_on)
