import json
from dataclasses import replace

import pytest
import torch
from padded import of_lengths
from test_attention import decoder
from torch import nn
from torch.nn import functional as F

import shardwright.torch as swt
from shardwright.core.schedule import Edge, Pace, actions_on
from shardwright.pipeline.schedules import SCHEDULES
from shardwright.torch.verify.dry import fake_runtime
from shardwright.torch.verify.dry.peak_microbatches import peak_microbatches
from shardwright.torch.verify.dry.run import dry_run
from shardwright.torch.verify.measure import measure


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        return x + self.down(self.up(x).relu())


class Net(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.blocks = nn.Sequential(*(Block(width) for _ in range(4)))

    def forward(self, x):
        return self.blocks(x).square().mean()


class Attends(nn.Module):
    def __init__(self, biased):
        super().__init__()
        self.project = nn.Linear(8, 8)
        self.bias = nn.Parameter(torch.zeros(1024)) if biased else None

    def forward(self, x):
        x = self.project(x)
        mask = None if self.bias is None else self.bias.view(1, 1, 1, -1)
        return F.dropout(F.scaled_dot_product_attention(x, x, x, mask, dropout_p=0.1), 0.1).mean()


class Selects(nn.Linear):
    def forward(self, x):
        return super().forward(x)[x[:, 0] > 0].sum()


def small():
    return Net(32), {"x": torch.ones(16, 64, 32)}


def huge():
    """Its weights would take 2 TiB."""
    with torch.device("meta"):
        return Net(2**17), {"x": torch.zeros(2, 2**17, device="cpu")}


def attends():
    return Attends(biased=False), {"x": torch.randn(2, 4, 1024, 8)}


def attends_with_bias():
    return Attends(biased=True), {"x": torch.randn(2, 4, 1024, 8)}


def windowed():
    return decoder("Mistral", sliding_window=100), of_lengths([600, 150, 90, 200])


def selects():
    return Selects(4, 4), {"x": torch.randn(4, 4)}


def run_dry(function, plan, rank):
    result = dry_run(f"{__file__}:{function.__name__}", plan, rank, lambda message: None)
    assert result.error is None
    return result


def real_peak(plan):
    model, batch = small()
    split = swt.parallelize(model, plan)
    return measure(split, {"x": batch["x"].chunk(plan.dp)[split.dp_rank].clone()}, plan.workload.optimizer)[1]


@pytest.mark.wide
@pytest.mark.parametrize(
    "pins",
    [
        {"pp": 2, "schedule": "1f1b", "recompute": "full", "split": "even", "precision": "bf16"},
        {"pp": 2, "schedule": "zero-bubble", "stages_per_device": 2, "split": "even"},
        {"pp": 2, "schedule": "gpipe", "split": "even", "optimizer": "adafactor"},
        {"dp": 2, "state": "sharded"},
        {"tp": 2},
    ],
    ids=lambda pins: "-".join(map(str, pins.values())),
)
def test_it_counts_what_a_real_run_takes(workers, pins):
    plan = swt.plan(*small(), devices="2xcpu", microbatch=2, **pins)
    # Each of gloo's two threads lets go of a collective's tensor just after it has woken the caller. In some runs of
    # the same plan the real peak is therefore higher, by exactly such a tensor: here, a microbatch's activations.
    late_bytes = 2 * small()[1]["x"][:2].nbytes * (plan.mesh.degree("dp", "tp") > 1)
    for rank, real in enumerate(workers.run(2, real_peak, plan)):
        assert -0.01 * real <= real - run_dry(small, plan, rank).peak_bytes <= 0.01 * real + late_bytes


def test_leaving_microbatches_out_does_not_change_the_peak(monkeypatch):
    pins = {"pp": 2, "microbatch": 1, "split": "even", "stages_per_device": 2, "schedule": "interleaved"}
    plan = swt.plan(*small(), devices="2xcpu", batch=24, **pins)
    thinned = run_dry(small, plan, 0)
    monkeypatch.setattr(fake_runtime, "peak_microbatches", lambda *_: range(24))
    assert thinned.stepped_microbatches < 24 and thinned.peak_bytes == run_dry(small, plan, 0).peak_bytes


@pytest.mark.parametrize(("schedule", "most"), [("1f1b", 8), ("gpipe", 200)])
def test_a_steady_state_is_stepped_once(schedule, most):
    edges = [Edge(stage, stage + 1) for stage in range(3)]
    actions = actions_on(0, SCHEDULES[schedule](range(4), edges, 200).one_batch([Pace(1.0, 2.0)] * 4), range(4))
    assert most / 2 < len(peak_microbatches(actions, range(4), 0)) <= most


def test_one_of_16384_ranks_of_a_model_that_this_machine_could_not_hold():
    pins = {"pp": 4, "tp": 64, "dp": 64, "state": "sharded", "split": "even", "schedule": "1f1b", "microbatch": 1}
    result = run_dry(huge, swt.plan(*huge(), devices="16384xh100", batch=512, **pins), 9000)
    assert result.peak_bytes == pytest.approx(result.predicted_bytes, rel=0.1)
    assert result.passed and result.device == 2


def test_attention_on_a_gpu_keeps_no_scores():
    scores_bytes = 2 * 4 * 1024**2 * 4
    on_gpu, on_cpu = (run_dry(attends, swt.plan(*attends(), devices=kind), 0) for kind in ("1xh100", "1xcpu"))
    assert 10 * on_gpu.peak_bytes < scores_bytes < on_cpu.peak_bytes
    # A trained bias gets one gradient for each score.
    biased = run_dry(attends_with_bias, swt.plan(*attends_with_bias(), devices="1xh100", microbatch=2), 0)
    assert scores_bytes < biased.peak_bytes < 1.2 * scores_bytes


def test_a_size_that_depends_on_values():
    assert run_dry(selects, swt.plan(*selects(), devices="1xcpu", microbatch=4), 0).passed


def test_exit_codes(cli, tmp_path, monkeypatch):
    model, flags = f"{__file__}:small", ["--devices", "2xcpu", "--pp", 2, "--microbatch", 8, "--split", "even"]
    code, out, _ = cli("verify", model, *flags, "--dry-run", 1, "--json")
    result = json.loads(out)
    assert (code, result["passed"], result["rank"]) == (0, True, 1)
    assert result["peak_bytes"]["measured"] == pytest.approx(result["peak_bytes"]["predicted"], rel=0.1)
    for rank in -1, 2:
        assert cli("verify", model, *flags, "--dry-run", rank)[0] == 2
    assert cli("verify", model, *flags, "--schedule", "async", "--dry-run", 0)[0] == 2

    plan = swt.plan(*small(), devices="1xcpu")
    tiny = replace(plan.cluster, devices=(replace(plan.cluster.device(0), memory_bytes=1000),))
    replace(plan, cluster=tiny).save(tmp_path / "plan.json")
    arguments = "verify", model, "--plan", tmp_path / "plan.json", "--dry-run"
    code, out, _ = cli(*arguments, 0)
    assert code == 1 and "more than its device has" in out
    assert cli(*arguments, 1)[0] == cli(*arguments, 0, "--html", tmp_path / "page.html")[0] == 2

    monkeypatch.setattr(torch.autograd, "backward", lambda *_: 1 / 0)
    code, out, _ = cli(*arguments, 0)
    assert code == 1 and "does not execute. ZeroDivisionError" in out and not torch.distributed.is_initialized()


def test_packed_tokens_under_a_window():
    plan = swt.plan(*windowed(), devices="1xcpu", microbatch=4)
    result = run_dry(windowed, plan, 0)
    assert plan.unpads and 0.5 * result.predicted_bytes < result.peak_bytes <= result.predicted_bytes
