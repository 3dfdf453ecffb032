"""Schedules against the textbook's orders and bubbles, and against the deadlock check."""

import random
from itertools import accumulate, combinations
from typing import get_args

import pytest
from toys import cluster, estimate_of, graph_of, layer

from shardwright import InputError
from shardwright.core.mesh import Mesh
from shardwright.core.placement import Shard
from shardwright.core.schedule import Collective, Compute, Edge, Pace, ScheduleName, Transfer, actions_on
from shardwright.core.state_sharding import REPLICATED, StateSharding
from shardwright.core.workload import Workload
from shardwright.pipeline.balancer import looped, v_shaped
from shardwright.pipeline.collective_buckets import MESSAGE_BYTES, SMALL_BYTES, Buckets, ParameterLayout
from shardwright.pipeline.deadlock import require_complete, require_no_deadlock
from shardwright.pipeline.performance_model import PerformanceModel
from shardwright.pipeline.schedules import SCHEDULES


def uniform_step_s(devices, placement, microbatches, schedule):
    """Each of a stage's three passes takes a second."""
    graph = graph_of([layer(index, result_bytes=0) for index in range(len(placement))])
    model = PerformanceModel(graph, cluster(devices), Workload(microbatches), 1)
    return estimate_of(model, range(1, len(placement)), placement, schedule=schedule).step_s


@pytest.mark.parametrize(("devices", "loops", "microbatches"), [(2, 2, 8), (4, 2, 8), (4, 3, 16), (8, 2, 32)])
def test_interleaving_divides_the_bubble_by_the_loops(devices, loops, microbatches):
    step_s = uniform_step_s(devices, looped(devices, loops), microbatches, "interleaved")
    assert step_s == pytest.approx(3 * loops * microbatches + 3 * (devices - 1))


@pytest.mark.parametrize(("shape", "loops"), [(looped, 1), (looped, 2), (v_shaped, 2)])
@pytest.mark.parametrize(("devices", "microbatches"), [(2, 8), (4, 16)])
def test_with_weight_passes_a_device_idles_only_before_its_first_microbatch(shape, loops, devices, microbatches):
    step_s = uniform_step_s(devices, shape(devices, loops), microbatches, "zero-bubble")
    assert step_s == pytest.approx(3 * loops * microbatches + devices - 1, abs=1.001 * (shape is v_shaped))


def test_1f1b_is_the_textbook_order():
    actions = SCHEDULES["1f1b"](range(3), [Edge(0, 1), Edge(1, 2)], 4).one_batch([Pace(1, 2)] * 3)
    passes = [action for action in actions if isinstance(action, Compute)]
    orders = [" ".join(f"{each.phase[0]}{each.microbatch}" for each in passes if each.stage == at) for at in range(3)]
    assert orders == ["f0 f1 f2 b0 f3 b1 b2 b3", "f0 f1 b0 f2 b1 f3 b2 b3", "f0 b0 f1 b1 f2 b2 f3 b3"]


def orders_on(mesh, actions, placement):
    return [actions_on(mesh.coordinate(rank, "pp"), actions, placement) for rank in range(mesh.size)]


def buckets_of(parameters, placement, mesh, zero1, overlap=True):
    """Biases are small, and only the `odd` weights do not divide."""
    mesh = (StateSharding("sharded", mesh.dp) if zero1 else REPLICATED).divide(mesh)
    layouts = {
        name: ParameterLayout.of(
            name,
            (7 if "odd" in name else 8, 4),
            4 if "bias" in name else SMALL_BYTES,
            Shard(1, (4 * mesh.tp,)) if mesh.tp > 1 and "bias" not in name else None,
            zero1,
            mesh,
            "cuda",
        )
        for names in parameters
        for name in names
    }
    return Buckets(layouts, layouts, parameters, placement, overlap)


