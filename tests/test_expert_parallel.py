"""Experts that are placed on ranks give one process's loss and gradients."""

import copy
from collections import Counter
from unittest import mock

import padded
import pytest
import torch
import torch.distributed as dist
import transformers
import zoo
from oracle import assert_close, assert_same_gradients, backward, planned_once, split_and_twin
from test_replicas import same_step
from test_tensor_parallel import built
from torch import nn

import shardwright.torch as swt
from shardwright import InputError

SIZES = {"vocab_size": zoo.VOCABULARY, "num_key_value_heads": 2, **zoo.LAYERS}


def with_shared_experts():
    sizes = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    config = transformers.Qwen2MoeConfig(**SIZES, **sizes, shared_expert_intermediate_size=32)
    return transformers.Qwen2MoeForCausalLM(config), zoo.language, None


def with_biases():
    config = transformers.GptOssConfig(
        **SIZES, head_dim=8, num_local_experts=4, num_experts_per_tok=2, sliding_window=4
    )
    return transformers.GptOssForCausalLM(config), zoo.language, None


def with_idle_experts():
    """Every token goes to the first rank."""
    model, make_batch, loss = zoo.mixtral()
    model.model.embed_tokens.weight.data[:, 0] = 3
    for layer in model.model.layers:
        layer.mlp.gate.weight.data[:2, 0] = 1
    return model, make_batch, loss


def train(family, pins):
    model, _, _ = built(family)
    split, twin = split_and_twin(model, padded.batch_of("right", "answers", 6), **{"ep": 2, "microbatch": 2} | pins)
    optimizers = [torch.optim.AdamW(each.parameters(), lr=0.01, eps=1e-3, foreach=True) for each in (split, twin)]
    shares = {1: ([5], [1]), 2: ([3, 3], [5, 1], [0, 2]), 4: ([2, 1, 1, 2], [3, 0, 1, 0])}[split.dp_size]
    for rows in shares:
        for _ in range(2):
            same_step(split, twin, padded.batch_of("right", "answers", sum(rows)), rows)
        assert_close(*(nn.utils.clip_grad_norm_(each.parameters(), 0.1) for each in (split, twin)))
        assert_same_gradients(split, twin)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    experts = [each for each in split.parameters() if each.ndim == 3]
    return sum(each.to_local().numel() for each in experts) / sum(each.numel() for each in experts)


@pytest.mark.parametrize(
    ("family", "state"),
    [
        (zoo.mixtral, "replicated"),
        (with_shared_experts, "fully-sharded"),
        (with_biases, "sharded"),
        (with_idle_experts, None),
    ],
)
def test_two_replicas(workers, family, state):
    assert workers.run(2, train, family, {"dp": 2, "state": state}) == [0.5, 0.5]


@pytest.mark.wide
@pytest.mark.parametrize("pins", [{"tp": 2}, {"cp": 2}])
def test_within_one_replica(workers, pins):
    assert workers.run(2, train, with_shared_experts, pins) == [0.5, 0.5]


@pytest.mark.wide
@pytest.mark.parametrize(
    ("family", "pins", "share"),
    [
        (zoo.mixtral, {"dp": 4, "ep": 4, "recompute": "full"}, 0.25),
        (zoo.mixtral, {"dp": 4, "state": "fully-sharded", "shard_degree": 4, "recompute": "selective"}, 0.25),
        (with_shared_experts, {"dp": 4, "state": "sharded"}, 0.25),
        (zoo.mixtral, {"dp": 4, "state": "replicated"}, 0.5),
        (with_biases, {"dp": 2, "tp": 2, "ep": 4}, 0.25),
        (with_shared_experts, {"tp": 2, "cp": 2, "state": "replicated"}, 0.5),
        (zoo.mixtral, {"dp": 2, "cp": 2, "ep": 4, "state": "fully-sharded"}, 0.25),
        (zoo.mixtral, {"dp": 2, "pp": 2, "schedule": "zero-bubble"}, 0.5),
    ],
)
def test_with_each_other_axis(workers, family, pins, share):
    assert workers.run(4, train, family, pins) == [share] * 4


