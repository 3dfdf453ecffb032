"""Planning on made-up graphs, against closed forms and brute force."""

import random
from dataclasses import replace
from itertools import combinations, pairwise

import pytest

from shardwright import InputError
from shardwright.core.cluster import Cluster, Device, Link
from shardwright.core.graph import Call, Graph, Op, Parameter, Work
from shardwright.core.plan import ModelRecord, Piece
from shardwright.core.schedule import Compute, Edge, Transfer
from shardwright.core.workload import Workload
from shardwright.cost.time import transfer_s, work_s
from shardwright.pipeline.anchors import assign, list_modules
from shardwright.pipeline.baselines import even_cuts, parameter_cuts
from shardwright.pipeline.contiguous import Units, balance, time_table
from shardwright.pipeline.cuts import assign_contiguous, possible_cuts
from shardwright.pipeline.deadlock import check_schedule
from shardwright.pipeline.partition import partition
from shardwright.pipeline.schedules import build_schedule
from shardwright.pipeline.simulate import Problem
from shardwright.search.cutting import evaluate_cuts
from shardwright.search.pins import Pins
from shardwright.search.planner import make_plan


def cluster(count, memory_bytes=10**9, link_bytes_per_s=1e30):
    link = Link(link_bytes_per_s, 1e-30)
    return Cluster((Device("toy", count, "cpu", memory_bytes, 1.0, 1.0, 1e30, 1e-30),), count, link, link)


def layer(index, flops=1, inputs=None, size_bytes=100, result_bytes=10):
    op = Op(
        "linear",
        (Call(f"h.{index}"),),
        (index - 1,) * bool(index) if inputs is None else inputs,
        (f"h.{index}.w",),
        differentiable=True,
        result_bytes=result_bytes,
        saved_bytes=1000,
        forward=Work(flops),
        backward=Work(2 * flops),
    )
    return op, Parameter((size_bytes,), size_bytes)


def graph_of(layers):
    return Graph(tuple(op for op, _ in layers), len(layers) - 1, {op.parameters[0]: weight for op, weight in layers})


def random_graph(draw):
    """Blocks of sublayers with ops between them, skips, and values that each stage recomputes."""
    ops, parameters, last = [], {}, ()
    for block in range(draw.randint(4, 5)):
        for part in [*draw.sample(["a", "b", "own", "own", "mask"], 2), "c"]:
            calls = (Call(f"h.{block}"),) + (Call(f"h.{block}.{part}"),) * (len(part) == 1)
            names = (f"h.{block}.{part}.w",) * (len(part) == 1)
            parameters |= dict.fromkeys(names, Parameter((1,), draw.randint(1, 300)))
            inputs = () if part == "mask" else tuple({*last, *draw.sample(range(len(ops)), min(len(ops), 1))})
            last = last if part == "mask" else (len(ops),)
            flops = draw.randint(1, 20)
            costs = {
                "result_bytes": draw.randint(1, 50),
                "saved_bytes": draw.randint(0, 90),
                "forward": Work(flops),
                "backward": Work(2 * flops),
            }
            ops.append(
                Op(part, calls, inputs, names, recomputable=part == "mask", differentiable=part != "mask", **costs)
            )
    return Graph(tuple(ops), len(ops) - 1, parameters)


def all_splits(graph, stages):
    for cuts in combinations(possible_cuts(graph), stages - 1):
        if all(any(op.parameters for op in graph.ops[a:b]) for a, b in pairwise((0, *cuts, None))):
            yield cuts


@pytest.mark.parametrize("schedule", ["gpipe", "1f1b"])
@pytest.mark.parametrize(("stages", "microbatches"), [(1, 3), (2, 1), (4, 2), (4, 9)])
def test_a_uniform_pipeline_matches_the_closed_forms(schedule, stages, microbatches):
    graph = graph_of([layer(index, result_bytes=0) for index in range(stages)])
    problem = Problem(graph, cluster(stages), Workload(microbatches), 1, schedule)
    estimate = evaluate_cuts(problem, range(stages), range(1, stages)).estimate
    assert estimate.step_s == pytest.approx(3 * (microbatches + stages - 1))
    in_flight = [microbatches if schedule == "gpipe" else min(stages - s, microbatches) for s in range(stages)]
    assert list(estimate.peak_bytes) == [4 * 100 + 1000 * count for count in in_flight]


def test_transfers_and_ties_take_time():
    graph = graph_of([layer(0), layer(1), layer(2, inputs=(0, 1))])
    problem = Problem(graph, cluster(3, link_bytes_per_s=10), Workload(1, "sgd"), 1, "1f1b")
    estimate = evaluate_cuts(problem, range(3), (1, 2)).estimate
    assert estimate.forward_bytes_between_devices == 30  # the skip goes straight to the last stage
    assert estimate.step_s == pytest.approx(9 + 4)
    tied = replace(graph, ops=(*graph.ops[:2], replace(graph.ops[2], parameters=("h.0.w", "h.2.w"))))
    assert evaluate_cuts(replace(problem, graph=tied), range(3), (1, 2)).estimate.step_s == pytest.approx(13 + 10)


