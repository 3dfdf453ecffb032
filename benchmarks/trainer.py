"""One epoch of `swt.Trainer` on rows of real lengths, beside transformers' own and TRL's, one after another.

    torchrun --standalone --nproc-per-node 2 benchmarks/trainer.py LENGTHS.csv

The model and the rows are those of unpadding.py. Each process has batches of 8.
"""

import argparse
import csv
import gc
import tempfile
import time
from functools import partial
from pathlib import Path

import datasets
import tokenizers
import torch
import transformers as hf
import trl
from unpadding import LONGEST, SIZES, build, draw_row, say
from unpadding_peers import padded

import shardwright.torch as swt


class Sft(swt.TrainerMixin, trl.SFTTrainer):
    pass


class Clock(hf.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        self.last_step_s = time.perf_counter()
        if state.global_step == 1:
            self.first_step_s = self.last_step_s


def with_transformers(kind, model, rows, settings, **options):
    return kind(model, hf.TrainingArguments(**settings, **options), padded, rows)


def with_trl(kind, model, rows, settings, **options):
    """In fp32 and without recomputation, like the others."""
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"pad": 0, "end": 1}, "pad"))
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="pad", eos_token="end")
    data = datasets.Dataset.from_list([{name: each.tolist() for name, each in row.items()} for row in rows])
    args = trl.SFTConfig(
        **settings, **{"bf16": False, "activation_checkpointing": False, "max_length": LONGEST} | options
    )
    return kind(model, args, None, data, None, tokenizer)


CONTENDERS = {
    "ours": partial(with_transformers, swt.Trainer),
    "stock": partial(with_transformers, hf.Trainer),
    "group_by_length": partial(with_transformers, hf.Trainer, train_sampling_strategy="group_by_length"),
    "batch_rebalance": partial(with_transformers, hf.Trainer, train_sampling_strategy="batch_rebalance"),
    "padding_free": partial(with_trl, trl.SFTTrainer, padding_free=True, max_length=None),
    "ours-sft": partial(with_trl, Sft),
    "ours-no-onednn": partial(with_transformers, swt.Trainer),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("lengths", type=Path)
    parser.add_argument("--rows", type=int, help="the file's first so many (default: all)")
    parser.add_argument("--size", choices=SIZES, default="base")
    parser.add_argument(
        "--only", nargs="+", choices=CONTENDERS, default=list(CONTENDERS), help="ratios are to the first"
    )
    options = parser.parse_args()
    torch.manual_seed(0)
    lines = list(csv.DictReader(options.lengths.read_text().splitlines()))[: options.rows]
    rows = [draw_row("llama", int(line["prompt_tokens"]), int(line["answer_tokens"])) for line in lines]
    settings = {"per_device_train_batch_size": 8, "num_train_epochs": 1, "ddp_find_unused_parameters": False}
    settings |= {"save_strategy": "no", "use_cpu": True, "disable_tqdm": True, "report_to": []}
    settings |= {"logging_steps": 1}  # of steps that it has not logged, transformers reports one process's loss
    times_s = []
    for name in options.only:
        torch.backends.mkldnn.enabled = name != "ours-no-onednn"
        with tempfile.TemporaryDirectory() as folder:
            trainer = CONTENDERS[name](build("llama", options.size), rows, settings | {"output_dir": folder})
            trainer.remove_callback(hf.PrinterCallback)
            trainer.add_callback(clock := Clock())
            torch.set_num_threads(1)
            gc.collect()
            start_s = time.perf_counter()
            steps, loss, _ = trainer.train()
        times_s.append(clock.last_step_s - clock.first_step_s)
        say(
            f"{name:16} first step after {clock.first_step_s - start_s:5.1f} s, {steps - 1} more in "
            f"{times_s[-1]:6.2f} s ({times_s[-1] / times_s[0]:.2f}x), mean loss {loss:.4f}"
        )


if __name__ == "__main__":
    main()
