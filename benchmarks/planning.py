"""How long planning takes, beside a process that only imports and exports the model, and as the model deepens.

python benchmarks/planning.py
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
from shardwright.cost.catalogue import parse_cluster
from shardwright.search.pins import Pins
from shardwright.search.planner import make_plan

EXPORT = """
import sys, torch, transformers as hf
with torch.device("meta"):
    model = hf.T5ForConditionalGeneration(hf.T5Config.from_json_file(sys.argv[1]))
    tokens = torch.zeros(2, 128, dtype=torch.long)
    batch = {"input_ids": tokens, "attention_mask": tokens + 1, "labels": tokens + 2, "use_cache": False}
torch.export.export(model, (), batch, strict=False)
"""


def process_s(*arguments):
    start_s = time.perf_counter()
    subprocess.run([sys.executable, *map(str, arguments)], check=True, capture_output=True)
    return time.perf_counter() - start_s


def main():
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "config.json"
        for layers, devices in (24, "8xrtx2080ti"), (12, "8xa100"), (24, "8xa100"), (48, "8xa100"):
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
        make_plan(graph_at, ModelRecord("t5-3b", ""), parse_cluster("8xrtx2080ti"), Workload(64), Pins())
        if timed:
            print(f"The search alone, T5-3B on 8xrtx2080ti: {time.perf_counter() - start_s:.1f} s")


if __name__ == "__main__":
    main()