def with_a_balance_loss(pins):
    model, _, _ = built(zoo.balanced_mixtral)
    batch = padded.batch_of("right", "all real", 4)
    split, twin = split_and_twin(model, batch, ep=2, microbatch=1, **pins)
    batch["labels"][2:] = -100  # all that a second replica has
    same_step(split, twin, batch, [4 // split.dp_size] * split.dp_size, microbatch=1, weigh=_labels)


def _labels(part):
    return int((part["labels"][:, 1:] != -100).sum())


@pytest.mark.exhaustive
@pytest.mark.parametrize("pins", [{"dp": 2}, {"tp": 2}, {"cp": 2}])
def test_a_balance_loss_is_that_of_each_microbatch(workers, pins):
    workers.run(2, with_a_balance_loss, pins)


def exchanged():
    model, _, _ = built(zoo.mixtral)
    batch = padded.of_lengths([9, 9])
    split, _ = split_and_twin(model, batch, dp=2, ep=2, microbatch=1)
    with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as calls:
        split.forward_backward(**batch)
    sent = [each.args[1] for each in calls.mock_calls]
    return Counter(calls=len(sent), rows=sum(len(each) for each in sent if each.is_floating_point()))


def test_traffic_has_its_closed_form(workers):
    """Each layer sends its counts, and each choice of each token goes there and back, in both passes."""
    config, tokens = zoo.mixtral()[0].config, 2 * 8
    layers, choices = config.num_hidden_layers, config.num_experts_per_tok
    assert sum(workers.run(2, exchanged), Counter()) == Counter(
        calls=2 * layers * 5, rows=layers * 4 * tokens * choices
    )


def through_checkpoints(folder, layouts):
    twin, _, _ = built(zoo.mixtral)
    optimizer, batch = torch.optim.AdamW(twin.parameters(), lr=0.01, eps=1e-3), padded.batch_of("right", "answers", 4)
    first = copy.deepcopy(twin)
    for number, pins in enumerate(layouts):
        model = copy.deepcopy(first)
        split = swt.parallelize(model, planned_once(model, batch, **pins))
        own = torch.optim.AdamW(split.parameters(), lr=0.01, eps=1e-3)
        if number:
            split.load_checkpoint(folder / "checkpoint", own)
        assert split.forward_backward(**batch).item() == pytest.approx(backward(twin, batch), rel=1e-4)
        for each in own, optimizer:
            each.step()
            each.zero_grad()
        split.save_checkpoint(folder / "checkpoint", own)
        split.save_pretrained(folder / "model")
        assert_close(type(twin).from_pretrained(folder / "model").state_dict(), twin.state_dict())
        with torch.device("meta"):
            empty = type(twin)(twin.config)
        loaded = swt.parallelize(empty, split.plan, weights=folder / "model").eval()
        share = {name: tensor.chunk(split.dp_size)[loaded.dp_rank] for name, tensor in batch.items()}
        assert_close(loaded.evaluate(**share), twin(**batch).loss.detach())


@pytest.mark.exhaustive
def test_checkpoints_move_between_plans(workers, tmp_path):
    layouts = [
        {"dp": 4, "ep": 2, "state": "fully-sharded"},
        {"cp": 2, "tp": 2, "ep": 4, "state": "sharded"},
        {"pp": 2, "cp": 2, "ep": 1},
        {"dp": 4, "ep": 2, "state": "replicated"},
    ]
    workers.run(4, through_checkpoints, tmp_path, layouts)


@pytest.mark.parametrize(
    ("family", "pins", "message"),
    [
        (zoo.llama, {"ep": 2}, "no experts"),
        (zoo.mixtral, {"ep": 3, "devices": "3xcpu"}, "4 experts cannot be shared among ep=3"),
        (zoo.mixtral, {"ep": 4}, "ep=4 must divide dp x cp x tp"),
        (zoo.mixtral, {"ep": 2, "optimizer": "adafactor"}, "not Adafactor"),
    ],
)
def test_refusals(family, pins, message):
    model, make_batch, _ = family()
    with pytest.raises(InputError, match=message):
        swt.plan(model, make_batch(4, 9), **{"devices": "2xcpu"} | pins)
