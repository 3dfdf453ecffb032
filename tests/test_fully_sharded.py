"""Under FSDP a rank holds only its shards, and the gradients are those of one process."""

import copy
import os
import random
from collections import Counter
from contextlib import nullcontext
from dataclasses import replace
from itertools import cycle, product
from unittest import mock

import nets
import pytest
import torch
import torch.distributed as dist
import zoo
from oracle import assert_close, assert_same_gradients, backward, planned_once, split_and_twin
from safetensors.torch import load_file
from test_replicas import same_step
from test_runtime import Tied, tokens
from test_selective import choosing, selective
from torch import nn
from torch.distributed.tensor import DTensor, Replicate, Shard

import shardwright.torch as swt
from shardwright import InputError, RankError
from shardwright.pipeline import collective_buckets
from shardwright.torch.collectives import AxisGroup


def keeping(plan, keeps):
    """`keeps()` gives a block's place on the scale: 0 keeps nothing, 1 its weights, and 2 its gradients too."""
    stages = []
    for stage in plan.stages:
        levels = [keeps() for _ in stage.blocks]
        blocks = [
            replace(block, keeps_weights=level > 0, keeps_gradients=level > 1)
            for block, level in zip(stage.blocks, levels, strict=True)
        ]
        pace = stage.pace if set(levels) <= {2} else replace(stage.pace, deferred=0)
        stages.append(replace(stage, blocks=tuple(blocks), pace=pace))
    return replace(plan, stages=tuple(stages))


def sharded_and_twin(model, example, loss=None, level=None, **pins):
    """Unless a `level` is given, each block has a random one."""
    draw, twin = random.Random(0), copy.deepcopy(model)
    plan = planned_once(model, example, loss=loss, **{"dp": 2, "state": "fully-sharded"} | pins)
    plan = keeping(plan, lambda: draw.choice([0, 0, 1, 2]) if level is None else level)
    with mock.patch.object(collective_buckets, "SMALL_BYTES", 3000):  # so that matrices are messages of their own
        return swt.parallelize(model, plan, loss=loss), twin


def uneven_shares(family, pins):
    torch.manual_seed(0)
    model, make_batch, loss = family()
    split, twin = sharded_and_twin(model.train(), make_batch(8, 9), loss, **{"microbatch": 2} | pins)
    assert sum(len(stage.blocks) for stage in split.plan.stages) >= 3
    for rows in ([4, 4], [5, 1], [0, 3]) if split.dp_size == 2 else ([2, 2, 2, 2], [3, 0, 1, 2]):  # the calls add up
        same_step(split, twin, make_batch(sum(rows), 9), rows, loss)
    assert_close(split.clip_grad_norm_(0.1), nn.utils.clip_grad_norm_(twin.parameters(), 0.1))
    assert_same_gradients(split, twin)


LAYOUTS = {
    "dp": (2, {}),
    "pp": (4, {"pp": 2}),
    "tp": (4, {"tp": 2}),
    "groups": (4, {"dp": 4, "shard_degree": 2}),
}
FAMILIES = [zoo.t5, zoo.gpt2, zoo.llama, zoo.phi3, zoo.qwen3, zoo.lora, zoo.bert, zoo.convbert, zoo.vit, zoo.clip_text]
FAMILIES += [zoo.whisper, zoo.mixtral, zoo.unet]


def test_gradients_equal_one_process(workers):
    workers.run(2, uneven_shares, zoo.gpt2, {})


def families_and_layouts():
    """Each family has replicas and one further layout, in turn. All 52 pairs take ten minutes."""
    if os.environ.get("SHARDWRIGHT_EVERY_LAYOUT"):
        return list(product(FAMILIES, LAYOUTS))
    first, *others = LAYOUTS
    return [(family, layout) for family, other in zip(FAMILIES, cycle(others)) for layout in (first, other)]


@pytest.mark.wide
@pytest.mark.parametrize(("family", "layout"), families_and_layouts())
def test_every_family_in_every_layout(workers, family, layout):
    ranks, pins = LAYOUTS[layout]
    workers.run(ranks, uneven_shares, family, pins)


@pytest.mark.wide
@pytest.mark.parametrize(
    ("family", "ranks", "pins"),
    [
        (zoo.gpt2, 4, {"pp": 2, "recompute": "full", "stages_per_device": 2, "schedule": "interleaved", "level": 0}),
        (zoo.llama, 4, {"pp": 2, "schedule": "zero-bubble", "microbatch": 1, "level": 2}),
        (zoo.phi3, 4, {"tp": 2, "recompute": "full"}),
    ],
)
def test_it_composes_with_schedules_and_recomputation(workers, family, ranks, pins):
    workers.run(ranks, uneven_shares, family, pins)


