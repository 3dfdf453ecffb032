"""Recognises quantized weights, whose stored values are not the model's parameters, from names, shapes and dtypes."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from shardwright.core.errors import InputError
from shardwright.core.files import read_json
from shardwright.core.param_tree import ParamTree, Quantization, Tensor

# What GPTQ and AWQ, compressed-tensors, ExLlama, HQQ, AQLM and Marlin call a layer's packed weight.
_PACKED = ("qweight", "weight_packed", "q_weight", "W_q", "codes", "B")
_PLAIN = ("weight", "kernel", "qvalue", "_data")
_SIDE_DATA = ("scale", "zero", "g_idx", "SCB", "weight_", "biases", "absmax", "codebooks", "q_invperm", "q_groups")

Layer = Mapping[str, Tensor]  # by the last component of each name


def with_quantization(tree: ParamTree, source: Path | None = None) -> ParamTree:
    """The tree, with a note and the parameters' count if it is quantized. A config by `source` may give the bits."""
    layers: dict[tuple[str, ...], dict[str, Tensor]] = defaultdict(dict)
    if any(map(_is_narrow, tree)):
        for tensor in tree:
            *owner, leaf = tensor.path
            layers[tuple(owner)][leaf] = tensor
    weights = [
        (path, leaf, layer) for path, layer in layers.items() for leaf in layer if _is_quantized(path, leaf, layers)
    ]
    if not weights:
        return tree
    configured = _configured_bits(source) if source else None
    bits, side_data = {}, set()
    for path, leaf, layer in weights:
        below = [*layers.get((*path, leaf), {}).values(), *layers.get((*path, leaf, "quant_state"), {}).values()]
        bits[layer[leaf].name] = 4 if below else _bits(leaf, layer, configured)  # bitsandbytes keeps its state below
        side_data |= {tensor.name for tensor in below}
        side_data |= {tensor.name for name, tensor in layer.items() if any(word in name for word in _SIDE_DATA)}

    def unpacked(tensor: Tensor) -> int:
        if width := bits.get(tensor.name):
            return 8 * tensor.size_bytes // width
        return 0 if tensor.name in side_data else tensor.values

    parameters = sum(unpacked(tensor) for tensor in tree if not tensor.tied_to) if all(bits.values()) else None
    quantization = Quantization(tuple(bits), tuple(sorted(set(filter(None, bits.values())))), parameters)
    return replace(tree, quantization=quantization, notes=(*tree.notes, _note(quantization)))


def _is_narrow(tensor: Tensor) -> bool:
    return (tensor.dtype or "").startswith(("int", "uint", "float8")) and tensor.dtype != "int64"


def _is_quantized(path: tuple[str, ...], leaf: str, layers: Mapping[tuple[str, ...], Layer]) -> bool:
    layer = layers[path]
    if "absmax" in layers.get((*path, leaf), ()):  # bitsandbytes may pack into floats
        return True
    scaled = any(name in layer for name in (f"{leaf}_scale", f"{leaf}_scale_inv", _scales_of_blocks(leaf)))
    return _is_narrow(layer[leaf]) and len(layer[leaf].shape) > 1 and (scaled or leaf in (*_PACKED, *_PLAIN))


def _scales_of_blocks(leaf: str) -> str | None:
    """The name of the scales of MXFP4 blocks. That format stores `x` as `x_blocks` and `x_scales`."""
    return f"{leaf.removesuffix('blocks')}scales" if leaf.endswith("blocks") else None


def _bits(leaf: str, layer: Layer, configured: int | None) -> int | None:
    """The bits of one parameter in that weight, if anything tells."""
    weight, zeros, scales = layer[leaf], layer.get("qzeros"), layer.get("scales")
    if zeros and scales and scales.values and 8 * zeros.size_bytes % scales.values == 0:
        return 8 * zeros.size_bytes // scales.values  # each scale has a zero point, which is packed as the weight is
    if leaf not in _PACKED and str(weight.dtype).startswith(("int8", "int4", "uint4", "float8")):
        return 8
    is_fp4 = _scales_of_blocks(leaf) in layer or "weight_scale_2" in layer or "weight_global_scale" in layer
    if is_fp4 and weight.dtype == "uint8":
        return 4
    return configured


def _configured_bits(source: Path) -> int | None:
    """The bits that the config gives the weights, if it gives all the same."""

    def widths(node: Any) -> Iterator[int]:
        for key, value in node.items() if isinstance(node, dict) else ():
            if key in ("bits", "num_bits", "nbits", "w_bit") and type(value) in (int, float):
                yield value
            elif "activations" not in key and "kv_cache" not in key:
                yield from widths(value)

    file, found = (source if source.is_dir() else source.parent) / "config.json", set()
    with suppress(InputError):  # the tensors are shown whatever state the config is in
        if file.is_file() and isinstance(config := read_json(file), dict):
            found = {bits for key in ("quantization_config", "quantization") for bits in widths(config.get(key))}
    return int(found.pop()) if len(found) == 1 and found <= set(range(1, 9)) else None


def _note(quantization: Quantization) -> str:
    first, *others = quantization.tensors
    named = f"{first} and {len(others):,} more" if others else first
    found = f"These weights are quantized: {named}. The values are counted as stored: packed words, scales and all."
    if quantization.parameters is None:
        return f"{found} To count the model's parameters, inspect its config.json."
    return f"{found} Unpacked, the model has {quantization.parameters:,} parameters."
