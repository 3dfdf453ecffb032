"""A linear layer and its cross entropy run in chunks, and give the plain model's loss and gradients."""

import copy
from dataclasses import replace

import pytest
import torch
from oracle import KIND, assert_close, assert_same_gradients, assert_same_step, split_and_twin
from torch import nn
from torch.nn import functional as F

import shardwright.torch as swt
from shardwright.torch.internals import KernelObserver, tree_leaves

CLASSES, ROWS, LENGTH = 37, 4, 215  # the labels of two rows are one full chunk and a short one


class Net(nn.Module):
    def __init__(self, bias=True, tied=False, frozen=()):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.head = nn.Embedding(CLASSES, 8), nn.Linear(8, CLASSES, bias)
        self.body = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 8))
        self.temperature, self.shift = nn.Parameter(torch.tensor(1.5)), nn.Parameter(torch.randn(CLASSES))
        self.register_buffer("weights", torch.rand(CLASSES) + 0.1)
        self.head.weight = self.embed.weight if tied else self.head.weight
        for name in frozen:
            getattr(self, name).requires_grad_(False)

    def hidden(self, tokens):
        return self.body(self.embed(tokens))

    def forward(self, tokens):
        return self.head(self.hidden(tokens))


def flat(logits, labels, **options):
    return F.cross_entropy(logits.reshape(-1, CLASSES), labels.reshape(-1), **options)


def by_token(model, tokens, labels):
    kept = labels >= 0
    return (F.cross_entropy(model(tokens).mT, labels, reduction="none") * kept * tokens).sum() / kept.sum()


def capped_in_place(model, tokens, labels):
    logits = model(tokens)
    logits /= 2
    return flat(3 * logits.tanh(), labels)


def banned(model, tokens, labels):
    return flat(
        model(tokens).masked_fill(torch.arange(CLASSES, device=tokens.device) > 17, -torch.inf), labels.clamp(max=17)
    )


LOSSES = {
    "plain": lambda m, tokens, labels: flat(m(tokens), labels),
    "shifted": lambda m, tokens, labels: flat(m(tokens)[:, :-1].contiguous(), labels[:, 1:]),
    "selected": lambda m, tokens, labels: F.cross_entropy(m(tokens)[labels >= 0], labels[labels >= 0], reduction="sum"),
    "classes first": lambda m, tokens, labels: F.cross_entropy(m(tokens).permute(0, 2, 1), labels),
    "log softmax": lambda m, tokens, labels: F.nll_loss(m(tokens).log_softmax(-1).flatten(0, 1), labels.flatten()),
    "capped": capped_in_place,
    "banned classes": banned,
    "learnt scale and shift": lambda m, tokens, labels: flat(m(tokens) / m.temperature + m.shift, labels),
    "smoothed": lambda m, tokens, labels: flat(m(tokens), labels, label_smoothing=0.2),
    "weighted": lambda m, tokens, labels: flat(m(tokens), labels, weight=m.weights),
    "both": lambda m, tokens, labels: flat(m(tokens), labels, weight=m.weights, label_smoothing=0.2),
    "another ignored label": lambda m, tokens, labels: flat(m(tokens), labels.clamp(min=0), ignore_index=0),
    "by token": by_token,
    "focal": lambda m, tokens, labels: flat(m(tokens), labels, reduction="none").square().mean(),
    "with a penalty": lambda m, tokens, labels: m.shift.square().sum() - 0.5 * flat(m(tokens), labels),
    "learnt factor": lambda m, tokens, labels: m.temperature * flat(m(tokens), labels),
    "transposed table": lambda m, tokens, labels: flat(m.hidden(tokens) @ m.embed.weight.T, labels),
    "computed weight": lambda m, tokens, labels: flat(F.linear(m.hidden(tokens), F.normalize(m.head.weight)), labels),
    "two heads": lambda m, tokens, labels: flat(m(tokens), labels) + 0.3 * flat(m(tokens.flip(1)), labels),
}


def examples(length=LENGTH):
    torch.manual_seed(1)
    tokens, labels = torch.randint(CLASSES, (2, ROWS, length))
    return {"tokens": tokens, "labels": labels.masked_fill(torch.rand(ROWS, length) < 0.3, -100)}