def zero1_in_groups():
    torch.manual_seed(0)
    split, twin = split_and_twin(Tied().double(), tokens(), dp=4, state="sharded", shard_degree=2)
    assert next(split.parameters()).placements == (Replicate(), Shard(0))
    for _ in range(2):
        same_step(split, twin, tokens(), [2, 1, 1, 2], tolerance=1e-9)


def test_zero1_shards_within_groups_too(workers):
    workers.run(4, zero1_in_groups)


class Chain(nn.Module):
    """With `backwards`, the layers run in an order that no plan has foreseen."""

    def __init__(self):
        super().__init__()
        self.start = nn.Parameter(torch.randn(3, 8))
        self.layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(4))

    def forward(self, x, backwards=False):
        view = self.start[1]  # it outlives its block
        for layer in self.layers[::-1] if backwards else self.layers:
            x = layer(x).tanh() * view
        return x.square().mean()


def count_collectives():
    counts, start = {}, AxisGroup.start
    for level in range(3):
        torch.manual_seed(0)
        model, batch = Chain(), {"x": torch.randn(6, 8)}
        model.start.requires_grad_(False)
        split, _ = sharded_and_twin(model, batch, level=level, microbatch=1, recompute="none")
        with mock.patch.object(AxisGroup, "start", autospec=True, side_effect=start) as started:
            split.forward_backward(**batch)
        counts[level] = Counter()
        for _, kind, rows in (call.args for call in started.call_args_list):
            counts[level][kind] += rows.numel()
        assert all(not each.working.untyped_storage().nbytes() for each in split._weights.fully_sharded.values())
    return counts


def test_keeping_blocks_goes_from_zero3_to_zero1(workers):
    layers, start, microbatches = 4 * (64 + 8), 4 * 8, 3  # the start's three rows are padded to four
    for counts in workers.run(2, count_collectives):
        assert counts[0] == {"all-gather": (2 * layers + start) * microbatches, "reduce-scatter": layers * microbatches}
        assert counts[1] == {"all-gather": layers + start, "reduce-scatter": layers * microbatches}
        assert counts[2] == {"all-gather": layers + start, "reduce-scatter": layers}


def another_order_on_one_replica():
    torch.manual_seed(0)
    x = torch.randn(4, 8).double()
    split, twin = sharded_and_twin(Chain().double(), {"x": x}, level=0, microbatch=1)
    for orders in (False, False), (False, True), (False, False):
        split.forward_backward(x=x.chunk(2)[split.dp_rank], backwards=orders[split.dp_rank])
        (sum(twin(*each) for each in zip(x.chunk(2), orders, strict=True)) / 2).backward()
        assert_same_gradients(split, twin, 1e-10)


def test_replicas_may_use_the_blocks_in_any_order(workers):
    workers.run(2, another_order_on_one_replica)


class Transposing(nn.Linear):
    """Autograd saves a view of the frozen weight, which no differentiable op takes as it is."""

    def forward(self, x):
        return (x @ self.weight.t() + self.bias).tanh()


def frozen_views_and_single_ops():
    def mean_square(model, x):
        return model(x).square().mean()

    torch.manual_seed(0)
    model, batch = nn.Sequential(*(Transposing(8, 8) for _ in range(4))), {"x": torch.randn(4, 8)}
    for layer in model:
        layer.weight.requires_grad_(False)
    split, twin = sharded_and_twin(model, batch, mean_square, level=0, microbatch=1)
    same_step(split, twin, batch, [2, 2], mean_square)
    with pytest.MonkeyPatch.context() as monkeypatch:
        replays, (model, make_batch, _) = choosing(monkeypatch, 0.6), zoo.llama()
        plan = keeping(planned_once(model, make_batch(4, 9), dp=2, state="fully-sharded", microbatch=1), lambda: 0)
        twin = copy.deepcopy(model)
        same_step(swt.parallelize(model, selective(plan)), twin, make_batch(4, 9), [3, 1])
        assert replays


def test_weights_are_there_again_for_whatever_the_backward_pass_reads(workers):
    workers.run(2, frozen_views_and_single_ops)


