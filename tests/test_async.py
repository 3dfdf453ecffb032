"""Asynchronous pipelines equal one process that applies the same delayed updates."""

import copy
from dataclasses import replace
from functools import partial

import pytest
import torch
import zoo
from oracle import assert_close, assert_same_step, backward, split_and_twin
from test_runtime import Tied, tokens
from torch import nn

import shardwright.torch as swt
from shardwright import InputError
from shardwright.core.mesh import Mesh
from shardwright.core.schedule import Edge, Pace, actions_on
from shardwright.pipeline.deadlock import require_complete, require_no_deadlock
from shardwright.pipeline.schedules import SCHEDULES, Schedule
from shardwright.pipeline.schedules.list_scheduling import with_transfers
from shardwright.pipeline.timeline import predicted_timeline
from shardwright.torch.verify.measure import measure

ADAM = partial(torch.optim.AdamW, lr=0.02, eps=1e-4)
MOMENTUM = partial(torch.optim.SGD, lr=0.05, momentum=0.9)


def halving(optimizer):
    return torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)


def delayed(model, batches, staleness, max_norm=None, **options):
    """Each batch's gradient is taken at the weights of so many updates ago. Yields after each update."""
    optimizer, history = ADAM(model.parameters()), []
    scheduler = halving(optimizer)
    for batch in batches:
        history.append(copy.deepcopy(model))
        old = copy.deepcopy(history[max(len(history) - 1 - staleness, 0)])
        loss = backward(old, batch, **options)
        for parameter, its in zip(model.parameters(), old.parameters(), strict=True):
            parameter.grad = its.grad
        if max_norm:
            nn.utils.clip_grad_norm_(model.parameters(), max_norm)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        yield loss


def assert_same_weights(split, twin):
    for name, parameter in split.named_parameters():
        torch.testing.assert_close(parameter.cpu(), twin.get_parameter(name), atol=1e-5, rtol=0)


def stashing(pins, staleness):
    torch.manual_seed(0)
    split, twin = split_and_twin(Tied().double(), tokens(), schedule="async", **pins)
    assert {stage.staleness for stage in split.plan.stages} == {staleness}
    batches = [tokens(seed) for seed in range(7)]
    batches[2] = {name: tensor[:1] for name, tensor in batches[2].items()}  # fewer microbatches than were planned
    batches[4] = {name: torch.cat([tensor, batches[0][name]]) for name, tensor in batches[4].items()}  # and more
    shares = [{name: tensor[split.dp_rank :: split.dp_size] for name, tensor in each.items()} for each in batches]
    optimizer = ADAM(split.parameters())
    losses = split.stream(shares, optimizer, halving(optimizer), max_grad_norm=0.5)
    for loss, expected in zip(losses, delayed(twin, batches, staleness, 0.5), strict=True):
        assert loss.item() == pytest.approx(expected, abs=1e-5)
        assert_same_weights(split, twin)
        assert_close(split.evaluate(**shares[0]), twin(**batches[0]))  # with other batches in flight


@pytest.mark.wide
@pytest.mark.parametrize(
    ("ranks", "pins", "staleness"),
    [
        (2, {"microbatch": 3}, 1),
        (3, {"microbatch": 2, "recompute": "full"}, 2),
        (2, {"microbatch": 3, "stages_per_device": 2, "split": "even"}, 3),
        (4, {"microbatch": 1, "dp": 2}, 1),
    ],
)
def test_stashing(workers, ranks, pins, staleness):
    workers.run(ranks, stashing, pins, staleness)


def stop_and_resume(folder):
    torch.manual_seed(0)
    model, make_batch, _ = zoo.t5()
    batches = [make_batch(4, 9) for _ in range(5)]
    split, twin = split_and_twin(model.train(), batches[0], schedule="async", microbatch=2)
    optimizer, reference = ADAM(split.parameters()), delayed(twin, batches, 1)
    for step, _ in enumerate(split.stream(batches, optimizer, halving(optimizer))):
        next(reference)
        if step == 1:
            split.save_checkpoint(folder / "state", optimizer)
            saved = copy.deepcopy(twin)
            split.save_pretrained(folder / "model")
            for logits in (
                split.predict(**batches[0])["logits"],
                type(twin).from_pretrained(folder / "model")(**batches[0]).logits,
            ):
                torch.testing.assert_close(logits.cpu(), twin(**batches[0]).logits, atol=1e-3, rtol=0)
            with pytest.raises(InputError, match="in flight"):
                split.load_checkpoint(folder / "state")
        if step == 2:
            break
    assert_same_weights(split, twin)  # the batch that was on its way has left no trace
    split.load_checkpoint(folder / "state", optimizer)
    assert_same_weights(split, saved)
    assert_close(split.forward_backward(**batches[0]), saved(**batches[0]).loss)


