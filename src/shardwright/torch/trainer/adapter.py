"""Replaces the methods of transformers' `Trainer` that touch the model. The loop and all else stay its own."""

import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn
from unittest import mock

import torch
import transformers
from accelerate.optimizer import AcceleratedOptimizer
from torch import nn
from torch.distributed.tensor import DTensor, distribute_tensor
from transformers.trainer import OPTIMIZER_NAME, TRAINING_ARGS_NAME

from shardwright.core.errors import CaptureError, InputError
from shardwright.core.plan import Plan
from shardwright.formats.model_config import read_config
from shardwright.report.summary import caveats, prediction, title, unpadding
from shardwright.torch.api import parallelize
from shardwright.torch.models import from_config
from shardwright.torch.parallel_model import Split
from shardwright.torch.program import LossFunction
from shardwright.torch.randomness import seeded
from shardwright.torch.trainer.arguments import (
    plan_keywords,
    precision_of,
    require_no_bypassed_step,
    require_plan_or_pins,
    require_supported,
    takes_shards,
)
from shardwright.torch.trainer.captured_loss import CapturedLoss
from shardwright.torch.trainer.planning import longest_row, plan_together, widened
from shardwright.torch.trainer.speed_log import SpeedLog
from shardwright.torch.trainer.steps import Keywords, Steps

STATE_FOLDER = "shardwright"  # in each of the trainer's checkpoints
_Base = transformers.Trainer if TYPE_CHECKING else object


