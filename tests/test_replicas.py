"""Replicas of a pipeline give one process's gradients on all their shares together."""

import copy
from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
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
from test_losses import EXACT, tagged, tagger
from test_runtime import Tied, tokens
from torch import nn
from torch.distributed.tensor import DTensor

import shardwright.torch as swt
from shardwright import InputError, RankError
from shardwright.core.schedule import Pace
from shardwright.pipeline import collective_buckets


def same_step(split, twin, batch, rows, loss=None, tolerance=1e-4, **accumulation):
    """`rows` is how many of the batch's each replica takes."""
    value = split.forward_backward(**{name: tensor.split(rows)[split.dp_rank] for name, tensor in batch.items()})
    assert value.item() == pytest.approx(backward(twin, batch, loss, **accumulation), rel=tolerance)
    assert_same_gradients(split, twin, tolerance)


def gpt2_on_two_by_two():
    for state in "replicated", "sharded":
        torch.manual_seed(0)
        model, make_batch, _ = zoo.gpt2()
        split, twin = split_and_twin(model, make_batch(8, 9), dp=2, microbatch=2, state=state, split="even")
        assert (split.dp_rank, split.dp_size, split.plan.pp) == (dist.get_rank() % 2, 2, 2)
        assert all(isinstance(parameter, DTensor) == (state == "sharded") for parameter in split.parameters())
        for rows in [4, 4], [5, 1], [0, 3]:  # the calls add up, and a replica may have nothing
            same_step(split, twin, make_batch(sum(rows), 9), rows)
        assert_close(split.clip_grad_norm_(0.1), nn.utils.clip_grad_norm_(twin.parameters(), 0.1))
        assert_same_gradients(split, twin)


@pytest.mark.wide
def test_uneven_labels_and_ties_on_two_replicas_of_two_devices(workers):
    workers.run(4, gpt2_on_two_by_two)


def train(state, make_optimizer):
    small, collective_buckets.SMALL_BYTES = collective_buckets.SMALL_BYTES, 300  # so that some sums start early
    model = Tied().double()
    model.head.weight, model.scale = nn.Parameter(model.head.weight.clone()), nn.Parameter(torch.ones(()).double())
    model.blocks.register_forward_hook(lambda _, inputs, output: output * model.scale)
    twin = Tied().double()
    twin.head.weight, twin.scale = nn.Parameter(twin.head.weight.clone()), nn.Parameter(torch.ones(()).double())
    twin.blocks.register_forward_hook(lambda _, inputs, output: output * twin.scale)
    split = swt.parallelize(model, swt.plan(model, tokens(), devices=f"3x{KIND}", dp=3, state=state, microbatch=1))
    optimizers = [make_optimizer(each.parameters(), lr=0.05) for each in (split, twin)]
    for step in range(3):
        same_step(split, twin, tokens(step), [3, 1, 2], tolerance=1e-7)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad(set_to_none=step != 1)
    collective_buckets.SMALL_BYTES = small
    again = swt.parallelize(model, swt.plan(model, tokens(), devices=f"3x{KIND}", pp=3))
    assert again.evaluate(**tokens()).item() == pytest.approx(twin(**tokens()).item(), rel=1e-7)


@pytest.mark.parametrize(
    ("state", "optimizer"),
    [
        ("replicated", "Adafactor"),
        ("sharded", "SGD"),
        ("sharded", "AdamW"),
        ("sharded", "Adam"),
    ],
)
def test_optimizers_follow_one_process(workers, state, optimizer):
    workers.run(3, train, state, getattr(torch.optim, optimizer))


def edit_shards():
    split, twin = split_and_twin(Tied().double(), tokens(), dp=2, state="sharded")
    with torch.no_grad():
        for model in split.model, twin:
            model.blocks[0][0].weight.mul_(2)
    same_step(split, twin, tokens(), [3, 3], tolerance=1e-9)
    for parameter in split.parameters():
        parameter.data = parameter.data - parameter.grad
    with pytest.raises((InputError, RankError), match="in place"):
        split.evaluate(**tokens())


def test_shards_may_be_changed_in_place_and_only_so(workers):
    workers.run(2, edit_shards)


def losses_over_replicas():
    for name in "class weights", "sum over rows", "sum over a clamped count", "selected mean", "three terms":
        torch.manual_seed(0)

        def loss(model, x, y, t, formula=EXACT[name]):
            return formula(model, model(x), y, t)

        split, twin = split_and_twin(tagger(), tagged(), loss, dp=2, microbatch=2)
        same_step(split, twin, tagged(), [2, 4], loss, 1e-10)
        same_step(split, twin, tagged(4), [2, 2], loss, 1e-10)  # the second replica has no labels

    def over_a_median(model, x, y, t):
        return model(x).square().sum() / t.median()

    with pytest.raises(InputError, match=r"median.*only sums"):
        split_and_twin(tagger(), tagged(), over_a_median, dp=2)


