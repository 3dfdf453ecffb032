"""One process under plain autograd, to compare a split with. It shares no code with the product."""

import copy
import os
from dataclasses import replace

import torch
import torch.distributed as dist

import shardwright.torch as swt
from shardwright import InputError

KIND = os.environ.get("SHARDWRIGHT_TEST_KIND", "cpu")  # `pytest --gpu` sets it; the twin stays on the CPU


def model_loss(model, **batch):
    output = model(**batch)
    return output if torch.is_tensor(output) else output.loss


def world():
    return dist.get_world_size() if dist.is_initialized() else 1


def own_device():
    return "cpu" if KIND == "cpu" else f"cuda:{dist.get_rank() % torch.cuda.device_count()}"


def split_and_twin(model, example, loss=None, **pins):
    twin = copy.deepcopy(model)
    return swt.parallelize(model, planned_once(model, example, loss=loss, **pins), loss=loss), twin


def planned_once(model, example, kind=KIND, **options):
    """On the first rank alone, since there may be more ranks than cores."""
    outcome, options = (
        [None],
        {"tp": 1, "dp": 1, "cp": 1, "ep": 1} | options,
    )  # a pipeline, unless the test says otherwise
    if world() == 1 or dist.get_rank() == 0:
        try:
            outcome = [swt.plan(model, example, devices=f"{world()}x{kind}", **options)]
        except InputError as error:
            outcome = [error]
    if world() > 1:
        dist.broadcast_object_list(outcome)
    if isinstance(outcome[0], InputError):
        raise outcome[0]
    found = outcome[0].unpadding  # the planner would keep the padding of models so small
    return replace(outcome[0], unpadding=found and replace(found, enabled=True))


def backward(
    model, batch, loss=None, microbatch=None, weigh=lambda part: len(next(filter(torch.is_tensor, part.values())))
):
    """The whole batch's loss or, given `microbatch`, gradient accumulation. Returns the loss."""
    rows = len(next(filter(torch.is_tensor, batch.values())))
    parts = (
        [{k: v[at : at + microbatch] for k, v in batch.items()} for at in range(0, rows, microbatch)]
        if microbatch
        else [batch]
    )
    total = 0.0
    for part in parts:
        value = (loss or model_loss)(model, **copy.deepcopy(part))
        if weigh(part):
            value = value * (weigh(part) / sum(map(weigh, parts)))
            value.backward()
            total += value.item()
    return total


def assert_close(actual, expected):
    slack = {} if KIND == "cpu" else {"rtol": 1e-4, "atol": 1e-4}  # a GPU adds up in another order than the twin
    torch.testing.assert_close(actual, expected, check_device=False, **slack)


def backward_in_bf16(twin, batch, device):
    """On the split's device, since each platform's autocast rounds other ops. Returns the loss."""
    with torch.autocast(device.type, torch.bfloat16):
        loss = twin.to(device)(**{name: tensor.to(device) for name, tensor in batch.items()}).loss
    loss.backward()
    return loss.item()


def assert_same_gradients(split, twin, tolerance=1e-4):
    expected = dict(twin.named_parameters())
    floor = 1e-3 * max(p.grad.abs().max() for p in expected.values() if p.grad is not None)
    for name, parameter in split.named_parameters():
        wanted = expected[name].grad
        assert (parameter.grad is None) == (wanted is None), name
        if wanted is not None:
            actual = parameter.grad.full_tensor() if hasattr(parameter, "full_tensor") else parameter.grad.to_dense()
            difference = (actual.cpu() - wanted.to_dense().cpu()).abs().max().item()
            error = difference / max(wanted.to_dense().abs().max(), floor).item()
            assert error <= tolerance, f"{name}: {error}"


def assert_same_step(split, twin, batch, loss=None, tolerance=1e-4, **accumulation):
    value = split.forward_backward(**batch).item()
    expected = backward(twin, batch, loss, **accumulation)
    assert abs(value - expected) <= tolerance * max(abs(expected), 1e-3), (value, expected)
    assert_same_gradients(split, twin, tolerance)
