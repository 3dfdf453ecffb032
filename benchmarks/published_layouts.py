"""For each published run, the predicted step of its own layout beside that of the free search.

    python benchmarks/published_layouts.py DATA [ROW ...]

DATA has published-runs.csv and the configs in models/.
"""

import argparse
import csv
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from shardwright import Plan

STATES = {"0": "replicated", "1": "sharded", "2": "fully-sharded", "3": "fully-sharded"}
LAYOUT = "dp", "tp", "cp", "ep", "pp", "microbatch", "stages_per_device", "recompute"


def job(row):
    flags = ["--devices", f"{row['gpus']}x{row['device']}", "--seq", row["seq"], "--batch", row["batch"]]
    flags += ["--precision", row["precision"], *(["--lora", row["lora_rank"]] if row["lora_rank"] else [])]
    return flags + (["--compile", "--optimizer", "adamw-fused"] if row["fused"] == "1" else [])


def layout(row):
    given = [name for name in LAYOUT if row[name] and (name != "stages_per_device" or row["pp"] != "1")]
    return [word for name in given for word in (f"--{name.replace('_', '-')}", row[name])] + [
        "--state",
        STATES[row["zero"]],
    ]


def plan(config, flags):
    with tempfile.TemporaryDirectory() as folder:
        start_s, file = time.perf_counter(), Path(folder, "plan.json")
        subprocess.run([sys.executable, "-m", "shardwright", "plan", config, *flags, "-o", file], capture_output=True)
        return Plan.load(file), time.perf_counter() - start_s


def describe(plan, planning_s):
    degrees = " ".join(f"{axis}={size}" for axis, size in {**plan.mesh, "ep": plan.ep}.items() if size > 1)
    return f"{plan.estimate.step_s:6.2f} s{' ' if plan.estimate.fits else '!'} {degrees:26} (in {planning_s:2.0f} s)"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("rows", type=int, nargs="*", help="counted from 0 (default: all)")
    options = parser.parse_args()
    rows = list(csv.DictReader((options.data / "published-runs.csv").read_text().splitlines()))
    print("Measured by its authors; predicted for their layout; predicted for ours. A ! does not fit.")
    for number in options.rows or range(len(rows)):
        row = rows[number]
        config = options.data / "models" / f"{row['model']}.json"
        plans = (describe(*plan(config, job(row) + pins)) for pins in (layout(row), []))
        print(
            f"{number:2} {row['model']:16} {row['gpus']:>5} {float(row['step_s']):6.2f} s |",
            " | ".join(plans),
            flush=True,
        )


if __name__ == "__main__":
    main()
