"""Linear layers give the same gradients through oneDNN, which these tests choose whatever the processor is."""

import pytest
import torch
import zoo
from oracle import assert_same_step, split_and_twin
from torch import nn

from shardwright.torch.internals import KernelObserver, onednn_linear
from shardwright.torch.kernels import matmul


@pytest.fixture(autouse=True)
def always_onednn(monkeypatch):
    monkeypatch.setattr(matmul, "prefers_onednn", lambda: True)
    monkeypatch.setattr(matmul, "FEWEST_MULTIPLICATIONS", 1)
    monkeypatch.setattr(matmul, "FEWEST_TOKENS", 1)
    monkeypatch.setattr(matmul, "NARROW", 8)
    monkeypatch.setattr(matmul, "PRODUCT_BYTES", 2500)


def kernels_of(step):
    names = set()
    with KernelObserver(lambda op, *_: names.add(op.__name__.split(".")[0])):
        step()
    return names


@pytest.mark.wide
@pytest.mark.parametrize("family", [zoo.gpt2, zoo.bert, zoo.lora])
def test_every_product_goes_through_it_unless_it_is_turned_off(family):
    model, make_batch, _ = family()
    split, twin = split_and_twin(model, batch := make_batch(4, 9), kind="cpu", microbatch=2)
    assert_same_step(split, twin, batch)
    names = kernels_of(lambda: split.forward_backward(**batch))
    assert "_linear_pointwise" in names and not names & {"mm", "addmm", "addmm_"}
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        assert "_linear_pointwise" not in kernels_of(lambda: split.forward_backward(**batch))


def test_a_relu_gets_its_input_rounded_as_in_the_plain_model():
    model, batch = nn.Sequential(nn.Linear(300, 64), nn.ReLU(), nn.Linear(64, 1)), {"input": torch.randn(40, 300)}
    split, twin = split_and_twin(model, batch, lambda model, input: model(input).mean(), kind="cpu", microbatch=40)
    assert torch.equal(split.predict(**batch), twin(**batch))
    assert {"_linear_pointwise", "addmm"} <= kernels_of(lambda: split.forward_backward(**batch))


def test_the_kernel_takes_any_strides():
    x, matrix, bias = torch.randn(3, 40, 50), torch.randn(50, 50), torch.randn(100)[::2]
    for left in x, x.transpose(0, 1), x[:1].expand(2, -1, -1), torch.randn(50, 7).t():
        for right in matrix, matrix.t(), torch.randn(50, 100)[:, 1::2], matrix[:1].expand(50, -1):
            torch.testing.assert_close(onednn_linear(left, right, bias), left @ right.t() + bias, atol=1e-4, rtol=1e-4)
