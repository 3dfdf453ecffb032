"""16-bit weights: their gradients add up in fp32, plans count that, and `verify` judges by the model's own rounding."""

import copy
from dataclasses import replace

import pytest
import torch
from oracle import backward, split_and_twin
from torch import nn
from torch.nn import functional as F

import shardwright.torch as swt
from shardwright.core.verification import RankResult, Verification
from shardwright.torch.batch import Batch
from shardwright.torch.kernels import cross_entropy
from shardwright.torch.models.losses import own_loss
from shardwright.torch.verify.compare import gradient_errors, run_unsplit, tolerance
from shardwright.torch.verify.rounding_error import own_roundings

CPU = torch.device("cpu")


class Net(nn.Module):
    """A lookup, a tie, linear layers, and a norm and a convolution, whose gradients autograd adds."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.conv, self.norm = nn.Embedding(23, 16), nn.Conv1d(4, 4, 1, bias=False), nn.LayerNorm(16)
        self.blocks = nn.Sequential(*(nn.Sequential(nn.Linear(16, 16), nn.Tanh()) for _ in range(2)))
        self.head = nn.Linear(16, 23)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        logits = self.head(self.blocks(self.norm(self.conv(self.embed(tokens)))))
        return F.cross_entropy(logits.float().flatten(0, 1), tokens.flatten())


def alike(rows):
    """Equal terms are the worst for a 16-bit sum: in bf16 it stops growing at 256 of them."""
    return {"tokens": torch.tensor([[1, 2, 3, 4]]).repeat(rows, 1)}


def assert_as_exact_as_one_row(model, gradients, roundings=2):
    """The mean over equal rows has the gradients of one."""
    model.zero_grad()
    backward(model, alike(1))
    for name, gradient in gradients.items():
        expected = model.get_parameter(name).grad
        gradient = (gradient.full_tensor() if hasattr(gradient, "full_tensor") else gradient).cpu()
        assert gradient.dtype == expected.dtype
        assert (gradient - expected).abs().max() <= roundings * torch.finfo(
            expected.dtype
        ).eps * expected.abs().max(), name


def many_microbatches(dtype, pins):
    split, twin = split_and_twin(Net().to(dtype), alike(128), microbatch=1, **pins)
    if pins.get("schedule") == "async":
        optimizer, gradients = torch.optim.SGD(split.parameters(), 0.0), {}
        optimizer.register_step_pre_hook(lambda *_: gradients.update((n, p.grad) for n, p in split.named_parameters()))
        list(split.stream([alike(128)], optimizer))
    else:
        split.forward_backward(**alike(128))
        split.forward_backward(**alike(2))
        gradients = {name: parameter.grad / 2 for name, parameter in split.named_parameters()}
        torch.optim.AdamW(split.parameters()).step()
    assert gradients
    assert_as_exact_as_one_row(twin, gradients)


@pytest.mark.parametrize(
    ("size", "dtype", "pins"),
    [
        (1, torch.float16, {}),
        (2, torch.bfloat16, {"schedule": "zero-bubble", "split": "even"}),
        (2, torch.bfloat16, {"schedule": "async"}),
        (2, torch.bfloat16, {"dp": 2, "state": "sharded"}),
    ],
)
def test_microbatches_ties_and_replicas_cost_no_accuracy(workers, size, dtype, pins):
    workers.run(size, many_microbatches, dtype, pins)


@pytest.mark.parametrize("hooked", [False, True])
def test_chunks_of_the_loss_cost_no_accuracy(monkeypatch, hooked):
    monkeypatch.setattr(cross_entropy, "tokens_per_chunk", lambda width: 4)
    split, twin = split_and_twin(Net().bfloat16(), alike(256), microbatch=256)
    if hooked:
        split.model.head.bias.register_hook(lambda gradient: None)
    split.forward_backward(**alike(256))
    assert_as_exact_as_one_row(twin, {"head.bias": split.model.head.bias.grad})


def test_a_step_that_fails_leaves_gradients_in_the_weights_dtype():
    split, _ = split_and_twin(Net().bfloat16(), alike(2))
    split.model.norm.weight.register_hook(lambda gradient: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        split.forward_backward(**alike(2))
    assert {p.grad.dtype for p in split.parameters() if p.grad is not None} == {torch.bfloat16}


def test_plans_count_fp32_gradients_and_their_traffic():
    half, full = (
        swt.plan(Net().to(dtype), alike(4), devices="2xh100", dp=2, state="replicated").estimate.devices[0]
        for dtype in (torch.bfloat16, torch.float32)
    )
    assert half.gradient_bytes == full.gradient_bytes == 2 * half.weight_bytes
    assert half.ties_s == pytest.approx(full.ties_s)


@pytest.mark.parametrize(("dtype", "precision"), [(torch.bfloat16, "fp32"), (torch.float32, "bf16")])
def test_verify_passes_rounding_and_fails_a_fault_of_a_few_percent(dtype, precision):
    batch = {"tokens": torch.randint(23, (8, 4), generator=torch.Generator().manual_seed(0))}
    split, twin = split_and_twin(Net().to(dtype), batch, kind="cpu", microbatch=1, precision=precision)
    parts, limit = [(Batch.of(batch), 1.0)], tolerance(twin, precision, roundings=1)
    value, gradients = reference = run_unsplit(twin, own_loss, parts, CPU, precision)
    [rounding] = own_roundings(copy.deepcopy(twin), own_loss, parts, CPU, precision, reference)
    assert rounding.dtype == "float32" and 1e-3 < rounding.typical < 2e-2

    def passes(loss):
        rank = RankResult(loss, gradient_errors(split.named_parameters(), gradients), {}, 0, 0, "cpu", "gloo", [])
        found = Verification(split.plan, "random", None, value, limit, (rank,))
        return (replace(found, rounding=rounding) if found.may_be_rounding else found).passed

    loss = split.forward_backward(**batch).item()
    assert passes(loss) and not passes(loss * 1.02)
    split.model.blocks[1][0].weight.grad *= 1.04
    assert not passes(loss)


def test_redrawn_roundings_find_a_relu_that_may_switch():
    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.ReLU()).bfloat16()
    model[0].weight.data = torch.tensor([[1, -1], [1, 1]], dtype=torch.bfloat16)  # the first unit is at zero
    parts = [(Batch.of({"x": torch.ones(1, 2, dtype=torch.bfloat16)}), 1.0)]

    def total(model, x):
        return model(x).sum()

    reference = run_unsplit(model, total, parts, CPU, "fp32")
    first, *_, last = own_roundings(model, total, parts, CPU, "fp32", reference, redraws=True)
    assert first.gradients == {"0.weight": 0} and last.gradients["0.weight"] == pytest.approx(1, abs=0.01)
