"""Attention gets no more mask than its batch needs, and gives the plain model's gradients under any mask."""

import pytest
import torch
import zoo
from oracle import KIND, assert_same_step, split_and_twin
from torch import nn
from torch.nn import functional as F

import shardwright.torch as swt
from shardwright.torch.internals import KernelObserver, tree_leaves
from shardwright.torch.kernels import attention, masks


@pytest.fixture
def calls(monkeypatch):
    """For each call of torch's attention by a split: how it was masked, and the number of key heads."""
    found = []

    class Noting:
        @staticmethod
        def scaled_dot_product_attention(query, key, value, mask, dropout, causal, **options):
            if masks.has_values(query):
                found.append(("causal" if causal else "full" if mask is None else "dense", key.shape[1]))
            return F.scaled_dot_product_attention(query, key, value, mask, dropout, causal, **options)

    monkeypatch.setattr(attention, "functional", Noting)
    monkeypatch.setattr(masks, "QUERIES_PER_BLOCK", 4)
    return found


def decoder(kind="Llama", **options):
    import transformers

    torch.manual_seed(0)
    sizes = zoo.LAYERS | {"vocab_size": zoo.VOCABULARY, "num_key_value_heads": 2, "num_hidden_layers": 2}
    config = getattr(transformers, f"{kind}Config")(**sizes | options, use_cache=False)
    return getattr(transformers, f"{kind}ForCausalLM")(config)


def full_rows(rows, length):
    tokens = torch.randint(3, zoo.VOCABULARY, (rows, length))
    return {"input_ids": tokens, "labels": tokens, "attention_mask": torch.ones_like(tokens)}


def test_each_microbatch_gets_the_mask_that_it_needs(calls):
    split, twin = split_and_twin(decoder(), batch := full_rows(4, 11), microbatch=1)
    assert_same_step(split, twin, batch)
    assert {pattern for pattern, _ in calls} == {"causal"} and (KIND != "cpu" or {heads for _, heads in calls} == {2})
    calls.clear()
    for row, padding in (1, slice(-1, None)), (2, slice(3)), (3, slice(4, 5)):  # in place, as some loaders do
        batch["attention_mask"][row, padding] = 0
    assert_same_step(split, twin, batch)
    assert sorted(pattern for pattern, _ in calls) == ["causal"] * 6 + ["dense"] * 2  # the hole has a label


def test_a_window_is_kept_once_the_rows_outgrow_it(calls):
    split, twin = split_and_twin(decoder("Mistral", sliding_window=6), full_rows(2, 6))
    for length, expected in (7, "causal"), (8, "dense"), (5, "causal"):
        calls.clear()
        assert_same_step(split, twin, full_rows(2, length))
        assert {pattern for pattern, _ in calls} == {expected}


def test_packed_documents_stay_apart(calls):
    tokens = full_rows(2, 10)["input_ids"]
    batch = {
        "input_ids": tokens,
        "labels": tokens,
        "position_ids": torch.stack([torch.arange(10), torch.arange(10) % 6]),
    }
    split, twin = split_and_twin(decoder(), batch, microbatch=1)
    assert_same_step(split, twin, batch)
    assert [pattern for pattern, _ in calls] == ["causal"] * 6  # in each of two layers, a call for each document


def lower(length):
    return torch.ones(length, length, dtype=torch.bool).tril()


def additive(length, fill):
    return torch.full((length, length), fill).triu_(1)[None, None]


def with_one_entry_flipped(length):
    mask = lower(length).clone()
    mask[1, 2] = True
    return mask


def filled(length):
    positions = torch.arange(length)
    return torch.zeros(length, length).masked_fill_(positions > positions[:, None], torch.finfo(torch.float32).min)


