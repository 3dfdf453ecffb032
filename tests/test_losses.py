"""The loss is the whole batch's, or the model is known to mix examples."""

import pytest
import torch
import zoo
from oracle import assert_close, assert_same_step, split_and_twin
from torch import nn
from torch.nn import functional as F

import shardwright.torch as swt
from shardwright import InputError
from shardwright.torch.batch import Batch
from shardwright.torch.capture import capture
from shardwright.torch.passes import PassContext, run_passes


def tagger():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 5)).double()


def tagged(rows=6):
    y = torch.randint(5, (rows, 3))
    y[torch.rand(rows, 3) < 0.3] = -100
    y[0, 0], y[2:4] = 1, -100
    return {"x": torch.randn(rows, 3, 4).double(), "y": y, "t": torch.rand(rows, 3, 5).double()}


def entropy(out, y, **options):
    return F.cross_entropy(out.flatten(0, 1), y.flatten(), **options)


def per_token(out, y):
    return entropy(out, y, reduction="none").view_as(y)


def preference(chosen, rejected):
    return -F.logsigmoid(chosen.flatten(1).sum(1) - rejected.flatten(1).sum(1)).mean()


def both(o, t):
    return torch.cat([o, t]).tanh()


def written_halves(o, t):
    halves = o.new_zeros(2 * len(o), *o.shape[1:])
    halves[: len(o)], halves[len(o) :] = o, t
    return halves


