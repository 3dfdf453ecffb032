"""torch's own clipping functions, on a split model."""

import copy

import pytest
import torch
import torch.distributed as dist
from oracle import assert_close, assert_same_gradients, backward, planned_once, split_and_twin
from test_connections import blocks, rows, squares
from test_runtime import Tied, tokens
from torch import nn
from torch.nn.utils import clip_grad_norm_, clip_grad_value_, clip_grads_with_norm_, get_total_norm
from traffic import calls_made

import shardwright.torch as swt
from shardwright import ShardwrightError


def step(split, twin, batch, loss=None):
    split.zero_grad(), twin.zero_grad()
    split.forward_backward(**batch)
    backward(twin, batch, loss)


def in_two_calls(owner, norm_type):
    norm = get_total_norm([p.grad.detach() for p in owner.parameters() if p.grad is not None], norm_type)
    clip_grads_with_norm_(owner.parameters(), 0.01, norm)
    return norm


WAYS = [
    lambda owner, norm_type: clip_grad_norm_(owner.parameters(), 0.01, norm_type),
    lambda owner, norm_type: nn.utils.clip_grad_norm_(getattr(owner, "model", owner).parameters(), 0.01, norm_type),
    lambda owner, norm_type: clip_grad_norm_([p for p in owner.parameters() if p.requires_grad], 0.01, norm_type),
    lambda owner, norm_type: clip_grad_norm_([p for p in owner.parameters() if p.grad is not None], 0.01, norm_type),
    in_two_calls,
]


def assert_clips_alike(split, twin, batch, loss=None):
    for strategy in WAYS:
        for norm_type in 2.0, 1.0, "inf":
            step(split, twin, batch, loss)
            expected = strategy(twin, norm_type)
            assert expected > 0.01
            assert_close(strategy(split, norm_type), expected)
            assert_same_gradients(split, twin, 1e-9)


def clip_a_tie(pins):
    rules = {"rules": [(r"blocks\.1\.0\.weight", ("model", None)), (".*", None)]} if "tp" in pins else {}
    assert_clips_alike(*split_and_twin(Tied().double(), tokens(), pp=2, split="even", **pins, **rules), tokens())


@pytest.mark.parametrize(("size", "pins"), [(2, {}), (4, {"dp": 2, "state": "sharded"}), (4, {"tp": 2})])
def test_torchs_clipping_gives_the_whole_models_result(workers, size, pins):
    workers.run(size, clip_a_tie, pins)


def clip_with_an_idle_rank(trained):
    model = blocks(2).requires_grad_(False)
    for name in trained:
        model.get_parameter(name).requires_grad_()
    split, twin = split_and_twin(model, rows(), squares, split="even")
    bystander = swt.parallelize(blocks(2), planned_once(blocks(2), rows(), loss=squares), loss=squares)
    assert_clips_alike(split, twin, rows(), squares)
    assert_close(get_total_norm([p.grad for p in split.parameters() if p.grad is not None], -1), norm_of(twin, -1))
    assert all(p.grad is None for p in bystander.parameters())


def norm_of(model, norm_type):
    return get_total_norm([p.grad for p in model.parameters() if p.grad is not None], norm_type)


@pytest.mark.parametrize("trained", [["1.0.weight"], ["1.0.weight", "1.1.bias"]])
def test_a_rank_with_nothing_to_train_takes_part(workers, trained):
    workers.run(2, clip_with_an_idle_rank, trained)


def refusals_and_local_calls():
    split, twin = split_and_twin(blocks(2), rows(), squares, split="even")
    step(split, twin, rows(), squares)
    backward(other := blocks(1), rows(), squares)
    for some in list(split.parameters())[1:], split.model[0].parameters(), [*split.parameters(), *other.parameters()]:
        with pytest.raises(ShardwrightError, match=r"Use split\.clip_grad_norm_"):
            clip_grad_norm_(some, 0.01)
    with pytest.raises(ShardwrightError, match="copies"):
        get_total_norm([parameter.grad.clone() for parameter in split.parameters()])
    assert_same_gradients(split, twin, 1e-9)

    with calls_made() as calls:
        expected = torch.cat([p.grad.flatten() for p in other.parameters()]).norm()
        assert_close(clip_grad_norm_(other.parameters(), 0.01), expected)
        assert clip_grad_norm_(copy.deepcopy(blocks(1)).parameters(), 0.01) == 0
        for model in split.model, twin:
            for parameter in model.parameters():
                clip_grad_norm_(parameter, 0.02), clip_grad_norm_([parameter], 0.01)
            clip_grad_value_(model.parameters(), 0.003)
    assert not calls
    assert_same_gradients(split, twin, 1e-9)

    if dist.get_rank():
        next(split.parameters()).grad.fill_(torch.nan)
    with pytest.raises(RuntimeError, match="non-finite"):
        clip_grad_norm_(split.parameters(), 0.01, error_if_nonfinite=True)


def test_a_subset_is_refused_and_local_calls_stay_local(workers):
    workers.run(2, refusals_and_local_calls)
