"""Orders the passes of one batch, for any stages on any devices.

A free device runs a forward pass if it may, else a backward pass, else a weight pass. Among its stages, microbatches
take turns in groups of one for each device, as in Megatron-LM. The oldest unfinished microbatch is never held back, so
the rule cannot get stuck.
"""

import heapq
from collections.abc import Sequence

from shardwright.core.schedule import Action, Compute, Edge, Pace, Phase, Transfer

_PHASES: tuple[Phase, ...] = ("forward", "backward", "weight")
_FORWARD, _BACKWARD, _WEIGHT = range(3)


class _Passes:
    """One stage's passes of one phase. They run in the order of their microbatches."""

    def __init__(self, stage: int, phase: int, time_s: float, priority: int) -> None:
        self.stage, self.phase, self.time_s, self.priority = stage, phase, time_s, priority
        self.ends_s: list[float] = []
        self.waits_for: list[
            tuple[list[float], float]
        ] = []  # other passes' ends, and the time that their values travel
        self.unblocks: list[_Passes] = []
        self.is_queued = False


class ListScheduler:
    """With `fixed_limits`, a stage runs all the forward passes that it may before each backward pass."""

    def __init__(
        self,
        placement: Sequence[int],
        edges: Sequence[Edge],
        microbatches: int,
        paces: Sequence[Pace],
        fixed_limits: Sequence[int] | None,
        backward: bool,
    ) -> None:
        self.placement, self.microbatches, self.paces, self.is_strict = placement, microbatches, paces, fixed_limits
        self.limits = fixed_limits or [pace.in_flight for pace in paces]
        self.free_s = dict.fromkeys(placement, 0.0)
        self.ready: list[tuple[float, int, int, int, int]] = []
        self.passes: list[list[_Passes]] = []
        longest_s = max(pace.forward_s for pace in paces)
        for stage, pace in enumerate(paces):
            # A much lighter stage goes first. That delays the others little, and it would queue at each of its hops.
            priorities = (-2, -1, 2) if pace.forward_s < longest_s / 2 else (0, 1, 2)
            times_s = pace.forward_s, pace.backward_s, pace.weight_s
            self.passes.append(own := [_Passes(stage, at, times_s[at], priorities[at]) for at in range(3)])
            for passes in own:
                passes.unblocks += own if backward else own[:1]
        for source, target, _ in edges:
            delay_s = paces[target].transfer_s if placement[source] != placement[target] else 0.0
            for before, after, phase in (source, target, _FORWARD), (target, source, _BACKWARD):
                self.passes[after][phase].waits_for.append((self.passes[before][phase].ends_s, delay_s))
                self.passes[before][phase].unblocks.append(self.passes[after][phase])

    def order(self) -> list[Compute]:
        """By finishing time. A value that is finished during one of the receiver's passes is then asked for before
        that pass, so it travels while the receiver computes."""
        for own in self.passes:
            self._queue(own[_FORWARD])
        finished: list[tuple[float, int, Compute]] = []
        ready, free_s = self.ready, self.free_s
        while ready:
            entry = heapq.heappop(ready)
            start_s, _, _, stage, phase = entry
            device, passes = self.placement[stage], self.passes[stage][phase]
            if start_s < free_s[device]:
                heapq.heappush(ready, (free_s[device], *entry[1:]))
                continue
            free_s[device] = end_s = start_s + passes.time_s
            finished.append((end_s, len(finished), Compute(_PHASES[phase], stage, len(passes.ends_s))))
            passes.ends_s.append(end_s)
            passes.is_queued = False
            for other in passes.unblocks:
                if not other.is_queued:
                    self._queue(other)
        return [compute for _, _, compute in sorted(finished)]

    def _queue(self, passes: _Passes) -> None:
        """Queues the next of these passes, if the limits allow it and its inputs have been scheduled."""
        stage, phase, microbatch = passes.stage, passes.phase, len(passes.ends_s)
        if not self._is_allowed(stage, phase):
            return
        start_s = self.free_s[self.placement[stage]]
        for ends_s, delay_s in passes.waits_for:
            if len(ends_s) <= microbatch:
                return
            start_s = max(start_s, ends_s[microbatch] + delay_s)
        passes.is_queued = True
        turn = microbatch // len(self.free_s) * len(self.passes) + (stage if phase == _FORWARD else -stage)
        heapq.heappush(self.ready, (start_s, passes.priority, turn, stage, phase))

    def _is_allowed(self, stage: int, phase: int) -> bool:
        forward, backward, weight = self.passes[stage]
        forwards, backwards, deferred = len(forward.ends_s), len(backward.ends_s), self.paces[stage].deferred
        if phase == _WEIGHT:
            return deferred > 0 and len(weight.ends_s) < backwards
        may_run_ahead = forwards < self.microbatches and forwards < backwards + self.limits[stage]
        if phase == _FORWARD:
            return may_run_ahead
        may_defer = not deferred or backwards - len(weight.ends_s) < deferred
        return backwards < forwards and may_defer and not (self.is_strict and may_run_ahead)


def with_transfers(computes: Sequence[Compute], edges: Sequence[Edge]) -> list[Action]:
    """Puts each transfer right after the pass that produces it."""
    targets: dict[tuple[str, int], list[int]] = {}
    for edge in sorted(edges):
        targets.setdefault(("forward", edge.source), []).append(edge.target)
        if edge.differentiable:
            targets.setdefault(("backward", edge.target), []).insert(0, edge.source)
    actions: list[Action] = []
    for compute in computes:
        phase, stage, microbatch = compute
        actions.append(compute)
        for target in targets.get((phase, stage), ()):
            actions.append(Transfer(phase, stage, target, microbatch))
    return actions
