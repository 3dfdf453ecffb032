"""LoRA on bitsandbytes' 4-bit layers."""

import peft
import pytest
import torch
from oracle import assert_same_step, planned_once
from test_opaque_models import TEXT, causal, text
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, LlamaConfig

import shardwright.torch as swt
from shardwright import InputError

CONFIG = LlamaConfig(**TEXT | {"hidden_size": 64, "intermediate_size": 128, "use_cache": False})


def quantized(folder):
    options = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    return AutoModelForCausalLM.from_pretrained(folder, quantization_config=options, device_map="cpu")


def with_adapters(folder):
    torch.manual_seed(0)
    base = peft.prepare_model_for_kbit_training(quantized(folder), use_gradient_checkpointing=False)
    return peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)).train()


def train(folder, layouts):
    for pins in layouts:
        model, twin = with_adapters(folder), with_adapters(folder)
        split = swt.parallelize(model, planned_once(model, text(), **pins))
        assert [call.partition(": ")[0] for call in split.plan.model.opaque] == ["Linear4bit"]
        assert split.plan.model.mixing is None
        for batch in text(), text(6, 9):
            assert_same_step(split, twin, batch)
    split.save_pretrained(folder / "adapter")


@pytest.mark.exhaustive
@pytest.mark.parametrize("pins", [{"pp": 2}, {"dp": 2, "state": "fully-sharded"}], ids=str)
def test_it_trains_and_saves_its_adapters(workers, tmp_path, pins):
    causal(CONFIG).save_pretrained(tmp_path)
    workers.run(2, train, tmp_path, [pins])
    loaded = peft.PeftModel.from_pretrained(quantized(tmp_path), tmp_path / "adapter")
    torch.testing.assert_close(*map(peft.get_peft_model_state_dict, (loaded, with_adapters(tmp_path))))


@pytest.mark.wide
def test_a_quantized_checkpoint_is_refused_as_that(tmp_path):
    causal(CONFIG).save_pretrained(tmp_path)
    quantized(tmp_path).save_pretrained(tmp_path / "packed")
    with torch.device("meta"):
        model = causal(CONFIG)
    with pytest.raises(InputError, match="is quantized"):
        swt.parallelize(model, swt.plan(model, text(), devices="1xcpu"), weights=tmp_path / "packed")
