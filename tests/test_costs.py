"""The described graph against what torch really does."""

import pytest
import torch
import zoo
from padded import of_lengths
from torch.utils.flop_counter import FlopCounterMode

import shardwright.torch as swt
from shardwright.torch.analysis.costs import with_costs
from shardwright.torch.batch import Batch
from shardwright.torch.capture import capture
from shardwright.torch.models.losses import own_loss
from shardwright.torch.verify.measure import peak_tensor_bytes


def described(model, batch, rows, platform="cpu"):
    return with_costs(capture(model, own_loss, Batch.of(batch)), rows, platform)


@pytest.mark.parametrize("family", [zoo.gpt2, zoo.lora, zoo.resnet])
def test_flops_equal_torchs_count_at_another_batch_size(family):
    model, make_batch, _ = family()
    model.set_attn_implementation("eager")
    graph = described(model, make_batch(2, 9), rows=5)
    with FlopCounterMode(display=False) as counter:
        model(**make_batch(5, 9)).loss.backward()
    assert sum(work.flops for op in graph.ops for work in op.passes) == pytest.approx(
        counter.get_total_flops(), rel=0.001
    )


def test_fused_attention_and_experts_are_counted():
    model, make_batch, _ = zoo.mixtral()
    graph = described(model, make_batch(2, 8), rows=2, platform="cuda")
    flops = {kind: sum(op.forward.flops for op in graph.ops if kind in op.kind) for kind in ("attention", "grouped_mm")}
    assert flops == {"attention": 3 * 4 * 2 * 8 * 8 * 32, "grouped_mm": 3 * 2 * (2 * 2 * 8) * 32 * 3 * 48}


def test_ties_and_module_paths_are_known_without_weights():
    with torch.device("meta"):
        model, make_batch, _ = zoo.gpt2()
    graph = described(model, make_batch(2, 8), rows=1)
    assert graph.parameters["transformer.wte.weight"].aliases == ("lm_head.weight",)
    assert [op.module for op in graph.ops if "transformer.wte.weight" in op.parameters] == [
        "transformer.wte",
        "lm_head",
    ]


@pytest.mark.wide
@pytest.mark.parametrize("family", [zoo.t5, zoo.llama, zoo.vit])
def test_predicted_memory_is_close_to_measured(family):
    """Every microbatch of this batch can be as full as the budget allows."""
    model, make_batch, _ = family()
    batch = make_batch(16, 30) if family is zoo.vit else of_lengths([360, 144, 168, 192] * 4)
    plan = swt.plan(model, batch, devices="1xcpu", microbatch=4, schedule="gpipe", optimizer="sgd")
    assert plan.unpads or family is zoo.vit
    split = swt.parallelize(model, plan)
    batch = batch if family is zoo.vit else of_lengths([360, 192, 216, 236] * 4)
    split.forward_backward(**batch)
    resident = [*model.parameters(), *(parameter.grad for parameter in model.parameters()), *batch.values()]
    measured = peak_tensor_bytes(lambda: split.forward_backward(**batch), resident)
    assert plan.estimate.peak_bytes[0] == pytest.approx(measured, rel=0.1)
