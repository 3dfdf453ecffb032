"""ZeRO-1 beside DDP and torch's ZeroRedundancyOptimizer: the bytes that a rank's sockets send in a step, and its time.

torchrun --standalone --nproc-per-node 2 benchmarks/zero1.py
"""

import socket
import struct
import time
from contextlib import suppress
from pathlib import Path
from statistics import median

import torch
import torch.distributed as dist
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel
from transformers import LlamaConfig, LlamaForCausalLM

import shardwright.torch as swt

ROUNDS, ROWS, LENGTH = 10, 4, 64
BYTES_ACKED = struct.Struct("120xQ")  # in Linux's tcp_info


def sent_bytes():
    total = 0
    for descriptor in [int(path.name) for path in Path("/proc/self/fd").iterdir() if path.is_socket()]:
        with socket.fromfd(descriptor, socket.AF_INET, socket.SOCK_STREAM) as own, suppress(OSError):  # not TCP
            total += BYTES_ACKED.unpack(own.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, BYTES_ACKED.size))[0]
    return total


def llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 512, "intermediate_size": 1408, "num_hidden_layers": 8, "num_attention_heads": 8}
    return LlamaForCausalLM(LlamaConfig(vocab_size=8191, use_cache=False, **sizes))  # the vocabulary does not divide


def ours(state, batch):
    model, ranks = llama(), dist.get_world_size()
    plan = swt.plan(model, batch, devices=f"{ranks}xcpu", batch=ROWS * ranks, dp=ranks, state=state)
    split = swt.parallelize(model, plan)
    assert split.dp_rank == dist.get_rank()
    return lambda: split.forward_backward(**batch), torch.optim.AdamW(split.parameters())


def torchs(zero1, batch):
    model = DistributedDataParallel(llama(), gradient_as_bucket_view=True)
    parameters = model.parameters()
    optimizer = ZeroRedundancyOptimizer(parameters, torch.optim.AdamW) if zero1 else torch.optim.AdamW(parameters)
    return lambda: model(**batch).loss.backward(), optimizer


def main():
    dist.init_process_group("gloo")
    tokens = torch.randint(8191, (ROWS, LENGTH), generator=torch.Generator().manual_seed(dist.get_rank()))
    batch = {"input_ids": tokens, "labels": tokens}
    contenders = {
        "Shardwright, sharded": ours("sharded", batch),
        "Shardwright, replicated": ours("replicated", batch),
        "DDP": torchs(False, batch),
        "DDP with ZeroRedundancyOptimizer": torchs(True, batch),
    }
    times_s, sizes = {name: [] for name in contenders}, {}
    for _ in range(2 + ROUNDS):
        for name, (forward_backward, optimizer) in contenders.items():
            dist.barrier()
            before_bytes, start_s = sent_bytes(), time.perf_counter()
            forward_backward()
            optimizer.step()
            optimizer.zero_grad()
            dist.barrier()
            times_s[name].append(time.perf_counter() - start_s)
            sizes[name] = sent_bytes() - before_bytes
    weight_bytes = sum(parameter.nbytes for parameter in llama().parameters())
    for name in contenders if dist.get_rank() == 0 else ():
        ratios = [own / first for own, first in zip(times_s[name], times_s["Shardwright, sharded"], strict=True)]
        print(
            f"{name}: sends {sizes[name] / weight_bytes:.2f} of the weights' {weight_bytes / 2**20:.0f} MiB, "
            f"takes {median(times_s[name][2:]):.3f} s, {median(ratios[2:]):.2f} times the first"
        )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
