"""Simulates candidate layouts and scores them, within a budget of work that keeps the search quick and repeatable."""

from dataclasses import dataclass
from math import inf

from shardwright.core.plan import Alternative, Estimate
from shardwright.core.schedule import ScheduleName
from shardwright.pipeline.balancer import Layout
from shardwright.pipeline.cuts import assign_contiguous
from shardwright.pipeline.memory_fitting import MemoryFitter, ScheduleChoice
from shardwright.pipeline.partition_costs import PartitionCosts
from shardwright.pipeline.performance_model import PerformanceModel
from shardwright.pipeline.simulator import ScheduleSettings, simulate
from shardwright.pipeline.stage_contents import Assignment, partition
from shardwright.search.pinned_options import Pins

SLACKS = (0.7, 1.0, 1.5, 2.0, 3.0, 5.0)
EXPENSIVE = 10_000  # the price above which only the likeliest schedules are tried
NEGLIGIBLE = 0.002  # a share of the step that is not worth more memory
NOTABLE_WAIT = 0.02  # a share of the step that could pay for recomputation
TRAFFIC_PENALTY = 0.015  # the most of the step that a mixed plan gives up to send less


@dataclass(frozen=True)
class Candidate:
    """A layout under one schedule, with the simulator's estimate."""

    costs: PartitionCosts
    layout: Layout  # without cuts if the user gave the stages
    choice: ScheduleChoice
    settings: ScheduleSettings
    estimate: Estimate

    @property
    def model(self) -> PerformanceModel:
        return self.costs.model

    @property
    def score(self) -> tuple[float, float]:
        """First how far it is from fitting, then its time."""
        peaks, cluster = self.estimate.peak_bytes, self.model.cluster
        fullest = max(peak / cluster.device(index).memory_bytes for index, peak in enumerate(peaks))
        return max(fullest, 1.0), self.estimate.step_s

    @property
    def score_with_traffic(self) -> tuple[float, float]:
        """Like `score`, but transfers count a little even where they overlap, since real links are shared."""
        fullness, step_s = self.score
        sending_s = self.model.microbatches * sum(self.costs.traffic_s.values()) / self.model.cluster.size
        return fullness, step_s + min(sending_s, TRAFFIC_PENALTY * step_s)

    @property
    def waits_for_blocks(self) -> bool:
        """Whether it fits, but could save time by keeping more of FSDP's blocks."""
        could_keep = any(kept < blocks.worth_keeping() for blocks, kept in self.settings.blocks(self.costs))
        waits_s = max(device.ties_s for device in self.estimate.devices)
        return self.estimate.fits and could_keep and waits_s > NOTABLE_WAIT * self.estimate.step_s

    def as_alternative(self, split: str | None = None) -> Alternative:
        model, placement = self.model, self.layout.placement
        split = split or ("contiguous" if len(placement) == model.cluster.size else "mixed")
        step_s, fits = self.estimate.step_s, self.estimate.fits
        return Alternative(split, len(placement), model.microbatch, self.settings.schedule, step_s, fits)


