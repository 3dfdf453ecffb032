"""Plan and run a PyTorch model over several devices.

plan = swt.plan(model, example, devices="2xcpu")
split = swt.parallelize(model, plan)
loss = split.forward_backward(**batch)
"""

from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from shardwright.core.errors import MissingExtraError

if find_spec("torch") is None:
    raise MissingExtraError("torch", "torch")

from shardwright.torch.api import parallelize, plan
from shardwright.torch.parallel_model import Split

if TYPE_CHECKING:
    from shardwright.torch.trainer.adapter import Trainer, TrainerMixin

__all__ = ["Split", "Trainer", "TrainerMixin", "parallelize", "plan"]


def __getattr__(name: str) -> Any:
    """transformers' Trainer takes seconds to import."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from shardwright.torch.trainer import adapter

    return getattr(adapter, name)
