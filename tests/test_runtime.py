"""The runtime across real processes."""

import copy
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from typing import get_args

import pytest
import torch
import torch.distributed as dist
from oracle import KIND, assert_close, assert_same_gradients, assert_same_step, split_and_twin, world
from torch import nn
from torch.nn import functional as F
from traffic import blocked

import shardwright.torch as swt
from shardwright import InputError, RankError
from shardwright.core.schedule import ScheduleName
from shardwright.torch.runtime.process_groups import fresh_name
from shardwright.torch.runtime.rank_coordination import Ranks


class Web(nn.Module):
    """A random graph with skips, reused layers, ties, frozen and unused layers, and integer and boolean values."""

    def __init__(self, draw):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(4, 4).double() for _ in range(draw.randint(4, 7)))
        self.unused = nn.Linear(2, 2)
        draw.choice(self.layers[1:]).weight = self.layers[0].weight
        draw.choice(self.layers[1:]).bias.requires_grad_(False)
        self.calls = [*range(len(self.layers)), *draw.sample(range(len(self.layers)), 2)]
        draw.shuffle(self.calls)
        joins = ["sum", "product", "gate", "pick", "detached", "input"]
        self.wires = [(draw.choice(joins), draw.randint(0, at), draw.randint(0, at)) for at in range(len(self.calls))]

    def forward(self, x, y):
        values, signs, winners = [x], [x > 0], [x.argmax(-1, keepdim=True)]
        for layer, (join, first, second) in zip(self.calls, self.wires, strict=True):
            a, b = values[first], values[second]
            joined = {
                "sum": a + b,
                "product": a * b,
                "gate": a * signs[second],
                "pick": a + a.gather(-1, winners[second]),
                "detached": a * b.detach(),
                "input": a + x,
            }[join]
            values.append(self.layers[layer](joined).tanh())
            signs.append(values[-1] > 0)
            winners.append(values[-1].argmax(-1, keepdim=True))
        return F.cross_entropy(sum(values[-3:]).flatten(0, 1), y.flatten()) + values[1].square().mean()


def web_batch(rows, length):
    y = torch.randint(4, (rows, length)).masked_fill(torch.rand(rows, length) < 0.5, -100)
    y[0, 0] = 0
    return {"x": torch.randn(rows, length, 4).double(), "y": y}


