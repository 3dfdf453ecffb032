"""Plans at the scale of clusters, through the command."""

import json
import os
import runpy
import statistics
import subprocess
import sys
from pathlib import Path

import pytest

STEP_TIMES = runpy.run_path(Path(__file__).parents[1] / "benchmarks" / "step_times.py")


def test_published_steps_are_predicted(data, tmp_path):
    errors = []
    for row in STEP_TIMES["rows"](data / "step-times.csv"):
        pinned = STEP_TIMES["plan"](row, tmp_path, pinned=True)["estimate"]
        errors.append(abs(pinned["step_s"] / float(row["full_recompute_s"]) - 1))
        if row["model"] == "175B":
            free = STEP_TIMES["plan"](row, tmp_path, pinned=False)["estimate"]
            assert free["fits"] and free["step_s"] <= pinned["step_s"]
    assert statistics.mean(errors) <= 0.06 and max(errors) <= 0.12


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
