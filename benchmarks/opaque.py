"""A Llama that is one opaque call, beside DDP and beside the same model captured. All take AdamW steps on full rows.

torchrun --standalone --nproc-per-node 2 benchmarks/opaque.py [WIDTH]
"""

import sys
import time
from statistics import median

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from transformers import LlamaConfig, LlamaForCausalLM

import shardwright.torch as swt

ROWS, LENGTH, VOCABULARY, ROUNDS = 4, 128, 8000, 12


class Untraceable(LlamaForCausalLM):
    def forward(self, input_ids, labels):
        length = max((input_ids >= 0).sum(1).tolist())
        return super().forward(input_ids[:, :length], labels=labels[:, :length])


def build(kind):
    width = int(sys.argv[1]) if sys.argv[1:] else 384
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_hidden_layers": 6, "num_attention_heads": 4}
    torch.manual_seed(0)
    return kind(LlamaConfig(vocab_size=VOCABULARY, use_cache=False, **sizes))


def stepper(forward_backward, parameters):
    optimizer = torch.optim.AdamW(parameters, lr=1e-5)

    def timed_s():
        dist.barrier()
        start_s = time.perf_counter()
        forward_backward()
        optimizer.step()
        optimizer.zero_grad()
        dist.barrier()
        return time.perf_counter() - start_s

    return timed_s


def ours(kind, batch, **pins):
    model = build(kind)
    split = swt.parallelize(model, swt.plan(model, batch, devices="2xcpu", batch=2 * ROWS, dp=2, **pins))
    assert split.dp_rank == dist.get_rank()
    assert bool(split.plan.model.opaque) == (kind is Untraceable)
    return stepper(lambda: split.forward_backward(**batch), split.parameters())


def main():
    dist.init_process_group("gloo")
    torch.set_num_threads(1)
    tokens = torch.randint(VOCABULARY, (ROWS, LENGTH), generator=torch.Generator().manual_seed(dist.get_rank()))
    batch, ddp = {"input_ids": tokens, "labels": tokens}, DistributedDataParallel(build(Untraceable))
    contenders = {
        "DDP": stepper(lambda: ddp(**batch).loss.backward(), ddp.parameters()),
        "Opaque, replicated": ours(Untraceable, batch, state="replicated"),
        "Opaque, the planner's state": ours(Untraceable, batch),
        "Captured": ours(LlamaForCausalLM, batch),
    }
    rounds = [{name: step() for name, step in contenders.items()} for _ in range(2 + ROUNDS)][2:]
    for name in contenders if dist.get_rank() == 0 else ():
        ratio = median(each[name] / each["DDP"] for each in rounds)
        print(f"{name}: {median(each[name] for each in rounds):.3f} s, {ratio:.2f} of DDP's time")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
