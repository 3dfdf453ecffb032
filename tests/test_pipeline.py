"""The simulator and the contiguous planner on made-up graphs, against closed forms and brute force."""

import random
import tracemalloc
from dataclasses import replace

import pytest
from toys import all_splits, cluster, estimate_of, graph_of, layer, plan_of, random_graph

from shardwright import InputError
from shardwright.core.graph import Parameter
from shardwright.core.plan import Piece
from shardwright.core.workload import Workload
from shardwright.cost.time import COLLECTIVE_EFFICIENCY, transfer_s, work_s
from shardwright.pipeline import stage_cost_tables
from shardwright.pipeline.balancer import Assumptions, Balancer
from shardwright.pipeline.cuts import assign_contiguous, possible_cuts
from shardwright.pipeline.module_assignment import assign, list_modules
from shardwright.pipeline.performance_model import PerformanceModel
from shardwright.pipeline.schedules import Schedule
from shardwright.pipeline.stage_contents import partition
from shardwright.pipeline.stage_cost_tables import Band, Units, time_tables
from shardwright.search.whole_block_split import even_cuts, parameter_cuts


@pytest.mark.parametrize("schedule", ["gpipe", "1f1b"])
@pytest.mark.parametrize(("stages", "microbatches"), [(1, 3), (2, 1), (4, 2), (4, 9)])
def test_a_uniform_pipeline_matches_the_closed_forms(schedule, stages, microbatches):
    graph = graph_of([layer(index, result_bytes=0) for index in range(stages)])
    model = PerformanceModel(graph, cluster(stages), Workload(microbatches), 1)
    estimate = estimate_of(model, range(1, stages), range(stages), schedule=schedule)
    assert estimate.step_s == pytest.approx(3 * (microbatches + stages - 1))
    in_flight = [microbatches if schedule == "gpipe" else min(stages - s, microbatches) for s in range(stages)]
    assert list(estimate.peak_bytes) == [4 * 100 + 1000 * count for count in in_flight]


def test_transfers_and_ties_take_time():
    graph = graph_of([layer(0), layer(1), layer(2, inputs=(0, 1))])
    model = PerformanceModel(graph, cluster(3, link_bytes_per_s=10), Workload(1, "sgd"), 1)
    estimate = estimate_of(model, (1, 2), range(3), schedule="1f1b")
    assert estimate.forward_bytes_between_devices == 30  # the skip goes straight to the last stage
    assert estimate.step_s == pytest.approx(9 + 4)
    tied = replace(graph, ops=(*graph.ops[:2], replace(graph.ops[2], parameters=("h.0.w", "h.2.w"))))
    estimate = estimate_of(replace(model, graph=tied), (1, 2), range(3), schedule="1f1b")
    assert estimate.step_s == pytest.approx(13 + 10 / COLLECTIVE_EFFICIENCY)


@pytest.mark.parametrize("seed", range(40))
def test_dynamic_programming_equals_brute_force(seed):
    draw = random.Random(seed)
    graph, stages = random_graph(draw), draw.randint(2, 4)
    model = PerformanceModel(graph, cluster(stages, link_bytes_per_s=draw.choice([1, 10])), Workload(8, "sgd"), 1)
    device, link = model.cluster.device(0), model.cluster.within_node

    def slowest_stage_s(cuts):
        split = partition(graph, assign_contiguous(graph, cuts), range(stages))
        times = [sum(work_s(work, device) for i in ops for work in graph.ops[i].passes) for ops in split.ops]
        for (_, target), values in split.crossings.items():
            times[target] += sum(2 * transfer_s(graph.ops[i].result_bytes, 1, link) for i in values)
        return max(times)

    units = Units(graph, possible_cuts(graph))
    band, (table, _) = Band(units, 0, units.count, stages), time_tables(units, model, device, link)
    found = [units.cuts[start - 1] for start in band.balance([band.of(table)] * stages)]
    assert slowest_stage_s(found) == pytest.approx(min(map(slowest_stage_s, all_splits(graph, stages))))


@pytest.mark.usefixtures("no_enumeration")
@pytest.mark.parametrize("seed", range(20))
def test_the_contiguous_search_equals_brute_force_under_the_simulator(seed):
    draw = random.Random(seed)
    graph, stages = random_graph(draw), draw.randint(2, 3)
    devices = cluster(stages, memory_bytes=draw.choice([4000, 10**9]), link_bytes_per_s=5)
    pins = {"schedule": draw.choice(["1f1b", "gpipe"])}
    plan, model = (
        plan_of(graph, devices, 6, split="contiguous", **pins),
        PerformanceModel(graph, devices, Workload(6), 1),
    )
    estimates = [estimate_of(model, cuts, range(stages), **pins) for cuts in all_splits(graph, stages)]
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
        plan_of(graph, cluster(4, memory), 8, split="contiguous", schedule="1f1b") for memory in (10**9, 9_000_000)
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
    stages = tuple(Piece(device, tuple(names)) for device, names in enumerate(modules))
    with pytest.raises(InputError, match=message):
        plan_of(graph, cluster(2), 2, stages=stages)


def test_a_long_pipeline_is_balanced_in_little_memory(monkeypatch):
    """Whole tables would take 200 x 401 x 401 x 8 bytes, twice."""
    monkeypatch.setattr(stage_cost_tables, "MOST_BAND_ENTRIES", 100_000)
    graph = graph_of([layer(index, flops=(1, 1, 1, 3)[index % 4]) for index in range(400)])
    model = PerformanceModel(graph, cluster(200), Workload(8, "sgd"), 1)
    tracemalloc.start()
    [(_, layout)] = Balancer(model, model.cuts).patterned(range(200), Assumptions(None, Schedule))
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert layout.cuts == tuple(cut for cut in range(1, 400) if cut % 4 in (0, 3)) and peak_bytes < 40e6


def test_a_parameter_that_no_op_uses_weighs_on_the_stage_that_holds_it():
    graph = graph_of([layer(index) for index in range(3)])
    first, *rest = graph.parameters.items()
    graph = replace(graph, parameters=dict([first, ("tower", Parameter((5000,), 5000)), *rest]))
    resident, _, _ = stage_cost_tables.memory_tables(
        Units(graph, [1, 2]), PerformanceModel(graph, cluster(2), Workload(8, "sgd"), 1)
    )
    assert (resident[0, 1], resident[1, 3]) == (2 * 5100, 2 * 200)
