"""Predicted over measured step time and peak memory, on this machine's GPUs or on its CPU.

torchrun --standalone --nproc-per-node 2 benchmarks/predictions.py
"""

import os
import tempfile

import torch
import torch.distributed as dist
import transformers as hf

import shardwright.torch as swt
from shardwright.torch.verify.measure import measure

SCALE = 8 if torch.cuda.is_available() else 1  # so that a GPU has enough to do


def tokens(rows, length):
    return torch.randint(1000, (rows * SCALE, length * (1 + (SCALE > 1))))


def gpt2():
    ids = tokens(8, 128)
    config = hf.GPT2Config(n_layer=6, n_embd=512, n_head=8, vocab_size=16_000, bos_token_id=0, eos_token_id=0)
    return hf.GPT2LMHeadModel(config), {"input_ids": ids, "labels": ids}


def t5():
    config = hf.T5Config(num_layers=4, vocab_size=16_000, decoder_start_token_id=0)
    return hf.T5ForConditionalGeneration(config), {"input_ids": tokens(8, 128), "labels": tokens(8, 32)}


def vit():
    config = hf.ViTConfig(num_hidden_layers=6, hidden_size=384, intermediate_size=1536, num_labels=1000)
    batch = {"pixel_values": torch.randn(8 * SCALE, 3, 224, 224), "labels": tokens(8, 1)[:, 0]}
    return hf.ViTForImageClassification(config), batch


def main():
    dist.init_process_group("gloo")
    first, ranks = dist.get_rank() == 0, dist.get_world_size()
    with tempfile.TemporaryDirectory() as os.environ["XDG_CACHE_HOME"]:
        for family, pins in (gpt2, {}), (t5, {"recompute": "full"}), (vit, {"schedule": "1f1b"}):
            for profile in False, True:
                torch.manual_seed(0)
                model, batch = family()
                plans = [None]
                if first:
                    plans = [swt.plan(model.train(), batch, devices=ranks, microbatch=SCALE, profile=profile, **pins)]
                dist.broadcast_object_list(plans)
                [plan], results = plans, [None] * ranks
                dist.all_gather_object(results, measure(swt.parallelize(model, plan), batch, "adamw"))
                step_s = max(step_s for step_s, _ in results)
                peaks = (
                    f"{guess / peak:.2f}" for guess, (_, peak) in zip(plan.estimate.peak_bytes, results, strict=True)
                )
                if first:
                    print(
                        f"{family.__name__} {pins}, {plan.costs}, {len(plan.stages)} stages on {plan.cluster}: "
                        f"time {plan.estimate.step_s / step_s:.2f} of {step_s:.3f} s, memory {', '.join(peaks)}"
                    )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