def largest_logits(split, batch, classes=CLASSES):
    """The most tokens whose logits any one tensor of a step has."""
    shapes = []
    with KernelObserver(lambda *call: shapes.extend(t.shape for t in tree_leaves(call[-1]) if torch.is_tensor(t))):
        split.forward_backward(**batch)
    return max(shape.numel() // classes for shape in shapes if shape[-1:] == (classes,))


@pytest.mark.wide
@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_runs_in_chunks_and_is_exact(name):
    split, twin = split_and_twin(Net().double(), batch := examples(), LOSSES[name], microbatch=2)
    assert_same_step(split, twin, batch, LOSSES[name], tolerance=1e-10)
    assert_close(split.evaluate(**batch), LOSSES[name](twin, **batch).detach())
    assert largest_logits(split, batch) <= 256


@pytest.mark.parametrize("name", ["plain", "focal"])
@pytest.mark.parametrize(
    "options", [{"tied": True, "bias": False}, {"frozen": ["head"]}, {"frozen": ["embed", "body"]}], ids=str
)
def test_tied_and_frozen_layers(name, options):
    split, twin = split_and_twin(Net(**options), batch := examples(), LOSSES[name], microbatch=2)
    assert_same_step(split, twin, batch, LOSSES[name])
    assert largest_logits(split, batch) <= 256


@pytest.mark.parametrize("name", ["plain", "focal", "learnt scale and shift"])
def test_a_recomputed_head_counts_once(name):
    model, batch, loss = Net(), examples(), LOSSES[name]
    plan = swt.plan(model, batch, devices=f"1x{KIND}", loss=loss, microbatch=2)
    plan = replace(plan, stages=(replace(plan.stages[0], recompute=(9,)),))
    assert_same_step(swt.parallelize(copy.deepcopy(model), plan, loss=loss), model, batch, loss)


def test_a_stage_that_defers_weight_gradients_runs_the_loss_in_chunks():
    model, batch, loss = Net(), examples(), LOSSES["plain"]
    plan = swt.plan(model, batch, devices=f"1x{KIND}", loss=loss, microbatch=2, schedule="zero-bubble")
    stages = tuple(replace(stage, pace=replace(stage.pace, deferred=2)) for stage in plan.stages)
    split = swt.parallelize(copy.deepcopy(model), replace(plan, stages=stages), loss=loss)
    assert_same_step(split, model, batch, loss)
    assert largest_logits(split, batch) <= 256


def test_a_hook_on_the_head_sees_its_gradient():
    split, twin = split_and_twin(Net(), batch := examples(), LOSSES["plain"], microbatch=2)
    for model in split.model, twin:
        model.head.weight.register_hook(lambda gradient: 3 * gradient)
    assert_same_step(split, twin, batch, LOSSES["plain"])


def test_logits_that_serve_twice_stay_whole():
    def loss(model, tokens, labels):
        logits = model(tokens)
        return flat(logits, labels) + 0.1 * logits.logsumexp(-1).square().mean()

    split, twin = split_and_twin(Net(), batch := examples(), loss, microbatch=2)
    assert_same_step(split, twin, batch, loss)


def test_a_batch_without_labels_has_gradients_of_zero():
    batch = examples(5)
    split, twin = split_and_twin(Net(), batch, LOSSES["plain"], microbatch=2)
    assert_same_step(split, twin, batch, LOSSES["plain"])
    assert split.forward_backward(batch["tokens"], torch.full_like(batch["labels"], -100)).isnan()
    assert_same_gradients(split, twin)


@pytest.mark.skipif(KIND != "cpu", reason="on a GPU it is an assertion that ends the process")
@pytest.mark.parametrize("label", [CLASSES, -1])
def test_a_label_that_is_no_class_fails(label):
    split, _ = split_and_twin(Net(), batch := examples(5), LOSSES["plain"])
    with pytest.raises((IndexError, RuntimeError), match="out of bounds"):
        split.forward_backward(batch["tokens"], torch.full_like(batch["labels"], label))


@pytest.mark.parametrize(("name", "products"), [("plain", 3), ("by token", 3), ("with a penalty", 3), ("focal", 4)])
def test_logits_are_computed_again_only_if_the_loss_is_not_linear_in_the_tokens_losses(name, products):
    split, _ = split_and_twin(Net(), batch := examples(5), LOSSES[name], microbatch=ROWS)
    split.forward_backward(**batch)
    calls = []
    with KernelObserver(lambda op, args, kwargs, result: "mm" in op.__name__ and calls.append(args[-2:])):
        split.forward_backward(**batch)
    assert sum(any(CLASSES in matrix.shape for matrix in pair) for pair in calls) == products


def split_by_classes(names, tied):
    head = ["embed", "weight"] if tied else ["head", "weight"]
    rules = [[head, ["model", None]], [["head", "bias"], ["model"]], [[".*"], None]]
    for name in names:
        split, twin = split_and_twin(
            Net(tied=tied).double(), batch := examples(), LOSSES[name], tp=2, rules=rules, microbatch=2
        )
        assert_same_step(split, twin, batch, LOSSES[name], tolerance=1e-10)
        assert largest_logits(split, batch, 19 - split.rank) == 256 and largest_logits(split, batch) <= 8, name


@pytest.mark.wide
@pytest.mark.parametrize(
    ("names", "tied"),
    [(["both", "banned classes", "learnt scale and shift", "focal"], False), (["capped", "transposed table"], True)],
)
def test_each_rank_of_a_tensor_parallel_group_chunks_its_own_classes(workers, names, tied):
    workers.run(2, split_by_classes, names, tied)
