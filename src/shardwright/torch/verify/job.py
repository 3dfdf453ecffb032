"""What the launching process and its ranks share, through a temporary folder."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import nn

from shardwright.core.plan import Plan
from shardwright.formats.python import names_python
from shardwright.torch.model_state import find_slots
from shardwright.torch.models.sources import Loaded, load


@dataclass(frozen=True)
class Folder:
    path: Path

    @property
    def plan(self) -> Path:
        return self.path / "plan.json"

    @property
    def weights(self) -> Path:
        return self.path / "weights.safetensors"

    @property
    def batch(self) -> Path:
        return self.path / "batch.safetensors"

    @property
    def gradients(self) -> Path:
        return self.path / "gradients.safetensors"


def load_for(source: str, plan: Plan) -> Loaded:
    """The model with its weights, and an example of the plan's lengths."""
    work = plan.workload
    lengths = (None, None) if names_python(source) else (work.seq, work.target_seq)
    return load(source, work.batch, *lengths, weights=True)


def restore_weights(model: nn.Module, folder: Folder) -> None:
    """Those of the reference, since the user's function need not be deterministic."""
    slots = find_slots(model)
    for name, tensor in load_file(folder.weights).items():
        if not torch.equal(own := slots[name].get().detach(), tensor.to(own.device)):  # it may be expanded
            own.copy_(tensor)


@contextmanager
def full_precision() -> Iterator[None]:
    """TF32 is coarser than our tolerance. cuDNN rounds to it by default, and a model's file may ask products to."""
    products = torch.backends.cuda.matmul
    # Of torch's two switches, the new one can always be read, and setting the old one sets both.
    before, products.allow_tf32 = products.fp32_precision == "tf32", False
    try:
        with torch.backends.cudnn.flags(enabled=torch.backends.cudnn.enabled, allow_tf32=False):
            yield
    finally:
        products.allow_tf32 = before
