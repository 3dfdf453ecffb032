"""How long planning takes, beside a process that only imports and exports the model, and as the model deepens.

    python benchmarks/planning.py [FOLDER]

FOLDER holds the configs that CLUSTERS names.
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from t5_3b import CONFIG, graphs

from shardwright.core.plan import ModelRecord
from shardwright.core.workload import Workload
from shardwright.cost.device_catalogue import parse_cluster
from shardwright.search.pinned_options import Pins
from shardwright.search.planner import make_plan

EXPORT = """
import sys, torch, transformers as hf
with torch.device("meta"):
    model = hf.T5ForConditionalGeneration(hf.T5Config.from_json_file(sys.argv[1]))
    tokens = torch.zeros(2, 128, dtype=torch.long)
    batch = {"input_ids": tokens, "attention_mask": tokens + 1, "labels": tokens + 2, "use_cache": False}
torch.export.export(model, (), batch, strict=False)
"""
CLUSTERS = {
    "llama-3.1-405b": "16384xh100 --batch 2048 --seq 8192 --precision bf16",
    "llama-3.1-70b": "64xh100 --batch 256 --seq 4096 --precision bf16",
    "mixtral-8x7b": "32xh100",
    "t5-11b": "16xa100",
}


def process_s(*arguments):
    start_s = time.perf_counter()
    subprocess.run([sys.executable, *map(str, arguments)], check=True, capture_output=True)
    return time.perf_counter() - start_s


def main(configs=None):
    for name, flags in CLUSTERS.items() if configs else ():
        plan_s = process_s("-m", "shardwright", "plan", Path(configs) / f"{name}.json", "--devices", *flags.split())
        print(f"{name} on {flags}: {plan_s:.1f} s", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "config.json"
        for layers, devices in (24, "8xrtx2080ti"), (48, "8xa100"):
            path.write_text(json.dumps(CONFIG | {"num_layers": layers, "num_decoder_layers": layers}))
            export_s = process_s("-c", EXPORT, path)
            plan_s = process_s("-m", "shardwright", "plan", path, "--devices", devices)
            print(
                f"T5-3B's width, {layers} + {layers} blocks, {devices}: plan {plan_s:.1f} s, "
                f"import and export {export_s:.1f} s, ratio {plan_s / export_s:.2f}",
                flush=True,
            )
    graph_at = graphs(128, 128)
    for timed in False, True:  # the first round also describes the graphs
        start_s = time.perf_counter()
        make_plan(graph_at, ModelRecord("t5-3b", ""), parse_cluster("8xrtx2080ti"), Workload(64), Pins(pp=8))
        if timed:
            print(f"The pipeline search alone, T5-3B on 8xrtx2080ti: {time.perf_counter() - start_s:.1f} s")


if __name__ == "__main__":
    main(*sys.argv[1:])
