import json
import os
import subprocess
import sys
from functools import cache

import pytest
import torch

from shardwright.core.workload import Workload
from shardwright.cost.catalogue import parse_cluster
from shardwright.formats.stages import read_stages
from shardwright.search.pins import Pins
from shardwright.search.planner import make_plan
from shardwright.torch.capture import capture
from shardwright.torch.capture.costs import with_costs
from shardwright.torch.models.losses import own_loss
from shardwright.torch.models.sources import load
from shardwright.torch.state import Batch


@pytest.mark.parametrize("model", ["t5-3b", "gpt2-xl"])
def test_planning_for_8_gpus_takes_under_1_5_gb(data, tmp_path, model):
    arguments = ["plan", data / "models" / f"{model}.json", "--devices", "8xa100-80gb", "-o", tmp_path / "plan.json"]
    process = subprocess.Popen([sys.executable, "-m", "shardwright", *arguments])
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    assert usage.ru_maxrss * 1024 < 1.5e9
    assert len(json.loads((tmp_path / "plan.json").read_text())["stages"]) == 8


@cache
def t5_3b(data):
    loaded = load(str(data / "models" / "t5-3b.json"), 2, 64, 4, weights=False)
    program = capture(loaded.model, own_loss, Batch.of(loaded.example))
    return with_costs(program, 4, "cuda"), loaded.record


@pytest.mark.parametrize("lengths", ["64x4", "320x8", "512x4"])
@pytest.mark.parametrize("kind", ["contiguous", "mixed", "mixed-by-op"])
def test_ftpipes_partitions_are_placed_as_written(data, lengths, kind):
    graph, record = t5_3b(data)
    pieces = read_stages(data / "partitions" / f"t5-3b-{lengths}-{kind}.json")
    plan = make_plan(
        lambda rows: graph, record, parse_cluster("8xrtx2080ti"), Workload(64), Pins(microbatch=4, stages=pieces)
    )
    assert sum(torch.Size(parameter.shape).numel() for parameter in graph.parameters.values()) == 2_851_598_336
    for piece, stage in zip(pieces, plan.stages, strict=True):
        prefixes = tuple(f"{module}." for module in piece.modules)
        assert {name for name in graph.parameters if name.startswith(prefixes)} <= set(stage.parameters)
