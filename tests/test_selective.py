"""Selective checkpointing: which ops the planner runs again, and that running them again changes only the memory."""

import copy
import gc
import json
import random
from dataclasses import asdict, replace
from itertools import combinations

import pytest
import torch
import zoo
from oracle import KIND, assert_close, assert_same_gradients, assert_same_step, planned_once
from test_speedups import Noisy, Products, mean_output
from torch import nn
from toys import cluster, plan_of

import shardwright.torch as swt
from shardwright import InputError, Plan
from shardwright.core.graph import Call, Graph, Op, Parameter, Work
from shardwright.core.plan import SelectiveRun
from shardwright.core.workload import Workload
from shardwright.pipeline.min_cut import best_closure
from shardwright.pipeline.performance_model import PerformanceModel
from shardwright.pipeline.recomputable_ops import CAST, RecomputableOps
from shardwright.pipeline.recompute_segments import Checkpointing
from shardwright.report.summary import modules
from shardwright.torch.runtime import selective_checkpointing
from shardwright.torch.verify.measure import measure, peak_tensor_bytes

BLOCKS, WIDE_BYTES = 8, 1000


def test_the_cut_is_the_best_of_all_sets():
    for seed in range(60):
        draw = random.Random(seed)
        values = [draw.randint(-9, 9) for _ in range(7)]
        edges = [(*draw.sample(range(7), 2), draw.choice([1, 3, 6, float("inf")])) for _ in range(9)]

        def worth(own, values=values, edges=edges):
            return sum(values[at] for at in own) - sum(price for a, b, price in edges if a in own and b not in own)

        best = max((set(own) for size in range(8) for own in combinations(range(7), size)), key=worth)
        assert best_closure(values, edges) == best


def mlps(**up):
    """Each block keeps two wide values: a product's, which takes 10 s to make, and an activation's, which takes 1 s."""
    ops = []
    for block in range(BLOCKS):
        for name, flops, size_bytes in ("up", 10, WIDE_BYTES), ("gelu", 1, WIDE_BYTES), ("down", 10, 10):
            before, path = (len(ops) - 1,) if ops else (), f"h.{block}.{name}"
            weights = () if name == "gelu" else (f"{path}.w",)
            costs = {"result_bytes": size_bytes, "saves": before, "forward": Work(flops), "backward": Work(flops)}
            op = Op(
                name, (Call(f"h.{block}"), Call(path)), before, weights, repeatable=True, differentiable=True, **costs
            )
            ops.append(replace(op, **up) if name == "up" else op)
    return Graph(tuple(ops), len(ops) - 1, {name: Parameter((1,), 1) for op in ops for name in op.parameters})


def recomputed(memory_bytes, graph, **pins):
    """The blocks that are recomputed whole, those that repeat their product, and those that repeat the activation."""
    plan = plan_of(graph, cluster(1, memory_bytes), 1, **pins)
    assert plan.estimate.fits
    counts = [
        sum(run.blocks for run in plan.stages[0].selective if f"h.*.{op}:{op}" in run.ops) for op in ("up", "gelu")
    ]
    return sum(plan.stages[0].recompute), *counts


@pytest.mark.parametrize("recompute", [None, "selective"])
def test_cheap_ops_go_first_and_only_as_far_as_memory_needs(recompute):
    found = [recomputed(memory_bytes, mlps(), recompute=recompute) for memory_bytes in (17_500, 15_300, 7900, 3700)]
    assert found == [(0, 0, 0), (0, 0, 2), (0, 2, 7), (0, 6, 7)]
    plan = plan_of(mlps(), cluster(1, 7900), 1, recompute=recompute)
    assert plan.estimate.step_s == pytest.approx(2 * 21 * BLOCKS + 2 * 10 + 7 * 1)


@pytest.mark.parametrize("barred", [{"repeatable": False}, {"forward": Work(10, waiting_s=0.1)}])
def test_whole_blocks_free_what_is_random_or_came_from_other_ranks(barred):
    assert [recomputed(memory_bytes, mlps(**barred)) for memory_bytes in (7900, 3700)] == [(2, 0, 5), (6, 0, 1)]


