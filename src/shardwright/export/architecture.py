"""What another tool's settings need to know of a model."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import prod
from typing import Any

from shardwright.export.whole_block_check import block_of


@dataclass(frozen=True)
class Architecture:
    config: Mapping[str, Any]  # under transformers' common names, with its defaults. Empty for other models
    shapes: Mapping[str, tuple[int, ...]]  # of the distinct parameters
    block_classes: tuple[str, ...]
    is_decoder: bool  # a decoder-only language model of transformers, whose blocks are its layers
    has_tp_plan: bool  # transformers can split it for tensor parallelism

    @property
    def blocks(self) -> int:
        return len(set(map(block_of, self.shapes)) - {None})

    @property
    def parameter_count(self) -> int:
        return sum(map(prod, self.shapes.values()))

    @property
    def heads(self) -> int:
        return self.size("num_attention_heads")

    @property
    def key_value_heads(self) -> int:
        return self.size("num_key_value_heads") or self.heads

    @property
    def experts(self) -> int:
        return self.size("num_local_experts", "num_experts", "n_routed_experts")

    @property
    def ties_head(self) -> bool:
        return bool(self.config.get("tie_word_embeddings"))

    def size(self, *names: str) -> int:
        """The first of these that the config gives as one number, or 0."""
        return next((size for name in names if isinstance(size := self.config.get(name), int)), 0)