@pytest.mark.wide
def test_a_checkpoint_and_a_break_see_the_updates_so_far(workers, tmp_path):
    workers.run(2, stop_and_resume, tmp_path)


def batch_norm_with_replicas():
    def loss(model, x):
        return model(x).square().mean()

    torch.manual_seed(0)
    blocks = (nn.Sequential(nn.Linear(4, 4, bias=False), nn.BatchNorm1d(4), nn.Tanh()) for _ in range(2))
    model, batches = nn.Sequential(*blocks).double(), [{"x": torch.randn(12, 4).double()} for _ in range(4)]
    split, twin = split_and_twin(model, batches[0], loss, schedule="async", dp=2, microbatch=3, split="even")
    optimizer = ADAM(split.parameters())
    losses = [loss.item() for loss in split.stream(batches, optimizer, halving(optimizer))]  # it deals the rows out
    assert losses == pytest.approx(list(delayed(twin, batches, 1, loss=loss, microbatch=3)))
    assert_same_weights(split, twin)
    assert [block[1].num_batches_tracked for block in model] == [8, 8]
    return [buffer.tolist() for buffer in model.buffers()]


def test_batch_norm_with_replicas(workers):
    first, *others = workers.run(4, batch_norm_with_replicas)
    assert others == [first] * 3


def in_bf16(schedule):
    """Returns the losses under bf16 and fp32. Large steps make it show if a batch got another's weights."""
    runs = []
    for precision in "bf16", "fp32":
        pins = {"schedule": schedule, "precision": precision, "microbatch": 3, "split": "even"}
        split, _ = split_and_twin(Tied(), tokens(), **pins)
        optimizer = torch.optim.SGD(split.parameters(), lr=0.5, momentum=0.5)
        runs.append([loss.item() for loss in split.stream([tokens()] * 6, optimizer)])
    return runs


@pytest.mark.parametrize("schedule", ["async", "async-predict"])
def test_bf16_follows_fp32(workers, schedule):
    rounded, exact = workers.run(2, in_bf16, schedule)[0]
    assert rounded != exact and rounded == pytest.approx(exact, rel=0.01) and max(exact) > 1.1 * min(exact)


class Chain(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Sequential(nn.Linear(4, 4), nn.Tanh()).double() for _ in range(2))

    def forward(self, x):
        return self.layers[1](self.layers[0](x)).square().mean()


def predicting(make_optimizer):
    """Two stages and two microbatches. In a round, stage 0 runs both forward passes of the next batch and both backward
    passes of this one, and stage 1 runs this batch's second microbatch and the next one's first."""
    torch.manual_seed(0)
    batches = [torch.randn(2, 4).double() for _ in range(6)]
    split, twin = split_and_twin(Chain(), {"x": batches[0]}, schedule="async-predict", microbatch=1, split="even")
    losses = list(split.stream(batches, make_optimizer(split.parameters())))

    optimizer, ahead = make_optimizer(twin.parameters()), copy.deepcopy(twin)
    for x, loss in zip(batches, losses, strict=True):
        now, total = copy.deepcopy(twin), 0
        for row, second in zip(x.split(1), (ahead.layers[1], now.layers[1]), strict=True):
            hidden = ahead.layers[0](row).detach().requires_grad_()
            total += (part := second(hidden).square().mean() / 2).item()
            part.backward()
            now.layers[0](row).backward(hidden.grad)
        assert loss.item() == pytest.approx(total, abs=1e-9)
        for parameter, *its in zip(twin.parameters(), now.parameters(), ahead.parameters(), strict=True):
            parameter.grad = sum(each.grad for each in its if each.grad is not None)
        ahead = copy.deepcopy(twin)
        for parameter, predicted in zip(twin.parameters(), ahead.parameters(), strict=True):
            predicted.grad, state = None, optimizer.state.get(parameter)
            if state and make_optimizer is MOMENTUM:
                predicted.data -= 0.05 * state["momentum_buffer"]
            elif state:
                mean, square = (
                    state["exp_avg"] / (1 - 0.9 ** state["step"].item()),
                    state["exp_avg_sq"] / (1 - 0.999 ** state["step"].item()),
                )
                predicted.data -= 0.02 * (mean / (square.sqrt() + 1e-4) + 0.01 * parameter.data)
        optimizer.step()
        optimizer.zero_grad()
    assert_same_weights(split, twin)
    with pytest.raises(InputError, match="not for this RMSprop"):
        split.stream([], torch.optim.RMSprop(split.parameters()))