def test_segments_add_up_to_the_stage():
    model = PerformanceModel(mlps(), cluster(1), Workload(1), 1)
    selective = (SelectiveRun(0, 2, ("h.*.gelu:gelu",)), SelectiveRun(4, 1, ("h.*.gelu:gelu", "h.*.up:up", "gone")))
    cost = model.stage_cost(
        tuple(range(3 * BLOCKS)), frozenset(), model.cluster.device(0), Checkpointing((1,), selective)
    )
    assert [segment.recomputed for segment in cost.segments] == [True, True, False, True, False]
    assert [each.backward_s - each.forward_s for each in cost.segment_costs] == pytest.approx([21, 1, 0, 11, 0])
    assert [each.held for each in cost.activations_by_segment] == [0, 1010, 5030, 5040, 11_070]
    assert [each.backward_peak // WIDE_BYTES for each in cost.activations_by_segment] == [2, 2, 5, 7, 11]


def test_a_plan_file_keeps_the_ops_and_refuses_blocks_that_the_stage_lacks(tmp_path):
    plan = plan_of(mlps(), cluster(1, 7900), 1)
    plan.save(tmp_path / "plan.json")
    assert Plan.load(tmp_path / "plan.json").stages == plan.stages
    assert json.loads(plan.to_json())["stages"][0]["selective"][1] == {
        "first": 2,
        "blocks": 5,
        "ops": ["h.*.gelu:gelu"],
    }
    assert modules(replace(plan.stages[0], recompute=(1,)), 1).endswith("(checkpointed)")
    assert plan_of(mlps(), cluster(1), 1, stages=plan.stages).estimate.step_s == plan.estimate.step_s
    with pytest.raises(InputError, match="recompute 9 blocks"):
        plan_of(mlps(), cluster(1), 1, stages=(replace(plan.stages[0], selective=(SelectiveRun(8, 1, ("x",)),)),))


@pytest.fixture
def choose(monkeypatch):
    """Has the runtime take each name with the given chance, whatever the plan lists, and counts the replays."""
    return lambda chance: choosing(monkeypatch, chance)


def choosing(monkeypatch, chance):
    draw, replays, select, run = random.Random(0), [], RecomputableOps._select, selective_checkpointing._Replay.run

    def at_random(self, block, names, ops):
        names = [name + end for name in self.groups(block) for end in ("", CAST) if draw.random() < chance]
        return select(self, block, names, ops)

    monkeypatch.setattr(RecomputableOps, "_select", at_random)
    monkeypatch.setattr(selective_checkpointing._Replay, "run", lambda self: replays.append(run(self)))
    return replays


def selective(plan, deferred=0):
    everywhere = (SelectiveRun(0, 99, ("any",)),)
    stages = (replace(s, selective=everywhere, pace=replace(s.pace, deferred=deferred)) for s in plan.stages)
    return replace(plan, stages=tuple(stages))


def assert_same_as_plain(model, batch, deferred=0, loss=None, tolerance=1e-10, **pins):
    plan = planned_once(model, batch, loss=loss, microbatch=2, schedule="zero-bubble", **pins)
    splits = [swt.parallelize(copy.deepcopy(model), each, loss=loss) for each in (plan, selective(plan, deferred))]
    for split in splits:
        torch.manual_seed(1)
        split.forward_backward(**batch)
    assert_same_gradients(splits[1], splits[0].model, tolerance)
    assert_close(*(dict(split.named_buffers()) for split in splits))


@pytest.mark.parametrize(("chance", "deferred"), [(1.0, 0), (0.5, 0), (0.6, 2)])
def test_any_choice_of_ops_keeps_draws_buffers_and_gradients(choose, chance, deferred):
    replays = choose(chance)
    assert_same_as_plain(Noisy().double(), {"x": torch.randn(6, 4, 5).double()}, deferred)
    assert_same_as_plain(Products().double(), {"tokens": torch.randint(9, (6, 5))}, deferred)
    assert replays


@pytest.mark.wide
def test_any_choice_of_ops_keeps_the_gradients_of_an_unpadded_model_under_autocast(choose):
    replays, (model, make_batch, loss) = choose(0.6), zoo.llama()
    assert_same_as_plain(model, make_batch(4, 9), loss=loss, tolerance=1e-5, precision="bf16")
    assert replays


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(8, 32), nn.Linear(32, 8)

    def forward(self, input):
        return input + nn.functional.dropout(self.down(self.up(input).tanh()), 0.3)


def test_a_recomputed_block_leaves_out_the_product_that_no_backward_pass_reads():
    torch.manual_seed(0)
    model, batch = nn.Sequential(*(Residual() for _ in range(4))).double(), {"input": torch.randn(4, 8).double()}
    splits, products = [], []
    for recompute in "none", "full":
        plan = planned_once(model, batch, loss=mean_output, microbatch=4, recompute=recompute)
        splits.append(swt.parallelize(copy.deepcopy(model), plan, loss=mean_output))
        torch.manual_seed(1)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            splits[-1].forward_backward(**batch)
        products.append(sum(event.name == "aten::addmm" for event in profile.events()))
    assert_same_gradients(splits[1], splits[0].model, 1e-12)
    assert products[1] - products[0] == sum(plan.stages[0].recompute) > 0  # `up` alone


def sharded_step():
    torch.manual_seed(0)
    model, make_batch, _ = zoo.llama()
    with pytest.MonkeyPatch.context() as monkeypatch:
        twin, batch, replays = copy.deepcopy(model), make_batch(4, 9), choosing(monkeypatch, 0.9)
        assert_same_step(swt.parallelize(model, selective(planned_once(model, batch, tp=2))), twin, batch)
    return len(replays)


def test_a_value_that_an_all_reduce_overwrites_is_not_made_again(workers):
    assert all(workers.run(2, sharded_step))


def stack(width=16, blocks=6):
    torch.manual_seed(0)

    def block():
        return nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Sigmoid(), nn.Linear(4 * width, width)
        )

    return nn.Sequential(*(block() for _ in range(blocks)))


