"""What unpadding.py races against: DDP, FSDP2, and two ways to avoid padding by hand over DDP.

A row is a dict of `input_ids` and `labels`. Each peer takes a model and returns its parameters and a function of a
step's rows, which adds the gradients of the mean over all their labels. The ranks' losses average to that mean.
"""

from contextlib import nullcontext
from functools import partial

import torch
import torch.distributed as dist
import transformers as hf
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils.rnn import pad_sequence

RANKS, IGNORED = 2, -100
replicated = partial(DistributedDataParallel, gradient_as_bucket_view=True, forward_sync_buffers=False)


def padded(rows):
    inputs = [row["input_ids"] for row in rows]
    return {
        "input_ids": pad_sequence(inputs, batch_first=True),
        "attention_mask": pad_sequence([torch.ones_like(ids) for ids in inputs], batch_first=True),
        "labels": pad_sequence([row["labels"] for row in rows], batch_first=True, padding_value=IGNORED),
    }


def share(rows, rank):
    return rows[rank * len(rows) // RANKS : (rank + 1) * len(rows) // RANKS]


def count_labels(rows):
    return sum(int((row["labels"] != IGNORED).sum()) for row in rows)


def count_tokens(rows, config):
    return sum(len(row["input_ids"]) + config.is_encoder_decoder * len(row["labels"]) for row in rows)


def with_padding(model):
    def forward_backward(rows):
        own = share(rows, dist.get_rank())
        loss = model(**padded(own)).loss * (RANKS * count_labels(own) / count_labels(rows))
        loss.backward()
        return loss.detach()

    return model.parameters(), forward_backward


def ddp(model):
    return with_padding(replicated(model))


def fsdp2(model):
    mesh = init_device_mesh("cpu", (RANKS,))
    blocks = [module for module in model.modules() if isinstance(module, hf.GradientCheckpointingLayer)]
    for module in [*blocks, model]:
        fully_shard(module, mesh=mesh)
    return with_padding(model)


def attend_row_by_row(module, query, key, value, mask, *, queries, keys, scaling, position_bias=None, **_):
    """Attention within each row of one packed sequence. `queries` and `keys` are the rows' lengths."""
    causal, biases = module.is_causal, [None] * len(queries)
    if isinstance(position_bias, list):  # T5's self-attention. Its cross-attention has a bias of zeros
        causal, biases, keys = False, position_bias, queries
    attend = partial(functional.scaled_dot_product_attention, is_causal=causal, scale=scaling)
    rows = zip(query.split(queries, 2), key.split(keys, 2), value.split(keys, 2), biases, strict=True)
    return torch.cat([attend(*row).transpose(1, 2) for row in rows], 1), None


hf.AttentionInterface.register("row_by_row", attend_row_by_row)


def bias_row_by_row(attention, lengths):
    """Has T5 compute a relative position bias for each row, causal mask included, and none for the whole sequence."""
    bias = type(attention).compute_bias(attention, max(lengths), max(lengths))
    if attention.is_causal:
        bias = bias + torch.full(bias.shape[2:], -torch.inf).triu(1)
    biases = [bias[..., :length, :length].contiguous() for length in lengths]
    attention.compute_bias = lambda *_, **__: biases


class Unpadded(nn.Module):
    """The summed loss of rows that are joined into one sequence, with logits at labels only."""

    def __init__(self, model):
        super().__init__()
        self.model = model.get_base_model() if hasattr(model, "peft_config") else model
        for module in self.model.modules():  # T5's stacks have configs of their own
            if isinstance(module, hf.PreTrainedModel):
                module.config._attn_implementation = "row_by_row"

    def forward(self, rows):
        model, kind = self.model, self.model.config.model_type
        inputs, labels = [row["input_ids"] for row in rows], [row["labels"] for row in rows]
        if kind == "llama":
            inputs, labels = [ids[:-1] for ids in inputs], [ids[1:] for ids in labels]
        tokens, lengths = torch.cat(inputs)[None], [len(ids) for ids in inputs]
        if kind == "t5":
            hidden = self.encode_and_decode(tokens, lengths, labels)
        else:
            positions = torch.cat([torch.arange(length) for length in lengths])[None]
            hidden = model.base_model(tokens, position_ids=positions, queries=lengths, keys=lengths)[0]
        labels = torch.cat(labels)
        head, labelled = model.cls if kind == "bert" else model.lm_head, labels != IGNORED
        return functional.cross_entropy(head(hidden[0, labelled]), labels[labelled], reduction="sum")

    def encode_and_decode(self, tokens, lengths, labels):
        t5, answers = self.model, [len(ids) for ids in labels]
        bias_row_by_row(t5.encoder.block[0].layer[0].SelfAttention, lengths)
        bias_row_by_row(t5.decoder.block[0].layer[0].SelfAttention, answers)
        encoded = t5.encoder(tokens, queries=lengths, keys=lengths)[0]
        shifted = torch.cat([t5.prepare_decoder_input_ids_from_labels(ids) for ids in labels])[None]
        hidden = t5.decoder(shifted, encoder_hidden_states=encoded, queries=answers, keys=lengths)[0]
        return hidden * t5.config.d_model**-0.5


def balanced_share(rows, config):
    """This rank's rows when each, longest first, goes to the rank with the fewest tokens."""
    shares = [[] for _ in range(RANKS)]
    for row in sorted(rows, key=lambda row: -count_tokens([row], config)):
        min(shares, key=lambda own: count_tokens(own, config)).append(row)
    return shares[dist.get_rank()]


def by_hand(model, packed):
    unpadded = replicated(Unpadded(model))

    def forward_backward(rows):
        own, weight, total = balanced_share(rows, model.config), RANKS / count_labels(rows), 0
        parts = [own] if packed else [[row] for row in own]
        for part in parts:
            with nullcontext() if part is parts[-1] else unpadded.no_sync():
                loss = unpadded(part) * weight
                loss.backward()
            total += loss.detach()
        return total

    return unpadded.parameters(), forward_backward
