"""Plans, rule files, cluster files and checkpoints that earlier releases wrote open unchanged, and train on."""

import copy
import json
import shutil
from pathlib import Path
from unittest.mock import ANY

import pytest
import torch
from oracle import assert_close, assert_same_gradients, backward, planned_once
from released.write import CHECKPOINTS, PLANS, Model, adamw, batch
from test_integrity import damage, split_of
from torch import nn

import shardwright
import shardwright.torch as swt
from shardwright import InputError, Plan

RELEASED = Path(__file__).parent / "released"


def holds(new, old):
    """Whether all that `old` says is in `new`, which may have more keys."""
    if isinstance(old, dict):
        return all(holds(new[key], value) for key, value in old.items())
    return all(holds(*pair) for pair in zip(new, old, strict=True)) if isinstance(old, list) else new == old


def released_split(name):
    return swt.parallelize(Model(), Plan.load(RELEASED / f"plan-{name}.json"))


def assert_same_weights(split, twin):
    for name, weight in split.named_parameters():
        whole = weight.full_tensor() if hasattr(weight, "full_tensor") else weight
        assert_close(whole, twin.get_parameter(name))


def assert_trains_alike(split, twin, optimizers, steps):
    for step in steps:
        share = {name: rows.chunk(split.dp_size)[split.dp_rank] for name, rows in batch(step).items()}
        assert split.forward_backward(**share).item() == pytest.approx(backward(twin, batch(step)), rel=1e-4)
        assert_same_gradients(split, twin)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        assert_same_weights(split, twin)


@pytest.mark.parametrize("name", ["1", *PLANS])
def test_a_plan_opens_whole_and_unedited(cli, name):
    path = RELEASED / f"plan-{name}.json"
    stored, plan = json.loads(path.read_text()), Plan.load(path)
    assert not plan.edits and holds(json.loads(plan.to_json()), stored | {"seal": ANY})
    code, out, _ = cli("show", path)
    assert code == 0 and f"pp={stored['pp']} tp={stored['tp']} dp={stored['dp']}" in out


def train_with_plan(name):
    split, twin = released_split(name), Model()
    assert_trains_alike(split, twin, [adamw(split), adamw(twin)], range(2))


@pytest.mark.parametrize("name", PLANS)
def test_a_plan_trains(workers, name):
    workers.run(2, train_with_plan, name)


def stream_with_plan():
    """The plan's staleness is 1, so each gradient is taken at the weights of one update earlier."""
    split, twin, stale = released_split("async"), Model(), Model()
    optimizer, batches = adamw(twin), [batch(step) for step in range(4)]
    for loss, each in zip(split.stream(batches, adamw(split)), batches, strict=True):
        assert loss.item() == pytest.approx(backward(stale, each), rel=1e-4)
        gradients, stale = [weight.grad for weight in stale.parameters()], copy.deepcopy(twin)
        for weight, gradient in zip(twin.parameters(), gradients, strict=True):
            weight.grad = gradient
        optimizer.step()
        optimizer.zero_grad()
        assert_same_weights(split, twin)


def test_an_asynchronous_plan_streams(workers):
    workers.run(2, stream_with_plan)


def resume(checkpoint, plan):
    split, twin = released_split(plan), Model()
    resumed, plain = torch.optim.AdamW(split.parameters()), adamw(twin)  # the checkpoint has the settings too
    backward(twin, batch(0))
    plain.step()
    plain.zero_grad()
    assert split.load_checkpoint(RELEASED / f"checkpoint-{checkpoint}", resumed) == {"step": 1}
    assert_same_weights(split, twin)
    assert_trains_alike(split, twin, [resumed, plain], range(1, 3))


@pytest.mark.parametrize("plan", ["pipeline", "tensor-parallel", "zero-1"])
@pytest.mark.parametrize("checkpoint", CHECKPOINTS)
def test_a_checkpoint_resumes_under_any_plan(workers, checkpoint, plan):
    workers.run(2, resume, checkpoint, plan)


def train_with_rules():
    plan = planned_once(Model(), batch(0), tp=2, rules=RELEASED / "rules.json")
    assert plan.splits == Plan.load(RELEASED / "plan-tensor-parallel.json").splits
    split, twin = swt.parallelize(Model(), plan), Model()
    assert_trains_alike(split, twin, [adamw(split), adamw(twin)], range(2))


def test_a_rule_file_checks_and_trains(workers):
    result = shardwright.check(f"{RELEASED / 'write.py'}:example", RELEASED / "rules.json", "model=2")
    assert not result.findings
    workers.run(2, train_with_rules)


def test_a_cluster_file_plans():
    stored = json.loads((RELEASED / "cluster.json").read_text())
    del stored["calibration"]  # it is for people
    plan = swt.plan(Model(), batch(0), devices=RELEASED / "cluster.json", pp=2)
    assert plan.estimate.fits and holds(json.loads(plan.to_json())["cluster"], stored)


def first_checkpoints_model():
    """Two ZeRO-1 replicas of it saved `checkpoint-1`, after one `step` of AdamW."""
    model = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 2))
    nn.utils.vector_to_parameters(torch.linspace(-1, 2, 26), model.parameters())
    return copy.deepcopy(model)


def step(model, optimizer):
    model(torch.arange(12.0).view(4, 3)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()


def test_a_checkpoint_loads_whole_and_is_checked(tmp_path):
    split, twin = split_of(first_checkpoints_model()), first_checkpoints_model()
    resumed, plain = torch.optim.AdamW(split.parameters()), torch.optim.AdamW(twin.parameters(), 0.1)
    step(twin, plain)
    assert split.load_checkpoint(RELEASED / "checkpoint-1", resumed) == {"step": 1}
    shutil.copytree(RELEASED / "checkpoint-1", tmp_path / "copy")
    damage(tmp_path, split.model[1].weight[1], 4)
    with pytest.raises(InputError, match="is damaged"):
        split.load_checkpoint(tmp_path / "copy")
    step(twin, plain)
    step(split.model, resumed)
    assert_close(split.model.state_dict(), twin.state_dict())
    assert_close(resumed.state_dict()["state"], plain.state_dict()["state"])