def changing_state():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(9, 6), nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 1)).double()

    def loss(model, x):
        with torch.no_grad():
            model[1].bias.mul_(0.5)
        return model(x).square().mean()

    batch = {"x": torch.randint(9, (2, 5))}
    split, twin = sharded_and_twin(model, batch, loss, level=0, microbatch=1)
    expected = twin[1].bias.detach() / 4
    for _ in range(2):
        split.forward_backward(x=batch["x"][split.dp_rank :][:1])
    assert_close(model[1].bias.full_tensor(), expected)


def test_a_parameter_that_the_forward_pass_changes_keeps_the_change(workers):
    workers.run(2, changing_state)


def in_16_bits(family, dtype, precision):
    """The same microbatches give the same terms, whether the weights are gathered or always there."""
    gradients, start = [], AxisGroup.start
    for state in "replicated", "fully-sharded":
        torch.manual_seed(0)
        model, make_batch, _ = family()
        batch, pins = make_batch(8, 9), {"dp": 2, "microbatch": 2, "precision": precision}
        make = split_and_twin if state == "replicated" else sharded_and_twin
        split, _ = make(model.to(dtype), batch, state=state, **pins)
        with mock.patch.object(AxisGroup, "start", autospec=True, side_effect=start) as started:
            split.forward_backward(**{name: rows.chunk(2)[split.dp_rank] for name, rows in batch.items()})
        gradients.append({name: each.grad for name, each in split.named_parameters() if each.requires_grad})
    for name, gradient in gradients[1].items():
        assert gradient.dtype == gradients[0][name].dtype
        torch.testing.assert_close(gradient.full_tensor(), gradients[0][name])
    return {(kind, rows.dtype) for _, kind, rows in (call.args for call in started.call_args_list)}


@pytest.mark.wide
@pytest.mark.parametrize(
    ("family", "dtype", "precision"),
    [(zoo.gpt2, torch.float32, "bf16"), (zoo.lora, torch.float32, "bf16"), (zoo.llama, torch.bfloat16, "fp32")],
)
def test_weights_are_gathered_in_bf16_and_gradients_reduced_in_fp32(workers, family, dtype, precision):
    for sent in workers.run(2, in_16_bits, family, dtype, precision):
        assert sent == {("all-gather", torch.bfloat16), ("all-gather", dtype), ("reduce-scatter", torch.float32)}


