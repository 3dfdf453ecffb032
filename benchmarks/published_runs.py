"""Predicted steps beside published ones, each under its own layout, and the fit of the time model's constants.

    python benchmarks/published_runs.py DATA [--free] [--rows N ...]

DATA has published-runs.csv, step-times.csv and the configs in models/. A step is close to linear in each constant, so
every run is planned again with each one changed. The fit minimizes the mean absolute error of the runs whose
recipes are known. A run's left-out error is that under the fit without any run of its model on its cluster.
"""

import argparse
import csv
import json
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np

from shardwright.cli.planning import Flags, plan_from_flags
from shardwright.cost import time as time_model
from shardwright.search.planner import make_plan

STATES = {"0": "replicated", "1": "sharded", "2": "fully-sharded", "3": "fully-sharded"}
DEGREES = "dp", "tp", "cp", "ep", "pp", "microbatch", "stages_per_device"
FITTED = {  # the values that are tried, and the function of each that a step is linear in
    "ATTENTION_EFFICIENCY": (np.arange(0.3, 0.91, 0.05), np.reciprocal),
    "OVERLAP_PASSES": (np.arange(0.0, 6.1, 0.5), np.positive),
}


class Run(NamedTuple):
    name: str
    config: dict
    job: Flags
    layout: dict
    step_s: float
    kind: str  # firm, inferred or GPT
    peak_gib: str = ""


def read_runs(data):
    def rows(name):
        return csv.DictReader((data / name).read_text().splitlines())

    def degrees(row):
        given = {name: int(row[name]) for name in DEGREES if row.get(name)}
        return given | {"stages_per_device": None} if row["pp"] == "1" else given

    for row in rows("published-runs.csv"):
        config = json.loads((data / "models" / f"{row['model']}.json").read_text())
        job = Flags(f"{row['gpus']}x{row['device']}", int(row["batch"]), int(row["seq"]), precision=row["precision"])
        job = replace(job, compile=row["fused"] == "1", lora=int(row["lora_rank"] or 0) or None)
        layout = degrees(row) | {"state": STATES[row["zero"]], "recompute": row["recompute"] or None}
        kind = "firm" if row["firm"] == "1" else "inferred"
        yield Run(row["model"], config, job, layout, float(row["step_s"]), kind, row["peak_gib"])
    for row in rows("step-times.csv"):
        sizes = {"n_embd": int(row["hidden"]), "n_head": int(row["heads"]), "n_layer": int(row["layers"])}
        config = {"model_type": "gpt2", "vocab_size": 51200, "n_positions": 2048, "attn_implementation": "eager"}
        job = Flags(f"{row['gpus']}xa100-80gb", int(row["batch"]), 2048, precision="bf16", compile=True)
        layout = degrees(row) | {"recompute": "full", "schedule": "1f1b", "split": "even"}
        yield Run(f"gpt-{row['model']}", config | sizes, job, layout, float(row["full_recompute_s"]), "GPT")


def plan(run, pinned=True):
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "config.json")).write_text(json.dumps(run.config))
        return plan_from_flags(str(file), replace(run.job, **run.layout) if pinned else run.job, lambda step: None)


def predict(run, free):
    """The estimate, its slope in each constant, and a line about the free search."""
    slopes_s = []

    def with_slopes(*args, **kwargs):
        found = make_plan(*args, **kwargs)
        for name, (_, linear) in FITTED.items():
            now = getattr(time_model, name)
            with mock.patch.object(time_model, name, now * 0.7):
                change_s = make_plan(*args, **kwargs).estimate.step_s - found.estimate.step_s
            slopes_s.append(change_s / (linear(now * 0.7) - linear(now)))
        return found

    with mock.patch("shardwright.torch.api.make_plan", with_slopes), mock.patch("shardwright.torch.api.find_remedy"):
        estimate = plan(run).estimate
    if not free:
        return estimate, slopes_s, ""
    start_s, own = time.perf_counter(), plan(run, pinned=False)
    degrees = " ".join(f"{axis}={size}" for axis, size in {**own.mesh, "ep": own.ep}.items() if size > 1)
    about = f"{own.estimate.step_s:.2f} s{'' if own.estimate.fits else '!'} with {degrees}"
    return estimate, slopes_s, f"; free: {about}, found in {time.perf_counter() - start_s:.0f} s"


def print_fit(runs, ratios, slopes):
    """Both are over the measured steps."""
    grid = list(product(*(values for values, _ in FITTED.values())))
    changes = [
        [
            linear(value) - linear(getattr(time_model, name))
            for value, (name, (_, linear)) in zip(point, FITTED.items(), strict=True)
        ]
        for point in grid
    ]
    errors = ratios - 1 + np.array(changes) @ slopes.T  # of each point in each run

    kinds, is_dense = np.array([run.kind for run in runs]), np.array([run.layout.get("ep", 1) == 1 for run in runs])

    def best(among):
        return abs(errors[:, among & (kinds != "inferred")]).mean(1).argmin()

    print("Best fit:", dict(zip(FITTED, np.round(grid[best(True)], 2).tolist(), strict=True)))
    jobs = np.array([f"{run.name} on {run.job.devices}" for run in runs])
    left_out = np.array([errors[best(jobs != job), at] for at, job in enumerate(jobs)])
    groups = {kind: kinds == kind for kind in dict.fromkeys(kinds)} | {"firm, dense": (kinds == "firm") & is_dense}
    for name, own in groups.items():
        print(f"{name}: mean error {abs(ratios - 1)[own].mean():.1%}, and {abs(left_out[own]).mean():.1%} left out")
    print("Measured over predicted, left out, from 10% to 90%:", np.quantile(1 / (1 + left_out), [0.1, 0.9]).round(2))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--free", action="store_true", help="also search each job with no layout pinned")
    parser.add_argument("--rows", type=int, nargs="+", help="counted from 0; there is then no fit")
    options = parser.parse_args()
    runs = [run for at, run in enumerate(read_runs(options.data)) if not options.rows or at in options.rows]
    ratios, slopes = [], []
    print("Steps as measured by their authors, and as predicted. Then the peaks in GiB. A ! does not fit.")
    with ProcessPoolExecutor() as pool:
        for run, (estimate, slopes_s, free) in zip(
            runs, pool.map(partial(predict, free=options.free), runs), strict=True
        ):
            ratios.append(estimate.step_s / run.step_s)
            slopes.append(np.divide(slopes_s, run.step_s))
            steps = f"{run.step_s:6.2f} s {estimate.step_s:6.2f} s {ratios[-1] - 1:+5.0%}"
            peaks = f"{run.peak_gib:>5} {max(estimate.peak_bytes) / 2**30:5.1f}{' ' if estimate.fits else '!'}"
            print(f"{run.name:16}{run.job.devices:>14} {run.kind:8} {steps} {peaks}{free}", flush=True)
    if not options.rows:
        print_fit(runs, np.array(ratios), np.array(slopes))


if __name__ == "__main__":
    main()
