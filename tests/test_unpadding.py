"""A step skips the positions that cannot reach the loss, and gives the padded model's gradients all the same."""

import copy
from dataclasses import replace
from functools import cache, partial

import numpy as np
import padded
import pytest
import torch
import zoo
from hypothesis import given, settings
from hypothesis import strategies as st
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
from padded import LABELS, PADDINGS, Handwritten, batch_of, of_lengths
from test_attention import decoder
from torch.nn import functional as F

import shardwright.torch as swt
from shardwright import Plan
from shardwright.report.summary import unpadding
from shardwright.torch.internals import KernelObserver
from shardwright.torch.kernels import packed_attention
from shardwright.torch.runtime.load_balancing import cut_by_work, moves_between

aten = torch.ops.aten


def eager(model):
    model.set_attn_implementation("eager")
    return model


SKIPPING = {
    "llama": decoder,
    "eager llama": lambda: eager(decoder()),
    "a window": partial(decoder, "Mistral", sliding_window=3),
    **{name: lambda name=name: getattr(zoo, name)()[0] for name in ("gpt2", "bert", "lora", "mixtral")},
    "t5": lambda: zoo.t5()[0].double(),  # its scores are not scaled, and in fp32 it rounds by more than the tolerance
    "torch's encoder": padded.TorchEncoder,
    **{
        mix.__name__: partial(Handwritten, mix)
        for mix in (
            padded.fused_causal,
            padded.filled,
            padded.one_head,
            padded.heads_within_rows,
            padded.slopes,
            padded.einsums,
            padded.assembled_keys,
            padded.sliced_bias,
        )
    },
    **{
        loss.__name__: partial(Handwritten, loss=loss)
        for loss in (
            *(padded.shifted, padded.times_mask, padded.unreduced, padded.selected, padded.few_classes),
            *(padded.first_token, padded.last_token, padded.gathered, padded.zeroed, padded.masked_mean),
        )
    },
}
LEAKING = {
    "convbert": lambda: zoo.convbert()[0],
    "with_penalty": partial(Handwritten, loss=padded.with_penalty),
    **{
        mix.__name__: partial(Handwritten, mix)
        for mix in (
            padded.weak_mask,
            padded.smoothed,
            padded.over_queries,
            padded.unmasked_mean,
            padded.next_token,
            padded.convolved_keys,
            padded.two_masks,
            padded.best_keys,
        )
    },
}


@cache
def prepared(name):
    torch.manual_seed(0)
    return split_and_twin((SKIPPING | LEAKING)[name](), batch_of("right", "answers"), microbatch=3)


def fresh(name):
    split, twin = prepared(name)
    split.zero_grad()
    twin.zero_grad()
    return split, twin


def flops(step):
    """Of the matrix products."""
    counts = []

    def count(op, args, kwargs, result):
        if op.overloadpacket in (aten.mm, aten.bmm, aten.addmm, aten.addmm_):
            counts.append(2 * result.numel() * args[-1].shape[-2])

    with KernelObserver(count), torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        step()
    return sum(counts)


@pytest.mark.wide
@pytest.mark.parametrize("name", SKIPPING | LEAKING)
def test_gradients_under_any_padding_and_labels(name):
    @settings(max_examples=25)
    @given(
        st.sampled_from(PADDINGS), st.sampled_from(LABELS), st.integers(2, 6), st.integers(5, 14), st.integers(0, 99)
    )
    def check(padding, labelling, rows, length, seed):
        torch.manual_seed(seed)
        assert_same_step(*fresh(name), batch_of(padding, labelling, rows, length))

    prepared(name)
    check()


@pytest.mark.wide
@pytest.mark.parametrize("name", SKIPPING)
def test_more_padding_is_no_more_work(name):
    split, twin = fresh(name)
    short, long = (of_lengths([9, 4, 6], length, prompt=2) for length in (10, 30))
    split.forward_backward(**short)
    counts = [flops(partial(split.forward_backward, **batch)) for batch in (short, long)]
    assert 0 < counts[0] == counts[1] < 0.3 * flops(partial(backward, twin, long))


