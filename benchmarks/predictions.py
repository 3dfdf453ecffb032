"""Predicted over measured step time and peak memory on this machine, and whether the chosen layout is the fastest.

    torchrun --standalone --nproc-per-node 2 benchmarks/predictions.py [--profile] [MODEL ...]

A step is the forward and backward passes and an AdamW update. A model's layouts take turns.
"""

import argparse
import copy
import statistics
import time

import torch
import torch.distributed as dist
import transformers as hf

import shardwright.torch as swt
from shardwright.torch.verify.measure import peak_bytes, resident_tensors

ROUNDS = 7
SCALE = 16 if torch.cuda.is_available() else 1  # so that a GPU has enough to do


def tokens(rows, length):
    return torch.randint(5, 1000, (rows * SCALE, length))


def text(rows, length):
    ids = tokens(rows, length)
    return {"input_ids": ids, "labels": ids}


def translation(rows, length, target_length):
    return {"input_ids": tokens(rows, length), "labels": tokens(rows, target_length)}


def images(rows, side):
    return {"pixel_values": torch.randn(rows * SCALE, 3, side, side), "labels": tokens(rows, 1)[:, 0]}


def sizes(width, inner, layers, **others):
    heads = {"num_attention_heads": width // 64, "vocab_size": 8000}
    return {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": layers} | heads | others


def llama(**others):
    return hf.LlamaForCausalLM(hf.LlamaConfig(**sizes(512, 1408, 6, **others)))


def bart():
    stacks = {f"{stack}_{name}": size for stack in ("encoder", "decoder") for name, size in BART_STACK.items()}
    return hf.BartForConditionalGeneration(hf.BartConfig(d_model=384, vocab_size=12_000, **stacks))


BART_STACK = {"layers": 3, "attention_heads": 6, "ffn_dim": 1536}
IN_VIEW = {  # when the CPU's constants were chosen
    "llama": lambda: (llama(), text(8, 128)),
    "llama-short": lambda: (llama(), text(4, 32)),
    "gpt2": lambda: (
        hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=16_000, n_layer=4, n_embd=512, n_head=8)),
        text(8, 128),
    ),
    "t5": lambda: (
        hf.T5ForConditionalGeneration(hf.T5Config(vocab_size=8000, num_layers=3, decoder_start_token_id=0)),
        translation(8, 128, 32),
    ),
    "vit": lambda: (hf.ViTForImageClassification(hf.ViTConfig(num_labels=1000, **sizes(384, 1536, 6))), images(8, 224)),
}
UNSEEN = {
    "bert": lambda: (hf.BertForMaskedLM(hf.BertConfig(**sizes(384, 1536, 6))), text(8, 192)),
    "qwen3": lambda: (hf.Qwen3ForCausalLM(hf.Qwen3Config(**sizes(256, 768, 6, num_key_value_heads=2))), text(4, 512)),
    "neox": lambda: (hf.GPTNeoXForCausalLM(hf.GPTNeoXConfig(**sizes(768, 3072, 4))), text(8, 64)),
    "mixtral": lambda: (
        hf.MixtralForCausalLM(hf.MixtralConfig(**sizes(256, 768, 4, num_key_value_heads=2))),
        text(8, 256),
    ),
    "bart": lambda: (bart(), translation(16, 96, 48)),
}


class Trial:
    def __init__(self, model, batch, **options):
        plans = [swt.plan(model, batch, devices=dist.get_world_size(), **options) if dist.get_rank() == 0 else None]
        dist.broadcast_object_list(plans)
        self.plan, self.batch, self.split = plans[0], batch, swt.parallelize(copy.deepcopy(model), plans[0])
        self.optimizer = torch.optim.AdamW(self.split.parameters(), lr=1e-5)

    def step_s(self):
        dist.barrier()
        start_s = time.perf_counter()
        self.split.forward_backward(**self.batch)
        self.optimizer.step()
        self.optimizer.zero_grad()
        torch.get_device_module(self.split.device).synchronize()
        dist.barrier()
        return time.perf_counter() - start_s

    def memory_ratio(self):
        """Predicted over measured, on the fullest rank."""
        peaks = [None] * dist.get_world_size()
        resident = resident_tensors(self.split, self.optimizer, self.batch)
        dist.all_gather_object(peaks, peak_bytes(self.step_s, self.split.device, resident))
        return max(self.plan.estimate.peak_bytes) / max(peaks)


def compare(name, profile):
    torch.manual_seed(0)
    model, batch = (IN_VIEW | UNSEEN)[name]()
    layouts = {"free": {}} | {axis: {axis: dist.get_world_size()} for axis in ("dp", "tp", "pp")}
    trials = [Trial(model, batch, profile=profile, **pins) for pins in layouts.values()]
    rounds = [[trial.step_s() for trial in trials] for _ in range(2 + ROUNDS)][2:]
    for layout, trial, times_s in zip(layouts, trials, zip(*rounds, strict=True), strict=True):
        plan, step_s, memory = trial.plan, statistics.median(times_s), trial.memory_ratio()
        behind = max(
            statistics.median(own / other for own, other in zip(times_s, others_s, strict=True))
            for others_s in zip(*rounds, strict=True)
        )
        about = f"pp={plan.pp} tp={plan.tp} dp={plan.dp}, microbatch {plan.microbatch}"
        if dist.get_rank() == 0:
            print(
                f"{name:12}{layout:5}{about:30}{step_s:6.2f} s, {behind:.2f} of the fastest. "
                f"Predicted over measured: time {plan.estimate.step_s / step_s:.2f}, memory {memory:.2f}",
                flush=True,
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=[*IN_VIEW, *UNSEEN])
    parser.add_argument("--profile", action="store_true")
    options = parser.parse_args()
    dist.init_process_group("gloo")
    for name in options.models:
        compare(name, options.profile)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
