"""Losses with a reference model, with adapters turned off, or with metrics."""

import peft
import pytest
import torch
from oracle import assert_close, assert_same_gradients, split_and_twin
from test_opaque_models import TEXT, causal, text
from torch.nn import functional
from transformers import LlamaConfig

import shardwright.torch as swt
from shardwright import InputError


def llama(seed=0):
    torch.manual_seed(seed)
    return causal(LlamaConfig(**TEXT, initializer_range=0.2))


def with_adapters():
    return peft.get_peft_model(llama(), peft.LoraConfig(r=2, init_lora_weights=False))


def pairs(rows=4):
    chosen, rejected = text(rows), text(rows + 1)
    return {"chosen": chosen["input_ids"], "rejected": rejected["input_ids"][:rows], "mask": chosen["attention_mask"]}


def margins(model, chosen, rejected, mask):
    tokens, mask = torch.cat([chosen, rejected]), torch.cat([mask, mask])
    logits = model(input_ids=tokens, attention_mask=mask).logits[:, :-1]
    scores = (logits.log_softmax(-1).gather(2, tokens[:, 1:, None]).squeeze(2) * mask[:, 1:]).sum(1)
    return scores[: len(chosen)] - scores[len(chosen) :]


def preference_loss(model, chosen, rejected, mask):
    with torch.no_grad(), model.disable_adapter():
        reference = margins(model, chosen, rejected, mask)
    gains = margins(model, chosen, rejected, mask) - reference
    metrics = {"accuracy": (gains > 0).float().mean(), "margin": gains.detach().mean(), "tokens": mask.sum()}
    return -functional.logsigmoid(0.1 * gains).mean(), metrics


def assert_same_loss_and_metrics(split, twin, loss, batch):
    value, metrics = split.forward_backward(**batch)
    expected, wanted = loss(twin, **batch)
    expected.backward()
    assert_close(value, expected.detach())
    assert {name: each.item() for name, each in metrics.items()} == pytest.approx(
        {name: float(each) for name, each in wanted.items()}, rel=1e-4
    )
    assert_same_gradients(split, twin)


def train_on_preferences(layouts):
    for pins in layouts:
        split, twin = split_and_twin(with_adapters(), pairs(), preference_loss, **pins)
        assert (split.plan.model.opaque, split.plan.model.mixing) == ((), None)
        assert_same_loss_and_metrics(split, twin, preference_loss, pairs())
        assert all(each.requires_grad == ("lora" in name) for name, each in split.named_parameters())


@pytest.mark.wide
def test_a_reference_without_adapters_and_metrics(workers):
    workers.run(2, train_on_preferences, [{"pp": 2, "microbatch": 1}, {"dp": 2, "state": "fully-sharded"}])


def linear_and_batch():
    torch.manual_seed(0)
    return torch.nn.Linear(3, 1), {"x": torch.randn(4, 3)}


@pytest.mark.wide
def test_metrics_as_python_numbers():
    def loss(model, x):
        return model(x).square().mean(), {"mean": model(x).mean().item(), "rate": 0.5}

    model, batch = linear_and_batch()
    split, twin = split_and_twin(model, batch, loss)
    assert_same_loss_and_metrics(split, twin, loss, batch)
    assert split.evaluate(**batch)[1]["rate"] == 0.5


@pytest.mark.wide
def test_a_metric_that_needs_the_whole_batch_is_refused():
    with pytest.raises(InputError, match="metric largest is not a sum or a mean"):
        swt.plan(
            *linear_and_batch(), devices="1xcpu", loss=lambda model, x: (model(x).mean(), {"largest": model(x).max()})
        )
