"""Mixed placement, recomputation and remedies, on made-up graphs."""

import random
from dataclasses import replace
from itertools import product
from statistics import mean

import pytest
from toys import cluster, estimate_of, graph_of, layer, plan_of

from shardwright.core.errors import InputError
from shardwright.core.graph import Call, Graph, Op, Parameter, Work
from shardwright.core.placement import Shard
from shardwright.core.plan import ModelRecord
from shardwright.core.workload import Workload
from shardwright.cost import nccl_memory
from shardwright.cost.compile_fusion import fuse
from shardwright.cost.device_catalogue import parse_cluster
from shardwright.pipeline.balancer import Layout
from shardwright.pipeline.cuts import assign_contiguous
from shardwright.pipeline.performance_model import PerformanceModel
from shardwright.pipeline.recompute_instead_of_send import choose_copies
from shardwright.pipeline.stage_contents import partition
from shardwright.search.evaluator import Evaluator
from shardwright.search.local_search import LocalSearch, canonical
from shardwright.search.out_of_memory_advice import _larger_clusters
from shardwright.search.pinned_options import Pins
from shardwright.search.planner import make_plan


@pytest.fixture(autouse=True)
def small_nccl_buffers(monkeypatch):
    """To the scale of the toy GPUs, which have kilobytes."""
    monkeypatch.setattr(nccl_memory, "GROUP_BYTES", 10)
    monkeypatch.setattr(nccl_memory, "PEER_BYTES", 10)


def small_problem(seed, layers):
    """Skips, slow links, unequal devices and short memory, each in some."""
    draw = random.Random(seed)
    graph = graph_of(
        [
            layer(at, draw.randint(1, 20), tuple({at - 1, draw.randrange(at)}) if at else (), draw.randint(1, 900))
            for at in range(layers)
        ]
    )
    devices = cluster(2, draw.choice([2500 * layers, 10**9]), draw.choice([2, 1000]))
    if draw.random() < 0.5:
        first = replace(devices.devices[0], count=1)
        devices = replace(devices, devices=(first, replace(first, fp32_flops_per_s=2.5)))
    return PerformanceModel(graph, devices, Workload(draw.choice([3, 6])), 1)


def brute_force_s(model):
    layers = len(model.graph.ops)
    placements = (each for each in product(range(2), repeat=layers) if len(set(each)) == 2)
    layouts = {canonical(model, Layout(tuple(range(1, layers)), placement), merge=True) for placement in placements}
    estimates = (estimate_of(model, *layout) for layout in layouts)
    return min(estimate.step_s for estimate in estimates if estimate.fits)


def excess_over_brute_force(seed, layers):
    model = small_problem(seed, layers)
    plan, best_s = plan_of(model.graph, model.cluster, model.workload.batch), brute_force_s(model)
    assert plan.estimate.fits and plan.lower_bound_s <= best_s <= plan.estimate.step_s * (1 + 1e-9)
    return plan.estimate.step_s / best_s - 1


def test_where_layouts_are_few_the_search_tries_them_all():
    assert max(excess_over_brute_force(seed, layers=6) for seed in range(12)) <= 0.02


@pytest.mark.wide
@pytest.mark.usefixtures("no_enumeration")
def test_the_search_that_real_models_get_is_within_2_percent_of_brute_force_on_average():
    excesses = [excess_over_brute_force(seed, layers=8) for seed in range(16)]
    assert mean(excesses) <= 0.02 and max(excesses) <= 0.08


def test_each_device_gets_some_of_the_slow_half_and_some_of_the_large_half():
    graph = graph_of([layer(at, *((60, None, 1000) if at < 16 else (10, None, 50_000))) for at in range(32)])
    devices = cluster(4, memory_bytes=1_050_000)
    mixed, contiguous = plan_of(graph, devices, 32), plan_of(graph, devices, 32, split="contiguous")
    assert mixed.estimate.fits and mixed.estimate.step_s < 1.1 * mixed.lower_bound_s
    assert contiguous.estimate.step_s > 2 * mixed.estimate.step_s


def test_the_two_ends_of_a_long_skip_share_a_device():
    layers = [
        layer(at, 10, (at - 1, 7 - at) if at > 4 else None, result_bytes=10 if at > 2 else 10**4) for at in range(8)
    ]
    layers[1] = layer(1, 10, result_bytes=10)
    plan = plan_of(graph_of(layers), cluster(2, link_bytes_per_s=10), 8)
    device_of = {name: stage.device for stage in plan.stages for name in stage.parameters}
    assert device_of["h.0.w"] == device_of["h.7.w"] and device_of["h.2.w"] == device_of["h.5.w"]


def test_a_value_goes_to_each_device_once():
    graph = graph_of([layer(0), *(layer(at, inputs=(0, at - 1)) for at in range(1, 5))])
    split = partition(graph, assign_contiguous(graph, range(1, 5)), [0, 1, 2, 1, 0])
    assert {pair for pair, values in split.crossings.items() if 0 in values} == {(0, 1), (0, 2), (1, 3), (0, 4)}


def test_only_what_memory_needs_is_recomputed():
    graph = graph_of([layer(at) for at in range(16)])
    pins = {"split": "even", "schedule": "1f1b"}
    plans = [plan_of(graph, cluster(2, memory_bytes), 8, **pins) for memory_bytes in (20_000, 15_000, 8_000)]
    assert all(plan.estimate.fits for plan in plans)
    assert [[sum(stage.recompute) for stage in plan.stages] for plan in plans] == [[0, 0], [3, 0], [6, 4]]
    assert plans[0].estimate.step_s < plans[1].estimate.step_s < plans[2].estimate.step_s