def predicting_with(name):
    predicting({"adam": ADAM, "momentum": MOMENTUM}[name])


@pytest.mark.parametrize("name", ["adam", "momentum"])
def test_prediction(workers, name):
    workers.run(2, predicting_with, name)


def stream_for_long():
    torch.manual_seed(0)
    model, batch = nn.Sequential(*(nn.Linear(512, 512) for _ in range(2))), {"input": torch.ones(2, 512)}
    split, _ = split_and_twin(
        model, batch, lambda model, input: model(input).mean(), kind="cpu", schedule="async", microbatch=1
    )
    losses = split.stream([batch] * 30, MOMENTUM(split.parameters()))
    assert len(list(losses)) == 30
    return len(split._stepper.gradient_buffers.lent[2**20])


def measure_as_verify_does():
    split, twin = split_and_twin(Tied().double(), tokens(), schedule="async-predict", optimizer="sgd", microbatch=3)
    assert min(measure(split, tokens(), "sgd")) > 0
    assert_same_step(split, twin, tokens())


def test_timing_a_stream_leaves_the_weights_alone_and_the_pipeline_drained(workers):
    workers.run(2, measure_as_verify_does)


def misuse():
    torch.manual_seed(0)
    split, twin = split_and_twin(Tied().double(), batch := tokens(), schedule="async", microbatch=3)
    batches = [tokens(seed) for seed in range(3)]
    reused = ({name: batch[name].copy_(tensor) for name, tensor in each.items()} for each in batches)
    optimizer = ADAM(split.parameters())
    losses = [loss.item() for loss in split.stream(reused, optimizer, halving(optimizer))]
    assert losses == pytest.approx(list(delayed(twin, batches, 1)))
    with pytest.raises(InputError, match="edited"):
        swt.parallelize(twin, replace(split.plan, seal="edited"))
    next(split.parameters()).register_hook(torch.zeros_like)
    with pytest.raises(InputError, match="gradient hook"):
        next(split.stream(batches, optimizer))


def test_a_loader_may_reuse_its_buffers_and_hooks_and_edits_are_refused(workers):
    workers.run(2, misuse)


def test_the_memory_of_gradients_is_used_again(workers):
    assert set(workers.run(2, stream_for_long)) <= {1, 2}


@pytest.mark.parametrize("placement", [(0, 1), (0, 1, 2, 3), (0, 1, 1, 0), (0, 1, 2, 0, 1)])
@pytest.mark.parametrize("microbatches", [1, 3])
def test_rounds_cannot_deadlock_and_end_with_their_batch(placement, microbatches):
    edges = [Edge(source, target) for target in range(len(placement)) for source in range(target)]
    schedule, devices = SCHEDULES["async"](placement, edges, microbatches), max(placement) + 1
    passes = [each for batch in range(4) for each in schedule.round(batch) if each.microbatch < 4 * microbatches]
    actions = with_transfers(passes, edges)
    require_complete(actions, Schedule(placement, edges, 4 * microbatches), [Pace(1, 1)] * len(placement), True)
    require_no_deadlock(Mesh(pp=devices), [actions_on(at, actions, placement) for at in range(devices)], placement)
    batches = {action.microbatch // microbatches for action in schedule.round(5)}
    assert batches == set(range(5, 6 + schedule.staleness()))


def test_the_plan_counts_the_stash_and_is_never_asynchronous_unasked():
    model, batch = nn.Sequential(*(nn.Linear(512, 512) for _ in range(8))), {"input": torch.ones(512, 512)}
    plan = partial(swt.plan, model, batch, devices="2xcpu", pp=2, microbatch=256, split="even")
    free, drained, stashed, predicted = (plan(schedule=name) for name in (None, "1f1b", "async", "async-predict"))
    assert free.schedule != "async" and stashed.estimate.step_s < 0.8 * drained.estimate.step_s
    weights = [each.estimate.devices[0].weight_bytes for each in (drained, predicted, stashed)]
    assert weights[0] < weights[1] < weights[2] == 2 * weights[0]
    assert {span.kind for span in predicted_timeline(stashed)} >= {"forward", "backward", "update"}
    with pytest.raises(InputError, match="schedule='async'"):
        split_and_twin(Tied(), tokens())[0].stream([], None)


@pytest.mark.parametrize(
    "options",
    [{"tp": 2}, {"pp": 1}, {"pp": 2, "state": "sharded"}, {"schedule": "async-predict", "optimizer": "adafactor"}],
)
def test_what_does_not_go_with_it_is_refused(options):
    with pytest.raises(InputError, match="async"):
        swt.plan(Tied(), tokens(), devices="4xcpu", **{"schedule": "async"} | options)
