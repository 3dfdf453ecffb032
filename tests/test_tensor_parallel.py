"""Layers that are split over a tensor-parallel group give one process's loss and gradients."""

import copy
from collections import Counter
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers
import zoo
from oracle import (
    KIND,
    assert_close,
    assert_same_gradients,
    assert_same_step,
    backward,
    backward_in_bf16,
    planned_once,
    split_and_twin,
)
from test_replicas import same_step
from torch import nn
from torch.distributed.tensor import DTensor
from torch.nn import functional
from traffic import calls_made

import shardwright.torch as swt
from shardwright import InputError, Plan, Rules
from shardwright.torch.collectives import AxisGroup
from shardwright.torch.internals import GATHERS_SEGMENTS
from shardwright.torch.kernels import matmul

FAMILIES = [zoo.t5, zoo.gpt2, zoo.llama, zoo.bert, zoo.clip_text, zoo.vit]


def built(family):
    """With biases and norms away from 0 and 1, where a mistake with them would not show."""
    torch.manual_seed(0)
    model, make_batch, loss = family()
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.data.add_(0.1 * torch.randn_like(parameter))
    return model.train(), make_batch, loss


def whole(tensor):
    return tensor.full_tensor().cpu()


def same_gradients(family, pins):
    model, make_batch, loss = built(family)
    split, twin = split_and_twin(model, make_batch(6, 9), loss, tp=2, **pins)
    for rows, length in (6, 9), (3, 9 if pins else 12):  # gradients add up over the calls
        assert_same_step(split, twin, make_batch(rows, length), loss)
    assert_close(split.clip_grad_norm_(0.1), nn.utils.clip_grad_norm_(twin.parameters(), 0.1))
    assert_same_gradients(split, twin)
    for name, parameter in split.named_parameters():
        assert torch.equal(whole(parameter), twin.get_parameter(name)), name
    matrices = [parameter for parameter in split.parameters() if parameter.ndim > 1]
    return sum(each.to_local().numel() for each in matrices) / sum(each.numel() for each in matrices)


@pytest.mark.parametrize("family", [*FAMILIES, zoo.lora, zoo.qwen3])
def test_gradients_under_tp_of_two(workers, family):
    assert max(workers.run(2, same_gradients, family, {})) < 0.56


@pytest.mark.wide
@pytest.mark.parametrize("family", FAMILIES)
def test_gradients_on_two_tp_groups_along_a_pipeline(workers, family):
    pins = {"recompute": "full", "schedule": "zero-bubble", "stages_per_device": 2} if family is zoo.t5 else {}
    workers.run(4, same_gradients, family, {"pp": 2, "microbatch": 2} | pins)


def count_collectives(family):
    counts = []
    for layers in 1, 2:
        model, make_batch, loss = built(family)
        config = copy.deepcopy(model.config)
        config.num_hidden_layers = layers
        batch = make_batch(2, 9)
        split, _ = split_and_twin(type(model)(config).train(), batch, loss, tp=2, microbatch=2)
        split.forward_backward(**batch)
        with calls_made() as calls:
            split.forward_backward(**batch)
        counts.append(Counter(name.removesuffix("_single") for _, name, *_ in calls))
    return counts[1] - counts[0]


@pytest.mark.wide
@pytest.mark.parametrize(("family", "vectors"), [(zoo.t5, 2), (zoo.gpt2, 6), (zoo.llama, 2)])
def test_a_block_takes_megatrons_two_reduce_scatters_and_all_gathers_each_way(workers, family, vectors):
    """And a sum of the gradient of each vector that it applies to a part of the tokens."""
    restacks = family is zoo.gpt2 and not GATHERS_SEGMENTS  # its fused weight and bias, and their gradients each way
    expected = Counter(reduce_scatter=4, all_gather=10 if restacks else 4, all_reduce=vectors)
    assert workers.run(2, count_collectives, family) == [expected] * 2


