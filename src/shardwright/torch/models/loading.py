"""Loads the model that a Hub id, a folder, a config file or `file.py:function` names, alike in every process."""

import warnings
import weakref
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn

from shardwright.core.errors import InputError, summary
from shardwright.core.plan import ModelRecord, Plan
from shardwright.core.workload import SAMPLE_ROWS, Workload
from shardwright.formats.model_config import read_config, require_config
from shardwright.formats.user_code import blaming, import_object, names_python
from shardwright.torch.device_redirection import CudaMeaning
from shardwright.torch.model_state import model_fingerprint, model_record, require_planned
from shardwright.torch.models import from_config
from shardwright.torch.models.bf16_weights import Bf16Weights
from shardwright.torch.models.example_batches import Example
from shardwright.torch.models.example_lengths import with_lengths
from shardwright.torch.models.lora import with_lora
from shardwright.torch.models.positional_to_keywords import as_keywords
from shardwright.torch.program import LossFunction
from shardwright.torch.randomness import seeded


@dataclass(frozen=True)
class Loaded:
    model: nn.Module
    example: dict[str, Any]
    record: ModelRecord
    loss: LossFunction | None = None
    lengths: dict[str, int] = field(default_factory=dict)
    weights: str = "the function's"
    padding: dict[str, torch.Tensor] = field(default_factory=dict)  # masks and labels that would pad an example of ours


def load(
    source: str, rows: int, seq: int | None, target_seq: int | None, weights: bool, share: int | None = None
) -> Loaded:
    """Without `weights` the parameters are on the meta device. An example that we make has `rows` rows.

    Given the rows of a replica's `share` of a batch, each row has an image or a clip if the model takes one. Flat
    patches cannot be repeated row by row, so an example with those has as many rows as the share.
    """
    if names_python(source):
        if seq or target_seq:
            raise InputError(
                f"The lengths come from the example that {source} returns. Leave out --seq and --target-seq."
            )
        return _from_function(source, weights)
    return _from_config(source, read_config(source), rows, seq, target_seq, weights, share)


def adapted(loaded: Loaded, lora: int) -> Loaded:
    """With adapters of that rank, which are added to the model itself."""
    name, has_values = loaded.record.name, not all(each.is_meta for each in loaded.model.parameters())
    with seeded(cuda=False), nullcontext() if has_values else torch.device("meta"):
        model = with_lora(loaded.model, lora, name)
    return replace(loaded, model=model, record=replace(model_record(model, name, loaded.record.config), lora=lora))


def load_planned(plan: Plan, source: str | None) -> Loaded:
    """The model of a plan, without weights. Code is run only if the user names it, never because the plan does."""
    work = plan.workload
    share = None if work.lengths else work.rows(plan.dp)
    if source is not None:
        loaded = load(source, *_sizes(work, 2, names_python(source)), weights=False, share=share)
    elif plan.model.config is not None:
        config = require_config(plan.model.config, "The plan's model.config")
        loaded = _from_config(plan.model.name, config, *_sizes(work, 2), weights=False, share=share)
    else:
        raise InputError(
            f"This needs the model, and the plan was made from Python code ({plan.model.name}). "
            "Pass --model file.py:function."
        )
    loaded = _with_planned_adapters(loaded, plan)
    require_planned(loaded.model, plan)
    return _as_planned(loaded, work)


def load_with_weights(source: str, plan: Plan) -> Loaded:
    """The model with its weights, and an example of the plan's batch and lengths."""
    work = plan.workload
    share = None if work.lengths else work.batch
    loaded = load(source, *_sizes(work, work.batch, names_python(source)), weights=True, share=share)
    return _as_planned(_with_planned_adapters(loaded, plan), work)


def _with_planned_adapters(loaded: Loaded, plan: Plan) -> Loaded:
    """A function may return the model with them, as the script that trains it has it."""
    if plan.model.lora is None or model_fingerprint(loaded.model) == plan.model.fingerprint:
        return loaded
    return adapted(loaded, plan.model.lora)


def _sizes(work: Workload, rows: int, own_example: bool = False) -> tuple[int, int | None, int | None]:
    """The rows, `seq` and `target_seq` to load with. Real lengths are given to the example afterwards."""
    return (SAMPLE_ROWS, None, None) if work.lengths or own_example else (rows, work.seq, work.target_seq)


def _as_planned(loaded: Loaded, work: Workload) -> Loaded:
    if work.precision == "bf16-true":
        Bf16Weights(loaded.model).cast()
    if work.lengths is None:
        return loaded
    return replace(loaded, example=with_lengths(loaded.model, loaded.example, work, work.lengths)[0], padding={})


def _from_config(
    source: str,
    config: dict[str, Any],
    rows: int,
    seq: int | None,
    target_seq: int | None,
    weights: bool,
    share: int | None,
) -> Loaded:
    pretrained = weights and from_config.has_weights(source)
    with seeded(cuda=False), nullcontext() if weights else torch.device("meta"):
        model = from_config.build(source, config, pretrained)
    try:
        example = Example(model, rows, seq, target_seq, text_only=share is None)
        if share and example.media and example.media.is_flat:
            example = example.remade(share)
        padded = example.remade(example.rows, padded=True)
    except (AttributeError, TypeError) as error:
        advice = "Pass file.py:function."
        raise InputError(f"Cannot make an example batch for {source}: {summary(error)} {advice}") from error
    record = model_record(model, source, config)
    # A length stands for rows that are full, as it does in a published recipe.
    padding: dict[str, Any] = {
        name: padded.batch[name] for name in ("attention_mask", "labels") if name in padded.batch
    }
    weights_kind = "pretrained" if pretrained else "random"
    return Loaded(model, example.batch, record, None, example.lengths, weights_kind, padding)


def load_shapes(source: str) -> nn.Module:
    """The model alone, without weights. It need not be of a kind that we can make an example for."""
    if names_python(source):
        return _from_function(source, weights=False).model
    with seeded(cuda=False), torch.device("meta"):
        return from_config.build(source, read_config(source), pretrained=False)


def _from_function(source: str, weights: bool) -> Loaded:
    cuda = torch.cuda.is_available()
    with seeded(cuda), nullcontext() if cuda else CudaMeaning(torch.device("cpu")):
        function, _ = import_object(source)
        made = None if weights else _call_without_weights(function)
        if made is None:
            with blaming(source):
                made = function()
    if not (isinstance(made, tuple | list) and len(made) in (2, 3) and isinstance(made[0], nn.Module)):
        raise InputError(f"{source} must return (model, example), or (model, example, loss).")
    model, example, loss = made[0], made[1], made[2] if len(made) == 3 else None
    return Loaded(model, as_keywords(model, loss, example), model_record(model, source), loss)


def _call_without_weights(function: Callable[[], Any]) -> Any:
    """Moves each parameter to the meta device as it is registered, before its pages have been touched."""
    moved: dict[int, tuple[weakref.ref, nn.Parameter]] = {}

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        if parameter.is_meta:
            return None
        if id(parameter) not in moved or moved[id(parameter)][0]() is not parameter:  # a tie stays a tie
            moved[id(parameter)] = (weakref.ref(parameter), nn.Parameter(parameter.to("meta"), parameter.requires_grad))
        return moved[id(parameter)][1]

    hook = nn.modules.module.register_module_parameter_registration_hook(to_meta)
    with hook, warnings.catch_warnings(action="ignore"), suppress(Exception):  # it may really need its weights
        made = function()
        loose = {id(on_meta) for _, on_meta in moved.values()} - set(map(id, made[0].parameters()))
        return None if loose and len(made) > 2 else made  # the loss may use another model, such as a teacher
    return None
