"""Whole AdamW steps on rows of real lengths, beside DDP, FSDP2 and unpadding by hand, in turns within one run.

    torchrun --standalone --nproc-per-node 2 benchmarks/unpadding.py LENGTHS.csv
    torchrun --standalone --nproc-per-node 2 benchmarks/unpadding.py full --model bert --only ours ddp

The file has the columns prompt_tokens and answer_tokens. A step takes its next 16 rows, cut to 512 random tokens.
Only answers have labels, or 15% of the tokens for BERT. With `full` there is no padding, and every token has a label.
"""

import argparse
import csv
import gc
import math
import time
import timeit
from functools import partial
from itertools import cycle, islice
from pathlib import Path

import peft
import torch
import torch.distributed as dist
import transformers as hf
from unpadding_peers import IGNORED, RANKS, by_hand, count_labels, count_tokens, ddp, fsdp2, padded, share

import shardwright.torch as swt

ROWS, LONGEST, VOCABULARY, HEAD_WIDTH, WARM_UP = 16, 512, 13_000, 64, 2
SIZES = {"small": (192, 6), "base": (384, 12), "large": (768, 12)}  # width, layers


def build(kind, size):
    """At one size, the models have about equally many parameters. All are tied, and none has dropout."""
    torch.manual_seed(0)
    width, layers = SIZES[size]
    heads = width // HEAD_WIDTH
    common = {"vocab_size": VOCABULARY, "tie_word_embeddings": True, "use_cache": False}
    if kind == "t5":
        sizes = {"d_model": width, "d_ff": 4 * width, "num_layers": layers // 2, "num_heads": heads}
        return hf.T5ForConditionalGeneration(hf.T5Config(dropout_rate=0.0, decoder_start_token_id=0, **sizes, **common))
    common |= {"hidden_size": width, "num_hidden_layers": layers, "num_attention_heads": heads}
    if kind == "bert":
        no_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
        return hf.BertForMaskedLM(hf.BertConfig(intermediate_size=4 * width, **no_dropout, **common))
    llama = hf.LlamaForCausalLM(hf.LlamaConfig(intermediate_size=8 * width // 3, **common))
    if kind == "lora":
        return peft.get_peft_model(llama, peft.LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM"))
    return llama


def draw_row(kind, prompt, answer):
    """With no prompt, every token has a label."""
    if kind == "t5":
        inputs, labels = (torch.randint(1, VOCABULARY, (min(n, LONGEST),)) for n in (prompt or answer, answer))
        return {"input_ids": inputs, "labels": labels}
    length = min(prompt + answer, LONGEST)
    tokens = torch.randint(2, VOCABULARY, (length,))
    if kind == "bert":
        masked = torch.randperm(length) < (0.15 if prompt else 1) * length
        inputs = tokens.masked_fill(masked, 1) if prompt else tokens
        return {"input_ids": inputs, "labels": tokens.where(masked, IGNORED)}
    return {"input_ids": tokens, "labels": tokens.where(torch.arange(length) >= max(prompt, 1), IGNORED)}


def draw_steps(options):
    lengths = [(0, options.length)]
    if options.lengths != "full":
        lines = csv.DictReader(Path(options.lengths).read_text().splitlines())
        lengths = [(int(line["prompt_tokens"]), int(line["answer_tokens"])) for line in lines]
    torch.manual_seed(0)
    rows = (draw_row(options.model, *pair) for pair in cycle(lengths))
    return [list(islice(rows, ROWS)) for _ in range(WARM_UP + options.steps)]


def ours(model, example, onednn=True, **pins):
    plan = swt.plan(model, example, devices=f"{RANKS}xcpu", batch=ROWS, **pins)
    say(repr(plan))
    split = swt.parallelize(model, plan)

    def forward_backward(rows):
        torch.backends.mkldnn.enabled = onednn
        loss = split.forward_backward(**padded(share(rows, split.dp_rank) if plan.dp == RANKS else rows))
        torch.backends.mkldnn.enabled = True
        return loss

    return split.parameters(), forward_backward


def useful_flops(model, rows):
    """Of matrix products on real tokens, the head at labels, and attention within rows. Frozen weights need 2/3."""
    config = model.config
    inputs, answers = (torch.tensor([len(row[key]) for row in rows]) for key in ("input_ids", "labels"))
    flops = 0
    for name, layer in model.named_modules():
        if isinstance(layer, torch.nn.Linear):
            on_answers = name.startswith("decoder") and not name.endswith(("EncDecAttention.k", "EncDecAttention.v"))
            in_head = name.startswith("cls") or name.endswith("lm_head")
            tokens = count_labels(rows) if in_head else int((answers if on_answers else inputs).sum())
            flops += (6 if layer.weight.requires_grad else 4) * layer.weight.numel() * tokens
    causal = answers * (answers + 1) // 2
    pairs = {"llama": causal, "bert": inputs**2, "t5": inputs**2 + causal + answers * inputs}[config.model_type]
    return flops + 12 * config.hidden_size * config.num_hidden_layers * int(pairs.sum())


def peak_flops_per_s():
    """The best fp32 matrix product of one thread, through torch's BLAS or through oneDNN."""
    rates = []
    for size in (512, 1024, 2048):
        x, weight = torch.randn(2, size, size)
        onednn = partial(torch.ops.mkldnn._linear_pointwise, x, weight, None, "none", [], "")
        for product in (partial(torch.mm, x, weight), onednn):
            rates.append(2 * size**3 / min(timeit.repeat(product, number=1, repeat=8192 // size)))
    return max(rates)


def race(contenders, new_model, steps):
    """Each contender's seconds over the steps after the warm-up."""
    running, totals_s = {}, dict.fromkeys(contenders, 0.0)
    for name, prepare in contenders.items():
        parameters, forward_backward = prepare(new_model())
        running[name] = forward_backward, torch.optim.AdamW(parameters)
    for index, rows in enumerate(steps):
        if index == WARM_UP:
            gc.collect()  # what building and capturing left behind, which would take half a second of someone's step
        losses = {}
        for name, (forward_backward, optimizer) in running.items():
            dist.barrier()
            start_s = time.perf_counter()
            loss = forward_backward(rows)
            optimizer.step()
            optimizer.zero_grad()
            dist.barrier()
            if index >= WARM_UP:
                totals_s[name] += time.perf_counter() - start_s
            dist.all_reduce(mean := loss / RANKS)
            losses[name] = mean.item()
        agree = all(math.isclose(loss, min(losses.values()), rel_tol=1e-3) for loss in losses.values())
        assert agree, f"The losses of step {index} differ: {losses}"
    return totals_s


def report(totals_s, model, rows):
    tokens, flops, peak = count_tokens(rows, model.config), useful_flops(model, rows), peak_flops_per_s()
    first, first_s = next(iter(totals_s.items()))
    say(f"{tokens:,} real tokens, {count_labels(rows):,} labels. The losses agree. Peak: {peak / 1e9:.0f} GFLOP/s.")
    say(f"Total time, real tokens a second, and how many times faster the first is ({first})")
    for name, own_s in totals_s.items():
        reached = f"{flops / own_s / RANKS / peak:6.0%} of peak" if name.startswith("Shardwright") else ""
        say(f"  {name:26}{own_s:8.2f} s{tokens / own_s:8,.0f} tokens/s{own_s / first_s:7.2f}x{reached}")


def say(text):
    if dist.get_rank() == 0:
        print(text, flush=True)


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("lengths", help="a CSV file, or full")
    parser.add_argument("--length", type=int, default=256, help=f"of full rows, at most {LONGEST}")
    parser.add_argument("--model", choices=["llama", "bert", "t5", "lora"], default="llama")
    parser.add_argument("--size", choices=SIZES, default="base")
    parser.add_argument("--steps", type=int, default=8, help=f"timed steps, after {WARM_UP} to warm up")
    parser.add_argument("--pp", type=int, choices=[RANKS], help="add Shardwright pinned to a pipeline")
    names = ["ours", "no-onednn", "pp", "ddp", "fsdp2", "rows", "packed"]
    parser.add_argument("--only", nargs="+", choices=names, help="the contenders; ratios are to the first")
    parser.add_argument("--heat", type=int, help="how many race the first at a time (default: all, or 2 if large)")
    options = parser.parse_args()
    options.only = options.only or [name for name in names if name != "pp" or options.pp]
    options.heat = options.heat or (2 if options.size == "large" else len(names))  # a large one holds 3 GB
    return options


def main():
    options = parse_options()
    dist.init_process_group("gloo")
    assert dist.get_world_size() == RANKS, f"Run this on {RANKS} ranks."
    torch.set_num_threads(1)
    steps, new_model = draw_steps(options), partial(build, options.model, options.size)
    shardwright = partial(ours, example=padded(steps[0]))
    contenders = {
        "ours": ("Shardwright", shardwright),
        "no-onednn": ("Shardwright, oneDNN off", partial(shardwright, onednn=False)),
        "pp": ("Shardwright, pp=2", partial(shardwright, pp=RANKS)),
        "ddp": ("DDP", ddp),
        "fsdp2": ("FSDP2", fsdp2),
        "rows": ("By hand, a row at a time", partial(by_hand, packed=False)),
        "packed": ("By hand, padding-free", partial(by_hand, packed=True)),
    }
    say(f"{options.model}, {options.size}, {Path(options.lengths).name}: {options.steps} steps of {ROWS} rows")
    first, *others = (contenders[name] for name in options.only)
    for start in range(0, len(others) or 1, options.heat):
        totals_s = race(dict([first, *others[start : start + options.heat]]), new_model, steps)
        gc.collect()
        if dist.get_rank() == 0:
            report(totals_s, new_model(), [row for rows in steps[WARM_UP:] for row in rows])
        dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
