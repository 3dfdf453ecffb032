"""A checkpoint of which only some tensors will be read, so that only their files need to be downloaded."""

from collections.abc import Iterable
from pathlib import Path

from shardwright.core.errors import InputError
from shardwright.core.param_tree import Tensor
from shardwright.formats import hub_download
from shardwright.formats.checkpoint import Checkpoint
from shardwright.formats.format_detection import is_on_hub, open_values


class CheckpointFiles:
    """Knows every tensor's name at once. A shard on the Hub is downloaded when one of its tensors is first wanted."""

    def __init__(self, source: str) -> None:
        self._source = source
        self._opened: dict[str, tuple[Checkpoint, Tensor]] = {}
        self._first_file = hub_download.download_first_file(source) if is_on_hub(source) else None
        self._shard_of = hub_download.weight_map(source, self._first_file) if self._first_file else {}
        if not self._shard_of:
            checkpoint = open_values(str(self._first_file or source))
            self._opened = {tensor.name: (checkpoint, tensor) for tensor in checkpoint.tree}

    @property
    def names(self) -> Iterable[str]:
        return (self._shard_of or self._opened).keys()

    @property
    def opened(self) -> list[Tensor]:
        """The tensors whose shapes are known without another download."""
        return [tensor for _, tensor in self._opened.values()]

    def find(self, name: str) -> tuple[Checkpoint, Tensor]:
        """The tensor, and a checkpoint that can read its values."""
        if name not in self._opened and self._first_file:
            self._open_shard(self._first_file, shard := self._shard_of[name])
            if name not in self._opened:
                raise InputError(f"The index of {self._source} puts {name} in {shard}, which does not have it.")
        return self._opened[name]

    def _open_shard(self, index: Path, shard: str) -> None:
        checkpoint = open_values(str(hub_download.download_shard(self._source, index, shard)))
        listed = (tensor for tensor in checkpoint.tree if self._shard_of.get(tensor.name) == shard)
        self._opened |= {tensor.name: (checkpoint, tensor) for tensor in listed}
