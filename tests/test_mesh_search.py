"""The search over data, tensor and pipeline parallelism, and its use of repeated layers."""

from collections import namedtuple
from dataclasses import replace
from functools import cache

import pytest
import torch
import zoo
from oracle import assert_same_step, split_and_twin
from torch import nn

import shardwright.torch as swt
from shardwright import InputError
from shardwright.core.mesh import LayerAxes
from shardwright.core.plan import Piece
from shardwright.core.workload import Workload
from shardwright.cost.device_catalogue import parse_cluster
from shardwright.pipeline.layer_expansion import NotRepeatingError
from shardwright.search.mesh_candidates import candidate_meshes
from shardwright.search.pinned_options import Pins
from shardwright.search.planner import make_plan
from shardwright.torch.batch import Batch
from shardwright.torch.capture import CPU
from shardwright.torch.capture.layer_truncation import find_stacks
from shardwright.torch.model_state import model_record
from shardwright.torch.models.from_config import build
from shardwright.torch.planning_graphs import PlanningGraphs

A100S = parse_cluster("4xa100")
LLAMA = {"model_type": "llama", "num_hidden_layers": 12, "hidden_size": 2048, "intermediate_size": 5632}
T5 = {"model_type": "t5", "num_layers": 5, "num_decoder_layers": 5, "decoder_start_token_id": 0}


Degrees = namedtuple("Degrees", "pp tp dp")


def meshes(devices, batch=64, optimizer="adamw", **pins):
    meshes = candidate_meshes(parse_cluster(devices), Workload(batch, optimizer), Pins(**pins))
    return [Degrees(mesh.pp, mesh.tp, mesh.dp) for mesh in meshes if mesh.cp == 1]


def test_meshes_follow_the_pins_and_keep_tp_in_a_node():
    assert set(meshes("4xh100")) == {(4, 1, 1), (2, 1, 2), (2, 2, 1), (1, 1, 4), (1, 2, 2), (1, 4, 1)}
    assert max(mesh.tp for mesh in meshes("32xh100")) == 8 and meshes("32xh100", tp=16, dp=1) == [Degrees(2, 16, 1)]
    assert {mesh.pp for mesh in meshes("4xh100", schedule="gpipe")} == {2, 4}
    assert {mesh.tp for mesh in meshes("4xh100", optimizer="adafactor")} == {1}
    assert max(mesh.dp for mesh in meshes("8xh100", batch=2)) == 2 and Degrees(1, 1, 13) in meshes("13xh100", batch=8)
    assert {mesh.pp for mesh in meshes("4xh100", stages=(Piece(0, ("a",)), Piece(1, ("b",))))} == {2}
    with pytest.raises(InputError, match="pp=3 cannot lay out 4xh100"):
        meshes("4xh100", pp=3)


def test_a_collective_uses_every_way_out_of_a_node_that_its_members_have():
    cluster = parse_cluster("64xa100")
    rates = [cluster.link_among(*group).bytes_per_s / 1e9 for group in ((8,), (4, 2), (64,), (16, 4), (8, 8))]
    assert rates == [300, 300, 200, 50, 25]


def parts_of(model, batch, stacks, cluster=A100S):
    return PlanningGraphs(model, stacks, None, Batch.of(batch), CPU, cluster, Workload(64), Pins())


@cache
def llama(cluster):
    with torch.device("meta"):
        model = build("llama", LLAMA, False)
    tokens = torch.zeros(2, 512, dtype=torch.long)
    return cache(
        parts_of(model, {"input_ids": tokens, "labels": tokens}, find_stacks(model), cluster).graph
    ), model_record(model, "llama")


def planned(cluster, batch, **pins):
    return make_plan(*llama(cluster), cluster, Workload(batch), Pins(**pins))


def test_plain_replicas_win_when_they_fit_and_links_are_fast():
    plan = planned(A100S, 256)
    assert (plan.pp, plan.tp, plan.dp) == (1, 1, 4) and len(plan.runners_up) >= 3
    assert all(other.step_s >= plan.estimate.step_s for other in plan.runners_up)
    assert plan.estimate.tokens_per_s == pytest.approx(256 * 511 / plan.estimate.step_s)
    values = sum(parameter.size_bytes for parameter in llama(A100S)[0](1, LayerAxes()).parameters.values()) / 4
    assert plan.estimate.utilisation == pytest.approx(6 * values * plan.estimate.tokens_per_s / 4 / 19.5e12, rel=0.1)


def test_one_example_is_shared_by_tensor_parallelism():
    assert planned(A100S, 1).tp == 4


