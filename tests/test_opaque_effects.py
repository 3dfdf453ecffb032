"""What an opaque call does besides returning tensors, and what it does only for some batches or in some steps."""

import copy
import random

import pytest
import torch
import torch.distributed as dist
from oracle import assert_close, assert_same_gradients, assert_same_step, split_and_twin
from test_opaque import WIDTH, Checkpointed, Net, assert_same_seeded_step, batch, lengths_of, opaque_names, smooth
from torch import nn
from torch.distributed.nn import all_gather
from torch.nn import functional
from traffic import CALLS

import shardwright.torch as swt
from shardwright import CaptureError, InputError, RankError


def appending(hidden, mask, terms):
    terms.append(hidden.square().mean() * bool(lengths_of(mask)))
    return hidden.tanh()


def replacing(hidden, mask, terms):
    terms[0] = hidden.square().mean() * bool(lengths_of(mask))
    return hidden.tanh()


def appending_for_short_rows(hidden, mask, terms):
    terms += [hidden.square().mean()] if max(lengths_of(mask)) < 3 and mask.shape[1] == 2 else []
    return hidden.tanh()


class Collecting(Net):
    def __init__(self, collect):
        super().__init__()
        self.collect = collect

    def forward(self, tokens, mask, labels):
        hidden = self.embed(tokens)
        terms = [hidden.mean()]
        return self.loss(self.collect(hidden, mask, terms), self.head.weight, labels) + sum(terms)


@pytest.mark.parametrize("collect", [appending, replacing])
def test_a_change_to_the_callers_list_is_kept(collect):
    split, twin = split_and_twin(Collecting(collect), batch())
    assert_same_step(split, twin, batch())


def test_such_a_change_that_no_probe_has_seen_is_an_error():
    split, _ = split_and_twin(Collecting(appending_for_short_rows), batch())
    split.forward_backward(**batch())
    with pytest.raises(CaptureError, match="changed a list or a dict"):
        split.forward_backward(**batch(length=2))


def test_an_opaque_loss_may_take_items_out_of_the_batch():
    def loss(model, inputs):
        return model(labels=inputs.pop("labels"), **inputs) * bool(lengths_of(inputs["mask"]))

    split, twin = split_and_twin(Net(), {"inputs": batch()}, loss)
    value = split.forward_backward(inputs=batch())
    assert_close(value, twin(**batch()).detach())


def test_a_mean_that_grows_with_the_batch_is_not_taken_for_a_sum():
    def contrastive(model, queries, keys):
        value = functional.cross_entropy(model(queries) @ model(torch.cat([keys, -keys])).T, torch.arange(len(keys)))
        return value * bool(value.item())

    torch.manual_seed(0)
    given = {"queries": torch.randn(8, WIDTH), "keys": torch.randn(8, WIDTH)}
    split, twin = split_and_twin(nn.Linear(WIDTH, WIDTH), given, contrastive, microbatch=2)
    assert split.plan.model.opaque
    assert_same_step(split, twin, given, contrastive, microbatch=2)


def require_gradient(module, arguments, result):
    result.requires_grad_(True)


def test_reentrant_checkpointing_trains_after_a_frozen_layer_whose_result_requires_a_gradient():
    model = Net(Checkpointed).requires_grad_(False)
    model.embed.register_forward_hook(require_gradient)
    for block in model.blocks[1:]:
        block.body.requires_grad_(True)
    split, twin = split_and_twin(model, batch(), stages_per_device=2, microbatch=2)
    assert opaque_names(split) == ["blocks.*.body"]
    assert_same_step(split, twin, batch())


def if_any_row_is_marked(hidden, mask):
    return hidden.tanh() if (mask == 7).any() else hidden


def dropping_past_a_share(hidden, mask):
    tokens = hidden.flatten(0, 1)
    chosen = functional.one_hot(tokens.argmax(1), WIDTH)
    kept = (chosen * chosen.cumsum(0)).sum(1) <= 0.9 * len(tokens) * bool(lengths_of(mask))
    return (tokens * kept[:, None]).view_as(hidden)


def dropping_past_a_number(hidden, mask):
    tokens = hidden.flatten(0, 1)
    kept = torch.where(tokens[:, 0] > 0)[0][:1000]
    return torch.zeros_like(tokens).index_add(0, kept, tokens[kept]).view_as(hidden) * bool(lengths_of(mask))


class ClippedGradient(torch.autograd.Function):
    @staticmethod
    def forward(context, hidden, mask):
        return hidden.clone()

    @staticmethod
    def backward(context, gradient):
        return gradient / gradient.norm() if gradient.norm() > 1e4 else gradient, None


@pytest.mark.parametrize(
    "body", [if_any_row_is_marked, dropping_past_a_share, dropping_past_a_number, ClippedGradient.apply]
)
def test_mixing_that_the_example_does_not_bring_out_is_found(body):
    model = Net()
    model.blocks[1].body = body
    assert swt.plan(model, batch(), devices="1xcpu").model.mixing


class Pooling(nn.Module):
    def __init__(self, pool):
        super().__init__()
        self.layer, self.pool = nn.Linear(WIDTH, WIDTH), pool

    def forward(self, features, numbers):
        return self.pool(self.layer(features), numbers).square().mean()


def up_to_the_longest(hidden, lengths):
    return hidden[:, : int(lengths.max())].mean(1)


def by_the_first_task(hidden, tasks):
    return hidden[:, int(tasks[0])]


def each_by_its_own(hidden, numbers):
    return torch.stack([row[number] for row, number in zip(hidden, numbers.tolist(), strict=True)])


