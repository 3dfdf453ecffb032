"""Plans at the scale of clusters, through the command."""

import json
import os
import runpy
import statistics
import subprocess
import sys
from pathlib import Path

import pytest

PUBLISHED = runpy.run_path(Path(__file__).parents[1] / "benchmarks" / "published_runs.py")


def test_the_published_gpt_steps_are_predicted(data):
    for run in (run for run in PUBLISHED["read_runs"](data) if run.kind == "GPT"):
        step_s = PUBLISHED["plan"](run).estimate.step_s
        assert step_s == pytest.approx(run.step_s, rel=0.06)
        if run.name == "gpt-175B":
            free = PUBLISHED["plan"](run, pinned=False).estimate
            assert free.fits and free.step_s <= step_s


def test_published_dense_runs_on_one_node_are_predicted(data):
    runs = [run for run in PUBLISHED["read_runs"](data) if run.kind == "firm" and run.job.devices[:2] in ("1x", "8x")]
    runs = [run for run in runs if run.layout["ep"] == run.layout["cp"] == 1]
    estimates = [PUBLISHED["plan"](run).estimate for run in runs]
    assert all(estimate.fits for estimate in estimates)
    assert statistics.mean(abs(its.step_s / run.step_s - 1) for run, its in zip(runs, estimates, strict=True)) <= 0.1


@pytest.mark.parametrize(
    ("model", "flags"),
    [("llama-3.1-405b", "16384xh100 --batch 2048 --seq 8192 --precision bf16"), ("mixtral-8x7b", "32xh100")],
)
def test_large_plans_fit_and_take_little_memory_and_room(data, tmp_path, model, flags):
    arguments = ["plan", data / "models" / f"{model}.json", "--devices", *flags.split(), "-o", tmp_path / "plan.json"]
    _, status, usage = os.wait4(subprocess.Popen([sys.executable, "-m", "shardwright", *arguments]).pid, 0)
    assert status == 0 and usage.ru_maxrss * 1024 < 2e9
    assert (tmp_path / "plan.json").stat().st_size < 300_000
    assert json.loads((tmp_path / "plan.json").read_text())["runners_up"]


def planned(data, folder, model, *flags):
    """The plan, and the resources that making it took."""
    arguments = ["plan", data / "models" / f"{model}.json", *map(str, flags), "-o", folder / "plan.json"]
    _, _, usage = os.wait4(subprocess.Popen([sys.executable, "-m", "shardwright", *arguments]).pid, 0)
    return json.loads((folder / "plan.json").read_text()), usage


@pytest.mark.parametrize(
    ("model", "flags"),
    [
        ("llama-3.1-8b", "8xh100 --batch 8 --seq 131072"),
        ("qwen3-30b-a3b", "8xh100 --batch 64 --seq 4096"),
        ("llama-3.1-405b", "16384xh100 --batch 128 --seq 131072"),
    ],
)
def test_long_rows_and_mixtures_fit(data, tmp_path, model, flags):
    plan, usage = planned(data, tmp_path, model, "--precision", "bf16", "--devices", *flags.split())
    assert plan["estimate"]["fits"] and usage.ru_maxrss * 1024 < 3e9
