"""`inspect` tells a quantized checkpoint's stored values from its model's parameters."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

import shardwright
from shardwright.report.param_tree import render_tree

# A linear layer of 128 inputs and 64 outputs, as each tool stores it.
GROUPS = {"qzeros": ((2, 8), "int32"), "scales": ((2, 64), "float16")}
NF4 = {"weight.absmax": ((128,), "float32"), "weight.quant_state.bitsandbytes__nf4": ((77,), "uint8")}
COMPRESSED = {
    "weight_packed": ((64, 16), "int32"),
    "weight_scale": ((64, 2), "float16"),
    "weight_shape": ((2,), "int64"),
}
MLX = {"weight": ((64, 24), "uint32"), "scales": ((64, 2), "float16"), "biases": ((64, 2), "float16")}
GROUP = {"weights": {"num_bits": 4}, "input_activations": {"num_bits": 8}}
LAYERS = {
    "GPTQ": ({"qweight": ((16, 64), "int32"), "g_idx": ((128,), "int32"), **GROUPS}, None, 4),
    "GPTQ in 3 bits": ({**GROUPS, "qweight": ((12, 64), "int32"), "qzeros": ((2, 6), "int32")}, None, 3),
    "AWQ": ({"qweight": ((128, 8), "int32"), **GROUPS}, None, 4),
    "NF4": ({"weight": ((4096, 1), "uint8"), **NF4}, None, 4),
    "NF4 in floats": ({"weight": ((2048, 1), "float16"), **NF4}, None, 4),
    "LLM.int8": ({"weight": ((64, 128), "int8"), "SCB": ((64,), "float32"), "weight_format": ((), "uint8")}, None, 8),
    "MXFP4": ({"up_blocks": ((64, 4, 16), "uint8"), "up_scales": ((64, 4), "uint8")}, None, 4),
    "compressed-tensors": (COMPRESSED, {"quantization_config": {"config_groups": {"group_0": GROUP}}}, 4),
    "MLX": (MLX, {"quantization": {"bits": 6}}, 6),
}


def inspected(folder, layer, config=None):
    tensors = {f"proj.{name}": np.zeros(*kind) for name, kind in layer.items()}
    save_file(tensors | {"proj.bias": np.zeros(64), "norm.scale": np.zeros(128)}, folder / "model.safetensors")
    if config:
        (folder / "config.json").write_text(json.dumps(config))
    return shardwright.inspect(folder)


@pytest.mark.parametrize("tool", LAYERS)
def test_the_parameters_are_counted_unpacked(tmp_path, tool):
    layer, config, bits = LAYERS[tool]
    tree = inspected(tmp_path, layer, config)
    assert tree.quantization.parameters == tree.to_dict()["quantization"]["parameters"] == 128 * 64 + 64 + 128
    assert render_tree(tree).endswith(f"quantized to {bits} bits, and holds 8,384 parameters.")
    assert "8,384 parameters" in tree.notes[-1]


def test_no_count_is_guessed_where_nothing_gives_the_bits(tmp_path):
    tree = inspected(tmp_path, COMPRESSED)
    assert tree.quantization == (("proj.weight_packed",), (), None)
    assert "quantized" in tree.notes[-1] and "stored values" in render_tree(tree)


def test_masks_and_indices_are_not_quantized_weights(tmp_path):
    layer = {"weight": ((64, 128), "float16"), "mask": ((8, 8), "uint8"), "position_ids": ((1, 8), "int32")}
    tree = inspected(tmp_path, layer)
    assert tree.quantization is None and not tree.notes
