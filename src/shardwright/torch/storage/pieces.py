"""Has torch.distributed.checkpoint write each piece of a tensor at its place in the original layout."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.distributed.checkpoint import ChunkStorageMetadata, DefaultSavePlanner, SavePlan
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

from shardwright.formats.checkpoint import Window
from shardwright.torch.runtime.dtensor_shards import pieces

CHUNK_BYTES = 2**25  # a chunk has one checksum, so a rank that needs any of it reads it all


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


class PiecePlanner(DefaultSavePlanner):
    """torch's own takes a rank's part for one block, which that of a weight split by segment is not."""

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