def test_a_run_of_blocks_is_recomputed_as_one_where_their_inputs_are_what_is_large():
    layers = [
        (replace(op, saved_bytes=0, saves=op.inputs), p) for op, p in (layer(at, result_bytes=1000) for at in range(32))
    ]
    plan = plan_of(graph_of(layers), cluster(2, 70_000), 16, split="even", schedule="gpipe")
    assert plan.estimate.fits and max(plan.stages[0].recompute) > 1


@pytest.mark.wide
@pytest.mark.parametrize(
    ("memory_bytes", "pins", "remedy"),
    [
        (9000, {"recompute": "none"}, "without --recompute"),
        (9000, {"recompute": "none", "schedule": "gpipe", "split": "even"}, "without --recompute"),
        (21_000, {"recompute": "none", "schedule": "gpipe"}, "without --schedule"),
        (3000, {}, "on 4 such devices at the same batch without --pp"),
        (150, {}, "h.0.w alone takes 100 B"),
    ],
)
def test_a_plan_that_does_not_fit_names_a_change_that_would(memory_bytes, pins, remedy):
    plan = plan_of(graph_of([layer(at) for at in range(16)]), gpus(2, memory_bytes, per_node=2), 8, **pins)
    assert not plan.estimate.fits and remedy in plan.remedy


def test_a_split_that_only_just_fits_is_found():
    """The optimizer's temporaries are large only where the embedding and the head are."""
    graph = graph_of([layer(at, *((1, None, 60_000) if at in (0, 95) else (9, None, 4000))) for at in range(96)])
    assert plan_of(graph, cluster(4, 580_000), 8).estimate.fits


def gpus(count, memory_bytes, per_node=8):
    toy = cluster(count, memory_bytes)
    return replace(toy, devices=(replace(toy.devices[0], platform="cuda"),), devices_per_node=per_node)


def heavy_plan(devices, optimizer="adamw", **pins):
    def graph_at(rows, axes):
        if (tp := axes.tp) not in (1, 2):
            raise InputError("There are two heads.")
        graph = graph_of([layer(at) for at in range(10)])
        parameters = dict.fromkeys(graph.parameters, Parameter((250, 100), 100_000 // tp))
        shards = dict.fromkeys(parameters, Shard(0, (250,))) if tp > 1 else {}
        return replace(graph, parameters=parameters, tp=tp, shards=shards)

    return make_plan(graph_at, ModelRecord("toy", ""), devices, Workload(8, optimizer), Pins(microbatch=1, **pins))


def test_the_remedy_searches_every_grid_and_is_true_when_tried():
    plan = heavy_plan(gpus(2, 1_100_000))
    assert plan.remedy == "It would fit on 5 such devices at the same batch."
    assert [heavy_plan(gpus(count, 1_100_000)).estimate.fits for count in (4, 5)] == [False, True]
    assert "on 6 such devices" in heavy_plan(gpus(2, 1_100_000), tp=2).remedy
    assert "on 6 such devices" in heavy_plan(gpus(2, 1_100_000, per_node=2)).remedy  # whole nodes


def test_adafactor_is_offered_beside_more_devices_whatever_grid_won():
    remedy = heavy_plan(gpus(2, 1_400_000)).remedy
    assert remedy.startswith("It would fit with --optimizer adafactor, or on 4 such devices")
    assert heavy_plan(gpus(2, 1_400_000), "adafactor").estimate.fits


def biased_graph(table_bytes=10, flops=1, repeatable=True):
    costs = {"result_bytes": 1000, "forward": Work(flops), "differentiable": True, "repeatable": repeatable}
    layers = [layer(at, inputs=(0, at - 1)) for at in range(1, 5)]
    ops = (Op("lookup", (Call("bias"),), (), ("table",), **costs), *(op for op, _ in layers))
    return Graph(ops, 4, {"table": Parameter((1,), table_bytes)} | graph_of(layers).parameters)


def test_a_large_cheap_value_of_a_small_parameter_is_made_on_each_device():
    devices = cluster(2, link_bytes_per_s=100)
    plan = plan_of(biased_graph(), devices, 4, split="even")
    assert plan.copied == ("table",) and plan.estimate.forward_bytes_between_devices == 10
    assert all("table" in stage.parameters for stage in plan.stages)
    for graph in biased_graph(table_bytes=900), biased_graph(flops=100), biased_graph(repeatable=False):
        assert choose_copies(graph, devices) == ()


def test_a_chain_of_elementwise_ops_is_priced_as_one_pass():
    chain = [Op("tanh", (), (at,), fusible=True, result_bytes=10, forward=Work(0, 20, 1)) for at in range(4)]
    ops = fuse(Graph((layer(0)[0], *chain, layer(5)[0]), 5, {})).ops
    assert [sum(getattr(op.forward, name) for op in ops) for name in ("moved_bytes", "kernels")] == [20, 1]


def test_no_more_moves_are_listed_than_the_budget_pays_for():
    model = PerformanceModel(graph_of([layer(index) for index in range(200)]), cluster(100), Workload(2), 1)
    evaluator = Evaluator(Pins())
    start = evaluator.with_one_schedule(model, Layout(tuple(range(2, 200, 2)), tuple(range(100))))
    until = evaluator.spent + 1000
    assert LocalSearch(evaluator, model, model.cuts, True, until).refine(start) is start
    assert until <= evaluator.spent < until + 100


def test_a_remedy_for_a_large_cluster_tries_a_few_round_counts():
    sizes = [each.size for each in _larger_clusters(parse_cluster("1024xh100"), 0, Workload(64), Pins())]
    assert {1280, 1536, 2048, 3072, 4096} <= set(sizes) and len(sizes) == 17
