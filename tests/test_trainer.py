"""`swt.Trainer` and `swt.TrainerMixin` against transformers' and TRL's own trainers."""

import json
import os
import subprocess
import sys
from pathlib import Path

import datasets
import peft
import pytest
import torch
import transformers
import trl
from trainer_job import Sft, assert_same, llama, logged, padded, rows, run, settings, sft, train
from trl.kernels import ChunkedLogProbFunction

import shardwright.torch as swt
from shardwright import InputError
from shardwright.torch.trainer.planning import widened
from shardwright.torch.trainer.trl_head import PlainHead

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
SHORT = {"max_steps": 2, "eval_strategy": "no", "save_strategy": "no", "load_best_model_at_end": False}
TORCHRUN = ["torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2"]


def launch(folder, *jobs):
    command = [sys.executable, "-m", *TORCHRUN, Path(__file__).with_name("trainer_job.py"), folder, *jobs]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900, check=False)
    assert done.returncode == 0, done.stderr[-8000:]


@pytest.mark.wide
def test_two_ranks_and_a_resume_on_one(tmp_path):
    launch(tmp_path, "in_layouts", "with_own_loss")
    saved = tmp_path / "in_layouts" / "2"
    history = json.loads((saved / "checkpoint-6" / "trainer_state.json").read_text())["log_history"]
    expected = next(entry for entry in history if entry["step"] == 5)
    options = {"gradient_accumulation_steps": 4, "load_best_model_at_end": False}
    alone = train(swt.Trainer, llama(), tmp_path / "alone", resume=str(saved / "checkpoint-4"), options=options)
    for name in "loss", "grad_norm", "learning_rate":
        assert logged(alone)[5, name] == pytest.approx(expected[name], rel=1e-4)
    assert {int(state["step"]) for state in alone.optimizer.state.values()} == {6}


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "jobs", [("with_sft", "with_uneven_rows"), ("with_dpo", "with_earlier_state")], ids=["sft", "dpo"]
)
def test_two_ranks_with_trl(tmp_path, jobs):
    launch(tmp_path, *jobs)


@pytest.mark.wide
def test_adapters_on_a_streamed_dataset(tmp_path, capsys):
    def trained(kind):
        model = peft.get_peft_model(llama(), peft.LoraConfig(r=2, task_type="CAUSAL_LM"))
        data = datasets.Dataset.from_list(rows(29, 0)).to_iterable_dataset()
        return train(
            kind, model, tmp_path / kind.__module__, options={"max_steps": 4, "save_total_limit": 1}, data=data
        )

    ours = trained(swt.Trainer)
    assert_same(ours, trained(transformers.Trainer))
    assert len(list(Path(ours.args.output_dir).glob("checkpoint-*"))) == 1
    assert "shardwright: Predicted step" in capsys.readouterr().err
    entry = ours.state.log_history[1]
    assert min(entry[name] for name in ("real_tokens_per_second", "mfu", "step_time_s", "predicted_step_time_s")) > 0


def test_sft_in_its_default_precision(tmp_path):
    ours, stock = (sft(kind, tmp_path / kind.__name__, options=SHORT) for kind in (Sft, trl.SFTTrainer))
    assert (ours.split.plan.workload.precision, ours.captures) == ("bf16", 1)
    assert logged(ours) == pytest.approx(logged(stock), rel=2e-2)


def with_loss(compute, folder, kind=swt.Trainer):
    class Own(kind):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return compute(self, model(**inputs))

    return run(Own(llama(), transformers.TrainingArguments(**settings(folder, **SHORT)), padded, rows(29, 0)))


@pytest.mark.wide
def test_a_subclass_that_builds_on_trls_loss(tmp_path):
    class Halved(trl.SFTTrainer):
        def compute_loss(self, *args, **kwargs):
            return super().compute_loss(*args, **kwargs) / 2

    options = SHORT | {"bf16": False, "max_steps": 4, "logging_steps": 2}
    ours = sft(type("Split", (swt.TrainerMixin, Halved), {}), tmp_path / "ours", options=options)
    assert_same(ours, sft(Halved, tmp_path / "stock", options=options))
    assert ours.captures <= 2  # the last batch is short


