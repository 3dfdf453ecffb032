"""Positional inputs get their names, and a loss that cannot take the batch is told so."""

import pytest
import torch
from torch import nn

import shardwright.torch as swt
from shardwright import InputError
from shardwright.torch.models.positional_to_keywords import as_keywords

X, Y = torch.ones(4, 3), torch.ones(4, 2)


class Criterion(nn.Module):
    def forward(self, model, features, target):
        return (model(features) - target).square().mean()


@pytest.mark.parametrize(
    ("loss", "example", "names"),
    [
        (None, X, ["input"]),
        (lambda model, **batch: 0, [X], ["input"]),
        (lambda model, x, y, scale=1: 0, (X, Y), ["x", "y"]),
        (Criterion(), [X, Y], ["features", "target"]),
    ],
)
def test_inputs_are_named_after_what_takes_them(loss, example, names):
    assert list(as_keywords(nn.Linear(3, 2), loss, example)) == names


@pytest.mark.parametrize(
    ("loss", "example", "message"),
    [
        (None, (X, Y), r"2 positional inputs, but Linear.forward takes \(input\)"),
        (nn.MSELoss(), (X, Y), r"the loss takes \(target\). A loss takes the model"),
        (nn.MSELoss(), {"x": X, "y": Y}, r"has \(x, y\), but the loss takes \(input, target\)"),
        (lambda model, batch: 0, {"x": X, "y": Y}, r"the loss takes \(model, batch\)"),
        (lambda model, *inputs: 0, (X, Y), r"takes \(\*inputs\)"),
        (lambda model, x, y: 0, (X,), r"has \(x\), but the loss takes \(model, x, y\)"),
        (nn.functional.mse_loss, (X,), "mse_loss compares two tensors"),
        ("mse", {"x": X}, "The loss is a str"),
        (None, (X.numpy(),), "holds none"),
    ],
)
def test_a_mismatch_names_both_sides(loss, example, message):
    with pytest.raises(InputError, match=message):
        swt.plan(nn.Linear(3, 2), example, devices="2xcpu", loss=loss)