def test_what_follows_the_last_attention_runs_at_the_labels_alone():
    split, _ = fresh("bert")
    batch, rows = of_lengths([9, 4, 6], 11), []
    batch["labels"][:, 1:] = -100
    split.forward_backward(**batch)
    with KernelObserver(lambda op, args, *_: rows.append(args[0].shape[1]) if op is aten.gelu.default else None):
        split.forward_backward(**batch)
    assert rows == [19, 19, 3, 3]  # in three layers and in the head


def test_predict_keeps_every_position():
    split, twin = fresh("llama")
    batch = batch_of("right", "answers")
    del batch["labels"]
    assert_close(split.predict(**batch)["logits"], twin(**batch).logits)


def test_lengths_that_were_equal_by_chance_may_differ_later():
    batch = batch_of("right", "answers")
    assert_same_step(*fresh("zeroed"), batch)
    assert_same_step(*fresh("zeroed"), batch | {"labels": batch["labels"][:, :-2]})


def test_lengths_need_no_new_capture(monkeypatch):
    split, _ = fresh("t5")
    split.forward_backward(**batch_of("right", "answers", 4, 9))
    monkeypatch.setattr(torch.export, "export", None)
    for length in 7, 13, 21:
        assert split.forward_backward(**batch_of("holes", "scattered", 4, length)).isfinite()


def test_the_variable_length_kernel_gets_the_segments(monkeypatch):
    """A stand-in does what torch's documentation says of the kernel, which only a GPU has."""
    lengths = []

    def varlen_attn(
        query, key, value, query_ends, key_ends, most_queries, most_keys, *, scale, window_size, enable_gqa=False
    ):
        assert query_ends.dtype == key_ends.dtype == torch.int32 and enable_gqa == (query.shape[1] != key.shape[1])
        own, keys = query_ends.diff().tolist(), key_ends.diff().tolist()
        assert (max(own), max(keys)) == (most_queries, most_keys)
        lengths.append(own)
        attend = partial(
            F.scaled_dot_product_attention,
            is_causal={(-1, 0): True, (-1, -1): False}[window_size],
            enable_gqa=enable_gqa,
        )
        parts = zip(query.split(own), key.split(keys), value.split(keys), strict=True)
        return torch.cat([attend(*(t.transpose(0, 1) for t in part), scale=scale).transpose(0, 1) for part in parts])

    monkeypatch.setattr("torch.nn.attention.varlen.varlen_attn", varlen_attn)
    monkeypatch.setattr(packed_attention, "_has_flash", lambda tensor: True)
    monkeypatch.setattr(packed_attention, "takes_flash", lambda dtype, masked, widths: not masked)
    for name, expected in ("llama", [8, 1, 5]), ("bert", [9, 2, 6]):
        assert_same_step(*fresh(name), of_lengths([9, 2, 6]))
        assert lengths[-1] == expected


def composed(name, options):
    torch.manual_seed(0)
    split, twin = split_and_twin(SKIPPING[name](), of_lengths([100, 20, 30, 25, 40, 9]), **options)
    for padding, labelling in ("right", "answers"), ("left", "all real"), ("holes", "padding too"):
        assert_same_step(split, twin, batch_of(padding, labelling, 6, 13))
    long = of_lengths([9, 4, 6, 5, 5, 7], 30)
    return flops(partial(split.forward_backward, **long)) / flops(partial(backward, twin, long))


@pytest.mark.wide
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", {"pp": 2, "microbatch": 2, "recompute": "full"}),
        ("t5", {"pp": 2, "microbatch": 2, "schedule": "zero-bubble"}),
        ("eager llama", {"tp": 2}),
        ("t5", {"tp": 2, "recompute": "full"}),
        ("lora", {"dp": 2, "state": "sharded"}),
    ],
)
def test_it_composes(workers, name, options):
    assert sum(workers.run(2, composed, name, options)) < 0.35