@pytest.mark.parametrize(
    ("pool", "number", "mixes"),
    [(up_to_the_longest, 3, True), (by_the_first_task, 0, True), (each_by_its_own, 0, False)],
)
def test_a_number_that_all_the_examples_rows_share_is_varied(pool, number, mixes):
    given = {"features": torch.randn(4, 5, WIDTH), "numbers": torch.full((4,), number)}
    assert bool(swt.plan(Pooling(pool), given, devices="1xcpu").model.mixing) == mixes


def mean_of_the_chosen(hidden, chosen):
    return hidden[chosen].mean() if chosen.any() else 0.0


def test_a_term_may_be_a_plain_zero_for_some_batches():
    def loss(model, features, chosen):
        return (hidden := model(features)).square().mean() + mean_of_the_chosen(hidden, chosen)

    given = {"features": torch.randn(4, WIDTH), "chosen": torch.ones(4, dtype=torch.bool)}
    split, twin = split_and_twin(nn.Linear(WIDTH, WIDTH), given, loss)
    for chosen in True, False:
        assert_same_step(split, twin, given | {"chosen": torch.full((4,), chosen)}, loss)


def cropped(hidden, numbers):
    return hidden[:, : random.randint(1, 40)]


def test_a_draw_may_set_a_size():
    given = {"features": torch.randn(4, 40, WIDTH), "numbers": torch.zeros(4)}
    split, twin = split_and_twin(Pooling(cropped), given)
    assert_same_seeded_step(split, twin, given)


def test_a_forward_pass_may_replace_a_module():
    def loss(model, features):
        if isinstance(model[1], nn.ReLU) and features.isfinite().all():
            model[1] = nn.Tanh()
        return model(features).square().mean()

    given = {"features": torch.randn(4, WIDTH)}
    split, twin = split_and_twin(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU()), given, loss)
    for _ in range(2):
        assert_same_step(split, twin, given, loss)


def test_sparse_tensors():
    class OnAGraph(nn.Linear):
        def forward(self, features):
            return torch.sparse.mm(self.edges, super().forward(features)).square().mean()

    model, given = OnAGraph(WIDTH, WIDTH), {"features": torch.randn(4, WIDTH)}
    model.edges = torch.ones(4, 4).tril().to_sparse()
    assert_same_step(*split_and_twin(model, given), given)
    with pytest.raises(InputError, match="sparse_coo tensor, which cannot be cut into rows"):
        swt.plan(model, {"features": torch.eye(WIDTH).to_sparse()}, devices="1xcpu")
    model.register_buffer("more_edges", model.edges)
    with pytest.raises(InputError, match="more_edges is sparse"):
        swt.plan(model, given, devices="1xcpu")


class EveryThirdStep(nn.Module):
    def __init__(self, written):
        super().__init__()
        self.written, self.steps, self.scale = written, 0, nn.Parameter(torch.ones(WIDTH))
        self.register_buffer("shift", torch.zeros(WIDTH))

    def forward(self, hidden, mask):
        self.steps += 1
        if self.steps % 3 == 0:
            getattr(self, self.written).data.add_(1)
        return hidden * self.scale + self.shift


def writing_late(name):
    model = Net(lambda: smooth)
    model.blocks[2].body = EveryThirdStep(name)
    return model


def write_a_buffer_late():
    split, twin = split_and_twin(writing_late("shift"), batch(), pp=2)
    for _ in range(4):
        assert_same_step(split, twin, batch())
    return split.model.blocks[2].body.shift.tolist()


def write_a_sharded_weight_late():
    split, _ = split_and_twin(writing_late("scale"), batch(), dp=2, state="fully-sharded")
    for _ in range(2):
        split.forward_backward(**batch(seed=split.dp_rank))
    with pytest.raises((CaptureError, RankError), match=r"has changed blocks\.2\.body\.scale.*FSDP would lose that"):
        split.forward_backward(**batch(seed=split.dp_rank))


@pytest.mark.wide
def test_writes_in_a_later_step(workers):
    assert workers.run(2, write_a_buffer_late) == [[1.0] * WIDTH] * 2
    workers.run(2, write_a_sharded_weight_late)


def against_all_keys(model, queries, counted):
    keys = torch.cat(all_gather(model(queries))).flatten(1)
    own = torch.arange(len(queries)) + len(queries) * dist.get_rank()
    return functional.cross_entropy(queries.flatten(1) @ keys.T, own)


def over_the_mean_count(model, queries, counted):
    dist.all_reduce(count := counted.sum().float())
    return (model(queries).square().sum((1, 2)) * counted).sum() / (count / dist.get_world_size())


def train_with_collectives(loss, lengths):
    """Only the first rank plans, and only the second captures again."""
    torch.manual_seed(0)
    model, rank = nn.Linear(WIDTH, WIDTH), dist.get_rank()
    ddp = nn.parallel.DistributedDataParallel(copy.deepcopy(model))
    torch.manual_seed(rank)
    shares = [
        {"queries": torch.randn(4, each[rank], WIDTH), "counted": torch.arange(4) <= 2 * rank} for each in lengths
    ]
    split, _ = split_and_twin(model, shares[0], loss, dp=2)
    for share in shares:
        split.forward_backward(**share)
        loss(ddp, **share).backward()
        assert_same_gradients(split, ddp.module)
    with pytest.raises(InputError, match="calls a collective of its own"):
        split.forward_backward(**{name: tensor[: 3 + rank] for name, tensor in shares[0].items()})
    CALLS.clear()  # it has the calls that captures made too, which sent nothing


@pytest.mark.wide
@pytest.mark.parametrize(("loss", "lengths"), [(against_all_keys, [(2, 2)]), (over_the_mean_count, [(5, 5), (5, 7)])])
def test_a_loss_with_a_collective_trains_as_under_ddp(workers, loss, lengths):
    workers.run(2, train_with_collectives, loss, lengths)
