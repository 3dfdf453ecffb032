"""Recomputation, deferred weight gradients, copied parameters and compiling leave the gradients as they were."""

import copy
import gc
from dataclasses import replace

import pytest
import torch
import zoo
from oracle import KIND, assert_close, assert_same_gradients, assert_same_step, own_device, planned_once
from torch import nn
from torch.nn import functional as F

import shardwright.torch as swt
from shardwright import InputError
from shardwright.torch.verify.determinism import full_precision
from shardwright.torch.verify.measure import peak_tensor_bytes


def forced(model, batch, deferred=0, recompute=(), **pins):
    """One process, with choices that the planner would not make for it."""
    plan = swt.plan(model, batch, devices=f"1x{KIND}", microbatch=2, schedule="zero-bubble", **pins)
    stages = [
        replace(s, recompute=recompute, pace=replace(s.pace, in_flight=2, deferred=deferred)) for s in plan.stages
    ]
    return swt.parallelize(copy.deepcopy(model), replace(plan, stages=tuple(stages)))


class Noisy(nn.Module):
    """Each block draws, updates a batch norm, and reads a buffer that it changes."""

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.norm = nn.Conv1d(4, 4, 3, padding=1), nn.BatchNorm1d(4)
            self.register_buffer("level", torch.ones(()))

        def forward(self, x):
            hidden = F.dropout(self.norm(self.conv(x)).relu_(), 0.3) * self.level
            self.level.add_(0.1 * hidden.detach().mean())
            return x + (hidden + torch.randn_like(x)).sin()

    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(*(self.Block() for _ in range(3)))

    def forward(self, x):
        return self.blocks(x).square().mean()


@pytest.mark.parametrize(("deferred", "recompute"), [(0, (1, 1)), (2, (2, 1, 5)), (1, ())])
def test_a_replay_draws_the_same_numbers_and_updates_buffers_once(deferred, recompute):
    torch.manual_seed(0)
    model, batch = Noisy().double(), {"x": torch.randn(6, 4, 5).double()}
    splits, losses = [forced(model, batch), forced(model, batch, deferred, recompute)], []
    for split in splits:
        torch.manual_seed(1)
        losses.append(split.forward_backward(**batch))
    assert_close(*losses)
    assert_same_gradients(splits[1], splits[0].model, 1e-10)
    assert_close(*(dict(split.named_buffers()) for split in splits))
    assert splits[1].model.blocks[0].norm.num_batches_tracked == 3