def routed(o, t, choices=2):
    """Sorts two choices of each token, as a mixture of experts does, and brings the results back."""
    order = t[..., :2].flatten().argsort()
    return o.flatten(0, 1)[order // choices].tanh()[order.argsort()].view(len(o), -1, 5)


def ones_then_zeros(y):
    return torch.cat([y.new_ones(len(y)), y.new_zeros(len(y))])


def ones_at(like, *indices):
    return torch.zeros_like(like).index_put(indices, like.new_ones(()))


def unsorted(o, keys, **options):
    return o[order := keys.argsort()][order.argsort(**options)]


RAMP = torch.arange(50.0).double()
CLASS_WEIGHTS = torch.tensor([1.0, 2, 0.5, 3, 1]).double()

EXACT = {
    "labels": lambda m, o, y, t: entropy(o, y),
    "classes second": lambda m, o, y, t: F.cross_entropy(o.transpose(1, 2), y),
    "time first": lambda m, o, y, t: entropy(o.transpose(0, 1), y.T),
    "class weights": lambda m, o, y, t: entropy(o, y, weight=CLASS_WEIGHTS, label_smoothing=0.1),
    "nll": lambda m, o, y, t: F.nll_loss(o.log_softmax(-1).flatten(0, 1), y.flatten()),
    "soft targets": lambda m, o, y, t: F.cross_entropy(o.flatten(0, 1), t.softmax(-1).flatten(0, 1)),
    "weighted soft targets": lambda m, o, y, t: F.cross_entropy(o.mT, t.mT, CLASS_WEIGHTS, label_smoothing=0.1),
    "sum": lambda m, o, y, t: entropy(o, y, reduction="sum"),
    "sum over a constant": lambda m, o, y, t: entropy(o, y, reduction="sum") / 7,
    "sum over rows": lambda m, o, y, t: entropy(o, y, reduction="sum") / len(y),
    "sum over elements": lambda m, o, y, t: o.square().sum() / o.numel(),
    "sum over a clamped count": lambda m, o, y, t: per_token(o, y).sum() / (y >= 0).type_as(o).sum().clamp(min=1),
    "normalised weights": lambda m, o, y, t: (per_token(o, y) * ((y >= 0).double() / (y >= 0).sum())).sum(),
    "mean of row means": lambda m, o, y, t: (per_token(o, y).sum(1) / (y >= 0).sum(1).clamp(min=1)).mean(),
    "mean over rows, then a sum": lambda m, o, y, t: o.square().mean(0).sum(),
    "selected mean": lambda m, o, y, t: o[y >= 0].square().mean(),
    "selected entropy": lambda m, o, y, t: F.cross_entropy(o[y >= 0], y[y >= 0]),
    "selected mse": lambda m, o, y, t: F.mse_loss(o[kept := y >= 0], t[kept]),
    "selected, from a prior": lambda m, o, y, t: torch.kl_div(CLASS_WEIGHTS, o[y >= 0].exp(), reduction=1),
    "selected, and broadcast": lambda m, o, y, t: F.poisson_nll_loss(o[y >= 0][:, :1], t[y >= 0]),
    "written by row": lambda m, o, y, t: (ones_at(t[:, 0], torch.arange(len(y)), y.argmax(1)) * o[:, 0]).mean(),
    "masked_select": lambda m, o, y, t: per_token(o, y).masked_select(y >= 0).mean(),
    "selected by a broadcast mask": lambda m, o, y, t: o.masked_select(y[..., None] >= 0).mean(),
    "mse": lambda m, o, y, t: F.mse_loss(o, t),
    "binary": lambda m, o, y, t: F.binary_cross_entropy_with_logits(o, t),
    "batchmean": lambda m, o, y, t: F.kl_div(o.log_softmax(-1), t.softmax(-1), reduction="batchmean"),
    "cosine": lambda m, o, y, t: 1 - F.cosine_similarity(o, t, dim=-1).mean(),
    "three terms": lambda m, o, y, t: entropy(o, y) + 0.3 * F.l1_loss(o, t) - o.sum() / 100 + 2,
    "two counts": lambda m, o, y, t: (entropy(o, y) + entropy(o[:, :1], y[:, :1])) / 2,
    "stacked terms": lambda m, o, y, t: torch.stack([entropy(o, y), o.square().mean()]).mean(),
    "python sum": lambda m, o, y, t: sum([entropy(o, y), o.square().mean()]),
    "weight penalty": lambda m, o, y, t: entropy(o, y) + 0.1 * sum(p.square().sum() for p in m.parameters()),
    "learned weight": lambda m, o, y, t: entropy(o, y) * m[2].bias[0].exp() - m[2].bias[0],
    "added in place": lambda m, o, y, t: entropy(o, y).add_(o.mean()).div_(2),
    "guarded": lambda m, o, y, t: torch.where((y >= 0).any(), per_token(o, y).sum() / (y >= 0).sum(), 0.0),
    "picked by row": lambda m, o, y, t: o[torch.arange(len(y)), y.argmax(1)].square().mean(),
    "squeezed": lambda m, o, y, t: (o[:, :1].squeeze() * t[:, 0]).sum(1).mean(),
    "two views in one batch": lambda m, o, y, t: F.mse_loss(*torch.cat([o, t]).tanh().chunk(2)),
    "two halves by slices": lambda m, o, y, t: ((z := torch.cat([o, t]).tanh())[: len(y)] - z[len(y) :]).exp().mean(),
    "two halves by a split": lambda m, o, y, t: preference(*both(o, t).split(len(y))),
    "two halves by their sizes": lambda m, o, y, t: preference(*both(o, t).split([len(o), len(t)])),
    "two halves by a view": lambda m, o, y, t: preference(*both(o, t).view(2, len(y), -1)),
    "two halves from the end": lambda m, o, y, t: preference((z := both(o, t)).narrow(0, 0, len(y)), z[-len(y) :]),
    "halves picked by row": lambda m, o, y, t: both(o, t)[torch.arange(2 * len(y)), y.repeat(2, 1).argmax(1)].mean(),
    "two halves written in place": lambda m, o, y, t: preference(*written_halves(o, t).chunk(2)),
    "strided windows": lambda m, o, y, t: o.as_strided((len(y), 2, 10), (15, 5, 1)).square().mean(),
    "routed": lambda m, o, y, t: (routed(o, t) * t[:, :1]).mean(),
    "real and fake": lambda m, o, y, t: F.cross_entropy(both(o, t)[:, 0], ones_then_zeros(y)),
    "windows": lambda m, o, y, t: torch.multiply(F.unfold(o[..., None], (3, 1)), F.unfold(t[..., None], (3, 1))).mean(),
    "dot product": lambda m, o, y, t: o.square().mean((1, 2)) @ t[:, 0, 0],
    "einsum to a sum": lambda m, o, y, t: torch.einsum("bsd,bsd->", o, t),
    "squared norm": lambda m, o, y, t: (o - t).norm() ** 2,
    "true_divide": lambda m, o, y, t: torch.true_divide(o.square().sum(), len(y)),
    "soft margin": lambda m, o, y, t: F.soft_margin_loss(o, t),
    "tiled for each row": lambda m, o, y, t: (o[:, 0] * CLASS_WEIGHTS.tile(len(y), 1)).mean(),
    "one slope, time first": lambda m, o, y, t: F.prelu(o.transpose(0, 1), CLASS_WEIGHTS[2:3]).mean(),
    "padded": lambda m, o, y, t: F.pad(o, (1, 0, 0, 1)).exp().mean(),
    "einsum": lambda m, o, y, t: torch.einsum("bsd,btd->bst", o, t).square().mean(),
}

MIXED = {
    "contrastive": lambda m, o, y, t: F.cross_entropy(o[:, 0] @ t[:, 0].T, torch.arange(len(y))),
    "centred": lambda m, o, y, t: (o - o.mean(0)).square().mean(),
    "normalised input": lambda m, o, y, t: m(t[..., :4] / t.std()).square().mean(),
    "softmax over rows": lambda m, o, y, t: (o.softmax(0) * t).mean(),
    "running sum": lambda m, o, y, t: o.cumsum(0).square().mean(),
    "rolled": lambda m, o, y, t: F.mse_loss(o, t.roll(1, 0)),
    "shifted by padding": lambda m, o, y, t: F.mse_loss(o, F.pad(t, (0, 0, 0, 0, 1, -1))),
    "straddling two halves": lambda m, o, y, t: F.mse_loss(o, torch.cat([t, o])[1 : len(y) + 1]),
    "scrambled selection": lambda m, o, y, t: o[y < 9].reshape(5, -1).softmax(0).square().mean(),
    "halves of interleaved rows": lambda m, o, y, t: preference(*torch.stack([o, t], 1).flatten(0, 1).chunk(2)),
    "neighbours in two halves": lambda m, o, y, t: preference(*both(o, t).view(len(y), 2, -1).unbind(1)),
    "misplaced ones and zeros": lambda m, o, y, t: F.cross_entropy(o[:, :2].flatten(0, 1), ones_then_zeros(y)),
    "a pattern across the rows": lambda m, o, y, t: (o[:, :, 0].T.flatten() * CLASS_WEIGHTS[:3].repeat(len(y))).mean(),
    "a margin that counts rows": lambda m, o, y, t: F.multi_margin_loss(o[:, 0], t[:, 0].argmax(1), margin=len(y)),
    "windows into the next row": lambda m, o, y, t: F.pad(o, (0, 1)).as_strided((len(y), 9), (9, 1)).square().mean(),
    "routed from other tokens": lambda m, o, y, t: (routed(o, t, choices=4) * t[:, :1]).mean(),
    "sorted back in reverse": lambda m, o, y, t: F.mse_loss(unsorted(o, t[:, 0, 0], descending=True), t),
    "written by all rows": lambda m, o, y, t: (ones_at(t, torch.arange(len(y))[:, None], y.argmax(1)) * o).mean(),
    "positions as a mask": lambda m, o, y, t: (ones_at(t, torch.arange(len(y)).bool()) * o).mean(),
    "scattered from a table": lambda m, o, y, t: t[:, 0, 0].scatter(0, torch.arange(len(y)), RAMP) @ o[:, 0, 0],
    "flipped": lambda m, o, y, t: F.mse_loss(o, t.flip(0)),
    "root": lambda m, o, y, t: F.mse_loss(o, t).sqrt(),
    "product of means": lambda m, o, y, t: o.square().mean() * o.exp().mean(),
    "largest": lambda m, o, y, t: o.max(),
    "by position": lambda m, o, y, t: (o[:, 0, 0] * torch.arange(len(y))).mean(),
    "first row": lambda m, o, y, t: o[0].square().mean(),
    "scrambled": lambda m, o, y, t: (o.reshape(3, -1, 5).sum(0) * t[:, 0]).mean(),
    "misaligned": lambda m, o, y, t: F.mse_loss(o.transpose(0, 1).flatten(), t.flatten()),
    "attention over rows": lambda m, o, y, t: F.scaled_dot_product_attention(*[o.transpose(0, 1)] * 3).square().mean(),
    "einsum over rows": lambda m, o, y, t: torch.einsum("bsd,csd->bs", o, t).square().mean(),
    "triangle": lambda m, o, y, t: o[:, 0].tril().square().mean(),
    "ranked": lambda m, o, y, t: (o[:, 0, 0].sort().values * t[:, 0, 0]).mean(),
    "scaled by rows": lambda m, o, y, t: (o * len(y)).tanh().mean(),
    "loop": lambda m, o, y, t: sum(row.square().mean() for row in o) / len(y),
    "batch norm": lambda m, o, y, t: (F.batch_norm(o, None, None, training=True) * t).mean(),
}


def as_loss(formula):
    return lambda model, x, y, t: formula(model, model(x), y, t)


@pytest.mark.wide
@pytest.mark.parametrize("name", EXACT)
@pytest.mark.parametrize("microbatch", [1, 2])
def test_the_loss_is_the_whole_batchs(name, microbatch):
    loss = as_loss(EXACT[name])
    split, twin = split_and_twin(tagger(), tagged(), loss, microbatch=microbatch, stages_per_device=2)
    for rows in 6, 5:
        assert_same_step(split, twin, tagged(rows), loss, tolerance=1e-12)


@pytest.mark.parametrize("name", EXACT)
def test_the_microbatch_is_chosen_when_examples_stay_apart(name):
    assert not swt.plan(tagger(), tagged(), devices="2xcpu", loss=as_loss(EXACT[name])).microbatch_pinned


@pytest.mark.wide
@pytest.mark.parametrize("name", EXACT)
def test_a_loss_is_taken_for_a_mean_only_if_repeating_the_batch_leaves_it_as_it_is(name):
    model, batch, loss = tagger(), tagged(), as_loss(EXACT[name])
    once, twice = (loss(model, **{key: torch.cat([value] * n) for key, value in batch.items()}).item() for n in (1, 2))
    assert run_passes(capture(model, loss, Batch.of(batch)), PassContext()).averaged == (twice == pytest.approx(once))


@pytest.mark.wide
@pytest.mark.parametrize("name", MIXED)
def test_mixing_is_refused_until_the_user_chooses_and_then_accumulates(name):
    loss = as_loss(MIXED[name])
    with pytest.raises(InputError, match=r"mixes the examples.*microbatch"):
        swt.plan(tagger(), tagged(), devices="2xcpu", loss=loss)
    split, twin = split_and_twin(tagger(), tagged(), loss, microbatch=4, stages_per_device=2)
    assert_same_step(split, twin, tagged(), loss, tolerance=1e-12, microbatch=4)


def dpo_loss(model, chosen, rejected, chosen_mask, rejected_mask):
    tokens, mask = torch.cat([chosen, rejected]), torch.cat([chosen_mask, rejected_mask])
    logits = model(input_ids=tokens, attention_mask=mask).logits[:, :-1]
    scores = logits.log_softmax(-1).gather(2, tokens[:, 1:, None]).squeeze(2) * mask[:, 1:]
    return preference(scores[: len(chosen)], scores[len(chosen) :])


def preference_pairs(rows, length):
    (chosen, chosen_mask), (rejected, rejected_mask) = (zoo.text(rows, length).values() for _ in range(2))
    return {"chosen": chosen, "rejected": rejected, "chosen_mask": chosen_mask, "rejected_mask": rejected_mask}


def dpo():
    return zoo.llama()[0], preference_pairs, dpo_loss


@pytest.mark.wide
@pytest.mark.parametrize("family", [zoo.convbert, dpo])
def test_real_models_that_only_seem_to_mix_are_exact(family):
    torch.manual_seed(0)
    model, make_batch, loss = family()
    assert not swt.plan(model, make_batch(6, 7), devices="1xcpu", loss=loss).microbatch_pinned
    split, twin = split_and_twin(model, make_batch(6, 7), loss, microbatch=2)
    for rows, length in (6, 7), (5, 9):
        assert_same_step(split, twin, make_batch(rows, length), loss)


def test_pairs_that_arrive_concatenated_mix_and_so_stay_in_one_microbatch():
    loss = as_loss(lambda m, o, y, t: preference(*o.chunk(2)))
    split, twin = split_and_twin(tagger(), tagged(), loss, microbatch=2)
    assert split.plan.model.mixing and split.plan.microbatch == 6
    assert_same_step(split, twin, tagged(), loss, tolerance=1e-12)


def test_the_refusal_names_the_place():
    model = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3), nn.Linear(3, 5)).double()
    with pytest.raises(InputError, match="batch_norm in 1"):
        swt.plan(model, tagged(), devices="2xcpu", loss=as_loss(EXACT["labels"]))


