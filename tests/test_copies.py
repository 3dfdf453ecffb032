"""Copies of a weight that diverge are noticed, and those that do not cost nothing."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from oracle import assert_same_gradients, backward, split_and_twin
from test_connections import collectives
from test_runtime import Tied, tokens
from torch import nn
from traffic import calls_made

from shardwright import RankError
from shardwright.pipeline import collective_buckets
from shardwright.torch.runtime import divergence_check
from shardwright.torch.runtime.dtensor_shards import local_part

RULES = [(r"blocks\.1\.0\.weight", ("model", None)), (".*", None)]


def train(split, steps=1):
    optimizer = torch.optim.AdamW(split.parameters(), 0.01)
    for step in range(steps):
        split.forward_backward(**tokens(step))
        split.clip_grad_norm_(0.1)
        optimizer.step()
        optimizer.zero_grad()


def diverging(name):
    return pytest.raises(RankError, match=rf"copies of .*{name}.* have diverged.*gradient hook")


def edit_one_copy(pins, folder):
    split, _ = split_and_twin(Tied(), tokens(), split="even", **pins)
    train(split)
    with calls_made() as calls:
        train(split, 3)
    assert sum(call[1] == "all_gather" and call[3] == [split._ranks._objects.note_bytes] for call in calls) == 6
    split.save_checkpoint(folder / "good")
    last = dist.get_rank() == dist.get_world_size() - 1

    with torch.no_grad():
        if last:
            local_part(split.model.embed.weight)[-1, -1] += 1e-6
    for call in (
        (lambda: split.evaluate(**tokens())),
        (lambda: train(split)),
        lambda: split.save_pretrained(folder / "a"),
    ):
        with diverging("embed.weight"):
            call()
    with diverging("embed.weight"):
        split.save_checkpoint(folder / "b")
    assert [path.name for path in folder.iterdir()] == ["good"]
    split.load_checkpoint(folder / "good")
    train(split)


@pytest.mark.parametrize(
    ("size", "pins"),
    [
        (2, {"pp": 2}),
        (2, {"dp": 2, "state": "replicated"}),
        (2, {"tp": 2, "rules": RULES}),
        (4, {"pp": 2, "dp": 2, "state": "sharded"}),
    ],
)
def test_an_edit_of_one_copy_raises_on_every_rank_until_it_is_undone(workers, tmp_path, size, pins):
    workers.run(size, edit_one_copy, pins, tmp_path)


def squares(model, x):
    return model(x).square().mean()


def many_large_weights():
    torch.manual_seed(0)
    model, batch = nn.Sequential(*(nn.Linear(32, 32) for _ in range(10))), {"x": torch.randn(4, 32)}
    split, _ = split_and_twin(model, batch, squares, dp=2, state="replicated")
    return model, lambda: split.forward_backward(**batch)


def scripts_that_diverge():
    rank = dist.get_rank()

    model, step = many_large_weights()
    model[7].weight.data[5, 5] += rank
    with diverging("7.weight"):
        step()

    model, step = many_large_weights()
    step()
    torch.manual_seed(rank)
    model[9].reset_parameters()
    with diverging("9.weight"):
        step()

    model, step = many_large_weights()
    step()
    with torch.no_grad(), calls_made() as calls:
        if rank:
            model[9].weight.mul_(1)  # no fault, and looked into only once
        step(), step()
    assert collectives(calls).count("all_gather") <= 4
    with torch.no_grad():
        if rank:
            model[9].weight[5, 5] += 1
    with diverging("9.weight"):
        step()

    model, step = many_large_weights()
    model[3].bias.register_post_accumulate_grad_hook(lambda p: torch.optim.SGD([p], 0.1).step())
    step()
    with diverging("3.bias"):
        step()

    model, step = many_large_weights()
    step()
    model[7].weight.data.mul_(1 + rank)  # which no version counts
    with diverging("7.weight"):
        for _ in range(20 // divergence_check.SAMPLED_WEIGHTS):
            step()

    model, step = many_large_weights()
    step()
    model[7].weight.data[5, 5] += rank
    with mock.patch.object(divergence_check, "SWEEP_CALLS", 3), diverging("7.weight"):
        step(), step(), step()


def test_each_way_of_diverging_is_noticed(workers):
    workers.run(2, scripts_that_diverge)


def round_differently():
    with mock.patch.object(collective_buckets, "DETERMINISTIC_PLATFORMS", ()):
        split, twin = split_and_twin(Tied(), tokens(), tp=2, rules=RULES)
    noise = 1 + 1e-6 * dist.get_rank()
    split._weights.working("blocks.0.0.bias").register_hook(lambda gradient: gradient * noise)
    split.forward_backward(**tokens())
    backward(twin, tokens())
    assert_same_gradients(split, twin)
    train(split, 3)
    split.forward_backward(**tokens())
    return [
        local_part(tensor).tolist() for tensor in (split.model.blocks[0][0].bias, split.model.blocks[0][0].bias.grad)
    ]


def test_kernels_that_round_differently_do_not_part_a_tensor_parallel_groups_copies(workers):
    first, second = workers.run(2, round_differently)
    assert first == second
