"""Fully sharded training beside FSDP2, on a Llama of 200M and two CPU ranks: resident memory, and step time. Linux.

python benchmarks/fsdp.py [memory|speed] [--rows 2] [--length 128] [--width 1024] [--no-onednn]
"""

import argparse
import gc
import json
import re
import tempfile
import time
import warnings
from contextlib import nullcontext
from dataclasses import asdict, replace
from pathlib import Path
from statistics import median

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from transformers import LlamaConfig, LlamaForCausalLM

import shardwright.torch as swt
from shardwright.cost.device_catalogue import cluster_of
from shardwright.torch.verify.measure import peak_tensor_bytes, resident_tensors

RANKS, VOCABULARY, ROUNDS = 2, 24000, 3


def status_bytes(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def llama(options):
    sizes = {"hidden_size": options.width, "intermediate_size": options.width * 11 // 4, "num_hidden_layers": 12}
    with torch.device("meta"):
        return LlamaForCausalLM(LlamaConfig(vocab_size=VOCABULARY, num_attention_heads=16, use_cache=False, **sizes))


def full_rows(options, microbatches):
    draws = torch.Generator().manual_seed(dist.get_rank())
    tokens = torch.randint(VOCABULARY, (options.rows * microbatches, options.length), generator=draws)
    return {"input_ids": tokens, "labels": tokens}


def stepper(forward_backward, parameters):
    optimizer = torch.optim.AdamW(parameters, lr=1e-5)

    def step():
        forward_backward()
        optimizer.step()
        optimizer.zero_grad()

    step.optimizer = optimizer
    return step


def fsdp2(options, microbatches, tuned=False):
    """As its tutorial has it. If `tuned`, it keeps all weights and gradients from one microbatch to the next."""
    model, parts = llama(options), full_rows(options, microbatches)["input_ids"].chunk(microbatches)
    for module in *model.model.layers, model:
        fully_shard(module, **{"reshard_after_forward": False} if tuned else {})
    model.to_empty(device="cpu")
    for parameter in model.parameters():
        parameter.detach().to_local().normal_(0, 0.02) if parameter.ndim > 1 else parameter.detach().fill_(1)
    model.model.rotary_emb = type(model.model.rotary_emb)(model.config)

    def forward_backward():
        for tokens in parts:
            model.set_requires_gradient_sync(not tuned or tokens is parts[-1])
            model.set_reshard_after_backward(not tuned or tokens is parts[-1])
            (model(input_ids=tokens, labels=tokens).loss / microbatches).backward()

    return stepper(forward_backward, model.parameters())


def ours(options, microbatches, memory_bytes=None, **pins):
    model, batch, cluster = llama(options), full_rows(options, microbatches), cluster_of(RANKS, "cpu", 1)
    if memory_bytes:
        cluster = replace(cluster, devices=(replace(cluster.devices[0], memory_bytes=memory_bytes),))
    with tempfile.NamedTemporaryFile("w", suffix=".json") as file:
        json.dump(asdict(cluster), file)
        file.flush()
        rows = RANKS * options.rows * microbatches
        plan = swt.plan(model, batch, devices=file.name, batch=rows, dp=RANKS, state="fully-sharded", **pins)
    with warnings.catch_warnings(action="ignore"):  # it starts from scratch
        split = swt.parallelize(model, plan)
    assert split.dp_rank == dist.get_rank()
    step = stepper(lambda: split.forward_backward(**batch), split.parameters())
    step.plan, step.resident = plan, lambda: resident_tensors(split, step.optimizer, batch)
    return step


def kept(plan):
    [blocks] = [stage.blocks for stage in plan.stages]
    weights, gradients = (sum(getattr(block, f"keeps_{what}") for block in blocks) for what in ("weights", "gradients"))
    return f"{plan.microbatches} x {plan.microbatch} rows; of {len(blocks)} blocks, keeps {weights} and {gradients}"


def resident_memory(options, microbatches, memory_bytes):
    """Ours, if there is a limit. Returns the process's peak, and how far it grew after its imports."""
    before_bytes = status_bytes("VmRSS")
    step = ours(options, microbatches, memory_bytes) if memory_bytes else fsdp2(options, microbatches)
    times_s = [timed_s(step) for _ in range(4)]
    found = {"peak": status_bytes("VmHWM"), "grown": status_bytes("VmHWM") - before_bytes, "s": median(times_s[1:])}
    if memory_bytes:
        predicted = step.plan.estimate.peak_bytes[0] / peak_tensor_bytes(step, step.resident())
        found |= {"plan": f"fits: {step.plan.estimate.fits}; {kept(step.plan)}", "predicted": predicted}
    return found


def timed_s(step):
    dist.barrier()
    start_s = time.perf_counter()
    step()
    dist.barrier()
    return time.perf_counter() - start_s


def speed(options, microbatches):
    contenders = {
        "Shardwright": ours(options, microbatches, microbatch=options.rows),
        "FSDP2": fsdp2(options, microbatches),
        "FSDP2 that keeps everything": fsdp2(options, microbatches, tuned=True),
    }
    for step in contenders.values():
        step()
    gc.collect()
    rounds = [{name: timed_s(step) for name, step in contenders.items()} for _ in range(ROUNDS)]
    ratios = (f"{name} {median(each[name] / each['Shardwright'] for each in rounds):.2f}" for name in contenders)
    return f"{kept(contenders['Shardwright'].plan)}: {median(each['Shardwright'] for each in rounds):.2f} s. " + (
        f"Times over ours: {', '.join(list(ratios)[1:])}"
    )


def as_rank(rank, folder, work, options, *arguments):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=RANKS)
    with torch.backends.mkldnn.flags(enabled=False) if options.no_onednn else nullcontext():
        Path(folder, str(rank)).write_text(json.dumps(work(options, *arguments)))
    dist.destroy_process_group()


def on_new_ranks(*arguments):
    """Rank 0's result. Memory is measured in processes that have run nothing else."""
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(as_rank, (folder, *arguments), RANKS)
        return json.loads(Path(folder, "0").read_text())


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("what", nargs="?", choices=["memory", "speed"])
    for name, default in ("rows", 2), ("length", 128), ("width", 1024):
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--microbatches", type=int, nargs="+", default=[1, 4])
    parser.add_argument("--no-onednn", action="store_true")
    options = parser.parse_args()
    for microbatches in options.microbatches if options.what != "speed" else ():
        theirs = on_new_ranks(resident_memory, options, microbatches, None)
        print(f"FSDP2 in {microbatches} microbatches: {theirs['peak'] / 1e9:.2f} GB, {theirs['grown'] / 1e9:.2f} grown")
        for limit in "grown", "peak":
            own = on_new_ranks(resident_memory, options, microbatches, theirs[limit])
            print(
                f"  planned for its {limit} bytes ({own['plan']}): peak {own['peak'] / theirs['peak']:.2f} of FSDP2's, "
                f"growth {own['grown'] / theirs['grown']:.2f}, speed {theirs['s'] / own['s']:.2f}; "
                f"tensors predicted over measured {own['predicted']:.3f}",
                flush=True,
            )
    for microbatches in options.microbatches if options.what != "memory" else ():
        print(on_new_ranks(speed, options, microbatches), flush=True)


if __name__ == "__main__":
    main()
