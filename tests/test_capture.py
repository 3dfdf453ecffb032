"""What a forward pass does either keeps its meaning or is refused with its line."""

import re
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from oracle import assert_close, assert_same_step, split_and_twin
from torch import nn
from torch.utils.checkpoint import checkpoint

import shardwright.torch as swt
from shardwright import CaptureError, InputError


class Net(nn.Module):
    """`a`, then `body`, which may use `b`, then `c`."""

    def __init__(self, body):
        super().__init__()
        torch.manual_seed(0)
        self.a, self.b, self.c = (nn.Linear(4, 4).double() for _ in range(3))
        self.register_buffer("state", torch.ones(4).double())
        self.scale, self.table, self.body = 1.0, torch.rand(4).double(), body

    def forward(self, x):
        return self.c(self.body(self, self.a(x))).square().mean()


def batch(rows=4, length=3):
    return {"x": torch.randn(rows, length, 4).double()}


THREE_STAGES = [{"device": 0, "modules": [name]} for name in "abc"]


def no_grad_branch(net, h):
    with torch.no_grad():
        gate = net.b(h).sigmoid()
    return h * gate


def grad_inside_no_grad(net, h):
    with torch.no_grad():
        gate = h.sigmoid()
        with torch.enable_grad():
            value = net.b(h)
        gate = gate * value
    return value * gate


def clamped_without_grad(net, h):
    h = net.b(h) * 1
    with torch.no_grad():
        h[:, 0].clamp_(min=0)
        h.mul_(2)
    return h


def through_data(net, h):
    h = h * 1
    h.data.clamp_(min=0)
    return net.b(h) * h.data


def written_after_the_cut(net, h):
    h = h * 1
    first = h[:, 0]
    other = net.b(h.exp())
    h[:, :, 1:3] += other[:, :, :2]
    return h * first.unsqueeze(1)  # the old view sees the write


def filled_piece_by_piece(net, h):
    out = torch.zeros_like(h)
    out[..., :2] = h[..., 2:]
    out.view(len(h), -1)[:, 2] = net.b(h)[:, 0, 0]
    return out


def residual_in_place(net, h):
    other = net.b(h.cos())
    other += h
    return other.unsqueeze_(0).squeeze_(0).relu_()


def masked_write(net, h):
    other = net.b(h)
    other[h > 0] = 0
    return other


def transposed_across_the_cut(net, h):
    turned = h.transpose(1, 2).exp()
    return net.b(h) + turned.transpose(1, 2).view(len(h), -1).view_as(h)


def autocast(net, h):
    with torch.autocast("cpu"):
        low = h.float() @ net.table.float().diag()
    return net.b(low.double())


def checkpointed(net, h):
    return checkpoint(net.b, h, use_reentrant=False)


def layer_drop_at_zero(net, h):
    return h if torch.rand([]) < 0.0 else net.b(h)


def lazy_table_and_a_note(net, h):
    if getattr(net, "wave", None) is None:
        net.wave = torch.arange(4, device=h.device).sin()
    net.last_seen = h.detach()
    return net.b(h) * net.wave


def accumulated_in_a_new_tensor(net, h):
    total = torch.tensor(0.0).double()
    for parameter in net.b.parameters():
        total += parameter.norm()
    return h * total


def written_after_detaching(net, h):
    other = net.b(h.cos())
    loose = other.detach()
    loose[:, :1] = h[:, :1].sin()
    loose += h
    return loose * other  # both see the writes, and each has its own gradient


def inference_branch(net, h):
    with torch.inference_mode():
        gate = net.b(h).sigmoid()
    return h * gate.clone()


def view_without_grad_across_the_cut(net, h):
    with torch.no_grad():
        first = h[:, 0]
    return net.b(h) * first.unsqueeze(1)


@torch.library.custom_op("shardwright_tests::dropout_add", mutates_args=())
def dropout_add(x: torch.Tensor) -> torch.Tensor:
    return x + 1


dropout_add.register_fake(torch.empty_like)
dropout_add.register_autograd(lambda context, gradient: gradient)