class TrainerMixin(_Base):  # type: ignore[misc, valid-type]
    """Makes a subclass of transformers' `Trainer` train on a split model: `class Mine(swt.TrainerMixin, Theirs)`.

    `plan` is a `Plan`, or a dict of `swt.plan`'s keywords. The model is split when the first batches arrive.
    """

    _is_only_read_by_name = True  # or a capture might put guards on all of its state, which changes at every step

    def __init__(self, *args: Any, plan: Plan | Mapping[str, Any] | None = None, **kwargs: Any) -> None:
        require_plan_or_pins(plan)
        require_no_bypassed_step(type(self).__mro__[type(self).__mro__.index(TrainerMixin) + 1 :])
        self._given_plan = plan or {}
        self._loss: CapturedLoss
        self._steps: Steps | None = None
        self._is_planned_for_training = False
        self._accumulated: list[Keywords] = []
        self._weights_folder: str | None = None  # for a model on the meta device
        self._resumed_from: Path | None = None  # its state is loaded once the model is split
        self._speed_log = SpeedLog()
        super().__init__(*args, **kwargs)
        self.add_callback(self._speed_log)

    @property
    def split(self) -> Split | None:
        """`None` before the first batch."""
        return self._steps.split if self._steps and self._steps.split.model is self.model else None

    def create_accelerator_and_postprocess(self) -> None:
        require_supported(self.args)
        super().create_accelerator_and_postprocess()
        self._precision = precision_of(self.accelerator.mixed_precision, self._given_plan)

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        optimizer = super().create_optimizer(*args, **kwargs)
        if self._is_on_meta and optimizer.state:
            raise InputError(
                f"{type(optimizer).__name__} makes its state before the model has weights. Pass a loaded model."
            )
        return optimizer

    def training_step(self, model: nn.Module, inputs: Keywords, num_items_in_batch: Any = None) -> torch.Tensor:
        """Keeps a step's batches until the last, and then runs them together."""
        self._accumulated.append(self._keywords(inputs, num_items_in_batch))
        self._speed_log.count(inputs)
        if not self.accelerator.sync_gradients:
            return torch.zeros((), device=self.args.device)
        batches, self._accumulated = self._accumulated, []
        model.train()
        getattr(self.optimizer, "train", lambda: None)()
        is_scaled = getattr(self, "loss_is_scaled_for_ga", None)
        if is_scaled is None:
            is_scaled = self.compute_loss_func or (self.model_accepts_loss_kwargs and num_items_in_batch is not None)
        weight = 1 / self.args.world_size / (1 if is_scaled else self.current_gradient_accumulation_steps)
        steps = self._steps_for_training(batches)
        return self._loss.train(steps, batches, weight).float()

    def prediction_step(
        self, model: nn.Module, inputs: Keywords, prediction_loss_only: bool, ignore_keys: list[str] | None = None
    ) -> tuple[Any, Any, Any]:
        """A loss alone is captured, which needs no logits. Otherwise only the model's calls are."""
        if self.split is None:
            self._split_for_evaluation(inputs)
        steps = self._steps
        assert steps

        def compute_loss(_: nn.Module, inputs: Keywords, return_outputs: bool = False, **count: Any) -> Any:
            loss = self._loss.evaluate(steps, self._keywords(inputs, **count))
            return (loss, {}) if return_outputs else loss

        with (
            self._loss.calling_split(steps),
            mock.patch.object(self, "compute_loss", compute_loss) if prediction_loss_only else nullcontext(),
        ):
            return super().prediction_step(self.model, inputs, prediction_loss_only, ignore_keys)

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "grad_norm" in logs and self.split:
            logs |= self._speed_log.take(self.split.plan, self.accelerator)
        super().log(logs, *args, **kwargs)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Every process must call it."""
        if self.split is None:
            if self._is_on_meta:
                raise InputError("The model is on the meta device, and gets its weights with the first batch.")
            super().save_model(output_dir, _internal_call)
            return
        folder = Path(output_dir or self.args.output_dir)
        self.split.save_pretrained(folder)
        if self.args.should_save:
            if processor := self.processing_class or getattr(self.data_collator, "tokenizer", None):
                processor.save_pretrained(folder)
            torch.save(self.args, folder / TRAINING_ARGS_NAME)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(revision=self.args.hub_revision)

    # Private methods of transformers' that are replaced. A test holds that it still has each.

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        """Each rank moves only its own part."""

    def _wrap_model(self, *_: Any, **__: Any) -> nn.Module:
        """Anything but the model itself keeps transformers from wrapping it in DDP."""
        for module in self.model.modules():
            if vars(module).get("gradient_checkpointing") is True:  # the plan recomputes what would not fit
                vars(module)["gradient_checkpointing"] = False
        return _Uncallable(self.model)

    def _clip_grad_norm(self, model: nn.Module) -> torch.Tensor:
        assert self.split
        return self.split.clip_grad_norm_(self.args.max_grad_norm)

    def _get_grad_norm(self, model: nn.Module, grad_norm: Any = None) -> Any:
        assert self.split
        return self.split.clip_grad_norm_(float("inf")) if grad_norm is None else grad_norm

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        assert self.split
        self.split.save_checkpoint(Path(output_dir, STATE_FOLDER), self._bare_optimizer, self.lr_scheduler.state_dict())

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint and Path(checkpoint, STATE_FOLDER).exists():
            self._resumed_from = Path(checkpoint, STATE_FOLDER)
        elif checkpoint and Path(checkpoint, OPTIMIZER_NAME).exists():
            raise InputError(
                f"{checkpoint} has the optimizer's state as transformers' own Trainer saves it, which cannot be "
                "resumed here. To go on from its weights alone, load the model from that folder."
            )

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        if self.split and (state := Path(resume_from_checkpoint, STATE_FOLDER)).exists():
            with self._keeping_generators():
                self.split.load_checkpoint(state)
        elif self.split:
            self._parallelize(self.split.plan, resume_from_checkpoint)
        elif self._is_on_meta:
            self._weights_folder = resume_from_checkpoint
        else:
            super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_best_model(self) -> None:
        self._load_from_checkpoint(self.state.best_model_checkpoint)

    # Our own.

    def _keywords(self, inputs: Keywords, num_items_in_batch: Any = None) -> Keywords:
        """The count is a tensor, since a number that changes at every step would need a capture at each."""
        if num_items_in_batch is None:
            return dict(self._prepare_inputs(inputs))
        return {**self._prepare_inputs(inputs), "num_items_in_batch": torch.as_tensor(num_items_in_batch)}

    def _steps_for_training(self, batches: Sequence[Keywords]) -> Steps:
        """A plan that was made only to evaluate gives way to one for training."""
        if self.split is None or not self._is_planned_for_training:
            self._loss = CapturedLoss(self, self._precision == "bf16")
            self._parallelize(self._plan_for(self._loss.for_training, batches), self._weights_to_read())
            self._is_planned_for_training = True
        assert self._steps
        if state := self._resumed_from:
            with self._keeping_generators():
                self.lr_scheduler.load_state_dict(self._steps.split.load_checkpoint(state, self._bare_optimizer))
            self._resumed_from = None
        return self._steps

    def _split_for_evaluation(self, inputs: Keywords) -> None:
        self._loss, batch = CapturedLoss(self, self._precision == "bf16"), self._keywords(inputs)
        try:
            plan = self._plan_for(self._loss.for_training, [batch])
        except CaptureError:  # as when the batch has no labels
            plan = self._plan_for(self._loss.of_outputs, [{"args": (), "kwargs": batch}])
        self._parallelize(plan, self._weights_to_read())
        self._is_planned_for_training = False

    def _weights_to_read(self) -> str | None:
        if self.split or not self._is_on_meta:
            return None
        return self._weights_folder or getattr(self.model, "name_or_path", None) or None

    def _plan_for(self, loss: LossFunction, batches: Sequence[Keywords]) -> Plan:
        plan, optimizer = self._given_plan, self._bare_optimizer
        if not isinstance(plan, Plan):
            keywords = plan_keywords(self.args, optimizer, {**plan, "precision": self._precision})
            examples = [widened(batch, longest_row(self)) for batch in batches]
            with self._loss.capturable():
                plan = plan_together(self.model, loss, examples, keywords, self.args)
        if (plan.sharded or plan.tp * plan.ep > 1) and not takes_shards(optimizer):
            raise InputError(
                f"{type(optimizer).__name__} needs whole parameters. Plan with state='replicated', tp=1, ep=1."
            )
        if self.is_world_process_zero():
            print(
                *(
                    f"shardwright: {line}"
                    for line in (title(plan), *prediction(plan), *unpadding(plan), *caveats(plan))
                ),
                sep="\n",
                file=sys.stderr,
            )
        return plan

    def _parallelize(self, plan: Plan, weights: str | None) -> None:
        """The optimizer was made before, so it is given the parameters that have taken the place of its own."""
        names = defaultdict(list)  # a tie has several, and `weights` may untie it
        for name, parameter in self.model.named_parameters(remove_duplicate=False):
            names[id(parameter)].append(name)
        groups = self.optimizer.param_groups if self.optimizer else []
        if any(id(each) not in names for group in groups for each in group["params"]):
            raise InputError("The optimizer has a parameter that is not the model's, which would get no gradient.")
        members = [[name for each in group["params"] for name in names[id(each)]] for group in groups]
        state = self._bare_optimizer.state if groups else {}
        earlier = {name: state.pop(each) for each in list(state) for name in names[id(each)][:1]}
        with self._keeping_generators(seed=self.args.seed):
            split = parallelize(
                self.model,
                plan,
                loss=self._loss.for_training,
                weights=weights,
                device=self.args.device,
                timeout_s=self.args.ddp_timeout,
            )
        self._steps = Steps(split)
        for group, own in zip(groups, members, strict=True):
            group["params"] = list(dict.fromkeys(map(self.model.get_parameter, own)))
        for name, own_state in earlier.items():
            parameter = self.model.get_parameter(name)
            state[parameter] = {key: _placed_like(value, parameter) for key, value in own_state.items()}

    @property
    def _bare_optimizer(self) -> Any:
        """Without accelerate's wrappers."""
        optimizer = self.optimizer
        while isinstance(optimizer, AcceleratedOptimizer):
            optimizer = optimizer.optimizer
        return optimizer

    @property
    def _is_on_meta(self) -> bool:
        return any(parameter.is_meta for parameter in self.model.parameters())

    @contextmanager
    def _keeping_generators(self, seed: int = 0) -> Iterator[None]:
        """transformers seeds, saves and restores them itself."""
        with seeded(cuda=self.args.device.type == "cuda"):
            torch.default_generator.manual_seed(seed)
            yield


class Trainer(TrainerMixin, transformers.Trainer):
    """transformers' `Trainer`, with one more keyword, `plan`. The model may be given by its Hub id or its folder."""

    def __init__(self, model: nn.Module | str | Path | None = None, *args: Any, **kwargs: Any) -> None:
        if isinstance(model, str | Path):
            name = str(model)
            with torch.device("meta"):
                model = from_config.build(name, read_config(name), pretrained=False)
            vars(model)["name_or_path"] = name
        super().__init__(model, *args, **kwargs)


def _placed_like(value: Any, parameter: torch.Tensor) -> Any:
    """An entry of the optimizer's state from before its parameter was split, or split again."""
    if not torch.is_tensor(value) or not value.ndim or parameter.is_meta:
        return value
    whole = (value.full_tensor() if isinstance(value, DTensor) else value).to(parameter.device)
    if not isinstance(parameter, DTensor):
        return whole
    return distribute_tensor(whole, parameter.device_mesh, parameter.placements, src_data_rank=None)


class _Uncallable(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.module = model

    def forward(self, *_: Any, **__: Any) -> NoReturn:
        raise InputError(
            "A split model runs only in compute_loss. In a step of your own, call super(), or trainer.split."
        )
