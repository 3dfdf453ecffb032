"""What the planner does with FSDP: how it spends memory, what it predicts, and what it compares with."""

import json
from dataclasses import asdict, replace

import pytest
import test_dry_run
import torch
from test_mesh_search import LLAMA, planned
from toys import cluster, graph_of, layer, plan_of

import shardwright.torch as swt
from shardwright import InputError, Plan
from shardwright.cost.device_catalogue import parse_cluster
from shardwright.cost.time import COLLECTIVE_EFFICIENCY
from shardwright.report import summary
from shardwright.torch.models.from_config import build
from shardwright.torch.verify.measure import peak_tensor_bytes, resident_tensors

BLOCKS, SIZE_BYTES = 8, 2**22


def toy_plan(memory_bytes, batch=8, platform="cpu", collective_s=0.5, **pins):
    """A block's passes take 1 s and 2 s, and gathering or reducing it over two devices takes `collective_s`."""
    graph = graph_of([layer(index, size_bytes=SIZE_BYTES) for index in range(BLOCKS)])
    devices = cluster(2, memory_bytes, SIZE_BYTES / 2 / COLLECTIVE_EFFICIENCY / collective_s)
    devices = replace(devices, devices=(replace(devices.devices[0], platform=platform),))
    return plan_of(graph, devices, batch, dp=2, **{"state": "fully-sharded"} | pins)


def kept(plan):
    [stage] = plan.stages
    return sum(block.keeps_weights for block in stage.blocks), sum(block.keeps_gradients for block in stage.blocks)


def test_spare_memory_keeps_weights_and_then_gradients():
    plans = [toy_plan(blocks * SIZE_BYTES) for blocks in (21, 26, 29, 31, 60)]
    assert all(plan.estimate.fits for plan in plans)
    counts = list(map(kept, plans))
    assert counts == sorted(set(counts)) and counts[0][0] < 2 and counts[-1] == (BLOCKS, BLOCKS)
    assert all(weights == BLOCKS or not gradients for weights, gradients in counts)
    for plan, (weights, gradients) in zip(plans, counts, strict=True):  # a CPU hides none of them
        collectives = weights + 8 * (BLOCKS - weights) + gradients + 4 * (BLOCKS - gradients)
        assert plan.estimate.step_s == pytest.approx(4 * 3 * BLOCKS + 0.5 * collectives)


def test_keeping_everything_sends_what_zero1_does():
    assert toy_plan(10**9).estimate.step_s == pytest.approx(toy_plan(10**9, state="sharded").estimate.step_s)


def test_a_gpu_waits_only_for_the_first_gather_and_the_last_reduction():
    assert toy_plan(10**10, batch=2, platform="cuda").estimate.step_s == pytest.approx(3 * BLOCKS + 2 * 0.5)
    slow = toy_plan(10**10, batch=2, platform="cuda", collective_s=5)  # the link is never idle but for two blocks
    assert slow.estimate.step_s == pytest.approx(2 * 5 * BLOCKS + 1 + 2)


def test_the_search_takes_fsdp_when_nothing_else_fits():
    states = [toy_plan(blocks * SIZE_BYTES, state=None).state for blocks in (60, 28, 21)]
    assert states == ["replicated", "sharded", "fully-sharded"]


@pytest.mark.wide
def test_over_slow_links_between_nodes_the_state_is_sharded_within_each():
    devices = parse_cluster("16xa100")
    devices = replace(devices, between_nodes=replace(devices.between_nodes, bytes_per_s=1e8))
    devices = replace(devices, devices=(replace(devices.devices[0], memory_bytes=5 * 2**30),))
    plan = planned(devices, 64, dp=16)
    assert (plan.state, plan.shard_degree, plan.estimate.fits) == ("fully-sharded", 8, True)
    assert "FSDP in groups of 8" in summary.work(plan)


@pytest.mark.parametrize(
    ("pins", "message"),
    [
        ({"shard_degree": 3}, "must divide dp"),
        ({"shard_degree": 1}, "does not go with"),
        ({"shard_degree": 2, "state": "replicated"}, "does not go with"),
        ({"schedule": "async"}, "asynchronous"),
    ],
)
def test_options_that_do_not_go_together(pins, message):
    with pytest.raises(InputError, match=message):
        toy_plan(10**9, **pins)


def test_a_plan_comes_back_from_its_file(tmp_path):
    (plan := toy_plan(26 * SIZE_BYTES)).save(tmp_path / "plan.json")
    assert vars(Plan.load(tmp_path / "plan.json")) == vars(plan)


def test_plain_fsdp_has_whole_logits_and_keeps_no_blocks():
    with torch.device("meta"):
        model = build("llama", LLAMA, False)
    tokens = torch.zeros(2, 512, dtype=torch.long)
    options = {"batch": 32, "microbatch": 8, "recompute": "none", "dp": 4, "state": "fully-sharded"}
    plan = swt.plan(model, {"input_ids": tokens, "labels": tokens}, devices="4xa100", **options)
    plain, logits_bytes = plan.plain_fsdp, 8 * 512 * 32000 * 4
    assert (plain.dp, plain.microbatch, plain.recomputes, plain.fits) == (4, 8, False, True)
    assert (
        plain.peak_bytes + 13 / 14 * plan.estimate.devices[0].weight_bytes * 4
        > plan.estimate.peak_bytes[0] + logits_bytes
    )
    assert any(line.startswith("Gain over plain FSDP") for line in summary.prediction(plan))
    assert summary.runners_up(plan)[-1][:2] == ("1 x 1 x 4", "plain FSDP")


def wide():
    """Weights and activations take about as much memory."""
    return test_dry_run.Net(512), {"x": torch.ones(8, 192, 512)}


def measured_bytes(plans):
    found = []
    for plan in plans:
        model, batch = wide()
        split = swt.parallelize(model, plan)
        optimizer, batch = torch.optim.AdamW(split.parameters()), {"x": batch["x"].chunk(2)[split.dp_rank].clone()}

        def step(split=split, optimizer=optimizer, batch=batch):
            split.forward_backward(**batch)
            optimizer.step()
            optimizer.zero_grad()

        step()
        found.append(peak_tensor_bytes(step, resident_tensors(split, optimizer, batch)))
    return found


@pytest.mark.wide
def test_predicted_memory_is_within_a_twentieth_along_the_scale(workers, tmp_path):
    def plan_within(mebibytes, **pins):
        devices = parse_cluster("2xcpu")
        devices = replace(devices, devices=(replace(devices.devices[0], memory_bytes=mebibytes * 2**20),))
        (file := tmp_path / "cluster.json").write_text(json.dumps(asdict(devices)))
        return swt.plan(*wide(), devices=file, dp=2, state="fully-sharded", **pins)

    plans = [plan_within(size, microbatch=rows) for size, rows in ((108, 1), (135, 1), (400, 1), (400, 4), (120, 4))]
    assert len(set(map(kept, plans))) >= 4 and all(plan.estimate.fits for plan in plans)
    predicted = [plan.estimate.peak_bytes[0] for plan in plans]
    assert predicted == pytest.approx(workers.run(2, measured_bytes, plans)[0], rel=0.05)
