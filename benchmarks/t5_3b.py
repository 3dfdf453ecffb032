"""Plans for T5-3B on 8 RTX 2080 Ti in FTPipe's settings, and FTPipe's own partitions under the same simulator.

    python benchmarks/t5_3b.py [FOLDER]

FOLDER holds stages files named like t5-3b-512x4-mixed.json, with FTPipe's measurements under "about".
"""

import json
import sys
from functools import cache
from pathlib import Path
from statistics import mean

import torch

from shardwright.core.plan import ModelRecord
from shardwright.core.workload import Workload
from shardwright.cost.device_catalogue import parse_cluster
from shardwright.formats.stages_file import read_stages
from shardwright.search.pinned_options import Pins
from shardwright.search.planner import make_plan
from shardwright.torch.analysis.costs import with_costs
from shardwright.torch.batch import Batch
from shardwright.torch.capture import capture
from shardwright.torch.models.example_batches import Example
from shardwright.torch.models.from_config import build
from shardwright.torch.models.losses import own_loss
from shardwright.torch.passes import PassContext, with_passes

CONFIG = {"model_type": "t5", "d_model": 1024, "d_ff": 16384, "d_kv": 128, "num_heads": 32, "num_layers": 24}
CONFIG |= {"decoder_start_token_id": 0}
SETTINGS = [(512, 4, 4), (320, 8, 8), (64, 4, 64)]  # length, target length, microbatch


@cache
def graphs(seq, target_seq):
    with torch.device("meta"):
        model = build("t5-3b", CONFIG, pretrained=False)
    program = with_passes(capture, PassContext(unpad=False))(
        model, own_loss, Batch.of(Example(model, 2, seq, target_seq).batch)
    )
    return cache(lambda rows, axes: with_costs(program, rows, "cuda"))


def plan(seq, target_seq, microbatch, **pins):
    work, pins = Workload(64 * microbatch, "adafactor"), Pins(pp=8, microbatch=microbatch, recompute="full", **pins)
    return make_plan(graphs(seq, target_seq), ModelRecord("t5-3b", ""), parse_cluster("8xrtx2080ti"), work, pins)


def imbalance(figures):
    return max(figures) / mean(figures)


def describe(name, plan):
    estimate = plan.estimate
    return (
        f"  {name:14}{len(plan.stages):3} stages, step {estimate.step_s:5.2f} s, fits {estimate.fits}, "
        f"forward {estimate.forward_bytes_between_devices / 1e6:4.0f} MB, busiest over mean "
        f"{imbalance([device.flops for device in estimate.devices]):.3f} in FLOPs and "
        f"{imbalance([device.busy_s for device in estimate.devices]):.3f} in time"
    )


def main(folder=None):
    for seq, target_seq, microbatch in SETTINGS:
        ours = plan(seq, target_seq, microbatch)
        print(f"Lengths {seq}/{target_seq}, microbatch {microbatch}, predicted; lower bound {ours.lower_bound_s:.2f} s")
        print(describe("ours", ours))
        print(describe("even, 1f1b", plan(seq, target_seq, microbatch, split="even", schedule="1f1b")))
        for path in sorted(Path(folder).glob(f"t5-3b-{seq}x{target_seq}-*.json")) if folder else ():
            about = json.loads(path.read_bytes())["about"]
            print(describe(path.stem.split("-", 3)[3], plan(seq, target_seq, microbatch, stages=read_stages(path))))
            sent, measured = about["forward_bytes_between_devices"], imbalance(about["measured_compute_ms_per_device"])
            print(f"{'':17}FTPipe, microbatch {about['microbatch']}: {sent / 1e6:.0f} MB, measured {measured:.3f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