class Evaluator:
    def __init__(self, pins: Pins) -> None:
        self.pins = pins
        self.spent = 0  # ops and passes visited
        self.seen: dict[tuple[str, int, str], Alternative] = {}  # the best of each kind
        self._least_kept: dict[PerformanceModel, int] = {}  # what suited the first layout of each mostly suits the rest

    def price(self, model: PerformanceModel, stages: int) -> int:
        """About what one simulation adds to `spent`."""
        played = min(model.microbatches, 3 * max(32, 4 * model.cluster.size))
        return len(model.graph.ops) + 3 * stages * (played + 10)

    def costs_of(self, model: PerformanceModel, layout: Layout, assignment: Assignment | None = None) -> PartitionCosts:
        self.spent += len(model.graph.ops)
        assignment = assignment or assign_contiguous(model.graph, layout.cuts)
        return PartitionCosts(model, partition(model.graph, assignment, layout.placement))

    def with_one_schedule(
        self, model: PerformanceModel, layout: Layout, choice: ScheduleChoice | None = None
    ) -> Candidate:
        """Under the given schedule, or the one with the most microbatches in flight that memory allows."""
        costs = self.costs_of(model, layout)
        if not choice or choice._replace(least_kept=0) not in self._choices(costs):
            choice = self._likely(costs)._replace(least_kept=self._least_kept.get(model, 0))
        found = self._fit(costs, layout, choice, set(), inf)[:1]
        if model not in self._least_kept and found[0].waits_for_blocks:
            found += self._fit(costs, layout, choice._replace(least_kept=2), set(), inf)
        best = min(found, key=lambda candidate: candidate.score)
        self._least_kept.setdefault(model, best.choice.least_kept)
        return best

    def with_best_schedule(
        self, costs: PartitionCosts, layout: Layout, to_beat_s: float = inf, briefly: bool = False
    ) -> Candidate:
        """Under each schedule and slack. Of those that are about as fast, the one that takes the least memory."""
        seen: set[ScheduleSettings] = set()
        candidates: list[Candidate] = []
        expensive = self.price(costs.model, len(costs.placement)) > EXPENSIVE
        choices = self._likeliest(costs, stretch=not briefly) if expensive or briefly else self._choices(costs)
        usually_kept = self._least_kept.get(costs.model, 0)
        for choice in (each._replace(least_kept=usually_kept) for each in choices):
            to_beat_s = min([to_beat_s, *(c.estimate.step_s for c in candidates if c.estimate.fits)])
            candidates += self._fit(costs, layout, choice, seen, to_beat_s * (1 + NEGLIGIBLE) if candidates else inf)
        best = min(candidates, key=lambda candidate: candidate.score)
        # Recomputing may cost less than gathering.
        for least_kept in sorted({0, 1, 2} - {usually_kept}) if usually_kept or best.waits_for_blocks else ():
            to_beat_s = best.estimate.step_s if best.estimate.fits else inf
            candidates += self._fit(costs, layout, best.choice._replace(least_kept=least_kept), seen, to_beat_s)
        fullness, step_s = min(candidate.score for candidate in candidates)
        close = [c for c in candidates if c.score <= (fullness, step_s * (1 + NEGLIGIBLE))]
        return min(close, key=lambda candidate: (sum(candidate.estimate.peak_bytes), candidate.score))

    def _likely(self, costs: PartitionCosts) -> ScheduleChoice:
        choices = self._choices(costs)
        usual = [choice for choice in choices if choice.schedule == choices[0].schedule and choice.slack <= 3]
        roomy = (
            choice for choice in reversed(usual) if MemoryFitter(costs, choice, self.pins.checkpointing).has_room()
        )
        return next(roomy, usual[min(2, len(usual) - 1)])

    def _likeliest(self, costs: PartitionCosts, stretch: bool) -> list[ScheduleChoice]:
        """Where memory is short, plain 1F1B often wins. With `stretch`, the next slack is tried too."""
        choices, found = self._choices(costs), [likely := self._likely(costs)]
        if not MemoryFitter(costs, likely, self.pins.checkpointing).has_room():
            found += [each for each in choices if each == ("1f1b", SLACKS[0]) and each != likely]
        larger = [each for each in choices if each.schedule == likely.schedule and likely.slack < each.slack <= 3]
        return found + larger[:1] if stretch else found

    def _choices(self, costs: PartitionCosts) -> list[ScheduleChoice]:
        """The schedule that is usually fastest comes first."""
        several = len(costs.placement) > costs.model.cluster.size
        plain: ScheduleName = "interleaved" if several else "1f1b"
        names: list[ScheduleName] = [self.pins.schedule] if self.pins.schedule else ["zero-bubble", plain, "gpipe"]
        names = [plain] if len(costs.placement) == 1 and not self.pins.schedule else names  # nothing to fill
        slacks = {name: SLACKS[:1] if costs.schedule(name).fixed_in_flight() else SLACKS for name in names}
        return [ScheduleChoice(name, slack) for name in names for slack in slacks[name]]

    def _fit(
        self,
        costs: PartitionCosts,
        layout: Layout,
        choice: ScheduleChoice,
        seen: set[ScheduleSettings],
        to_beat_s: float,
    ) -> list[Candidate]:
        """The best first. Where memory is short, the simulated peaks correct what the fitter expected."""
        fitter = MemoryFitter(costs, choice, self.pins.checkpointing)
        unforeseen_bytes, found = [0] * len(costs.stages_on), []
        for _ in range(3):
            settings, needs = fitter.fit(unforeseen_bytes)
            if settings in seen or costs.model.microbatches * costs.busiest_device_s(settings.paces) > to_beat_s:
                break
            seen.add(settings)
            self.spent += self.price(costs.model, len(costs.placement)) - len(costs.model.graph.ops)
            estimate = simulate(costs, settings)
            found.append(Candidate(costs, layout, choice, settings, estimate))
            self._note(found[-1])
            if estimate.fits and list(settings.checkpointing) == fitter.least:
                break
            unforeseen_bytes = [peak - need for peak, need in zip(estimate.peak_bytes, needs, strict=True)]
        return sorted(found, key=lambda candidate: candidate.score)

    def _note(self, candidate: Candidate) -> None:
        new = candidate.as_alternative("given" if self.pins.stages else None)
        old = self.seen.setdefault((new.split, new.microbatch, new.schedule), new)
        self.seen[new.split, new.microbatch, new.schedule] = min(
            old, new, key=lambda each: (not each.fits, each.step_s)
        )