def with_a_busy_replica(factor_of_rank):
    """Returns this rank's FLOPs."""
    torch.manual_seed(0)
    rank, scale = torch.distributed.get_rank(), torch.tensor(1.0)

    def loss(model, **batch):
        return scale * model(**batch).loss

    shares = [of_lengths([200, 190, 180, 170]), of_lengths([20, 9, 30, 12], prompt=5)]
    model = decoder(hidden_size=256, intermediate_size=1024)
    split, twin = split_and_twin(model, shares[0], loss, dp=2, batch=8, state="replicated")
    split.forward_backward(**shares[split.dp_rank])
    split.zero_grad()
    scale.fill_(factor_of_rank[rank])
    count = flops(partial(split.forward_backward, **shares[rank]))
    labels = [(share["labels"][:, 1:] >= 0).sum() for share in shares]
    for share, own, factor in zip(shares, labels, factor_of_rank, strict=True):
        (twin(**share).loss * factor * own / sum(labels)).backward()
    assert_same_gradients(split, twin)
    return count


def test_rows_go_to_an_idle_replica(workers):
    busy, idle = workers.run(2, with_a_busy_replica, (1.0, 1.0))
    assert 0.8 < busy / idle < 1.25


def test_rows_stay_where_the_replicas_losses_differ(workers):
    busy, idle = workers.run(2, with_a_busy_replica, (1.0, 3.0))
    assert busy > 8 * idle


def planned_on_own_rows():
    rank = torch.distributed.get_rank()
    model, example = decoder(), of_lengths([200, 20 + 150 * rank, 30, 9], 200)
    twin = copy.deepcopy(model)
    split = swt.parallelize(model, swt.plan(model, example, devices=f"2x{KIND}", pp=2 - rank, tp=1))
    assert_same_step(split, twin, of_lengths([50, 20, 31, 9]))
    return split.plan.pp


def test_ranks_that_plan_on_different_rows_take_the_first_ones_plan(workers):
    assert workers.run(2, planned_on_own_rows) == [2, 2]


def tokens_of_microbatches(split, batch):
    counts = []
    split.forward_backward(**batch)
    lookup = aten.embedding.default
    with KernelObserver(lambda op, args, *_: counts.append(args[1].numel()) if op is lookup else None):
        split.forward_backward(**batch)
    return counts


def test_microbatches_have_equal_work_and_keep_their_budget():
    example = of_lengths([41, 11, 11, 11, 11, 11, 11, 21])
    split, twin = split_and_twin(decoder(), example, microbatch=4)
    assert tokens_of_microbatches(split, example) == [60, 60]
    assert split.plan.unpadding.budget(4).tokens == 40 + 3 * 15
    long = of_lengths([41] * 8)
    assert tokens_of_microbatches(split, long) == [80] * 4
    split.zero_grad()
    assert_same_step(split, twin, long)


@given(st.lists(st.integers(0, 50), min_size=1, max_size=20), st.integers(1, 120), st.integers(1, 6))
def test_a_cut_has_each_row_once_and_keeps_the_budget(lengths, budget, fewest):
    parts = cut_by_work(np.array(lengths, float), np.array(lengths, float), budget, fewest)
    assert sorted(row for part in parts for row in part) == list(range(len(lengths)))
    assert all(parts) and len(parts) >= min(fewest, len(lengths))
    assert max(sum(lengths[row] for row in part) for part in parts) <= max(budget, *lengths)


@given(st.lists(st.lists(st.integers(1, 50), min_size=1, max_size=6), min_size=2, max_size=5), st.integers(0, 20))
def test_rows_move_only_to_shorten_the_step(replicas, overhead):
    totals, moves = [sum(rows) for rows in replicas], moves_between(replicas, overhead)
    for source, target, rows in moves:
        assert 0 < len(set(rows)) == len(rows) < len(replicas[source])
        totals[source] -= (moved := sum(replicas[source][row] for row in rows))
        totals[target] += moved + overhead
    assert len({replica for move in moves for replica in move[:2]}) == 2 * len(moves)
    assert not moves or max(totals) < max(map(sum, replicas))


