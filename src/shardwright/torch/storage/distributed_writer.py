"""Writes a save from all ranks at once. It takes effect only if all succeed, and failures quote the disk's error."""

import secrets
import shutil
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from safetensors import SafetensorError
from torch.distributed.checkpoint import ChunkStorageMetadata, DefaultSavePlanner, SavePlan
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.filesystem import FileSystem
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType
from torch.utils.serialization import config as serialization_config

from shardwright.core.errors import InputError, summary
from shardwright.core.files import flush, writing
from shardwright.formats.checkpoint import Window
from shardwright.formats.checkpoint_manifest import uncommitted_saves
from shardwright.torch.runtime.dtensor_shards import pieces
from shardwright.torch.runtime.rank_coordination import Ranks

CHUNK_BYTES = 2**25  # a chunk has one checksum, so a rank that needs any of it reads it all


@contextmanager
def staging(path: Path, ranks: Ranks) -> Iterator[tuple[Path, str]]:
    """Yields an empty folder, and a token that no other save has. It is `path` or will be renamed to it afterwards.

    So `path` never exists without a complete save in it, and a script can resume whenever it does.
    """
    with ranks.connected():
        token, existed = ranks.share((secrets.token_hex(8), path.exists()))[0]
    root = path if existed else path.with_name(f".{path.name[:100]}.partial")
    work = root / f"save-{token}"
    with ranks.all_or_none(), writing(path):
        if ranks.rank == 0:
            for leftover in uncommitted_saves(root) if existed else [root]:
                shutil.rmtree(leftover, ignore_errors=True)
            work.mkdir(parents=True)
    try:
        with ranks.all_or_none():
            if not work.is_dir():
                raise InputError(f"Rank {ranks.rank} cannot see {work}. Every rank needs the same file system there.")
        yield work, token
    except BaseException:
        if ranks.rank == 0 and (work in uncommitted_saves(root) or not work.exists()):
            shutil.rmtree(work if existed else root, ignore_errors=True)
        raise
    with ranks.all_or_none(), writing(path):
        if ranks.rank == 0 and not existed:
            root.rename(path)
            flush(path.parent)


def write_distributed(tensors: Mapping[str, torch.Tensor], folder: Path, ranks: Ranks) -> None:
    """Writes a distributed checkpoint, with one copy of each tensor. If any rank fails to write, all raise."""
    group, failures = ranks.control, {}
    # The user may have turned off the checksums of `torch.save`.
    checksums = serialization_config.patch("save.compute_crc32", True)  # type: ignore[attr-defined]
    with ranks.connected(), checksums, warnings.catch_warnings(action="ignore"):  # torch warns of one process
        try:
            writer, planner = dcp.FileSystemWriter(folder), _ShardPlanner()
            writer.fs = _FileSystem()
            dcp.save(dict(tensors), storage_writer=writer, planner=planner, process_group=group, no_dist=group is None)
        except CheckpointException as error:
            failures = error.failures
    for rank, (cause, _) in failures.items():
        raise InputError(f"Rank {rank} cannot write {folder}: {summary(cause)} The last save is intact.")


@contextmanager
def writing_safetensors(path: Path) -> Iterator[None]:
    """Like `writing`, for safetensors, which reports the disk's errors as its own."""
    try:
        with writing(path):
            yield
    except SafetensorError as error:
        raise InputError(f"Cannot write {path}: {error}.") from None


class _FileSystem(FileSystem):
    """After a failed write, `torch.save` fails again in closing its zip, with an error that hides the disk's."""

    @contextmanager
    def create_stream(self, path: Any, mode: str) -> Iterator[Any]:
        with super().create_stream(path, mode) as stream:
            try:
                yield stream
            except RuntimeError as error:
                if isinstance(error.__context__, OSError):
                    raise error.__context__ from None
                raise


def chunks(tensor: torch.Tensor, most_bytes: int) -> Iterator[tuple[Window, torch.Tensor]]:
    """Views of what this rank has, a few rows at a time, each with its window in the whole tensor."""
    for window, view in pieces(tensor):
        if view.nbytes <= most_bytes or not window:
            yield window, view
            continue
        start = window[0].start
        for rows in view.split(max(most_bytes // view[0].nbytes, 1)):
            yield (slice(start, start + len(rows)), *window[1:]), rows
            start += len(rows)


class _ShardPlanner(DefaultSavePlanner):
    """Writes each shard at its place in the whole tensor. torch's planner cannot, for a weight split by segment."""

    def create_local_plan(self) -> SavePlan:
        self.views: dict[MetadataIndex, torch.Tensor] = {}
        items = []
        for name, tensor in self.state_dict.items():
            for window, view in chunks(tensor, CHUNK_BYTES):
                if view.numel() or not tensor.numel():
                    chunk = ChunkStorageMetadata(torch.Size(span.start for span in window), view.shape)
                    data = TensorWriteData(chunk, TensorProperties.create_from_tensor(view), tensor.shape)
                    self.views[index := MetadataIndex(name, chunk.offsets)] = view
                    items.append(WriteItem(index, WriteItemType.SHARD, tensor_data=data))
        self.plan = SavePlan(items, planner_data=self.mappings)
        return self.plan

    def lookup_object(self, index: MetadataIndex) -> Any:
        return self.views[index]
