"""Mixed precision for a mixture's experts, and plans for a GPU that are made without one."""

import pytest
import torch
import zoo
from oracle import assert_same_gradients, assert_same_step, backward_in_bf16, split_and_twin
from torch import nn
from torch.nn import functional as F

import shardwright.torch as swt
from shardwright.torch.capture.autocast_overrides import autocast_rules_of
from shardwright.torch.device_redirection import CudaMeaning
from shardwright.torch.internals import FakeTensorMode, KernelObserver

CPU = torch.device("cpu")


def experts_in_bf16(width, **pins):
    torch.manual_seed(0)
    model, make_batch, _ = zoo.mixtral(intermediate_size=width, num_experts_per_tok=4)  # so rounding cannot reroute
    split, twin = split_and_twin(model, batch := make_batch(4, 9), precision="bf16", microbatch=2, **pins)
    split.forward_backward(**batch)
    split.zero_grad()
    products = []
    with KernelObserver(
        lambda op, args, _, result: "grouped_mm" in op.__name__ and products.append((op, args[0].dtype))
    ):
        loss = split.forward_backward(**batch)
    twin.set_experts_implementation("eager")  # torch's own grouped product would refuse these sizes
    assert loss.item() == pytest.approx(backward_in_bf16(twin, batch, split.device), rel=1e-2)
    assert_same_gradients(split, twin, 5e-2)
    assert {dtype for _, dtype in products} == {torch.bfloat16}
    return {op.namespace for op, _ in products}


@pytest.mark.wide
@pytest.mark.parametrize(("width", "whose"), [(48, "aten"), (18, "transformers")])
def test_experts_compute_in_bf16_through_torchs_product_where_it_takes_their_sizes(width, whose):
    assert experts_in_bf16(width) == {whose}


def test_split_experts_compute_in_bf16(workers):
    assert workers.run(2, experts_in_split_layers) == [{"aten"}] * 2


def experts_in_split_layers():
    return experts_in_bf16(48, tp=2)


def test_mfu_of_a_mixture_is_counted_against_the_bf16_peak():
    from transformers import MixtralConfig, MixtralForCausalLM

    with torch.device("meta"):
        model = MixtralForCausalLM(config := MixtralConfig(num_hidden_layers=1))
    tokens = torch.zeros(8, length := 4096, dtype=torch.long)
    estimate = swt.plan(model, {"input_ids": tokens, "labels": tokens}, devices="1xh100", precision="bf16").estimate
    width = config.hidden_size
    active = 2.5 * width**2 + 2 * 3 * width * config.intermediate_size + (config.vocab_size + 8) * width
    flops_per_token = 6 * active + 6 * length * width  # causal attention is half of the 12 x length x width
    assert estimate.utilisation == pytest.approx(flops_per_token * estimate.tokens_per_s / 989e12, rel=1e-3)
    assert 0.3 < estimate.utilisation < 0.8


CALLS = {
    "layer norm": lambda half, full: F.layer_norm(half, [4]),
    "softmax": lambda half, full: half.softmax(-1),
    "softmax in a dtype": lambda half, full: half.softmax(-1, dtype=torch.bfloat16),
    "sum": lambda half, full: half.sum(0),
    "sum of integers": lambda half, full: half.long().sum(),
    "power": lambda half, full: half**3,
    "power of a number": lambda half, full: 2**half,
    "exp of doubles": lambda half, full: half.double().exp(),
    "norm": lambda half, full: half.norm(dim=1),
    "einsum": lambda half, full: torch.einsum("ij,ij->i", full, full),
    "addcmul": lambda half, full: torch.addcmul(half, half, half),
    "atan2": lambda half, full: half.atan2(full),
    "cat": lambda half, full: torch.cat([half, half]),
    "pad": lambda half, full: F.pad(half, (1, 1), "reflect"),
    "upsample": lambda half, full: F.interpolate(half.view(1, 1, 4, 4), scale_factor=2.0),
    "linear": lambda half, full: F.linear(full, full),
    "tanh": lambda half, full: half.tanh(),
}


def dtype_under_autocast(call, platform):
    """Fake tensors follow CUDA's own rules without a GPU, as long as they need no gradient."""
    before = torch.is_autocast_enabled(platform), torch.get_autocast_dtype(platform)
    with FakeTensorMode():
        operands = [torch.empty(4, 4, dtype=dtype, device=platform) for dtype in (torch.bfloat16, torch.float32)]
        torch.set_autocast_enabled(platform, True)
        torch.set_autocast_dtype(platform, torch.bfloat16)
        try:
            return call(*operands).dtype
        finally:
            torch.set_autocast_enabled(platform, before[0])
            torch.set_autocast_dtype(platform, before[1])


def test_the_cpu_stands_in_with_cudas_rules_and_gets_its_own_back():
    own, cuda = ({name: dtype_under_autocast(call, each) for name, call in CALLS.items()} for each in ("cpu", "cuda"))
    with autocast_rules_of("cuda", CPU):
        assert {name: dtype_under_autocast(call, "cpu") for name, call in CALLS.items()} == cuda != own
    assert {name: dtype_under_autocast(call, "cpu") for name, call in CALLS.items()} == own


def test_a_plan_for_gpus_counts_what_cuda_keeps_in_fp32():
    def loss(model, x):
        return model(x).softmax(-1).mean()

    rows, model = 4096, nn.Linear(8, 1024, bias=False)
    plans = (
        swt.plan(model, torch.ones(rows, 8), loss=loss, devices=devices, precision="bf16", microbatch=rows)
        for devices in ("1xcpu", "1xa100")
    )
    on_cpu, on_gpu = (plan.estimate.devices[0].activation_bytes for plan in plans)
    assert on_gpu - on_cpu >= 2 * rows * 1024


class NamesCuda(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)

    def forward(self, x):
        x = self.layer(x.cuda()).to("cuda:0") + torch.arange(4, device="cuda") * torch.tensor([2.0], device=0)
        with torch.autocast("cuda", enabled=False):
            return self.layer(x.float().to(torch.device("cuda"), non_blocking=True)).square().mean()


def test_a_model_that_names_cuda_is_planned_and_runs_where_it_is_put():
    model, batch = NamesCuda(), {"x": torch.randn(4, 4)}
    assert swt.plan(model, batch, devices="2xh100", precision="bf16").estimate.fits
    split, twin = split_and_twin(model, batch, microbatch=2)

    def on_cpu(model, x):
        with CudaMeaning(CPU):
            return model(x)

    assert_same_step(split, twin, batch, on_cpu)


def test_a_model_and_an_example_on_a_gpu_are_planned():
    model = nn.Linear(4, 4, bias=False)
    with FakeTensorMode():
        model.weight, example = nn.Parameter(torch.empty(4, 4, device="cuda")), torch.empty(4, 4, device="cuda")
    assert swt.plan(model, example, devices="1xh100").estimate.fits


def test_a_function_that_builds_on_cuda_is_planned_and_verified(cli, tmp_path):
    (tmp_path / "net.py").write_text(
        "import torch\n"
        "scale = torch.ones(4, device='cuda')\n"
        "def loss(model, x):\n"
        "    return (model(x.to('cuda')) * scale).square().mean()\n"
        "def build():\n"
        "    return torch.nn.Sequential(torch.nn.Linear(4, 4).cuda()).to('cuda'), torch.randn(4, 4).cuda(), loss\n"
    )
    code, out, err = cli("verify", f"{tmp_path}/net.py:build", "--devices", "1xh100")
    assert code == 0 and "PASSED" in out, err