def test_a_plan_is_priced_for_the_real_lengths(tmp_path):
    model, lengths = decoder(hidden_size=256, intermediate_size=512), [512, 100, 60, 128]
    full, real = (swt.plan(model, of_lengths(each, prompt=20), devices="1xcpu") for each in ([512] * 4, lengths))
    assert real.unpadding.mean[:3] == (512, 199, 180) and 2.3 < real.unpadding.gain < 3.5
    assert 0.3 < real.estimate.step_s / full.estimate.step_s < 0.45
    assert "of a row's 512 positions, 199 are computed, and 180 after the last attention" in unpadding(real)[0]
    real.save(tmp_path / "plan.json")
    assert Plan.load(tmp_path / "plan.json").unpadding == real.unpadding


def test_a_plan_allows_for_a_row_that_fills_the_examples_shape():
    plan = swt.plan(decoder(), of_lengths([100, 20, 30], 1024), devices="1xcpu", microbatch=1)
    assert plan.unpadding.budget(1).tokens == 1024 and plan.unpadding.mean.tokens == 49


def test_long_rows_of_packed_documents_are_priced_from_a_few_queries():
    tokens, positions = torch.zeros(2, 2, 2020, dtype=torch.long), torch.arange(2020).expand(2, -1) % 101
    plan = swt.plan(
        decoder(), {"input_ids": tokens[0], "labels": tokens[1], "position_ids": positions}, devices="1xcpu"
    )
    assert plan.unpadding.mean.pairs == pytest.approx(20 * 101**2, rel=0.05)


def test_padding_is_computed_where_the_host_is_the_limit():
    """With dropout a GPU takes each row in a call of its own."""
    example = of_lengths([512, *range(10, 73)])
    plans = [
        swt.plan(
            decoder(attention_dropout=rate, hidden_size=512, intermediate_size=2048),
            example,
            devices="1xh100",
            precision="bf16",
        )
        for rate in (0.0, 0.1)
    ]
    assert [plan.unpads for plan in plans] == [True, False] and "Padding is computed" in unpadding(plans[1])[0]


def test_a_plan_can_keep_the_padding():
    model, batch = decoder(), of_lengths([9, 4, 6], 30)
    plan = planned_once(model, batch, microbatch=3)
    split = swt.parallelize(model, replace(plan, unpadding=replace(plan.unpadding, enabled=False)))
    assert tokens_of_microbatches(split, batch) == [90]


@pytest.mark.wide
def test_lengths_need_no_new_compilation(monkeypatch):
    """A piece is compiled for the first length, and then once more for any."""
    graphs, compile_ = [], torch.compile

    def noting(graph, inputs):
        graphs.append(graph)
        return graph.forward

    monkeypatch.setattr(torch, "compile", lambda function, **_: compile_(function, backend=noting))
    split, twin = split_and_twin(decoder(), of_lengths([12] * 3), compile=True)
    counts = []
    for lengths in [9, 4, 6], [11, 7, 5], [3, 10, 8], [12, 12, 2], [5, 3, 3]:
        assert_same_step(split, twin, of_lengths(lengths, prompt=2))
        counts.append(len(graphs))
    assert 0 < counts[1] == counts[-1]


def test_bf16():
    batch = of_lengths([40, 9, 22], prompt=4)
    split, twin = split_and_twin(decoder(), batch, precision="bf16")
    loss = split.forward_backward(**batch).item()
    assert split.plan.unpads and loss == pytest.approx(
        backward_in_bf16(twin.to(split.device), batch, split.device), rel=0.01
    )
    assert_same_gradients(split, twin, tolerance=0.03)