def test_losses_count_over_all_replicas(workers):
    workers.run(2, losses_over_replicas)


def mixing_and_dropout():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8, bias=False), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 1)).double()
    batch = {"input": torch.randn(6, 4).double()}

    def loss(model, input):
        return model(input).square().mean()

    split, twin = split_and_twin(model, batch, loss, dp=2, microbatch=2)
    same_step(split, twin, batch, [4, 2], loss, 1e-10, microbatch=2)
    noisy = nn.Sequential(nn.Linear(1, 256), nn.Dropout())
    split, _ = split_and_twin(
        noisy, {"input": torch.ones(2, 1)}, lambda model, input: model(input).sum(), dp=2, microbatch=1
    )
    split.forward_backward(input=torch.ones(2, 1))
    return model[1].running_mean.tolist(), set(noisy[0].bias.grad.tolist())


def test_mixing_models_accumulate_and_replicas_draw_their_own_masks(workers):
    first, second = workers.run(2, mixing_and_dropout)
    assert first == second and first[1] == {0, 2, 4}


def whole_batch_on_every_rank():
    def loss(model, x):
        return model(x).square().sum()

    torch.manual_seed(0)
    batch = {"x": torch.randn(5, 4).double()}
    split, twin = split_and_twin(nn.Linear(4, 3).double(), batch, loss, dp=2, microbatch=1)
    with split.record() as spans:
        assert_same_step(split, twin, batch, loss)
    assert sum(span.kind == "forward" for span in spans) == 3  # the first replica's rows
    assert_same_step(split, twin, {"x": batch["x"][:1]}, loss)
    assert_close(split.evaluate(**batch), loss(twin, **batch))
    assert_close(split.predict(batch["x"]), twin(batch["x"]))
    with pytest.warns(UserWarning, match="seed the data loader"):
        assert_close(split.evaluate(batch["x"][dist.get_rank() :: 2]), loss(twin, **batch))
    with pytest.raises(InputError, match="Unpack the batch"):
        swt.parallelize(split.model, split.plan, loss=lambda model, x, y: 0).evaluate([batch["x"]] * 2)
    logging = swt.parallelize(split.model, split.plan, loss=loss)
    assert logging.dp_rank == dist.get_rank()  # to read it changes nothing
    with pytest.raises(InputError, match=r"same 3 examples.*not a mean"):
        logging.evaluate(batch["x"][:3])
    assert_close(logging.evaluate(**batch), loss(twin, **batch))

    shares = torch.zeros(2, 2, 3 * 4096, 4).double()
    shares[1, 0, 0, 1] = 9  # they differ where no sample looks
    for _ in range(2):
        assert_close(logging.evaluate(shares[dist.get_rank()]), loss(twin, shares))

    mixing = nn.Sequential(nn.Linear(4, 3, bias=False), nn.BatchNorm1d(3), nn.Tanh()).double()
    batch = {"x": torch.randn(6, 4).double()}
    split, twin = split_and_twin(mixing, batch, mean := lambda model, x: loss(model, x) / len(x), dp=2, microbatch=2)
    assert_same_step(split, twin, batch, mean, microbatch=2)


def test_a_script_that_knows_nothing_of_replicas_has_its_batches_dealt_out(workers):
    workers.run(2, whole_batch_on_every_rank)


def optimizer_of_an_earlier_split():
    def loss(model, x):
        return model(x).square().mean()

    split, _ = split_and_twin(nn.Linear(4, 3), {"x": torch.randn(4, 4)}, loss, dp=2, state="sharded")
    optimizer = torch.optim.SGD(split.parameters())
    swt.parallelize(split.model, split.plan, loss=loss).forward_backward(torch.ones(4, 4))
    with pytest.raises(InputError, match="Make the optimizer afterwards"):
        optimizer.step()


def test_an_optimizer_that_holds_an_earlier_splits_shards_is_refused(workers):
    workers.run(2, optimizer_of_an_earlier_split)


def branch_on_the_size_of_the_batch():
    def loss(model, x):
        return model(x).square().mean() * (3 if x.shape[0] > 4 else 1)

    torch.manual_seed(0)
    x = torch.randn(6, 4).double()
    split, twin = split_and_twin(nn.Linear(4, 3).double(), {"x": x}, loss, dp=2, microbatch=2)
    for rows in [3, 3], [2, 2], [2, 3], [1, 4]:
        same_step(split, twin, {"x": x[: sum(rows)]}, rows, loss)
    assert_same_step(split, twin, {"x": x}, loss)
    with pytest.raises(InputError, match="branches on their number"):  # it could be two shares, or the whole
        split.forward_backward(x=x[:3])


def test_a_branch_on_the_size_of_the_batch_sees_all_the_shares(workers):
    workers.run(2, branch_on_the_size_of_the_batch)