class Lars(torch.optim.Optimizer):
    """It reads norms as numbers."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for each in self.param_groups[0]["params"]:
            each.add_(each.grad, alpha=-self.defaults["lr"] * each.norm().item() / each.grad.norm().item())


def train_with(name):
    torch.manual_seed(0)
    batch = {"x": torch.randn(6, 8)}
    split, twin = sharded_and_twin(Chain(), batch, dp=3, microbatch=1)
    matrices = ([each for each in model.parameters() if each.ndim == 2] for model in (split, twin))
    optimizers = [getattr(torch.optim, name, Lars)(own, lr=0.05) for own in matrices]
    for step in range(2):
        same_step(split, twin, batch, [3, 1, 2], tolerance=1e-2 if name == "Muon" else 1e-4)  # it works in bf16
        for optimizer, model in zip(optimizers, (split, twin), strict=True):
            optimizer.step()
            model.zero_grad(set_to_none=bool(step))


@pytest.mark.parametrize("name", ["AdamW", "Muon", "Lars"])
def test_optimizers_follow_one_process(workers, name):
    workers.run(3, train_with, name)


def refuse_adafactor():
    with pytest.raises(InputError, match="Adafactor needs whole matrices"):
        train_with("Adafactor")


def test_adafactor_is_refused(workers):
    workers.run(3, refuse_adafactor)


def read_on_one_rank_and_fail():
    torch.manual_seed(0)
    batch = {"x": torch.randn(4, 8)}
    split, twin = sharded_and_twin(Chain(), batch, level=0)
    with pytest.raises(RankError, match="Make the same calls on every rank"):
        split.evaluate(**batch) if split.rank else split.model.start.norm().item()
    failing = mock.patch.object(torch.autograd, "backward", side_effect=MemoryError) if split.rank else nullcontext()
    with failing, pytest.raises((MemoryError, RankError)):
        split.forward_backward(**batch)
    same_step(swt.parallelize(split.model, split.plan), twin, batch, [2, 2])


def test_a_norm_needs_every_rank_and_the_shards_outlive_a_failed_step(workers):
    workers.run(2, read_on_one_rank_and_fail)


def fused_on_shards_of_columns():
    torch.manual_seed(0)
    model, make_batch, _ = zoo.llama()
    split, twin = split_and_twin(model, make_batch(4, 9), tp=2, dp=2, state="sharded")
    assert model.lm_head.weight.placements == (Shard(0), Shard(1))
    optimizers = [torch.optim.AdamW(each.parameters(), lr=0.01, eps=1e-3, fused=True) for each in (split, twin)]
    for _ in range(2):
        same_step(split, twin, make_batch(4, 9), [2, 2])
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


@pytest.mark.wide
def test_a_fused_optimizer_updates_shards_that_are_no_rows(workers):
    workers.run(4, fused_on_shards_of_columns)


def load_step_and_save(folder):
    from transformers import GPT2LMHeadModel

    torch.manual_seed(0)
    twin, make_batch, _ = zoo.gpt2()
    batch = make_batch(8, 9)
    if dist.get_rank() == 0:
        twin.save_pretrained(folder / "start")
    dist.barrier()

    def on_meta(**pins):
        with torch.device("meta"):
            model = GPT2LMHeadModel(twin.config)
        split = swt.parallelize(model, planned_once(model, batch, **pins), weights=folder / "start")
        return split, torch.optim.AdamW(split.parameters(), lr=0.01, eps=1e-3)

    def step(split, optimizer):
        loss = split.forward_backward(**batch) if split is not twin else backward(twin, batch)
        optimizer.step()
        optimizer.zero_grad()
        return float(loss)

    first, unsplit = (
        on_meta(dp=4, state="fully-sharded", shard_degree=2),
        (twin, torch.optim.AdamW(twin.parameters(), lr=0.01, eps=1e-3)),
    )
    own_bytes = sum(each.to_local().untyped_storage().nbytes() for each in first[0].parameters())
    assert own_bytes < 0.51 * sum(each.nbytes for each in twin.parameters())
    assert first[0].evaluate(**batch).item() == pytest.approx(twin(**batch).loss.item(), rel=1e-5)
    assert_close(first[0].predict(input_ids=batch["input_ids"])["logits"], twin(batch["input_ids"]).logits.detach())
    latest = first
    for pins in {"pp": 2, "dp": 2}, {"tp": 2, "dp": 2, "state": "fully-sharded"}, None:
        assert step(*latest) == pytest.approx(step(*unsplit), rel=1e-4)
        if pins:
            latest[0].save_checkpoint(folder / "state", latest[1])
            latest = on_meta(**pins)
            latest[0].load_checkpoint(folder / "state", latest[1])
    latest[0].save_pretrained(folder / "end")
    saved = {name: value for file in (folder / "end").glob("*.safetensors") for name, value in load_file(file).items()}
    torch.testing.assert_close(saved, dict(twin.named_parameters()), rtol=1e-3, atol=1e-4)


@pytest.mark.wide
def test_weights_checkpoints_and_saving_under_other_plans(workers, tmp_path):
    workers.run(4, load_step_and_save, tmp_path)


def from_scratch():
    torch.manual_seed(dist.get_rank())  # the copies of a shard must still be equal
    with torch.device("meta"):
        model, make_batch, _ = zoo.llama()
    torch.manual_seed(dist.get_rank())
    plan = planned_once(model, make_batch(8, 9), dp=4, state="fully-sharded", shard_degree=2)
    with pytest.warns(UserWarning, match="from scratch"):
        split = swt.parallelize(model, plan)
    assert all(isinstance(each, DTensor) for each in split.parameters())
    split._stepper.divergence_check.require_equal()
    return model.lm_head.weight.full_tensor().std().item()


@pytest.mark.wide
def test_a_model_on_the_meta_device_starts_from_its_own_initialisers(workers):
    assert workers.run(4, from_scratch) == pytest.approx([0.02] * 4, rel=0.1)


def dropout_and_batch_norm():
    """Recomputation and gathering change nothing that is random."""
    gradients = []
    for make, pins in (split_and_twin, {"state": "replicated"}), (sharded_and_twin, {"recompute": "full"}):
        torch.manual_seed(0)
        model, batch = nets.busy()
        split, _ = make(model, batch, dp=2, microbatch=2, **pins)
        split.forward_backward(**batch)
        gradients.append({name: each.grad for name, each in split.named_parameters() if each.grad is not None})
    assert_close({name: each.full_tensor() for name, each in gradients[1].items()}, gradients[0])


def test_random_ops_buffers_and_unused_layers(workers):
    workers.run(2, dropout_and_batch_norm)