def random_split(seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    model = Web(draw)
    calls = [f"layers.{layer}@{model.calls[: at + 1].count(layer)}" for at, layer in enumerate(model.calls)]
    live = [0, len(calls) - 3, len(calls) - 2, len(calls) - 1]  # calls that surely reach the loss
    cuts = sorted({0, *draw.sample(live[1:], world() - 1), *draw.sample(range(len(calls)), 2)})
    while True:
        devices = [draw.randrange(world()) for _ in cuts]
        stages = [
            {"device": d, "modules": calls[a:b]} for d, a, b in zip(devices, cuts, [*cuts[1:], None], strict=True)
        ]
        pins = {"stages": stages, "microbatch": draw.randint(1, 3), "schedule": draw.choice(get_args(ScheduleName)[:4])}
        pins["schedule"] = "1f1b" if pins["schedule"] == "interleaved" and len(cuts) == world() else pins["schedule"]
        pins["recompute"] = draw.choice(["none", "full"])
        if len(set(devices)) == world():
            try:
                split, twin = split_and_twin(model, web_batch(6, 3), **pins)
                break
            except InputError as error:
                assert "nothing to run" in str(error)
                del cuts[int(str(error).split()[1])]
    for _ in range(2):
        assert_same_step(split, twin, web_batch(draw.randint(2, 7), draw.randint(2, 5)), tolerance=1e-11)
    batch = web_batch(5, 2)
    assert_close(split.evaluate(**batch), twin(**batch).detach())
    assert_same_gradients(split, twin, 1e-11)
    return {name: p.grad.tolist() for name, p in split.named_parameters() if p.grad is not None}


@pytest.mark.parametrize("seed", range(16))
def test_random_graphs_cuts_placements_and_schedules(workers, seed):
    gradients = workers.run(2 + seed % 2, random_split, seed)
    first = {}
    assert all(first.setdefault(name, values) == values for rank in gradients for name, values in rank.items())


class Tied(nn.Module):
    def __init__(self, seed=0, dropout=0.0):
        super().__init__()
        torch.manual_seed(seed)
        self.embed = nn.Embedding(11, 8)
        self.blocks = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.Dropout(dropout), nn.Tanh()) for _ in range(3)))
        self.head = nn.Linear(8, 11, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        return F.cross_entropy(self.head(self.blocks(self.embed(tokens))).flatten(0, 1), tokens.roll(1, 1).flatten())


def tokens(seed=0, rows=6):
    return {"tokens": torch.randint(11, (rows, 5), generator=torch.Generator().manual_seed(seed))}


def train_with_clipping():
    split, twin = split_and_twin(Tied().double(), tokens())
    optimizers = [torch.optim.AdamW(split.parameters(), 0.05), torch.optim.AdamW(twin.parameters(), 0.05)]
    for step, norm_type in enumerate([2.0, 2.0, 1.0, float("inf")]):
        assert_same_step(split, twin, tokens(step), tolerance=1e-9)
        expected = nn.utils.clip_grad_norm_(twin.parameters(), 0.1, norm_type)
        assert expected > 0.1
        assert_close(split.clip_grad_norm_(0.1, norm_type), expected)
        assert_same_gradients(split, twin, 1e-9)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    # A second split of the same model collects the trained weights from wherever they are.
    stages = [{"device": (1 + index) % 3, "modules": [name]} for index, name in enumerate(["embed", "blocks", "head"])]
    again = swt.parallelize(split.model, swt.plan(split.model, tokens(), devices="3xcpu", stages=stages))
    assert_same_step(again, twin, tokens(9), tolerance=1e-9)


def test_training_follows_one_process(workers):
    workers.run(3, train_with_clipping)


def tied_weight_after_training():
    split, _ = split_and_twin(Tied(seed=dist.get_rank()), tokens(), split="even")
    optimizer = torch.optim.AdamW(split.parameters())
    for step in range(3):
        split.forward_backward(**tokens(step))
        split.clip_grad_norm_(0.5)
        optimizer.step()
    held = dict(split.named_parameters())
    assert all(parameter.is_meta == (name not in held) for name, parameter in split.model.named_parameters())
    return held["embed.weight"].tolist()


def test_tied_copies_stay_bit_equal_even_if_ranks_were_seeded_differently(workers):
    first, second = workers.run(2, tied_weight_after_training)
    assert first == second


def freeze_after_splitting():
    split, twin = split_and_twin(Tied(), tokens())
    assert_same_step(split, twin, tokens())
    for model in split, twin:
        model.zero_grad()
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(name.startswith("blocks.2"))
    assert_same_step(split, twin, tokens())


def test_freezing_on_the_rank_that_holds_a_parameter(workers):
    workers.run(2, freeze_after_splitting)


class Masks(nn.Module):
    """Each gain's gradient is the sum of its dropout's masks."""

    def __init__(self):
        super().__init__()
        self.first, self.second = (nn.Sequential(nn.Linear(1, 256), nn.Dropout()) for _ in range(2))

    def forward(self, x):
        return self.first(x).sum() + self.second(x).sum()


def dropout_masks(seed):
    batch = {"x": torch.ones(2, 1)}
    stages = [{"device": 0, "modules": ["first"]}, {"device": 1, "modules": ["second"]}]
    split, _ = split_and_twin(Masks(), batch, stages=stages, microbatch=1)
    torch.manual_seed(seed)
    masks = []
    for _ in range(2):
        split.zero_grad()
        split.forward_backward(**batch)
        masks.append([*split.parameters()][1].grad.tolist())
    return masks, torch.rand(1).item()


def test_dropout_differs_by_stage_microbatch_and_step_and_follows_the_seed(workers):
    results = workers.run(2, dropout_masks, 1)
    (first, next_draw), (second, other_next_draw) = results
    assert first[0] != second[0] and first[0] != first[1]
    assert set(first[0]) == {0, 2, 4}  # with one mask for both microbatches there would be no 2
    assert next_draw == other_next_draw  # so shuffling loaders stay in step
    assert workers.run(2, dropout_masks, 1) == results
    assert workers.run(2, dropout_masks, 2) != results


def evaluate_with_dropout():
    split, twin = split_and_twin(Tied(dropout=0.5), tokens())
    loss = split.evaluate(**tokens(rows=5))
    assert_close(loss, twin.eval()(**tokens(rows=5)).detach())
    assert split.model.training and not loss.requires_grad
    assert all(parameter.grad is None for parameter in split.parameters())


def test_evaluate_is_in_eval_mode_and_leaves_no_trace(workers):
    workers.run(2, evaluate_with_dropout)


def test_inputs_by_position_take_the_names_of_the_loss_or_of_forward():
    def loss(model, x, y, scale=1.0):
        return scale * F.mse_loss(model(x), y)

    x, y = torch.randn(4, 3), torch.randn(4, 2)
    split, twin = split_and_twin(nn.Linear(3, 2), (x, y), loss)
    assert_close(split.forward_backward(x, y), loss(twin, x, y))
    assert_close(split.evaluate(x, y=y, scale=2.0), loss(twin, x, y, 2.0))
    assert_close(split.predict(x), twin(x))
    with pytest.raises(InputError, match=r"4 positional inputs.*\(x, y, scale\)"):
        split.forward_backward(x, y, x, y)
    with pytest.raises(InputError, match="has x twice"):
        split.evaluate(x, x=x)


def disagreements():
    rank, model = dist.get_rank(), Tied()
    plan = swt.plan(model, tokens(), devices="2xcpu", microbatch=2, split="contiguous")
    with pytest.raises(RankError, match="different plans"):
        swt.parallelize(model, replace(plan, microbatch=1 + rank))
    with pytest.raises(InputError, match="for 3 processes, but this job has 2"):
        swt.parallelize(model, swt.plan(model, tokens(), devices="3xcpu"))
    with pytest.raises((InputError, RankError), match="another model"):
        swt.parallelize(nn.Linear(2, 2) if rank else model, plan)
    with pytest.raises(InputError, match=r"'blokcs'.*Did you mean blocks"):
        swt.parallelize(model, replace(plan, stages=(plan.stages[0], replace(plan.stages[1], modules=("blokcs",)))))

    twin, split = copy.deepcopy(model), swt.parallelize(model, plan)
    with pytest.raises(RankError, match="different batch"):
        split.forward_backward(**tokens(seed=rank))
    with pytest.raises(RankError, match="same calls"):
        (split.evaluate if rank else split.forward_backward)(**tokens())
    with pytest.raises(RankError, match="rank 1 clip_grad_norm_"):
        split.clip_grad_norm_(1.0) if rank else split.evaluate(**tokens())
    with pytest.raises((InputError, RankError), match="unexpected keyword"):
        split.forward_backward(**tokens(), **({"extra": 1} if rank else {}))
    assert_same_step(split, twin, tokens())


def test_ranks_that_disagree_find_out_before_any_transfer(workers):
    workers.run(2, disagreements)


def fail_in_the_middle(culprit):
    # Over NCCL, a rank that waits on its GPU is ended only by torchrun or by the timeout.
    split, _ = split_and_twin(Tied(), tokens(), kind="cpu", microbatch=1)

    def explode(gradient):
        raise ZeroDivisionError("planted")

    if dist.get_rank() == culprit:
        next(split.parameters()).register_hook(explode)
    with pytest.raises(ZeroDivisionError if dist.get_rank() == culprit else RankError, match="planted"):
        split.forward_backward(**tokens())
    with pytest.raises(RankError, match=f"has stopped. Rank {culprit} failed"):
        split.forward_backward(**tokens())
    split, twin = split_and_twin(Tied(), tokens())
    assert_same_step(split, twin, tokens())


@pytest.mark.parametrize("culprit", range(3))
def test_when_a_rank_raises_the_others_stop_although_it_lives_on(workers, culprit):
    workers.run(3, fail_in_the_middle, culprit)


def stay_away():
    model = Tied()
    plan = swt.plan(model, tokens(), devices="2xcpu", pp=2)
    dist.barrier()
    split = swt.parallelize(model, plan, timeout_s=2)
    if dist.get_rank() == 0:
        with pytest.raises(RankError, match="lost touch"):
            split.forward_backward(**tokens())
    dist.barrier()


def test_a_rank_that_never_comes_is_given_up_on(workers):
    workers.run(2, stay_away)


def test_giving_up_fits_within_the_timeout():
    ranks = Ranks(torch.device("cpu"), None, timeout_s=20)
    assert 17 < ranks.groups.timeout.total_seconds() + ranks.asking_s < 20
    with pytest.raises(InputError, match="timeout_s must be"):
        Ranks(torch.device("cpu"), None, timeout_s=0)


def let_go_at_different_times():
    def exists(group):
        with suppress(ValueError):
            return bool(dist.get_backend(group))

    cpu, rank = torch.device("cpu"), dist.get_rank()
    held = [Ranks(cpu, None, 600)]
    group = held[0].control
    for letting_go in range(2):
        assert exists(group)
        if rank == letting_go:
            held.clear()
        Ranks(cpu, None, 600)
    assert not exists(group)


def test_groups_end_on_all_ranks_together_once_none_has_their_split(workers):
    workers.run(2, let_go_at_different_times)


class Unusual(nn.Module):
    """What crosses its cut has dtypes that NCCL lacks, and a conjugate that is only a flag."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4), nn.Bilinear(4, 4, 1)
        self.first.register_forward_hook(lambda _, inputs, x: ((9 * x).short(), torch.complex(x, x.sin()).conj()))
        self.register_buffer("offset", torch.ones(4, dtype=torch.int16))

    def forward(self, x):
        levels, waves = self.first(x)
        return self.second((levels + self.offset).float(), (waves * (1 + 2j)).real).square().mean()


def unusual_values():
    torch.manual_seed(0)
    stages, batch = (
        [{"device": 0, "modules": ["first"]}, {"device": 1, "modules": ["second"]}],
        {"x": torch.randn(4, 4)},
    )
    split, twin = split_and_twin(Unusual(), batch, stages=stages)
    assert_same_step(split, twin, batch)
    return split.device.type, split.backend


def test_any_dtype_travels_over_the_backend_that_the_cards_allow(workers):
    expected = ("cpu", "gloo") if KIND == "cpu" else ("cuda", "nccl" if torch.cuda.device_count() > 1 else "gloo")
    assert workers.run(2, unusual_values) == [expected] * 2


def test_the_replay_finds_calls_that_only_a_buffering_transport_survives():
    there, back = ([0, 1], "transfer"), ([1, 0], "transfer")
    assert not blocked([[there, back], [there, back]])
    assert blocked([[there, back], [back, there]]) == {0: there, 1: back}


def test_an_optimizer_made_before_a_meta_model_was_filled_is_refused():
    with torch.device("meta"):
        model = Tied()
    too_early = torch.optim.SGD(model.parameters())
    with pytest.warns(UserWarning, match="from scratch"):
        split = swt.parallelize(model, swt.plan(model, tokens(), devices="1xcpu"))
    split.forward_backward(**tokens())
    with pytest.raises(InputError, match="Make the optimizer afterwards"):
        too_early.step()


def test_restarted_ranks_agree_on_a_name_that_the_dead_ones_never_used():
    store, patience, names = dist.HashStore(), timedelta(seconds=60), []
    for order in [2, 1, 0], [0, 1, 2]:
        with ThreadPoolExecutor(3) as pool:
            names.append(set(pool.map(lambda rank: fresh_name(store, rank, 3, patience), order)))
    assert len(names[0]) == len(names[1]) == 1 and names[0] != names[1]
