"""Real architectures give one process's loss and gradients."""

import pytest
import torch
import zoo
from oracle import assert_close, assert_same_step, split_and_twin

SEPARATE = [zoo.t5, zoo.gpt2, zoo.llama, zoo.lora, zoo.bert, zoo.vit, zoo.clip_text, zoo.whisper, zoo.mixtral, zoo.unet]


def train_on_changing_batches(family, pins):
    torch.manual_seed(0)
    model, make_batch, loss = family()
    split, twin = split_and_twin(model.train(), make_batch(6, 9), loss, **pins)
    for rows, length in (6, 9), (5, 12), (3, 7):  # gradients add up over the calls
        assert_same_step(split, twin, make_batch(rows, length), loss)
    return [name for name, _ in split.named_parameters()], [name for name, _ in twin.named_parameters()]


LOOPED = {"microbatch": 1, "recompute": "full", "schedule": "zero-bubble", "stages_per_device": 2}


@pytest.mark.parametrize(
    ("family", "ranks", "pins"),
    [*((family, 2, LOOPED) for family in SEPARATE), *((family, 3, {}) for family in (zoo.t5, zoo.gpt2, zoo.whisper))],
)
def test_gradients_equal_one_process(workers, family, ranks, pins):
    results = workers.run(ranks, train_on_changing_batches, family, pins)
    everything = set(results[0][1])
    assert {name for held, _ in results for name in held} == everything
    assert all(set(held) < everything for held, _ in results)


def count_labels(part):
    return int((part["labels"][:, 1:] != -100).sum()) if part["labels"].ndim > 1 else len(part["labels"])


def accumulate(family, microbatch):
    recompute = "full" if microbatch < 3 else None
    torch.manual_seed(0)
    model, make_batch, _ = family()
    split, twin = split_and_twin(model.train(), make_batch(6, 9), microbatch=microbatch, recompute=recompute)
    for rows in 6, 5:
        assert_same_step(split, twin, make_batch(rows, 9), microbatch=microbatch, weigh=count_labels)
    assert_close(dict(split.named_buffers()), dict(twin.named_buffers()))


@pytest.mark.wide
@pytest.mark.parametrize(
    ("family", "ranks", "microbatch"), [(zoo.resnet, 2, 2), (zoo.resnet, 3, 3), (zoo.balanced_mixtral, 2, 1)]
)
def test_models_that_mix_examples_equal_accumulation(workers, family, ranks, microbatch):
    workers.run(ranks, accumulate, family, microbatch)


def loss_in_float64(model, **batch):
    """transformers takes a causal loss in fp32, which moves GPT-2's gradients by up to 2e-4, by the processor."""
    logits, labels = model(**batch).logits, batch["labels"]
    if not model.config.is_encoder_decoder:
        logits, labels = logits[:, :-1], labels[:, 1:]
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())


def pretrained(name):
    import transformers

    kind = transformers.AutoModelForSeq2SeqLM if "t5" in name else transformers.AutoModelForCausalLM
    torch.manual_seed(0)
    batch = zoo.language(4, 12)
    split, twin = split_and_twin(kind.from_pretrained(name).double(), batch, microbatch=1)
    assert_same_step(split, twin, batch, loss_in_float64)


@pytest.mark.wide
@pytest.mark.parametrize(("name", "ranks"), [("google-t5/t5-small", 3), ("openai-community/gpt2", 2)])
def test_pretrained_models(workers, name, ranks):
    workers.run(ranks, pretrained, name)
