"""What `selftest` does on machines that we lack, and when ranks fail. `make test-selftest` runs the whole of it."""

import importlib
import json
import os
import sys
import time
from dataclasses import asdict, replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import shardwright.torch as swt
from shardwright import RankError, ShardwrightError
from shardwright.core.selftest import Comparison, Failure, Machine, Selftest, Timing
from shardwright.report.selftest import render_selftest
from shardwright.torch import launcher
from shardwright.torch.selftest import launch, small_models, speed_benchmark
from shardwright.torch.selftest.launch import place

H100 = Machine({"torch": "2.11.0", "NCCL": "2.28.9"}, ("NVIDIA H100",), 79 * 2**30)
RIGHT = Comparison(1e-6, "lm_head.weight, padded", 1e-4, "nccl", "nccl")
PLAIN = Timing(0.2, 40 * 2**30, 12.0, 3.0)


@pytest.mark.parametrize("cards", [1, 2, 3, 4, 8])
def test_no_two_ranks_of_nccl_have_one_card_of_one_host(cards):
    places = [place("nccl", rank, cards) for rank in range(4)]
    assert len({(device, environment.get("NCCL_HOSTID")) for device, environment in places}) == 4
    assert {device.index for device, _ in places} == set(range(min(cards, 4)))
    assert all(bool(environment) == (cards < 4) for _, environment in places)
    assert [place("gloo", rank, cards) for rank in range(4)] == [(torch.device("cuda", 0), {})] * 4


def test_a_gpu_machine_checks_both_backends_within_eight_minutes():
    jobs = launch.jobs_for(H100, only="")
    assert [job.part for job in jobs] == ["nccl", "gloo", *["speed"] * 4]
    assert max(job.deadline_s for job in jobs) + launcher.STOPPING_S < 8 * 60
    assert [job.checks for job in launch.jobs_for(H100, "speed: plain")] == [["plain"], ["plain, compiled"]]


def test_a_card_is_described_without_nvidia_smi(monkeypatch):
    card = SimpleNamespace(name="NVIDIA L4", total_memory=22 * 2**30)
    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: True)
    monkeypatch.setattr(torch.cuda.nccl, "version", lambda: (2, 28, 9))
    for name, value in {"is_available": True, "device_count": 2, "get_device_properties": card}.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, value=value: value)
    report = render_selftest(Selftest(launch.this_machine(), {}, "", {}, 1.0))
    assert "driver unknown, NCCL 2.28.9\n2 x NVIDIA L4, 22 GiB" in report


@pytest.mark.parametrize("gib", [79, 44, 22, 14, 5])
def test_the_speed_benchmark_names_its_models_size(gib):
    size = speed_benchmark.size_for(gib * 2**30)
    with torch.device("meta"):
        weights = sum(parameter.numel() for parameter in speed_benchmark.llama(size).parameters())
    assert f" {weights / 1e6:,.0f}M " in str(size)
    assert 20 * weights < gib * 2**30 / 2  # AdamW's update, with its temporaries
    assert (weights > 1e9, size.length) == (gib == 79, 4096 if gib > 5 else 1024)


def test_new_ranks_take_up_the_checks_after_one_that_fails(monkeypatch):
    def run_ranks(work, *_, **limits):
        directory, _, _, checks = work.args
        for check in checks:
            if check == "crashes":
                error = RankError("A rank died.")
                error.add_note("its traceback")
                raise error
            Path(directory, check).write_text(json.dumps(asdict(RIGHT)))

    monkeypatch.setattr(launch, "run_ranks", run_ranks)
    job, logs = launch.Job("nccl", ["first", "crashes", "last"], 100), []
    found = launch.run_job(job, H100, time.monotonic(), print, logs.append)
    assert found == {"first": RIGHT, "crashes": Failure("A rank died."), "last": RIGHT} and logs == ["its traceback"]
    late = launch.run_job(job, H100, time.monotonic() - 100, print, logs.append)
    assert late == dict.fromkeys(job.checks, Failure("Not run: no time was left."))


HANGS = """
import os, time
from shardwright.torch.launcher import report_progress

def stuck_here():
    report_progress(os.getpid())
    time.sleep(600)
"""


@pytest.mark.parametrize(("limit", "message"), [("patience_s", "without progress"), ("limit_s", "time limit")])
def test_a_rank_that_hangs_is_stopped_and_says_where(limit, message, tmp_path, monkeypatch):
    (tmp_path / "hangs.py").write_text(HANGS)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    pids = []  # the clock stands still until the rank has started, and then runs fast
    clock = SimpleNamespace(monotonic=lambda: 1000 * time.monotonic() if pids else 0, sleep=time.sleep)
    monkeypatch.setattr(launcher, "time", clock)
    with pytest.raises(RankError, match=message) as caught:
        launcher.run_ranks(importlib.import_module("hangs").stuck_here, 1, 1, pids.append, **{limit: 60})
    assert "in stuck_here" in caught.value.__notes__[0]
    with pytest.raises(ProcessLookupError):
        os.kill(int(pids[0]), 0)


@pytest.mark.parametrize(
    ("check", "ours", "code", "line"),
    [
        (RIGHT, replace(PLAIN, step_s=0.1, peak_bytes=30 * 2**30), 0, "0.50 of the time of plain and 0.75 of its"),
        (RIGHT, replace(PLAIN, predicted_step_s=0.22, predicted_peak_bytes=36 * 2**30), 0, "(+10%)  36 GiB (-10%)"),
        (RIGHT, Failure("Out of memory."), 0, "Did not finish the speed benchmark: shardwright."),
        (RIGHT, replace(PLAIN, gradient_norm=6.0), 1, "FAILED: in the speed benchmark"),
        (RIGHT, replace(PLAIN, loss=float("nan")), 1, "FAILED: in the speed benchmark"),
        (replace(RIGHT, error=2e-4), PLAIN, 1, "FAILED  2.0e-04 over nccl in lm_head.weight, padded"),
        (replace(RIGHT, backend="gloo"), PLAIN, 1, "but over gloo, not nccl"),
        (Failure("Stopped."), PLAIN, 1, "FAILED: 1 of 1 gradient check on the GPU."),
    ],
)
def test_the_exit_code_says_whether_gradients_passed(check, ours, code, line, cli, monkeypatch):
    result = Selftest(H100, {"nccl: llama": check}, "a Llama", {"shardwright": ours, "plain": PLAIN}, 300)
    monkeypatch.setattr(launch, "selftest", lambda *_: result)
    status, report, _ = cli("selftest")
    assert status == code and line in report and ("PASSED" in report) == (code == 0)


@pytest.mark.parametrize(
    ("arguments", "message"), [(("--only", "nothing"), "Names start with"), (("-o", "no/such/file"), "no such folder")]
)
def test_bad_input_is_refused_before_any_rank_starts(arguments, message, cli):
    status, _, error = cli("selftest", *arguments)
    assert status == 2 and message in error


def test_without_highspy_only_deriving_splits_is_refused(monkeypatch):
    monkeypatch.setitem(sys.modules, "highspy", None)
    model, batch = small_models.small_model("llama"), small_models.small_batch(padded=False)
    assert swt.plan(model, batch, devices="2xh100", tp=2, rules=small_models.RULES["llama"]).splits
    with pytest.raises(ShardwrightError, match=r"needs highspy.*tp=1 or with rules"):
        swt.plan(model, batch, devices="2xh100")