@pytest.mark.parametrize("seed", range(40))
def test_dynamic_programming_equals_brute_force(seed):
    draw = random.Random(seed)
    graph, stages = random_graph(draw), draw.randint(2, 4)
    problem = Problem(graph, cluster(stages, link_bytes_per_s=draw.choice([1, 10])), Workload(8, "sgd"), 1, "1f1b")
    device, link = problem.cluster.device(0), problem.cluster.within_node

    def slowest_stage_s(cuts):
        split = partition(graph, assign_contiguous(graph, cuts), stages)
        times = [
            sum(work_s(graph.ops[i].forward, device) + work_s(graph.ops[i].backward, device) for i in ops)
            for ops in split.ops
        ]
        for (_, target), values in split.crossings.items():
            times[target] += sum(2 * transfer_s(graph.ops[i].result_bytes, 1, link) for i in values)
        return max(times)

    units = Units(graph, possible_cuts(graph))
    table = time_table(units, problem, device, link)
    found = balance(units, lambda _: table, stages)
    assert slowest_stage_s(found) == pytest.approx(min(map(slowest_stage_s, all_splits(graph, stages))))


@pytest.mark.parametrize("seed", range(20))
def test_the_planner_equals_brute_force_under_the_simulator(seed):
    draw = random.Random(seed)
    graph, stages = random_graph(draw), draw.randint(2, 3)
    devices = cluster(stages, memory_bytes=draw.choice([4000, 10**9]), link_bytes_per_s=5)
    plan = make_plan(lambda rows: graph, ModelRecord("toy", ""), devices, Workload(6), Pins(microbatch=1))
    problems = [Problem(graph, devices, Workload(6), 1, schedule) for schedule in ("1f1b", "gpipe")]
    estimates = [evaluate_cuts(p, range(stages), cuts).estimate for p in problems for cuts in all_splits(graph, stages)]
    fitting = [estimate.step_s for estimate in estimates if estimate.fits]
    assert plan.estimate.fits == bool(fitting)
    assert not fitting or plan.estimate.step_s == pytest.approx(min(fitting))


@pytest.mark.parametrize("seed", range(20))
def test_the_modules_in_a_plan_give_its_cuts_back(seed):
    graph = random_graph(random.Random(seed))
    for cuts in all_splits(graph, 3):
        assignment = assign_contiguous(graph, cuts)
        assert assign(graph, list_modules(graph, assignment, 3)) == assignment


def test_memory_moves_the_cut_in_a_deep_model():
    graph = graph_of([layer(index, size_bytes=100_000 if index < 60 else 100) for index in range(400)])
    plans = [
        make_plan(lambda rows: graph, ModelRecord("toy", ""), cluster(4, memory), Workload(8), Pins(microbatch=1))
        for memory in (10**9, 9_000_000)
    ]
    assert max(plans[0].estimate.peak_bytes) > 9_000_000 >= max(plans[1].estimate.peak_bytes)
    assert plans[0].estimate.step_s < plans[1].estimate.step_s


def test_baselines():
    graph = graph_of([layer(index, size_bytes=500 if index == 0 else 100) for index in range(7)])
    assert even_cuts(graph, 3) == [3, 5]
    assert parameter_cuts(graph, 2) in ([1], [2])
    assert even_cuts(graph, 8) is None and parameter_cuts(graph, 8) is None


def test_no_cut_parts_what_cannot_be_sent_or_a_changing_buffer():
    ops = [op for op, _ in map(layer, range(6))]
    ops[0] = replace(ops[0], sendable=False)
    ops[2], ops[4] = (replace(ops[index], updates=("mean",)) for index in (2, 4))
    graph = replace(graph_of(list(map(layer, range(6)))), ops=tuple(ops))
    assert possible_cuts(graph) == [2, 5]
    with pytest.raises(InputError, match="changes mean"):
        assign(graph, [["h.0"], ["h.3"]])
    with pytest.raises(InputError, match="size or layout"):
        assign(graph, [["h.0"], ["h.1"]])


@pytest.mark.parametrize(
    ("modules", "message"),
    [
        ([["h.0"], ["h.9"]], "no such module"),
        ([["h.1"], ["h.0"]], "dependency order"),
        ([["h.0@1"], ["h.0@1"]], "both list"),
        ([["h.0"], ["h.0"]], "nothing to run"),
    ],
)
def test_bad_stages_are_explained(modules, message):
    graph = graph_of(list(map(layer, range(3))))
    pins = Pins(stages=tuple(Piece(device, tuple(names)) for device, names in enumerate(modules)))
    with pytest.raises(InputError, match=message):
        make_plan(lambda rows: graph, ModelRecord("toy", ""), cluster(2), Workload(2), pins)


def test_1f1b_is_the_textbook_order():
    schedule = build_schedule("1f1b", range(3), [Edge(0, 1), Edge(1, 2)], 4, [(1, 2)] * 3)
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
    times_s = [(draw.randint(0, 3), draw.randint(0, 3)) for _ in range(stages)]
    schedule = build_schedule(draw.choice(["gpipe", "1f1b"]), placement, edges, microbatches, times_s, backward)
    check_schedule([schedule.on(device) for device in range(4)], placement, edges, microbatches, backward)


def test_the_check_finds_faults():
    edges = [Edge(0, 1)]
    schedule = build_schedule("1f1b", [0, 1], edges, 2, [(1, 1)] * 2)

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