def products_during_reduce_scatters():
    model, make_batch, _ = built(zoo.llama)
    split, _ = split_and_twin(model, batch := make_batch(2, 9), tp=2, microbatch=2, recompute="none")
    start, overlapped = AxisGroup.start, []
    with mock.patch.object(matmul, "add_product", wraps=matmul.add_product) as products:

        def watched(group, kind, rows):
            finish, before = start(group, kind, rows), products.call_count
            return lambda: (overlapped.append(products.call_count - before), finish())

        with mock.patch.object(AxisGroup, "start", watched):
            split.forward_backward(**batch)
    return sum(overlapped) / model.config.num_hidden_layers


def test_a_weights_gradient_overlaps_both_reduce_scatters_of_a_blocks_backward_pass(workers):
    assert min(workers.run(2, products_during_reduce_scatters)) >= 2


def train_with_replicas(family, state):
    model, make_batch, _ = built(family)
    split, twin = split_and_twin(model.double(), make_batch(6, 9), tp=2, dp=2, state=state, microbatch=2)
    assert (split.dp_rank, split.dp_size) == (dist.get_rank() // 2, 2)
    optimizers = [torch.optim.AdamW(each.parameters(), lr=0.01, eps=1e-3, foreach=True) for each in (split, twin)]
    for step, rows in enumerate(([3, 3], [4, 1], [0, 2])):
        for _ in range(2):
            same_step(split, twin, make_batch(sum(rows), 9), rows)
        assert_close(split.clip_grad_norm_(0.1).float(), nn.utils.clip_grad_norm_(twin.parameters(), 0.1).float())
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad(set_to_none=step != 1)


@pytest.mark.wide
@pytest.mark.parametrize(("family", "state"), [(zoo.gpt2, "sharded"), (zoo.phi3, "sharded")])
def test_tp_with_replicas(workers, family, state):
    workers.run(4, train_with_replicas, family, state)


def assert_same_weights(split, twin):
    for name, parameter in split.named_parameters():
        value = whole(parameter) if isinstance(parameter, DTensor) else parameter.cpu()
        torch.testing.assert_close(value, twin.get_parameter(name), atol=1e-4, rtol=0)


def save_and_resume(family, folder):
    model, make_batch, _ = built(family)
    batch = make_batch(4, 9)
    split, twin = split_and_twin(model, batch, tp=2)
    fresh = copy.deepcopy(twin)

    def step(each, optimizer):
        each.forward_backward(**batch) if isinstance(each, swt.Split) else backward(each, batch)
        optimizer.step()
        optimizer.zero_grad()
        return optimizer

    def adam(each):
        return torch.optim.AdamW(each.parameters(), lr=0.01, eps=1e-3)

    own = step(twin, adam(twin))
    split.save_checkpoint(folder / "tp", step(split, adam(split)))
    split.save_pretrained(folder / "model")
    logits = twin.eval()(**batch).logits
    assert_close(split.predict(**batch)["logits"], logits)
    assert_close(type(twin).from_pretrained(folder / "model")(**batch).logits, logits)
    with torch.device("meta"):
        empty = type(twin)(twin.config).train()
    assert_same_weights(swt.parallelize(empty, split.plan, weights=folder / "model"), twin)

    for source, target, pins in ("tp", "pipeline", {"pp": 2}), ("pipeline", "tp", {"tp": 2}):
        resumed, _ = split_and_twin(copy.deepcopy(fresh), batch, **pins)
        resumed.load_checkpoint(folder / source, optimizer := adam(resumed))
        resumed.save_checkpoint(folder / target, step(resumed, optimizer))
        step(twin.train(), own)
        assert_same_weights(resumed, twin)


@pytest.mark.wide
@pytest.mark.parametrize("family", [zoo.gpt2, zoo.phi3])
def test_what_a_tp_group_saves_has_the_original_layout(workers, family, tmp_path):
    workers.run(2, save_and_resume, family, tmp_path)


def start_from_scratch():
    torch.manual_seed(dist.get_rank())
    with torch.device("meta"):
        model = zoo.gpt2()[0]
    batch = zoo.language(4, 9)
    dist.broadcast_object_list(shared := [batch])
    with pytest.warns(UserWarning, match="from scratch"):
        split = swt.parallelize(model, planned_once(model, batch, tp=2))
    twin = zoo.gpt2()[0]
    twin.load_state_dict({name: whole(value) for name, value in model.state_dict().items()})
    assert not torch.equal(twin.transformer.h[0].mlp.c_fc.weight, twin.transformer.h[2].mlp.c_fc.weight)
    assert_same_step(split, twin, shared[0])


def test_a_tp_group_starts_a_model_from_scratch(workers):
    workers.run(2, start_from_scratch)


class Dropping(nn.Module):
    """Its loss is linear in `gain` and in `scale`, whose gradients therefore show the masks."""

    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(64, 256), nn.Linear(256, 64)
        self.gain, self.scale = nn.Parameter(torch.ones(256)), nn.Parameter(torch.ones(64))

    def forward(self, x):
        hidden = functional.dropout(self.up(x) * self.gain, 0.5)
        return (functional.dropout(self.down(hidden), 0.5) * self.scale).sum()


def drop(recompute):
    torch.manual_seed(0)
    model, batch = Dropping(), {"x": torch.randn(1, 64)}
    split, _ = split_and_twin(model, batch, tp=2, recompute=recompute)
    torch.manual_seed(dist.get_rank())
    loss = split.forward_backward(**batch)
    assert_close(model.scale.grad.to_local().sum(), loss)
    assert_close(whole(model.gain.grad).sum() + (whole(model.down.bias.grad) * whole(model.down.bias)).sum(), loss)
    return (model.scale.grad.to_local() != 0).tolist(), (model.gain.grad.to_local() != 0).tolist()


@pytest.mark.parametrize("recompute", ["none", "full"])
def test_dropout_agrees_on_whole_values_and_differs_on_parts(workers, recompute):
    (first_whole, first_part), (second_whole, second_part) = workers.run(2, drop, recompute)
    assert first_whole == second_whole and 0 < sum(first_whole) < 64
    assert first_part != second_part and len(first_part) == 128


def by_random_rules(family, seed):
    """Any dimension of any parameter, as long as no head is cut."""
    model, make_batch, loss = built(family)
    draw = torch.Generator().manual_seed(seed)
    specs = {}
    for name, parameter in model.named_parameters():
        dim = int(torch.randint(-1, parameter.ndim, (), generator=draw))
        specs[name] = ["model" if at == dim and size > 1 else None for at, size in enumerate(parameter.shape)]
    split, twin = split_and_twin(model, make_batch(4, 9), loss, tp=2, rules=specs, microbatch=2)
    for name, parameter in split.named_parameters():
        assert (parameter.to_local().shape != parameter.shape) == any(specs[name]), name
    assert_same_step(split, twin, make_batch(4, 9), loss)


@pytest.mark.wide
@pytest.mark.parametrize(("family", "seed"), [(zoo.t5, 0), (zoo.gpt2, 1), (zoo.vit, 5), (zoo.mixtral, 6)])
def test_any_rules_are_exact(workers, family, seed):
    workers.run(2, by_random_rules, family, seed)


class Odd(nn.Module):
    """Groups that do not divide, classes that grow with the length, and a size that depends on values."""

    def __init__(self):
        super().__init__()
        self.first, self.each, self.norm = nn.Conv1d(4, 5, 1), nn.Conv1d(5, 5, 1, groups=5), nn.GroupNorm(5, 5)
        self.classes, self.token = nn.Linear(5, 16), nn.Parameter(torch.randn(1, 16))

    def forward(self, x, target):
        logits = self.classes(self.norm(self.each(self.first(x)).tanh()).mT)
        chosen = logits[x[:, 0] > 0]
        extra = torch.cat([chosen, self.token.expand(chosen.shape[0], -1)]).square().sum()
        return functional.cross_entropy(logits.flatten(1), target) + 0.01 * extra


def odd_ops():
    torch.manual_seed(0)
    model, batches = (
        Odd().double(),
        [{"x": torch.randn(3, 4, n).double(), "target": torch.tensor([3, 40, 75])} for n in (5, 7)],
    )
    rules = [("first|classes", ["model"]), ("token", [None, "model"]), (".*", None)]
    too_early = torch.optim.SGD(model.parameters(), lr=1.0)
    split, twin = split_and_twin(model, batches[0], tp=2, rules=rules, microbatch=3)
    for batch in batches:
        assert_same_step(split, twin, batch)
    with pytest.raises(InputError, match="Make the optimizer afterwards"):
        too_early.step()


def test_splits_that_an_op_cannot_follow(workers):
    workers.run(2, odd_ops)


def in_bf16():
    model, make_batch, _ = built(zoo.gpt2)
    batch = make_batch(4, 9)
    split, twin = split_and_twin(model, batch, tp=2, precision="bf16")
    expected = backward_in_bf16(twin, batch, split.device)
    assert split.forward_backward(**batch).item() == pytest.approx(expected, rel=1e-2)
    assert_same_gradients(split, twin, 0.06)


def test_bf16(workers):
    workers.run(2, in_bf16)


def fewer_key_heads_than_ranks():
    torch.manual_seed(0)
    config = transformers.LlamaConfig(vocab_size=zoo.VOCABULARY, num_key_value_heads=2, **zoo.LAYERS)
    split, twin = split_and_twin(transformers.LlamaForCausalLM(config), zoo.language(4, 9), tp=4)
    assert split.model.model.layers[0].self_attn.q_proj.weight.to_local().shape == (8, 32)
    assert all(isinstance(parameter, DTensor) for parameter in split.parameters())
    assert_same_step(split, twin, zoo.language(4, 9))


def test_fewer_key_heads_than_ranks(workers):
    workers.run(4, fewer_key_heads_than_ranks)


@pytest.mark.wide
def test_a_plan_for_a_tp_group_survives_its_file_and_takes_less_memory(tmp_path):
    model, make_batch, _ = zoo.llama()
    plan, alone = (swt.plan(model, make_batch(4, 9), devices=f"{tp}x{KIND}", tp=tp) for tp in (2, 1))
    plan.save(tmp_path / "plan.json")
    assert Plan.load(tmp_path / "plan.json") == plan and len(plan.splits) == 9
    assert plan.estimate.devices[0].weight_bytes < 0.53 * alone.estimate.devices[0].weight_bytes


def test_transformers_own_plan_is_taken():
    model, make_batch, _ = zoo.llama()
    rules = Rules.from_tp_plan(model.config.base_model_tp_plan)
    plan = swt.plan(model, make_batch(4, 9), devices="2xcpu", tp=2, rules=rules)
    assert len(plan.splits) == 7 and plan.splits["model.layers.*.self_attn.o_proj.weight"].dim == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"devices": "3xcpu", "tp": 3}, r"4 heads cannot be split over tp=3\. Use tp=1, 2 or 4\."),
        ({"devices": "4xcpu", "tp": 4, "rules": {"layers.*.self_attn.k_proj": "colwise"}}, r"2 heads .* or replicate"),
        ({"devices": "2xcpu", "tp": 2, "rules": {"nothing": "colwise"}}, "match no parameter"),
        ({"devices": "2xcpu", "tp": 1, "rules": {"lm_head": "colwise"}}, "need tp above 1"),
        ({"devices": "2xcpu", "tp": 2, "optimizer": "adafactor"}, "not Adafactor"),
        ({"devices": "3xcpu", "tp": 2}, "cannot lay out 3xcpu"),
    ],
)
def test_what_cannot_be_split_is_refused(options, message):
    model, make_batch, _ = zoo.llama()
    with pytest.raises(InputError, match=message):
        swt.plan(model, make_batch(4, 9), **options)
