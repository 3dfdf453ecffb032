"""Run under torchrun: trains with transformers' Trainer under DDP, then with ours, and compares all that they give."""

import re
import sys
from pathlib import Path
from unittest import mock

import datasets
import numpy as np
import peft
import tokenizers
import torch
import transformers
import trl
from accelerate.utils import gather_object
from safetensors.torch import load_file

import shardwright.torch as swt
from shardwright.torch.parallel_model import Split
from shardwright.torch.runtime.loss_terms import CutTerms

SIZES = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 2, "vocab_size": 50}
LAYOUTS = [{"dp": 2, "state": "sharded"}, {"pp": 2}, {"tp": 2}, {"dp": 2, "state": "fully-sharded"}]


def llama(**sizes):
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES | sizes, initializer_range=0.2))


def classifier():
    torch.manual_seed(0)
    config = transformers.BertConfig(**SIZES, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
    return transformers.BertForSequenceClassification(config)


def rows(count, seed):
    draws = np.random.default_rng(seed)
    return [{"input_ids": draws.integers(1, 50, draws.integers(4, 40))} for _ in range(count)]


def padded(examples):
    tokens = torch.nn.utils.rnn.pad_sequence([torch.tensor(each["input_ids"]) for each in examples], batch_first=True)
    return {"input_ids": tokens, "attention_mask": (tokens > 0).long(), "labels": tokens.where(tokens > 0, -100)}


def with_classes(examples):
    batch = padded(examples)
    return batch | {"labels": batch["input_ids"][:, 0] % 2}


def metrics(prediction):
    logits = prediction.predictions
    return {"examples": len(logits), "mean_logit": float(logits[logits != -100].mean())}


def settings(folder, **options):
    """29 rows in batches of 3 leave a short last batch, and a last step with fewer batches."""
    own = {"per_device_train_batch_size": 3, "per_device_eval_batch_size": 2, "gradient_accumulation_steps": 2}
    own |= {"num_train_epochs": 2, "learning_rate": 1e-2, "weight_decay": 0.1, "adam_epsilon": 1e-5}
    own |= {"logging_steps": 1, "eval_strategy": "steps", "eval_steps": 2, "save_steps": 2, "output_dir": folder}
    return own | {"load_best_model_at_end": True, "use_cpu": True, "disable_tqdm": True, "report_to": []} | options


def run(trainer, resume=None):
    trainer.remove_callback(transformers.PrinterCallback)
    with mock.patch.object(Split, "_capture", staticmethod(mock.Mock(wraps=Split._capture))):
        trainer.train(resume)
        trainer.captures = Split._capture.call_count
    trainer.save_model()
    trainer.accelerator.wait_for_everyone()
    return trainer


def train(kind, model, folder, collator=padded, resume=None, options=None, data=None, **keywords):
    args = transformers.TrainingArguments(**settings(folder, **options or {}))
    return run(
        kind(model, args, collator, data or rows(29, 0), rows(7, 1), compute_metrics=metrics, **keywords), resume
    )


def logged(trainer):
    return {
        (entry["step"], name): value
        for entry in trainer.state.log_history
        for name, value in entry.items()
        if not re.search("runtime|per_second|_time|mfu|flos|train_loss", name)
    }


def saved(trainer):
    files = Path(trainer.args.output_dir).glob("*.safetensors")
    return {name: tensor for file in files for name, tensor in load_file(file).items()}


def assert_same(ours, stock, tolerance=1e-3):
    torch.testing.assert_close(logged(ours), logged(stock), rtol=tolerance, atol=tolerance / 100)
    assert saved(stock)
    torch.testing.assert_close(saved(ours), saved(stock), rtol=tolerance, atol=tolerance / 10)


class WithOwnLoss(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        labels = inputs.pop("labels")
        outputs = model(**inputs)
        loss = torch.nn.functional.cross_entropy(outputs.logits, labels, torch.tensor([1.0, 3.0]))
        return (loss, outputs) if return_outputs else loss


class SplitWithOwnLoss(swt.TrainerMixin, WithOwnLoss):
    pass


def in_layouts(folder):
    """The second resumes from the first, and the last starts from the model's name."""
    stock = train(transformers.Trainer, llama(), folder / "stock")
    for number, pins in enumerate(LAYOUTS[:-1]):
        resume = str(folder / "0" / "checkpoint-2") if number == 1 else None
        assert_same(train(swt.Trainer, llama(), folder / str(number), resume=resume, plan=pins), stock)
    if stock.is_world_process_zero():
        llama().save_pretrained(folder / "base")
    stock.accelerator.wait_for_everyone()
    ours = train(swt.Trainer, folder / "base", folder / "named", plan=LAYOUTS[-1])
    assert_same(ours, stock)
    unlabelled = [trainer.predict(rows(5, 2)).predictions for trainer in (ours, stock)]
    np.testing.assert_allclose(*unlabelled, rtol=1e-3, atol=1e-3)


def with_earlier_state(folder):
    """Under cp, and with an optimizer whose state must follow its parameters into shards."""

    def trained(kind, name, **keywords):
        model = llama()
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, eps=1e-5)
        model(**padded(rows(3, 5))).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return train(
            kind, model, folder / name, options={"num_train_epochs": 1}, optimizers=(optimizer, None), **keywords
        )

    assert_same(
        trained(swt.Trainer, "ours", plan={"cp": 2, "state": "sharded"}), trained(transformers.Trainer, "stock")
    )


def with_uneven_rows(folder):
    """Rows move from one replica to the other, and their metrics come back."""
    draws = np.random.default_rng(0)
    data = [{"input_ids": draws.integers(1, 50, 400 if row % 4 == 0 else 5).tolist()} for row in range(24)]
    options = {"bf16": False, "eval_strategy": "no", "load_best_model_at_end": False, "num_train_epochs": 1}
    options |= {
        "per_device_train_batch_size": 6,
        "gradient_accumulation_steps": 2,
        "train_sampling_strategy": "sequential",
    }
    data = datasets.Dataset.from_list(sorted(data, key=lambda row: len(row["input_ids"])))

    def trainer(kind, name, **keywords):
        args = trl.SFTConfig(**settings(folder / name, **options))
        return run(kind(llama(intermediate_size=4096), args, None, data, None, tokenizer(), **keywords))

    with mock.patch.object(CutTerms, "parcel", autospec=True, side_effect=CutTerms.parcel) as parcel:
        ours = trainer(Sft, "ours", plan={"dp": 2, "state": "replicated"})
    assert any(gather_object([parcel.called]))
    assert_same(ours, trainer(trl.SFTTrainer, "stock"))


def with_own_loss(folder):
    options = {"eval_on_start": True, "save_only_model": True}
    stock = train(WithOwnLoss, classifier(), folder / "stock", with_classes, options=options)
    assert_same(train(SplitWithOwnLoss, classifier(), folder / "ours", with_classes, options=options), stock)


class Sft(swt.TrainerMixin, trl.SFTTrainer):
    pass


class Dpo(swt.TrainerMixin, trl.DPOTrainer):
    pass


def tokenizer():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(number): number for number in range(50)}, "2"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0", eos_token="1")