@pytest.mark.wide
def test_slow_links_and_small_memory_want_a_pipeline_and_no_pinned_mesh_is_faster():
    cluster = parse_cluster("4xrtx2080ti")
    cluster = replace(cluster, within_node=replace(cluster.within_node, bytes_per_s=1e9))
    free = planned(cluster, 16)
    assert free.estimate.fits and free.pp == 4
    for pp, tp, dp in (2, 1, 2), (2, 2, 1), (1, 4, 1):
        pinned = planned(cluster, 16, pp=pp, tp=tp, dp=dp, microbatch=1).estimate
        assert not pinned.fits or pinned.step_s > free.estimate.step_s


@pytest.mark.wide
def test_a_few_layers_stand_for_all():
    with torch.device("meta"):
        model = build("t5", T5, False)
    before = list(model.state_dict())
    batch = zoo.language(2, 16)
    both = [parts_of(model, batch, stacks) for stacks in ({}, {"encoder.block": 5, "decoder.block": 5})]
    assert list(model.state_dict()) == before
    for tp in 1, 2:
        whole, short = (parts.graph(2, LayerAxes(tp)) for parts in both)
        assert list(short.parameters.items()) == list(whole.parameters.items())
        assert replace(short, ops=(), unpadding=None) == replace(whole, ops=(), unpadding=None)
        assert short.unpadding.times_s == pytest.approx(whole.unpadding.times_s, rel=0.05)
        for ours, theirs in zip(short.ops, whole.ops, strict=True):  # but for adding up a shared value's gradients
            assert replace(ours, backward=ours.backward.flops) == replace(theirs, backward=theirs.backward.flops)


@pytest.mark.wide
def test_a_few_layers_stand_for_all_of_a_mixture():
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 8, "num_local_experts": 4}
    with torch.device("meta"):
        model = build("mixtral", {"model_type": "mixtral", "num_hidden_layers": 6, **sizes}, False)
    batch = zoo.language(2, 16)
    whole, short = (parts_of(model, batch, stacks).graph(2, LayerAxes()) for stacks in ({}, {"model.layers": 6}))
    assert [(op.kind, op.calls, op.forward) for op in short.ops] == [
        (op.kind, op.calls, op.forward) for op in whole.ops
    ]


class Stack(nn.Module):
    def __init__(self, collects):
        super().__init__()
        self.layers, self.collects = nn.ModuleList(nn.Linear(8, 8) for _ in range(14)), collects

    def forward(self, x):
        results = [x := layer(x).tanh() for layer in self.layers]
        return (torch.stack(results) if self.collects else x).square().mean()


def test_layers_that_differ_or_are_all_used_again_are_all_captured():
    model, batch = Stack(collects=True), {"x": torch.ones(4, 8)}
    with pytest.raises(NotRepeatingError):
        parts_of(model, batch, find_stacks(model)).graph(1, LayerAxes())
    plan = swt.plan(model, batch, devices="2xcpu", pp=2, split="even")
    assert plan.estimate.forward_bytes_between_devices == 7 * 8 * 4 * plan.microbatch
    model.layers[9].requires_grad_(False)
    assert not find_stacks(model)


class Interrupted(Stack):
    def __init__(self, how):
        super().__init__(collects=False)
        self.how, self.other, self.gain = how, nn.Tanh(), nn.Parameter(torch.ones(()), how == "parameter")

    def forward(self, x):
        for number, layer in enumerate(self.layers[:6] if self.how == "stop" else self.layers):
            x = layer(x)
            if number == 5 and self.how != "stop":
                x = {"module": self.other, "parameter": self.gain.mul, "size": lambda x: x.repeat(2, 1)}[self.how](x)
        return x.mean()


@pytest.mark.parametrize("how", ["module", "parameter", "size", "stop"])
def test_what_happens_at_a_later_layer_is_noticed(how):
    model = Interrupted(how)
    with pytest.raises(NotRepeatingError):
        parts_of(model, {"x": torch.ones(4, 8)}, find_stacks(model))
    assert len(model.layers) == 14 and model(torch.ones(4, 8)).requires_grad


def run_long_stack():
    torch.manual_seed(0)
    model, batch = Stack(collects=False), {"x": torch.randn(4, 8)}
    assert find_stacks(model) == {"layers": 14}
    assert_same_step(*split_and_twin(model, batch, stages_per_device=2), batch)


def test_a_plan_from_a_few_layers_runs_all_of_them(workers):
    workers.run(2, run_long_stack)
