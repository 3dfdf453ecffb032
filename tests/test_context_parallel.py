"""Ranks that share the tokens of each microbatch give one process's loss and gradients."""

import copy
from collections import Counter
from dataclasses import replace
from unittest import mock

import padded
import pytest
import torch
import torch.distributed as dist
import transformers
import zoo
from oracle import assert_close, assert_same_gradients, assert_same_step, planned_once
from test_tensor_parallel import built
from test_unpadding import LEAKING, SKIPPING
from torch import nn

import shardwright.torch as swt

ATTENTIONS = "all-to-all", "all-gather"


def windowed():
    config = transformers.MistralConfig(
        vocab_size=zoo.VOCABULARY, num_key_value_heads=1, sliding_window=4, **zoo.LAYERS
    )
    return transformers.MistralForCausalLM(config), zoo.language, None


def with_convolutions():
    """Its first layer mixes positions in a way that cannot be split."""
    sizes = {"vocab_size": zoo.VOCABULARY, "num_key_value_heads": 2, "layer_types": ["conv", "full_attention"]}
    config = transformers.Lfm2Config(**zoo.LAYERS | sizes | {"num_hidden_layers": 2, "block_auto_adjust_ff_dim": False})
    return transformers.Lfm2ForCausalLM(config), zoo.language, None


def split_by(attention, model, example, loss=None, **pins):
    twin, plan = copy.deepcopy(model), planned_once(model, example, loss=loss, **{"cp": 2} | pins)
    return swt.parallelize(model, replace(plan, cp_attention=attention), loss=loss), twin


def same_gradients(family, attention, pins):
    model, make_batch, loss = built(family)
    split, twin = split_by(attention, model, make_batch(4, 9), loss, **pins)
    for rows, length in (4, 9), (1, 13):  # gradients add up over the calls
        assert_same_step(split, twin, make_batch(rows, length), loss)
    assert_close(split.clip_grad_norm_(0.1), nn.utils.clip_grad_norm_(twin.parameters(), 0.1))
    assert_same_gradients(split, twin)


@pytest.mark.parametrize("attention", ATTENTIONS)
def test_gradients_on_two_ranks(workers, attention):
    workers.run(2, same_gradients, zoo.llama, attention, {})


@pytest.mark.exhaustive
@pytest.mark.parametrize("attention", ATTENTIONS)
@pytest.mark.parametrize("family", [zoo.mixtral, zoo.t5, zoo.vit, with_convolutions])
def test_gradients_of_other_families(workers, family, attention):
    workers.run(2, same_gradients, family, attention, {})


def ragged_batches(family, attention, pins):
    model, _, _ = built(family)
    split, twin = split_by(attention, model, padded.batch_of("right", "answers"), **pins)
    for padding, labelling in zip(padded.PADDINGS, (*padded.LABELS, "answers"), strict=True):
        assert_same_step(split, twin, padded.batch_of(padding, labelling, rows=3, length=11))
    batch = padded.of_lengths([17])
    documents = {"position_ids": torch.cat([torch.arange(n) for n in (3, 9, 5)])[None], "use_cache": False}
    assert_same_step(split, twin, {"input_ids": batch["input_ids"], "labels": batch["labels"]} | documents)


@pytest.mark.wide
@pytest.mark.parametrize("attention", ATTENTIONS)
@pytest.mark.parametrize("family", [zoo.llama, windowed])
def test_any_padding_labels_and_documents(workers, family, attention):
    workers.run(2, ragged_batches, family, attention, {})


@pytest.mark.wide
@pytest.mark.parametrize("attention", ATTENTIONS)
@pytest.mark.parametrize(
    ("family", "pins"),
    [
        (zoo.llama, {"cp": 4, "state": "fully-sharded", "recompute": "full"}),
        (windowed, {"tp": 2}),
        (zoo.gpt2, {"pp": 2, "microbatch": 1, "schedule": "zero-bubble"}),
        (zoo.mixtral, {"dp": 2, "state": "sharded", "recompute": "selective"}),
    ],
)
def test_with_each_other_axis(workers, family, pins, attention):
    workers.run(4, ragged_batches, family, attention, pins)