def texts(count, seed, columns):
    draws = np.random.default_rng(seed)
    made = {name: [draws.integers(3, 50, draws.integers(2, 20)) for _ in range(count)] for name in columns}
    return datasets.Dataset.from_dict(
        {name: [" ".join(map(str, row)) + " " for row in its] for name, its in made.items()}
    )


def sft(kind, folder, resume=None, options=None, **keywords):
    args = trl.SFTConfig(**settings(folder, **{"bf16": False} if options is None else options))
    data = (texts(count, seed, ["prompt", "completion"]) for count, seed in [(29, 0), (7, 1)])
    return run(kind(llama(), args, None, *data, tokenizer(), **keywords), resume)


def dpo(kind, folder, resume=None, reference=None, **keywords):
    args = trl.DPOConfig(**settings(folder, bf16=False))
    data = (texts(count, seed, ["prompt", "chosen", "rejected"]) for count, seed in [(29, 0), (7, 1)])
    lora = None if reference else peft.LoraConfig(r=2, target_modules="all-linear")
    return run(kind(llama(), reference, args, None, *data, tokenizer(), peft_config=lora, **keywords), resume)


def each_layout(train, stock_kind, kind, folder):
    """The second resumes from the first."""
    stock = train(stock_kind, folder / "stock")
    for number, pins in enumerate(LAYOUTS):
        resume = str(folder / "0" / "checkpoint-2") if number == 1 else None
        ours = train(kind, folder / str(number), resume, plan=pins)
        for entry in ours.state.log_history[3:] if resume else ():  # TRL does not save its count of tokens
            for name in {"num_tokens", "eval_num_tokens"} & entry.keys():
                entry[name] += logged(stock)[2, "num_tokens"]
        assert_same(ours, stock)
        assert ours.split.plan.model.opaque == ()
        assert ours.captures <= 4, ours.captures
        yield ours


def with_sft(folder):
    assert all(ours.split.plan.unpads for ours in each_layout(sft, trl.SFTTrainer, Sft, folder))


def with_dpo(folder):
    assert len(list(each_layout(dpo, trl.DPOTrainer, Dpo, folder))) == len(LAYOUTS)
    stock = dpo(trl.DPOTrainer, folder / "whole", reference=llama())
    ours = dpo(Dpo, folder / "split", reference=llama(), plan={"pp": 2})
    assert_same(ours, stock)
    assert list(ours.split.plan.model.frozen) == ["frozen:ref_model"]


if __name__ == "__main__":
    for job in sys.argv[2:]:
        globals()[job](Path(sys.argv[1], job))
