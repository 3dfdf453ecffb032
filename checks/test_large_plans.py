import json
import os
import runpy
import subprocess
import sys
from functools import cache

import pytest
import torch

from shardwright.core.workload import Workload
from shardwright.cost.device_catalogue import parse_cluster
from shardwright.formats.stages_file import read_stages
from shardwright.search.pinned_options import Pins
from shardwright.search.planner import make_plan
from shardwright.torch.analysis.costs import with_costs
from shardwright.torch.batch import Batch
from shardwright.torch.capture import capture
from shardwright.torch.models.loading import load
from shardwright.torch.models.losses import own_loss
from shardwright.torch.passes import PassContext, with_passes


@pytest.mark.parametrize("model", ["t5-3b", "gpt2-xl"])
def test_planning_for_8_gpus_takes_under_1_5_gb(data, tmp_path, model):
    arguments = [
        "plan",
        data / "models" / f"{model}.json",
        "--devices",
        "8xa100-80gb",
        "--pp",
        "8",
        "-o",
        tmp_path / "plan.json",
    ]
    process = subprocess.Popen([sys.executable, "-m", "shardwright", *arguments])
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    assert usage.ru_maxrss * 1024 < 1.5e9
    assert len(json.loads((tmp_path / "plan.json").read_text())["estimate"]["peak_bytes"]) == 8


def test_planning_for_16384_gpus_takes_under_3_gb(data, tmp_path):
    flags = ["--devices", "16384xh100", "--seq", "131072", "--batch", "128", "--precision", "bf16", "--compile"]
    arguments = ["plan", data / "models" / "llama-3.1-405b.json", *flags, "-o", tmp_path / "plan.json"]
    process = subprocess.Popen([sys.executable, "-m", "shardwright", *arguments])
    _, _, usage = os.wait4(process.pid, 0)
    plan = json.loads((tmp_path / "plan.json").read_text())
    assert usage.ru_maxrss * 1024 < 3e9
    assert max(plan["estimate"]["peak_bytes"]) < 150 * 2**30  # a pipeline of parts of blocks would need over 400 GiB


@cache
def graphs(data, seq, target_seq):
    loaded = load(str(data / "models" / "t5-3b.json"), 2, seq, target_seq, weights=False)
    program = with_passes(capture, PassContext(unpad=False))(loaded.model, own_loss, Batch.of(loaded.example))
    return cache(lambda rows, axes: with_costs(program, rows, "cuda")), loaded.record


@pytest.mark.parametrize(
    ("seq", "target_seq", "microbatch", "traffic"), [(512, 4, 4, 1 / 5), (320, 8, 8, 1 / 3), (64, 4, 64, 4 / 5)]
)
def test_our_plans_beat_ftpipes(data, seq, target_seq, microbatch, traffic):
    def plan(rows=microbatch, **pins):
        work, pins = Workload(64 * rows, "adafactor"), Pins(pp=8, microbatch=rows, recompute="full", **pins)
        return make_plan(*graphs(data, seq, target_seq), parse_cluster("8xrtx2080ti"), work, pins)

    def imbalance(figures):
        return max(figures) * len(figures) / sum(figures)

    ours = plan().estimate
    assert ours.fits and imbalance([device.flops for device in ours.devices]) <= 1.05
    assert 1.45 * ours.step_s <= plan(split="even", schedule="1f1b").estimate.step_s
    for kind in "contiguous", "mixed", "mixed-by-op":
        path = data / "partitions" / f"t5-3b-{seq}x{target_seq}-{kind}.json"
        about, pieces = json.loads(path.read_text())["about"], read_stages(path)
        assert ours.step_s <= plan(stages=pieces).estimate.step_s
        assert kind != "mixed" or ours.forward_bytes_between_devices <= traffic * about["forward_bytes_between_devices"]
        theirs = plan(about["microbatch"], stages=pieces)
        predicted = imbalance([device.busy_s for device in theirs.estimate.devices])
        assert predicted == pytest.approx(imbalance(about["measured_compute_ms_per_device"]), rel=0.05)
        for piece, stage in zip(pieces, theirs.stages, strict=True):
            prefixes = tuple(f"{module}." for module in piece.modules)
            names = {name for other in theirs.stages for name in other.parameters if name.startswith(prefixes)}
            assert names - set(theirs.copied) <= set(stage.parameters)


def test_code_is_generated_for_t5_3b_on_16_stages(data, tmp_path):
    stages, plan = data / "partitions" / "t5-3b-64x4-mixed.json", tmp_path / "plan.json"
    flags = ["--devices", "8xa100", "--seq", "64", "--target-seq", "4", "--microbatch", "4", "--stages", stages]
    for arguments in (
        ["plan", data / "models" / "t5-3b.json", *flags, "-o", plan],
        ["export", plan, "--to", "python", "-o", tmp_path / "stages.py"],
    ):
        subprocess.run([sys.executable, "-m", "shardwright", *arguments], check=True)
    code = runpy.run_path(tmp_path / "stages.py")
    model = load(str(data / "models" / "t5-3b.json"), 2, 64, 4, weights=False).model
    stages, tokens = code["build_stages"](model), torch.zeros(3, 9, dtype=torch.long, device="meta")
    assert len(stages) == 16 and {name for stage in stages for name in stage.state_dict()} == set(model.state_dict())
    assert code["run_stages"](stages, input_ids=tokens, attention_mask=tokens, labels=tokens[:, :5]).requires_grad