def as_users_write_them(names, attention, pins):
    for name in names:
        torch.manual_seed(0)
        split, twin = split_by(attention, (SKIPPING | LEAKING)[name](), padded.batch_of("right", "answers"), **pins)
        for padding, labelling in ("right", "answers"), ("holes", "scattered"):
            assert_same_step(split, twin, padded.batch_of(padding, labelling, rows=3, length=11))


@pytest.mark.exhaustive
@pytest.mark.parametrize(("attention", "pins"), [("all-to-all", {}), ("all-gather", {}), (None, {"cp": 1, "tp": 2})])
def test_handwritten_attention_and_losses(workers, attention, pins):
    names = [name for name, build in (SKIPPING | LEAKING).items() if getattr(build, "func", None) is padded.Handwritten]
    workers.run(2, as_users_write_them, [*names, "torch's encoder", "eager llama"], attention, pins)


def losses_that_are_not_chunked():
    def with_z_loss(model, labels, **batch):
        logits, weights = model(**batch).logits.flatten(0, 1), torch.linspace(1, 2, zoo.VOCABULARY)
        return nn.functional.cross_entropy(logits, labels.flatten(), weights) + logits.logsumexp(-1).square().mean()

    def of_each_microbatch(model, labels, **batch):
        return with_z_loss(model, labels, **batch).sqrt() * model.lm_head(model.model(**batch)[0]).std(0).mean()

    for loss in with_z_loss, of_each_microbatch:
        batch = padded.batch_of("right", "answers", rows=3)
        assert_same_step(*split_by("all-to-all", built(zoo.llama)[0], batch, loss, microbatch=3), batch, loss)


@pytest.mark.wide
def test_a_loss_that_sums_over_tokens_sums_over_ranks(workers):
    workers.run(2, losses_that_are_not_chunked)


def exchanged_by_a_layer(attention):
    counts, length = [], 33  # the last position predicts nothing
    for layers in 2, 3:
        config = copy.deepcopy(zoo.llama()[0].config)
        config.num_hidden_layers = layers
        batch = padded.of_lengths([length])
        split, _ = split_by(attention, transformers.LlamaForCausalLM(config), batch)
        with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as calls:
            split.forward_backward(**batch)
        counts.append(Counter(calls=calls.call_count, entries=sum(each.args[0].numel() for each in calls.mock_calls)))
    return counts[1] - counts[0]


@pytest.mark.wide
def test_a_layers_traffic_has_its_closed_form(workers):
    config, tokens = zoo.llama()[0].config, 32
    width, key_width = config.hidden_size, config.num_key_value_heads * config.head_dim
    # Queries, keys, values and results, each way.
    by_heads = Counter(calls=8, entries=2 * tokens // 2 * (2 * width + 2 * key_width))
    assert workers.run(2, exchanged_by_a_layer, "all-to-all") == [by_heads] * 2
    # Of four chunks, one rank has the first and the last, and so needs the keys of all. The other needs three.
    by_keys = sum(workers.run(2, exchanged_by_a_layer, "all-gather"), Counter())
    assert by_keys == Counter(calls=2 * 4, entries=2 * (4 + 3) * tokens // 4 * 2 * key_width)


def dropped_entries():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 64), nn.Dropout(), nn.Linear(64, 64, bias=False))
    nn.init.eye_(model[2].weight)

    def loss(model, x):
        kept = (result := model(x)) != 0
        return result.sum(), {"alike": (kept[:, 0] == kept[:, 1]).all(-1).sum()}

    batch = {"x": torch.ones(2, 2, 64)}
    split, _ = split_by(None, model, batch, loss, microbatch=1)
    return split.forward_backward(**batch)[1]["alike"].item()


def test_ranks_draw_their_own_dropout(workers):
    assert workers.run(2, dropped_entries) == [0, 0]