@pytest.mark.parametrize("seed", range(200))
def test_every_schedule_passes_the_check(seed):
    draw = random.Random(seed)
    stages, microbatches, backward = draw.randint(1, 8), draw.randint(1, 6), draw.random() < 0.8
    placement, mesh = (
        [draw.randrange(4) for _ in range(stages)],
        Mesh(pp=4, dp=draw.randint(1, 2), tp=draw.randint(1, 2)),
    )
    edges = [Edge(a, b, draw.random() < 0.8) for a, b in combinations(range(stages), 2) if draw.random() < 0.4]
    paces = [Pace(*(draw.randint(0, 3) for _ in range(4)), draw.randint(1, 3), draw.randint(0, 2)) for _ in placement]
    names = [f"h.{block}.{kind}" for block in range(8) for kind in ("weight", "bias", "odd")]
    parameters = [draw.sample(names, 4) for _ in placement]  # so some are tied
    schedule = SCHEDULES[name := draw.choice(get_args(ScheduleName))](placement, edges, microbatches)
    buckets = buckets_of(parameters, placement, mesh, zero1=mesh.dp > 1 and draw.random() < 0.5)
    actions = buckets.around(schedule.one_batch(paces, backward))
    require_complete(actions, schedule, paces, backward)
    require_no_deadlock(mesh, orders_on(mesh, actions, placement), placement)
    for stage, pace in enumerate(paces):
        own = [at for at, action in enumerate(actions) if isinstance(action, Compute) and action.stage == stage]
        for parameter in parameters[stage] if mesh.dp > 1 else ():
            on_it = [(at, each.kind) for at, each in enumerate(actions) if parameter in getattr(each, "parameters", ())]
            on_it = [(at, kind) for at, kind in on_it if placement[stage] in actions[at].devices]
            sums = [at for at, kind in on_it if kind in ("all-reduce", "reduce-scatter")]
            summed_at = sums[0]
            assert [actions[at].axis for at in sums] in (["dp_shard"], ["dp_replicate"], ["dp_shard", "dp_replicate"])
            assert summed_at > own[-1] and all(at < own[0] for at, kind in on_it if kind == "all-gather")
        if backward and name in ("interleaved", "zero-bubble"):
            phases = [actions[at].phase for at in own]
            assert max(accumulate((p == "forward") - (p == "backward") for p in phases)) <= pace.in_flight
            assert (
                not pace.deferred
                or max(accumulate((p == "backward") - (p == "weight") for p in phases)) <= pace.deferred
            )


def test_zero1_reduce_scatters_block_by_block_within_the_last_pass():
    parameters = [
        ["embed.odd", *(f"h.{block}.{kind}" for block in range(2) for kind in ("up.weight", "down.weight", "bias"))]
    ]
    actions = buckets_of(parameters, [0], Mesh(dp=2), zero1=True).around(
        SCHEDULES["1f1b"]([0], [], 1).one_batch([Pace(1, 1)])
    )
    assert [each.phase if isinstance(each, Compute) else (each.kind, each.overlaps) for each in actions] == [
        *[("all-gather", False)] * 4,
        "forward",
        "backward",
        *[("reduce-scatter", True)] * 2,
        *[("reduce-scatter", False)] * 2,
    ]
    assert [set(each.parameters) for each in actions[6:]] == [
        {"h.1.up.weight", "h.1.down.weight"},
        {"h.0.up.weight", "h.0.down.weight"},
        {"h.0.bias", "h.1.bias"},
        {"embed.odd"},
    ]


def test_small_tensors_share_messages_of_bounded_size():
    names = [f"h.{block}.weight" for block in range(40)]
    mesh = REPLICATED.divide(Mesh(dp=2))
    layout = ParameterLayout.of(names[0], (8,), SMALL_BYTES // 2, None, False, mesh, "cpu")
    buckets = Buckets(dict.fromkeys(names, layout), names, [names], [0], overlap=True)
    assert max(len(each.parameters) for each in buckets.after) * layout.size_bytes == MESSAGE_BYTES
    assert sorted(name for each in buckets.after for name in each.parameters) == sorted(names)


def postponed(order, action):
    return [*(each for each in order if each != action), action]


def test_the_check_finds_faults():
    mesh, paces, schedule = Mesh(pp=2, dp=2, tp=2), [Pace(1, 1)] * 2, SCHEDULES["1f1b"]([0, 1], [Edge(0, 1)], 2)
    actions = buckets_of([["h.0.weight"], ["h.1.weight"]], [0, 1], mesh, zero1=True).around(schedule.one_batch(paces))
    gather, reduction = (each for each in actions if isinstance(each, Collective) and each.devices == (1,))
    assert (gather.kind, reduction.kind) == ("all-gather", "reduce-scatter")
    replica = mesh.group(mesh.size - 1, "tp")
    # Each is fine with tags or buffered sends, but not without.
    for ranks, late in (
        (replica, Transfer("backward", 1, 0, 0)),
        (replica, gather),
        (replica[:1], Compute("forward", 1, 0)),
    ):
        orders = orders_on(mesh, actions, [0, 1])
        for rank in ranks:
            orders[rank] = postponed(orders[rank], late)
        with pytest.raises(InputError, match="deadlock"):
            require_no_deadlock(mesh, orders, [0, 1])
    orders = orders_on(mesh, actions, [0, 1])
    orders[-1].remove(reduction)
    with pytest.raises(InputError, match=r"waits at Collective\(kind='reduce-scatter'"):
        require_no_deadlock(mesh, orders, [0, 1])
    with pytest.raises(InputError, match="before"):
        require_complete(postponed(actions, Compute("forward", 1, 1)), schedule, paces, True)
    with pytest.raises(InputError, match="exactly once"):
        require_complete([each for each in actions if each != Compute("backward", 1, 0)], schedule, paces, True)
