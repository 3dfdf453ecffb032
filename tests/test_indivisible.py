"""A batch whose inputs are not one row for each example stays whole, whatever microbatch was asked for."""

import pytest
import torch
from oracle import assert_close, assert_same_step, split_and_twin
from torch import nn
from torch.nn import functional as F

from shardwright.torch.batch import Batch
from shardwright.torch.capture import capture
from shardwright.torch.passes import PassContext, run_passes


def llava():
    import transformers as hf

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = hf.LlavaConfig(
        text_config={**sizes, "model_type": "llama", "vocab_size": 50},
        vision_config={**sizes, "model_type": "clip_vision_model", "image_size": 8, "patch_size": 4},
        image_token_index=49,
        image_seq_length=4,
        vision_feature_layer=-1,
    )
    return hf.LlavaForConditionalGeneration(config).train()


def with_images(*counts):
    tokens = torch.randint(3, 49, (len(counts), 12))
    labels = tokens.clone()
    for row, count in enumerate(counts):
        tokens[row, 1 : 1 + 4 * count] = 49
    return {"input_ids": tokens, "labels": labels, "pixel_values": torch.randn(sum(counts), 3, 8, 8)}


def each_row_gets_its_own_images():
    split, twin = split_and_twin(llava(), with_images(1, 1, 1, 1), microbatch=2)
    for counts in (2, 0, 1, 1), (1, 0, 1, 1):
        assert_same_step(split, twin, batch := with_images(*counts))
    assert_close(split.predict(**batch)["logits"], twin(**batch).logits.detach())


@pytest.mark.wide
def test_each_row_of_a_vision_language_model_gets_its_own_images(workers):
    workers.run(2, each_row_gets_its_own_images)


def on_edges(model, x, edges):
    hidden = model(x)
    return torch.zeros_like(hidden).index_add(0, edges[1], hidden[edges[0]]).tanh().mean()


def placed(model, x, items):
    hidden = model(x)
    hidden[x[:, 0] > 0] = model(items)
    return hidden.cumsum(1).square().mean()


X = torch.randn(6, 4, generator=torch.Generator().manual_seed(0)).double()
CHOSEN = int((X[:, 0] > 0).sum())
WHOLE = {
    "edges": (on_edges, {"edges": torch.tensor([[0, 5, 3, 1, 2], [4, 0, 1, 5, 5]])}),
    "items": (placed, {"items": torch.randn(CHOSEN, 4).double()}),
    "selected targets": (lambda m, x, y: F.cross_entropy(m(x)[x[:, 0] > 0], y), {"y": torch.arange(CHOSEN) % 3}),
    "selected weights": (lambda m, x, w: (m(x)[x[:, 0] > 0] * w).sum(), {"w": torch.randn(CHOSEN, 1).double()}),
    "pooled by graph": (
        lambda m, x, graph: x.new_zeros(2, 3).index_add(0, graph, m(x)).tanh().mean(),
        {"graph": torch.tensor([0, 0, 0, 1, 1, 1])},
    ),
    "owners": (
        lambda m, x, owner: (m(x) * (torch.arange(len(x), device=x.device)[:, None] == owner).sum(1, True)).mean(),
        {"owner": torch.tensor([0, 1, 1, 0, 4, 5, 5])},
    ),
    "the first items": (lambda m, x, t: (m(x) * t[: len(x)]).mean(), {"t": torch.randn(9, 3).double()}),
    "matching rows": (lambda m, x, y: F.cross_entropy(m(x) @ m(x).T, y), {"y": torch.tensor([1, 0, 1, 0, 0, 1])}),
    "partners": (lambda m, x, other: (m(x) * m(x)[other]).mean(), {"other": torch.tensor([1, 0, 1, 0, 0, 1])}),
    "a list": (
        lambda m, x, ns: sum(r[:n].sum() for r, n in zip(m(x), ns, strict=False)) / 6,
        {"ns": [1, 2, 3, 3, 2, 1]},
    ),
    "several rows each": (lambda m, x, t: (m(x).flatten().softmax(0) * t).sum(), {"t": torch.randn(18).double()}),
    "a sum in a loop": (lambda m, x: sum(row.square().mean() for row in m(x)), {}),
}


@pytest.mark.parametrize("name", WHOLE)
@pytest.mark.parametrize("microbatch", [None, 2])
def test_a_batch_that_cannot_be_cut_stays_whole(name, microbatch):
    loss, others = WHOLE[name]
    split, twin = split_and_twin(nn.Linear(4, 3).double(), batch := {"x": X, **others}, loss, microbatch=microbatch)
    assert split.plan.microbatch == 6
    assert_same_step(split, twin, batch, loss, tolerance=1e-12)


def test_an_input_that_all_examples_share_does_not_keep_a_batch_whole():
    def loss(model, x, y, weights):
        scores = model(x) * weights
        return F.cross_entropy(scores, y, weight=weights) + (scores.gather(1, y[:, None]) * weights[y, None]).mean()

    batch = Batch.of({"x": X, "y": torch.arange(6) % 3, "weights": torch.rand(3).double()})
    mixing = run_passes(
        capture(nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3)).double(), loss, batch), PassContext()
    ).mixing
    assert "batch_norm" in mixing.cause and not mixing.indivisible


def test_microbatches_of_a_fixed_size_are_weighed_by_their_labels():
    def loss(model, x, y):
        return F.cross_entropy(torch.stack([model(row) for row in x]), y)

    batch = {"x": X, "y": torch.tensor([0, -100, 1, 2, -100, -100])}
    split, twin = split_and_twin(nn.Linear(4, 3).double(), batch, loss, microbatch=2)
    assert split.plan.microbatch == 2
    assert_same_step(split, twin, batch, loss, tolerance=1e-12)