@pytest.mark.wide
def test_compiled_pieces_are_replayed_at_any_size(choose):
    replays, model = choose(1.0), stack(blocks=2)
    plan = planned_once(model, {"input": torch.randn(5, 16)}, loss=mean_output, microbatch=3, compile=True)
    twin, split = copy.deepcopy(model), swt.parallelize(model, selective(plan), loss=mean_output)
    assert_same_step(split, twin, {"input": torch.randn(5, 16)}, mean_output)
    assert replays


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_measured_peak_falls_as_predicted(precision, tmp_path):
    batch, options = {"input": torch.randn(2, 1024, 16)}, {"loss": mean_output, "microbatch": 2, "precision": precision}
    plain = swt.plan(stack(), batch, devices=f"1x{KIND}", **options)
    for share in 0.75, 0.45:
        device = replace(plain.cluster.devices[0], memory_bytes=int(share * plain.estimate.peak_bytes[0]))
        (file := tmp_path / "cluster.json").write_text(json.dumps(asdict(replace(plain.cluster, devices=(device,)))))
        plan = swt.plan(stack(), batch, devices=file, **options)
        assert plan.estimate.fits and (plan.stages[0].selective or (share < 0.5 and plan.stages[0].recompute))
        _, peak_bytes = measure(swt.parallelize(stack(), plan, loss=mean_output), batch, "adamw")
        assert peak_bytes == pytest.approx(plan.estimate.peak_bytes[0], rel=0.05)


def test_a_replay_frees_what_it_held_without_the_collectors_help(choose):
    replays, model, batch = choose(0.6), stack(), {"input": torch.randn(2, 256, 16)}
    split = swt.parallelize(model, selective(planned_once(model, batch, loss=mean_output)), loss=mean_output)
    split.forward_backward(**batch)
    gc.disable()
    try:
        peaks = [peak_tensor_bytes(lambda n=n: [split.forward_backward(**batch) for _ in range(n)], []) for n in (1, 4)]
    finally:
        gc.enable()
    assert replays and peaks[1] < 1.1 * peaks[0]