@torch.library.custom_op("shardwright_tests::reverse", mutates_args=())
def reverse(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


reverse.register_fake(torch.empty_like)
reverse.register_autograd(lambda context, gradient: -gradient)

KEPT = [
    no_grad_branch,
    grad_inside_no_grad,
    clamped_without_grad,
    through_data,
    written_after_the_cut,
    filled_piece_by_piece,
    residual_in_place,
    masked_write,
    transposed_across_the_cut,
    autocast,
    checkpointed,
    layer_drop_at_zero,
    lazy_table_and_a_note,
    accumulated_in_a_new_tensor,
    written_after_detaching,
    inference_branch,
    view_without_grad_across_the_cut,
    lambda net, h: net.b(dropout_add(h)),
    lambda net, h: torch.distributions.Normal(net.b(h), 2.0).log_prob(h),
    lambda net, h: net.b(h.detach()),
    lambda net, h: net.b(h.detach().requires_grad_()),
    lambda net, h: net.b(h) * net.table * net.state * h.shape[1] ** -0.5,
    lambda net, h: net.b(net.a(net.b(h))) * h.new_ones(4),
    lambda net, h: net.b(reverse(h)),
    lambda net, h: net.b(h) * torch.from_numpy(np.arange(4.0)).to(h) * torch.Tensor([2]).to(h),
    lambda net, h: net.b(torch.cat([torch.tensor([]), h], dim=1)),
]


@pytest.mark.parametrize("body", KEPT)
@pytest.mark.parametrize("microbatch", [1, 3])
def test_meaning_is_kept(body, microbatch):
    split, twin = split_and_twin(Net(body), batch(), stages=THREE_STAGES, microbatch=microbatch)
    for rows, length in (4, 3), (5, 6), (1, 1):
        assert_same_step(split, twin, batch(rows, length), tolerance=1e-12)


def assigned_buffer(net, h):
    h = net.b(h) * net.state
    net.state = 0.5 * net.state + h.detach().mean((0, 1))
    return h


def buffer_in_place(net, h):
    h = net.b(h)
    with torch.no_grad():
        net.state.lerp_(h.mean((0, 1)), 0.1)
    return h * net.state.clone()


def assigned_attribute(net, h):
    h = net.b(h)
    net.table = net.table + 1
    return h * net.table


def parameter_in_place(net, h):
    h = h.tanh()
    with torch.no_grad():
        net.b.bias.mul_(0.5)
    return net.b(h)


@pytest.mark.parametrize("body", [assigned_buffer, buffer_in_place, assigned_attribute, parameter_in_place])
def test_updates_are_kept(body):
    with pytest.raises(InputError, match="mixes"):
        swt.plan(Net(body), batch(), devices="2xcpu")
    split, twin = split_and_twin(Net(body), batch(), stages_per_device=3, microbatch=2, schedule="gpipe")
    for _ in range(2):
        assert_same_step(split, twin, batch(), tolerance=1e-12, microbatch=2)
    assert_close(split.model.state_dict(), twin.state_dict())
    assert_close(split.model.table, twin.table)


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.view_as(x)

    @staticmethod
    def backward(context, gradient):
        return -gradient


def hooked(net, h):
    h.register_hook(torch.neg)
    return h


def assigned_data(net, h):
    h.data = h.data.sign()
    return h


def counted(net, h):
    net.scale += 1
    return h * net.scale


def remembering(net, h):
    net.mean = h.detach().mean() if getattr(net, "mean", None) is None else 0.9 * net.mean
    return h - net.mean


def remembering_in_a_tuple(net, h):
    (previous,) = getattr(net, "hidden", [0])
    net.hidden = (h.detach().mean(),)
    return h + previous


def written_on_both_sides_of_a_detach(net, h):
    h = h * 1
    loose = h.detach()
    loose += net.b.bias
    h += 1
    return loose


OUTSIDE = torch.ones(4, requires_grad=True)
SCALE = torch.tensor(2.0)
LINE = r"test_capture.py:\d+ \(.*"

OPAQUE = [
    (lambda net, h: Reverse.apply(h), "Reverse.apply: it has a backward pass of its own"),
    (lambda net, h: h if h.sum() > 0 else -h, LINE + r"h.sum\(\) > 0.*reads a tensor's values"),
    (lambda net, h: torch.autograd.grad(h.square().sum(), h, create_graph=True)[0], "whole forward.*differentiates"),
    (hooked, LINE + "register_hook"),
    (assigned_data, LINE + "assigns to .data"),
    (remembering, LINE + "reads mean"),
    (remembering_in_a_tuple, LINE + r"reads hidden\[0\]"),
    (written_on_both_sides_of_a_detach, "both are then changed in place"),
    (lambda net, h: h * float(SCALE), LINE + "into a Python value"),
    (lambda net, h: h * torch.manual_seed(5).initial_seed(), "seeds torch"),
    (counted, "changes the Python value Net.scale"),
]


@pytest.mark.wide
@pytest.mark.parametrize(("body", "reason"), OPAQUE)
def test_what_a_trace_would_lose_runs_as_an_opaque_call(body, reason, capfd):
    split, twin = split_and_twin(Net(body), batch())
    assert re.search(reason, split.plan.model.opaque[0])
    for _ in range(2):
        assert_same_step(split, twin, batch(), tolerance=1e-12)
    assert capfd.readouterr() == ("", "")


def stepping_back(net, h):
    net.b(h.detach()).sum().backward()
    return h


def replacing_memory(net, h):
    net.b.weight.data = net.b.weight.data * 2
    return net.b(h)


REFUSED = [
    (lambda net, h: h @ torch.ones(5, 4).double(), LINE + r"ones\(5, 4\).*raised"),
    (lambda net, h: h * OUTSIDE, "not a parameter of the model"),
    (lambda net, h: h * OUTSIDE if h.sum() > 0 else h + OUTSIDE, "not a parameter of the model"),
    (lambda net, h: net.b.requires_grad_(False)(h), "freezes or thaws b.weight"),
    (stepping_back, r"calls backward\(\)"),
    (replacing_memory, "assigns to b.weight.data"),
]


@pytest.mark.parametrize(("body", "message"), REFUSED)
def test_what_cannot_be_exact_is_refused(body, message, capfd):
    net = Net(body)
    before = [*net.parameters(), net.state, net.table]
    with pytest.raises(CaptureError, match=message):
        swt.plan(net, batch(), devices="2xcpu")
    assert capfd.readouterr() == ("", "")
    assert all(a is b for a, b in zip(before, [*net.parameters(), net.state, net.table], strict=True))
    assert net.scale == 1.0


def test_a_branch_on_a_length_or_a_setting_is_followed():
    split, twin = split_and_twin(Net(lambda net, h: net.b(h) * net.scale if h.shape[1] > 4 else h), batch(4, 6))
    for length, scale in (6, 1.0), (3, 1.0), (7, 1.0), (7, 3.0):
        split.model.scale = twin.scale = scale
        assert_same_step(split, twin, batch(4, length), tolerance=1e-12)


def test_a_variable_that_the_loss_reads_is_followed():
    def loss(model, x):
        return strength * model(x)

    strength = 1.0
    split, twin = split_and_twin(Net(lambda net, h: net.b(h)), batch(), loss)
    assert_same_step(split, twin, batch(), loss)
    strength = 5.0
    assert_same_step(split, twin, batch(), loss)


@pytest.mark.parametrize(
    "change",
    [
        lambda net, options: setattr(net, "scale", np.float64(3)),
        lambda net, options: setattr(net, "bounds", (-0.1, 0.1)),
        lambda net, options: setattr(net, "act", nn.GELU()),
        lambda net, options: net.b.register_forward_hook(lambda module, args, output: 2 * output),
        lambda net, options: setattr(options, "power", 2),
        lambda net, options: setattr(options.teacher.bias, "data", options.teacher.bias + 1),
    ],
)
def test_other_changes_between_steps_are_followed(change):
    def term(value):
        return value**options.power

    def loss(model, x):
        return sum(term(part) for part in [1.5]) * model(options.teacher(x))

    options = SimpleNamespace(power=1, teacher=nn.Linear(4, 4).double().requires_grad_(False))
    net = Net(lambda net, h: net.act(net.b(h) * net.scale).clamp(*net.bounds))
    net.scale, net.bounds, net.act = np.float64(1), (-1, 1), nn.Tanh()
    split, twin = split_and_twin(net, batch(), loss)
    assert_same_step(split, twin, batch(), loss, 1e-12)
    change(net, options)
    change(twin, options)
    assert_same_step(split, twin, batch(), loss, 1e-12)


def test_a_layer_that_is_replaced_after_splitting_is_refused():
    split, _ = split_and_twin(Net(lambda net, h: net.b(h)), batch())
    split.forward_backward(**batch())
    split.model.c = nn.Linear(4, 4).double()
    with pytest.raises(InputError, match=r"c.weight.*replaced"):
        split.forward_backward(**batch())


def test_evaluating_in_inference_mode_leaves_training_intact():
    split, twin = split_and_twin(Net(lambda net, h: net.b(h) * torch.tensor([1.0, 2, 3, 4])).eval(), batch())
    with torch.inference_mode():
        split.evaluate(**batch())
    assert_same_step(split, twin, batch(), tolerance=1e-12)


def test_ties_that_are_not_one_parameter_are_refused():
    net = Net(lambda net, h: h @ net.table)
    net.table = net.a.weight.T
    with pytest.raises(CaptureError, match="not a parameter"):
        swt.plan(net, batch(), devices="1xcpu")
    net = Net(lambda net, h: net.b(h))
    net.b.weight.data = net.a.weight.data
    with pytest.raises(InputError, match="same memory"):
        swt.parallelize(net, swt.plan(net, batch(), devices="1xcpu"))


def test_changing_sizes_need_one_more_capture():
    calls = []
    split, _ = split_and_twin(Net(lambda net, h: calls.append(1) or net.b(h)), batch(), microbatch=2)
    calls.clear()
    for rows, length in (4, 3), (5, 3), (7, 5), (2, 9), (3, 4):
        split.forward_backward(**batch(rows, length))
    assert len(calls) == 2


def test_a_module_without_submodules_is_cut_at_its_parameters():
    class Flat(nn.Module):
        def __init__(self):
            super().__init__()
            self.weights = nn.ParameterList(torch.randn(4, 4).double() for _ in range(3))

        def forward(self, x):
            for weight in self.weights:
                x = (x @ weight).tanh()
            return x.mean()

    split, twin = split_and_twin(Flat(), batch(), stages_per_device=3)
    assert [stage.parameters for stage in split.plan.stages] == [("weights.0",), ("weights.1",), ("weights.2",)]
    assert_same_step(split, twin, batch(), tolerance=1e-12)


@pytest.mark.parametrize(
    "layer",
    [lambda: nn.LSTM(4, 4, batch_first=True), lambda: nn.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True)],
)
def test_torchs_own_layers(layer):
    net = Net(lambda net, h: out[0] if isinstance(out := net.b(h), tuple) else out)
    net.b = layer().double()
    split, twin = split_and_twin(net, batch(), stages_per_device=3)
    for rows, length in (4, 3), (6, 5):
        assert_same_step(split, twin, batch(rows, length), tolerance=1e-10)


def test_a_model_without_a_loss_is_planned_but_not_trained():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)).double()
    plan = swt.plan(model, {"input": batch()["x"]}, devices="1xcpu")
    assert plan.model.loss == "stand-in"
    with pytest.raises(InputError, match="loss=fn"):
        swt.parallelize(model, plan)


def test_a_plan_that_does_not_fit_is_not_run_in_silence():
    model = Net(lambda net, h: h)
    plan = swt.plan(model, batch(), devices="1xcpu")
    plan = replace(plan, estimate=replace(plan.estimate, fits=False), remedy="It would fit on 2.")
    with pytest.warns(UserWarning, match="run out of memory. It would fit on 2."):
        swt.parallelize(model, plan)


@pytest.mark.parametrize("register", ["register_backward_hook", "register_full_backward_hook"])
def test_a_modules_backward_hook_runs(register):
    model, calls = Net(lambda net, h: net.b(h)), []
    getattr(model.b, register)(lambda *_: calls.append(1))
    split, _ = split_and_twin(model, batch(), microbatch=4)
    split.forward_backward(**batch())
    calls.clear()
    split.forward_backward(**batch())
    assert calls == [1]