class Products(nn.Module):
    """Every way in which a weight meets its input."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.sparse = nn.Embedding(9, 4, padding_idx=1), nn.Embedding(9, 4, sparse=True)
        self.plain, self.frozen_bias, self.hooked = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4)
        self.frozen_bias.bias.requires_grad_(False)
        self.matrix, self.bias = nn.Parameter(torch.randn(4, 4).t()), nn.Parameter(torch.randn(4))
        self.stack = nn.Parameter(torch.randn(1, 4, 4))

    def forward(self, tokens):
        x = self.plain(self.table(tokens).transpose(0, 1)).relu_().transpose(0, 1)
        x = self.hooked(self.frozen_bias(x + self.sparse(tokens))) @ self.matrix @ self.stack
        x = torch.addmm(self.bias, x.flatten(0, 1).tanh(), self.matrix)
        return F.cross_entropy(F.linear(x, self.table.weight) + F.linear(x, self.sparse.weight), tokens.flatten())


@pytest.mark.parametrize(("deferred", "recompute"), [(0, ()), (3, ()), (2, (3, 3))])
def test_weight_gradients_of_every_kind_of_product(deferred, recompute):
    model, batch = Products().double(), {"tokens": torch.randint(9, (6, 5))}
    split = forced(model, batch, deferred, recompute)
    for each in model, split.model:
        each.hooked.weight.register_hook(lambda gradient: 3 * gradient)
    for _ in range(2):
        assert_same_step(split, model, batch, tolerance=1e-10)


def test_a_deferred_gradient_is_not_taken_over_by_a_parameter():
    class Shifted(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.shift = nn.Linear(4, 4), nn.Parameter(torch.randn(3, 4))

        def forward(self, x):
            return (self.layer(x) + self.shift.unsqueeze(0)).square().sum()

    model, batch = Shifted(), {"x": torch.randn(4, 3, 4)}
    stage = (plan := swt.plan(model, batch, devices=f"1x{KIND}", microbatch=1, schedule="zero-bubble")).stages[0]
    plan = replace(plan, stages=(replace(stage, pace=replace(stage.pace, deferred=3)),))
    assert_same_step(swt.parallelize(copy.deepcopy(model), plan), model, batch)


def test_a_weight_pass_frees_what_it_held_without_the_collectors_help():
    model, batch = Products().double(), {"tokens": torch.randint(9, (6, 5))}
    split = forced(model, batch, deferred=3)
    split.forward_backward(**batch)
    gc.disable()
    try:
        peaks = [peak_tensor_bytes(lambda n=n: [split.forward_backward(**batch) for _ in range(n)], []) for n in (1, 4)]
    finally:
        gc.enable()
    assert peaks[1] < 1.1 * peaks[0]


def test_a_gradients_memory_is_used_again_only_once_the_user_has_let_go_of_it():
    model, batch = nn.Sequential(nn.Linear(512, 512), nn.Linear(512, 1)), {"input": torch.randn(2, 512)}
    split = swt.parallelize(model, swt.plan(model, batch, devices="1xcpu", loss=mean_output), loss=mean_output)
    split.forward_backward(**batch)
    kept = model[0].weight.grad[3]
    values, addresses = kept.clone(), []
    for _ in range(2):
        split.zero_grad()
        split.forward_backward(input=torch.randn(2, 512))
        addresses.append(model[0].weight.grad.data_ptr())
    assert torch.equal(kept, values) and addresses[0] == addresses[1]


def test_a_replay_keeps_the_callers_autocast():
    torch.manual_seed(0)
    model, batch = (
        nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 8), nn.Linear(8, 1)),
        {"input": torch.randn(4, 8)},
    )
    plan = swt.plan(model, batch, devices=f"1x{KIND}", microbatch=2, loss=mean_output)
    splits = []
    for recompute, deferred in ((), 0), ((1, 1), 2):
        stage = replace(plan.stages[0], recompute=recompute, pace=replace(plan.stages[0].pace, deferred=deferred))
        splits.append(swt.parallelize(copy.deepcopy(model), replace(plan, stages=(stage,)), loss=mean_output))
        with torch.autocast(splits[-1].device.type, torch.bfloat16):
            splits[-1].forward_backward(**batch)
    assert_same_gradients(splits[1], splits[0].model, 1e-6)


def test_verify_compares_without_tf32_whatever_the_model_asks_for():
    products = torch.backends.cuda.matmul
    products.allow_tf32 = True
    with full_precision():
        inside = products.allow_tf32, torch.backends.cudnn.allow_tf32
    after, products.allow_tf32 = products.allow_tf32, False
    assert (inside, after) == ((False, False), True)


def mean_output(model, input):
    return model(input).float().square().mean()


def copied_position_bias():
    torch.manual_seed(0)
    model, make_batch, _ = zoo.t5()
    # A GPU's fast links would not make copying worth while for so small a model.
    plan = planned_once(model, make_batch(4, 120), kind="cpu", microbatch=2, stages_per_device=2, recompute="full")
    twin, split = copy.deepcopy(model), swt.parallelize(model, plan, device=own_device())
    tables = [name for name, _ in split.named_parameters() if "relative_attention_bias" in name]
    assert len(tables) == 2 and split.plan.copied == tuple(tables)
    for length in 120, 9:
        assert_same_step(split, twin, make_batch(4, length))
    return [split.model.get_parameter(name).grad.tolist() for name in tables]


def test_t5s_position_tables_are_copied_and_their_gradients_summed(workers):
    first, second = workers.run(2, copied_position_bias)
    assert first == second


def test_compiled_stages_give_the_gradients_of_uncompiled_ones(monkeypatch):
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.Dropout(), nn.LayerNorm(8)) for _ in range(3)]
    model, batch = nn.Sequential(*blocks, nn.Linear(8, 1)), {"input": torch.randn(4, 8)}
    compiled, compile_ = [], torch.compile
    monkeypatch.setattr(torch, "compile", lambda code, **options: compiled.append(code) or compile_(code, **options))
    splits, pins = [], {"devices": f"1x{KIND}", "loss": mean_output, "microbatch": 2, "recompute": "full"}
    for option in False, True:
        splits.append(
            swt.parallelize(copy.deepcopy(model), swt.plan(model, batch, compile=option, **pins), loss=mean_output)
        )
        torch.manual_seed(1)
        splits[-1].forward_backward(**batch)
    assert len(compiled) == 2  # for all the blocks, and for the loss
    assert splits[1].plan.estimate.step_s < splits[0].plan.estimate.step_s
    assert_same_gradients(splits[1], splits[0].model)


def test_profiling_needs_no_weights_and_times_each_distinct_block_once(timings, monkeypatch):
    from shardwright.torch.profile.clock import Clock

    with torch.device("meta"):
        model, make_batch, _ = zoo.gpt2()
    batch, state = make_batch(4, 8), torch.get_rng_state()
    plan = swt.plan(model, batch, devices="2xcpu", pp=2, microbatch=2, profile=True)
    assert plan.costs == "profiled" and torch.equal(state, torch.get_rng_state())
    shapes = {parameter.shape for parameter in model.parameters()}
    assert len(list(timings.iterdir())) == len(shapes) + 4  # the embeddings, a block, our head and plain FSDP's
    monkeypatch.delattr(Clock, "means_s")
    assert swt.plan(model, batch, devices="2xcpu", pp=2, microbatch=2, profile=True) == plan
    with pytest.raises(InputError, match="times this machine"):
        swt.plan(model, batch, devices="2xv100", profile=True)


def test_cpu_devices_get_the_threads_of_their_ranks(monkeypatch):
    from shardwright.cost import device_catalogue

    monkeypatch.setattr(device_catalogue, "usable_cores", lambda: 8)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    one_thread = device_catalogue.cluster_of(2, "cpu").device(0).fp32_flops_per_s

    def speed(count):
        return device_catalogue.cluster_of(count, "cpu").device(0).fp32_flops_per_s / one_thread

    assert (speed(1), speed(16)) == (8, 0.5)
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    assert (speed(2), speed(4)) == (3, 2)