@pytest.mark.parametrize("name", ["labels", "sum over a clamped count", "nan_to_num"])
def test_accumulation_weighs_by_labels_and_survives_a_microbatch_without_any(name):
    model = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3), nn.Linear(3, 5)).double()
    loss = as_loss(EXACT.get(name, lambda m, o, y, t: entropy(o, y).nan_to_num()))
    split, twin = split_and_twin(model, tagged(), loss, microbatch=2, stages_per_device=2)
    assert_same_step(split, twin, tagged(), loss, 1e-10, microbatch=2, weigh=lambda part: int((part["y"] >= 0).sum()))
    assert_close(dict(split.named_buffers()), dict(twin.named_buffers()))


def test_a_model_that_starts_to_mix_after_planning_is_refused():
    model, loss = (
        nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3), nn.Linear(3, 5)).double().eval(),
        as_loss(EXACT["mse"]),
    )
    split, twin = split_and_twin(model, tagged(), loss)
    assert_same_step(split, twin, tagged(), loss)
    with pytest.raises(InputError, match="now mixes"):
        split.train().forward_backward(**tagged(60))


def test_halves_that_pair_up_only_while_two_lengths_are_equal():
    def loss(model, first, second):
        return F.mse_loss(*model(torch.cat([first.flatten(), second.flatten()])).view(2, -1))

    def batch(*lengths):
        return {name: torch.randint(9, (6, length)) for name, length in zip(("first", "second"), lengths, strict=True)}

    program = run_passes(capture(nn.Embedding(9, 1), loss, Batch.of(batch(4, 4)), [(0, 1), (1, 1)]), PassContext())
    assert not program.mixing and program.signature.bind(Batch.of(batch(6, 6)))
    assert program.signature.bind(Batch.of(batch(2, 6))) is None


def test_a_table_that_is_as_long_as_the_batch_is_not_cut():
    def loss(model, x, y, weights):
        return entropy(model(x), y, weight=weights)

    batch = {"x": tagged(5)["x"], "y": tagged(5)["y"], "weights": CLASS_WEIGHTS}
    split, twin = split_and_twin(tagger(), batch, loss, microbatch=2)
    assert_same_step(split, twin, batch, loss, tolerance=1e-12)