MASKS = {
    "lower triangle": (lower, "causal"),
    "minus infinity": (lambda length: additive(length, -torch.inf), "causal"),
    "filled in place": (filled, "causal"),
    "a penalty": (lambda length: additive(length, -2.0), "dense"),
    "zeros": (lambda length: torch.zeros(length, length), "full"),
    "one row of ones": (lambda length: torch.ones(1, 1, 1, length, dtype=torch.bool), "full"),
    "the first key alone": (lambda length: (torch.arange(length) == 0)[None], "dense"),
    "one entry flipped": (with_one_entry_flipped, "dense"),
    "a prefix": (lambda length: lower(length) | (torch.arange(length) < 2), "dense"),
    "beyond the diagonal": (lambda length: torch.ones(length, length).tril(1).bool(), "dense"),
    "upper triangle": (lambda length: lower(length).T, "dense"),
    "slopes": (
        lambda length: additive(length, -torch.inf) + torch.arange(4.0).view(4, 1, 1) * torch.arange(length),
        "dense",
    ),
}


class Attending(nn.Module):
    def __init__(self, mask, repeat=lambda heads: heads.repeat_interleave(2, dim=1)):
        super().__init__()
        self.mask, self.repeat, self.layer = mask, repeat, nn.Linear(4, 32)

    def forward(self, x):
        query, key, value = self.layer(x).unflatten(2, (8, 4)).transpose(1, 2).split([4, 2, 2], 1)
        mask = self.mask(x.shape[1])
        mask = mask if mask is None else mask.to(x.device)
        return F.scaled_dot_product_attention(query, self.repeat(key), self.repeat(value), mask).square().mean()


@pytest.mark.parametrize("name", MASKS)
def test_a_mask_is_judged_by_its_values(calls, name):
    mask, expected = MASKS[name]
    batch = {"x": torch.randn(2, 10, 4)}
    assert_same_step(*split_and_twin(Attending(mask), batch), batch)
    assert {pattern for pattern, _ in calls} == {expected}


@pytest.mark.parametrize(
    "tile",
    [lambda heads: heads.repeat(1, 2, 1, 1), lambda heads: heads[:, None].expand(-1, 2, -1, -1, -1).flatten(1, 2)],
)
def test_heads_that_are_tiled_are_not_taken_for_groups(calls, tile):
    batch = {"x": torch.randn(2, 10, 4)}
    assert_same_step(*split_and_twin(Attending(lambda length: None, tile), batch), batch)
    assert set(calls) == {("full", 4)}


def test_heads_that_are_repeated_without_a_gradient_get_none():
    batch = {"x": torch.randn(2, 10, 4)}
    repeat = torch.no_grad()(lambda heads: heads.repeat_interleave(2, dim=1))
    assert_same_step(*split_and_twin(Attending(lower, repeat), batch), batch)


@pytest.mark.parametrize("masked", [True, False])
def test_a_long_step_makes_no_length_by_length_tensor_and_no_whole_logits(masked):
    length, vocabulary, shapes = 1024, 3001, set()
    batch = full_rows(1, length)
    batch = batch if masked else {name: batch[name] for name in ("input_ids", "labels")}
    split, twin = split_and_twin(decoder(vocab_size=vocabulary), batch)
    assert_same_step(split, twin, batch)
    with KernelObserver(lambda *call: shapes.update(t.shape for t in tree_leaves(call[-1]) if torch.is_tensor(t))):
        split.forward_backward(**batch)
    assert (1, length - 1, 32) in shapes and not any(sum(size >= length - 1 for size in shape) > 1 for shape in shapes)
    assert max(shape.numel() for shape in shapes) <= length * vocabulary // 4


def test_the_planner_prices_the_mask_of_its_example():
    causal, dense = (
        swt.plan(
            decoder("Mistral", sliding_window=window),
            full_rows(2, 4097),
            devices="1xa100",
            precision="bf16",
            microbatch=2,
        ).estimate.devices[0]
        for window in (5000, 4000)
    )
    halves = 2 * 7 * (2 * 4096**2 * 32)  # in two layers, of seven products
    assert dense.flops - causal.flops == pytest.approx(halves, rel=0.001)
    mask_bytes = 2 * 4096**2 * 2
    assert mask_bytes < dense.activation_bytes - causal.activation_bytes < 1.1 * mask_bytes  # both layers share it
