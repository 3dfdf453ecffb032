"""Context, sequence and expert parallelism on two ranks of one thread, beside one process and beside their peers.

    torchrun --standalone --nproc-per-node 2 benchmarks/axes.py [long] [memory] [experts]

A step is the forward and backward passes, an AdamW update, and clearing the gradients.
"""

import copy
import os
import sys
import tempfile
from contextlib import suppress
from dataclasses import replace
from multiprocessing import get_context
from unittest import mock

import torch
import torch.distributed as dist
import transformers as hf
from runtime import race
from tensor_parallel import training
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers.distributed import DistributedConfig
from unpadding import say

import shardwright.torch as swt
from shardwright.torch.verify.measure import peak_tensor_bytes

VOCABULARY, LONG_ROW, MEASURED_ROW = 8000, 8192, 4096
SIZES = {"vocab_size": VOCABULARY, "hidden_size": 384, "num_attention_heads": 8, "num_key_value_heads": 4}


def llama_and_row(length):
    torch.manual_seed(0)
    model = hf.LlamaForCausalLM(hf.LlamaConfig(intermediate_size=1024, num_hidden_layers=4, use_cache=False, **SIZES))
    tokens = torch.randint(VOCABULARY, (1, length))
    return model, {"input_ids": tokens, "labels": tokens}


def split_of(model, batch, attention=None, **pins):
    plan = swt.plan(model, batch, devices=f"{dist.get_world_size() if pins else 1}xcpu", recompute="none", **pins)
    return swt.parallelize(copy.deepcopy(model), replace(plan, cp_attention=attention or plan.cp_attention))


def ours(split, batch):
    return training(split, lambda split: split.forward_backward(**batch))


def activation_bytes(split, batch):
    """The peak of a step that adds to the gradients of an earlier one, less the weights and those gradients."""
    split.forward_backward(**batch)
    resident = [tensor for each in split.parameters() for tensor in (each, each.grad)]
    peak_bytes = peak_tensor_bytes(lambda: split.forward_backward(**batch), resident)
    return peak_bytes - peak_tensor_bytes(lambda: None, resident)


def serve_alone(connection):
    """Shardwright in a process of its own, outside the job."""
    torch.set_num_threads(1)
    model, batch = llama_and_row(connection.recv())
    split = split_of(model, batch)
    works = {"step": ours(split, batch), "memory": lambda: activation_bytes(split, batch)}
    with suppress(EOFError):
        while True:
            connection.send(works[connection.recv()]())


def one_process(length):
    """Returns a function by which the first rank has that process do some work, while both ranks wait."""
    if dist.get_rank():
        return lambda name: None
    own, theirs = get_context("spawn").Pipe()
    with mock.patch.dict(os.environ):
        del os.environ["WORLD_SIZE"]
        get_context("spawn").Process(target=serve_alone, args=(theirs,), daemon=True).start()
    own.send(length)
    return lambda name: own.send(name) or own.recv()


def long():
    (model, batch), alone = llama_and_row(LONG_ROW), one_process(LONG_ROW)
    chosen = split_of(model, batch, cp=2)
    other = {"all-to-all": "all-gather", "all-gather": "all-to-all"}[chosen.plan.cp_attention]
    steps = {
        "shardwright": ours(chosen, batch),
        f"the same by {other}": ours(split_of(model, batch, other, cp=2), batch),
    }
    race(f"One row of {LONG_ROW} under cp=2", steps | {"one process": lambda: alone("step")}, rounds=4)


def memory():
    model, batch = llama_and_row(MEASURED_ROW)
    whole_bytes = one_process(MEASURED_ROW)("memory")
    for pins in {"cp": 2, "attention": "all-to-all"}, {"cp": 2, "attention": "all-gather"}, {"tp": 2}:
        own_bytes = activation_bytes(split_of(model, batch, state="replicated", **pins), batch)
        say(f"Activations under {pins}: {own_bytes / (whole_bytes or 1):.2f} of one process's")


def experts():
    torch.manual_seed(0)
    sizes = {"num_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 384, "num_hidden_layers": 4}
    model = hf.Qwen3MoeForCausalLM(hf.Qwen3MoeConfig(use_cache=False, **SIZES, **sizes))
    tokens = torch.randint(VOCABULARY, (8, 256))
    whole, share = ({"input_ids": rows, "labels": rows} for rows in (tokens, tokens.chunk(2)[dist.get_rank()]))
    fsdp2, mesh = copy.deepcopy(model), init_device_mesh("cpu", (2,))
    for module in *fsdp2.model.layers, fsdp2:
        fully_shard(module, mesh=mesh)
    steps = {"shardwright": ours(split_of(model, whole, dp=2, ep=2), whole)}
    steps["FSDP2"] = training(fsdp2, lambda model: model(**share).loss.backward())
    with tempfile.TemporaryDirectory() as own_folder:
        model.save_pretrained(own_folder)  # only the first rank writes
        dist.broadcast_object_list(folders := [own_folder])
        [folder] = folders
        for name, batch, degrees in ("with FSDP2", share, {"fsdp_size": 2}), ("with tp", whole, {"tp_size": 2}):
            theirs = type(model).from_pretrained(folder, distributed_config=DistributedConfig(ep_size=2, **degrees))
            steps[f"transformers' ep, {name}"] = training(theirs.train(), lambda m, b=batch: m(**b).loss.backward())
        dist.barrier()
    race("A mixture of 32 experts under ep=2", steps, rounds=6)


def main():
    dist.init_process_group("gloo")
    torch.set_num_threads(1)
    for benchmark in long, memory, experts:
        if benchmark.__name__ in sys.argv[1:] or not sys.argv[1:]:
            benchmark()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
