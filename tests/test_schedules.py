"""Schedules against the textbook's orders and bubbles, and against the deadlock check."""

import random
from itertools import accumulate, combinations
from typing import get_args

import pytest
from toys import cluster, estimate_of, graph_of, layer

from shardwright import InputError
from shardwright.core.schedule import Compute, Edge, Pace, ScheduleName, Transfer
from shardwright.core.workload import Workload
from shardwright.pipeline.balancer import looped, v_shaped
from shardwright.pipeline.deadlock import check_schedule
from shardwright.pipeline.performance_model import PerformanceModel
from shardwright.pipeline.schedules import build_schedule


def uniform_step_s(devices, placement, microbatches, schedule):
    """Each of a stage's three passes takes a second."""
    graph = graph_of([layer(index, result_bytes=0) for index in range(len(placement))])
    problem = PerformanceModel(graph, cluster(devices), Workload(microbatches), 1)
    return estimate_of(problem, range(1, len(placement)), placement, schedule=schedule).step_s


@pytest.mark.parametrize(("devices", "laps", "microbatches"), [(2, 2, 8), (4, 2, 8), (4, 3, 16), (8, 2, 32)])
def test_interleaving_divides_the_bubble_by_the_laps(devices, laps, microbatches):
    step_s = uniform_step_s(devices, looped(devices, laps), microbatches, "interleaved")
    assert step_s == pytest.approx(3 * laps * microbatches + 3 * (devices - 1))


@pytest.mark.parametrize(("shape", "laps"), [(looped, 1), (looped, 2), (v_shaped, 2)])
@pytest.mark.parametrize(("devices", "microbatches"), [(2, 8), (4, 16)])
def test_with_weight_passes_a_device_idles_only_before_its_first_microbatch(shape, laps, devices, microbatches):
    step_s = uniform_step_s(devices, shape(devices, laps), microbatches, "zero-bubble")
    assert step_s == pytest.approx(3 * laps * microbatches + devices - 1, abs=1.001 * (shape is v_shaped))


def test_1f1b_is_the_textbook_order():
    schedule = build_schedule("1f1b", range(3), [Edge(0, 1), Edge(1, 2)], 4, [Pace(1, 2)] * 3)
    orders = [
        " ".join(f"{a.phase[0]}{a.microbatch}" for a in schedule.on(d) if isinstance(a, Compute)) for d in range(3)
    ]
    assert orders == ["f0 f1 f2 b0 f3 b1 b2 b3", "f0 f1 b0 f2 b1 f3 b2 b3", "f0 b0 f1 b1 f2 b2 f3 b3"]


@pytest.mark.parametrize("seed", range(200))
def test_every_schedule_passes_the_check(seed):
    draw = random.Random(seed)
    stages, microbatches, backward = draw.randint(1, 8), draw.randint(1, 6), draw.random() < 0.8
    placement = [draw.randrange(4) for _ in range(stages)]
    edges = [Edge(a, b, draw.random() < 0.8) for a, b in combinations(range(stages), 2) if draw.random() < 0.4]
    paces = [Pace(*(draw.randint(0, 3) for _ in range(4)), draw.randint(1, 3), draw.randint(0, 2)) for _ in placement]
    name = draw.choice(get_args(ScheduleName)[:4])
    schedule = build_schedule(name, placement, edges, microbatches, paces, backward)
    deferring = [stage for stage, pace in enumerate(paces) if pace.deferred]
    check_schedule([schedule.on(device) for device in range(4)], placement, edges, microbatches, backward, deferring)
    for stage, pace in enumerate(paces if backward and name in ("interleaved", "zero-bubble") else ()):
        phases = [action.phase for action in schedule.actions if isinstance(action, Compute) and action.stage == stage]
        assert max(accumulate((p == "forward") - (p == "backward") for p in phases)) <= pace.in_flight
        assert (
            not pace.deferred or max(accumulate((p == "backward") - (p == "weight") for p in phases)) <= pace.deferred
        )


def test_the_check_finds_faults():
    edges = [Edge(0, 1)]
    schedule = build_schedule("1f1b", [0, 1], edges, 2, [Pace(1, 1)] * 2)

    def check_with(change):
        orders = [schedule.on(0), schedule.on(1)]
        change(orders[1])
        check_schedule(orders, [0, 1], edges, 2)

    def postpone(action):
        return lambda order: order.append(order.pop(order.index(action)))

    with pytest.raises(InputError, match="deadlock"):  # fine with tags or buffered sends, but not without
        check_with(postpone(Transfer("backward", 1, 0, 0)))
    with pytest.raises(InputError, match="before"):
        check_with(postpone(Compute("forward", 1, 1)))
    with pytest.raises(InputError, match="exactly once"):
        check_with(lambda order: order.remove(Compute("backward", 1, 0)))