@pytest.mark.wide
def test_a_loss_that_logs(tmp_path):
    def compute(trainer, outputs):
        trainer.log({"largest_logit": outputs.logits.max().item()})
        return outputs.loss

    ours, stock = with_loss(compute, tmp_path / "ours"), with_loss(compute, tmp_path / "stock", transformers.Trainer)
    assert_same(ours, stock)
    assert ours.captures == 1
    assert len(ours.state.log_history) == len(stock.state.log_history)


@pytest.mark.wide
@pytest.mark.parametrize(
    ("compute", "cause"),
    [
        (lambda trainer, outputs: outputs.loss / trainer.accelerator.gather(outputs.loss).sum(), "of other processes"),
        (lambda trainer, outputs: outputs.loss * (2 if trainer.accelerator.gather(outputs.loss) < 0 else 1), "without"),
    ],
)
def test_a_loss_that_depends_on_what_it_gathers_is_refused(tmp_path, compute, cause):
    with pytest.raises(InputError, match=cause):
        with_loss(compute, tmp_path)


@pytest.mark.wide
def test_a_head_that_is_stored_apart_is_trained(tmp_path):
    model = llama()
    model.save_pretrained(tmp_path / "base")
    model.config.tie_word_embeddings = True
    model.config.save_pretrained(tmp_path / "base")
    ours = train(swt.Trainer, tmp_path / "base", tmp_path / "ours", options=SHORT)
    stock = train(transformers.Trainer, llama(), tmp_path / "stock", options=SHORT)
    torch.testing.assert_close(ours.model.lm_head.weight, stock.model.lm_head.weight, rtol=1e-3, atol=1e-4)


def test_predictions_before_training_and_without_labels(tmp_path):
    args = transformers.TrainingArguments(**settings(tmp_path, **SHORT))
    ours, stock = (
        kind(llama(), args, lambda examples: {"input_ids": padded(examples)["input_ids"]}).predict(rows(3, 0))
        for kind in (swt.Trainer, transformers.Trainer)
    )
    torch.testing.assert_close(ours.predictions, stock.predictions, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["deepspeed", "fsdp", "fp16", "predict_with_generate", "sync_ref_model"])
def test_arguments_that_cannot_be_honoured(tmp_path, name):
    args = transformers.TrainingArguments(tmp_path, use_cpu=True)
    setattr(args, name, True)
    with pytest.raises(InputError, match=f"cannot honour {name}"):
        swt.Trainer(llama(), args)


def test_other_refusals(tmp_path):
    class Stepping(transformers.Trainer):
        def training_step(self, *args):
            return super().training_step(*args) * 2

    args = transformers.TrainingArguments(tmp_path, use_cpu=True)
    with pytest.raises(InputError, match=r"Stepping\.training_step would never run"):
        type("Split", (swt.TrainerMixin, Stepping), {})(llama(), args)
    with pytest.raises(InputError, match="no keyword 'fsdp'"):
        swt.Trainer(llama(), args, plan={"fsdp": True})


def test_transformers_has_the_private_methods_that_are_replaced():
    source = Path(sys.modules[swt.TrainerMixin.__module__].__file__).read_text()
    replaced = source[source.index("# Private methods of transformers'") : source.index("# Our own.")]
    names = [line.split()[1].partition("(")[0] for line in replaced.splitlines() if line.startswith("    def ")]
    assert names
    assert [name for name in names if not hasattr(transformers.Trainer, name)] == []


def test_the_plain_head_equals_trls():
    torch.manual_seed(0)
    given = [torch.randn(shape, requires_grad=True) for shape in [(7, 4), (11, 4), (11,)]]
    wanted = "entropy", "log_sum_sq_probs", "mean_logits", "is_top1"
    rest = torch.randint(9, (7,)), 0.7, 4, 3.0, 1.5, wanted, None, None, 9
    results = [head.apply(*given, *rest) for head in (PlainHead, ChunkedLogProbFunction)]
    torch.testing.assert_close(*results)
    torch.testing.assert_close(*(torch.autograd.grad((each[0] + 2 * each[1]).sum(), given) for each in results))


def test_an_example_is_widened_with_padding():
    batch = widened(padded(rows(2, 0)), 64)
    assert batch["attention_mask"].sum() == padded(rows(2, 0))["attention_mask"].sum()
    assert (batch["labels"][:, -1].tolist(), batch["input_ids"].shape) == ([-100, -100], (2, 64))
