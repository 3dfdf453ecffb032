"""Fine-tunes a sequence-to-sequence model of the Hub on questions and answers. Run it again, and it resumes.

torchrun --nproc-per-node 2 examples/finetune.py google-t5/t5-small examples/questions.jsonl build/t5
"""

import argparse
import json
import os
import random
from pathlib import Path

import torch
from tqdm import tqdm
from transformers import AutoConfig, AutoModelForSeq2SeqLM, AutoTokenizer

import shardwright.torch as swt

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", help="a Hub id or a folder")
parser.add_argument("data", type=Path, help='JSON Lines of {"question": ..., "answer": ...}; a tenth is held out')
parser.add_argument("output", type=Path)
parser.add_argument("--steps", type=int, default=50)
parser.add_argument("--batch", type=int, default=8)
parser.add_argument("--save-every", type=int, default=25)
parser.add_argument("--dp", type=int, default=1, help="replicas of the pipeline")
options = parser.parse_args()

rows = [json.loads(line) for line in options.data.read_bytes().splitlines() if line.strip()]
held_out, training = rows[::10], [row for number, row in enumerate(rows) if number % 10]
tokenizer = AutoTokenizer.from_pretrained(options.model)


def encode(rows):
    if not rows:  # a replica's share of a short batch
        return {}
    questions, answers = ([row[key] for row in rows] for key in ("question", "answer"))
    batch = tokenizer(questions, text_target=answers, padding=True, truncation=True, return_tensors="pt")
    batch["labels"][batch["labels"] == tokenizer.pad_token_id] = -100
    return dict(batch)


torch.manual_seed(0)
with torch.device("meta"):  # no rank ever holds the whole model
    model = AutoModelForSeq2SeqLM.from_config(AutoConfig.from_pretrained(options.model), dtype=torch.float32)
longest = sorted(training, key=lambda row: -len(row["question"]))[: options.batch]
plan = swt.plan(model, encode(longest), devices=os.environ.get("WORLD_SIZE", 1), batch=options.batch, dp=options.dp)
split = swt.parallelize(model, plan, weights=options.model)
optimizer = torch.optim.AdamW(split.parameters(), lr=3e-4)
state = options.output / "state"
start = split.load_checkpoint(state, optimizer)["step"] if state.exists() else 0


def share(rows):
    return encode(rows[split.dp_rank :: split.dp_size])


progress = tqdm(range(start + 1, options.steps + 1), initial=start, total=options.steps, disable=split.rank > 0)
for step in progress:
    loss = split.forward_backward(**share(random.Random(step).sample(training, min(options.batch, len(training)))))
    split.clip_grad_norm_(1.0)
    optimizer.step()
    optimizer.zero_grad()
    progress.set_postfix(loss=loss.item())
    if step % options.save_every == 0 or step == options.steps:
        held_out_loss = split.evaluate(**share(held_out)).item()
        split.save_checkpoint(state, optimizer, extra={"step": step})
        if split.rank == 0:
            progress.write(f"step {step}: held-out loss {held_out_loss:.4f}")

split.save_pretrained(options.output / "model")
if split.rank == 0:
    tokenizer.save_pretrained(options.output / "model")