def shares_with_schedules_of_their_own():
    """At this pace, the schedules for one microbatch and for three finish their stages in different orders."""

    def loss(model, x):
        return model(x).square().mean()

    torch.manual_seed(0)
    model, batch = nn.Sequential(*(nn.Linear(4, 4) for _ in range(4))), {"x": torch.randn(4, 4)}
    stages, twin = [{"device": at % 2, "modules": [str(at)]} for at in range(4)], copy.deepcopy(model)
    plan = planned_once(model, batch, loss=loss, dp=2, microbatch=1, schedule="zero-bubble", stages=stages)
    paced = tuple(replace(stage, pace=Pace(1, 1, 1, in_flight=4, deferred=1)) for stage in plan.stages)
    with mock.patch.object(collective_buckets, "SMALL_BYTES", 0):
        split = swt.parallelize(model, replace(plan, stages=paced), loss=loss)
    for rows in [2, 2], [1, 3]:
        same_step(split, twin, batch, rows, loss)


def test_sums_never_come_before_a_transfer_on_one_replica_and_after_it_on_another(workers):
    workers.run(4, shares_with_schedules_of_their_own)


def frozen_hooked_and_sharded():
    model = Tied().double()
    model.embed.requires_grad_(False)
    split, twin = split_and_twin(model, tokens(), dp=2, state="sharded")
    assert [layer.weight.to_local().shape for layer in (model.embed, model.blocks[0][0])] == [(11, 8), (4, 8)]
    for each in model, twin:
        each.embed.requires_grad_(True)
    same_step(split, twin, tokens(), [3, 3], tolerance=1e-9)
    assert_close(split.clip_grad_norm_(0.1), nn.utils.clip_grad_norm_(twin.parameters(), 0.1))
    with pytest.raises(InputError, match="Plan with optimizer='adafactor'"):
        torch.optim.Adafactor(split.parameters()).step()
    for each in model, twin:
        each.embed.weight.register_hook(torch.zeros_like)
    with pytest.raises(InputError, match="hook would not run"):
        split.forward_backward(**tokens())
    with pytest.raises(InputError, match="would drop its gradient hook"):
        swt.parallelize(twin, split.plan)


def test_frozen_weights_stay_whole_and_shards_refuse_hooks_and_adafactor(workers):
    workers.run(2, frozen_hooked_and_sharded)


def test_the_planner_takes_zero1_only_for_memory_or_for_a_gain_in_time():
    with torch.device("meta"):
        models = [nn.Sequential(*(nn.Linear(8192, 8192) for _ in range(layers))) for layers in (4, 22)]
    plan = partial(swt.plan, example=torch.ones(64, 8192), devices="8xrtx2080ti", pp=2, tp=1, microbatch=4)
    plans = [plan(models[0], batch=4096), plan(models[1], batch=4096), plan(models[0])]  # the last is mostly its update
    assert [(each.dp, each.sharded, each.estimate.fits) for each in plans] == [(4, False, True), *[(4, True, True)] * 2]
    with pytest.raises(InputError, match="not Adafactor"):
        swt.plan(models[0], torch.ones(64, 8192), devices="8xrtx2080ti", pp=2, state="sharded", optimizer="adafactor")


def mixed_precision_with_frozen_layers():
    torch.manual_seed(0)
    model, make_batch, _ = zoo.llama()
    model.model.embed_tokens.requires_grad_(False)
    model.model.layers[:2].requires_grad_(False)
    batch, twin = make_batch(4, 9), copy.deepcopy(model)
    split = swt.parallelize(model, swt.plan(model, batch, devices=f"2x{KIND}", precision="bf16", split="even"))
    optimizer = torch.optim.AdamW(parameter for parameter in split.parameters() if parameter.requires_grad)
    loss = split.forward_backward(**batch).item()
    exact = copy.deepcopy(twin)(**batch).loss.item()
    assert loss != exact and loss == pytest.approx(backward_in_bf16(twin, batch, split.device), rel=1e-3)
    assert_same_gradients(split, twin, 0.03)
    assert {parameter.dtype for parameter in split.parameters()} == {torch.float32}
    optimizer.step()
    first, last = split.plan.estimate.devices
    assert first.gradient_bytes == first.optimizer_bytes == 0 < last.gradient_bytes


def test_bf16_keeps_fp32_weights_and_a_rank_may_have_nothing_to_train(workers):
    workers.run(2, mixed_precision_with_frozen_layers)


def predictions():
    torch.manual_seed(0)
    model, make_batch, _ = zoo.t5()
    batch = make_batch(5, 9)
    split, twin = split_and_twin(model, batch, microbatch=2)
    outputs, expected = split.predict(**batch), twin.eval()(**batch)
    assert_close(dict(outputs), {name: expected[name].detach() for name in ("logits", "encoder_last_hidden_state")})


def test_every_rank_gets_the_models_outputs(workers):
    workers.run(2, predictions)
