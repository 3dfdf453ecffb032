"""Batches with every kind of padding and labels, and small models as users write them."""

import torch
import zoo
from torch import nn
from torch.nn import functional as F

WIDTH, HEADS, LONGEST = 16, 2, 32
PADDINGS = "right", "left", "both", "holes", "empty rows", "none"
LABELS = "answers", "all real", "scattered", "padding too", "all"


def batch_of(padding, labelling, rows=5, length=12):
    positions, real = torch.arange(length), torch.randint(2, length + 1, (rows, 1))
    start = {"left": length - real, "both": (length - real) // 2}.get(padding, 0)
    mask = (positions >= start) & (positions < start + real) | (padding == "none")
    if padding == "holes":
        mask &= (torch.rand(rows, length) > 0.3) | (positions == 0)
    if padding == "empty rows":
        mask[1::3] = False
    labelled = {
        "answers": mask & (positions >= start + real // 2),
        "all real": mask.clone(),
        "scattered": mask & (torch.rand(rows, length) < 0.3),
        "padding too": torch.rand(rows, length) < 0.3,
        "all": torch.ones_like(mask),
    }[labelling]
    labelled[0, mask[0].nonzero()[-1].clamp(min=1)] = True
    tokens, labels = torch.randint(3, zoo.VOCABULARY, (2, rows, length))
    return {"input_ids": tokens, "attention_mask": mask.long(), "labels": labels.masked_fill(~labelled, -100)}


def of_lengths(lengths, length=None, prompt=0):
    """Padded on the right."""
    positions = torch.arange(length or max(lengths))
    tokens, mask = (
        torch.randint(3, zoo.VOCABULARY, (len(lengths), len(positions))),
        positions < torch.tensor(lengths)[:, None],
    )
    labels = tokens.masked_fill(~mask | (positions < prompt), -100)
    return {"input_ids": tokens, "attention_mask": mask.long(), "labels": labels}


def heads(x):
    return x.unflatten(-1, (HEADS, -1)).transpose(1, 2)


def lower(x):
    return torch.ones(x.shape[1], x.shape[1], dtype=torch.bool, device=x.device).tril()


def fused_causal(q, k, v, mask):
    return F.scaled_dot_product_attention(heads(q), heads(k), heads(v), is_causal=True).transpose(1, 2).flatten(2)


def filled(q, k, v, mask):
    scores = (heads(q) @ heads(k).mT / 3).tanh().masked_fill(~(lower(q) & mask[:, None, None]), -1e9)
    return (scores.softmax(-1) @ heads(v)).transpose(1, 2).flatten(2)


def one_head(q, k, v, mask):
    return (q @ k.transpose(1, 2) * 0.25).masked_fill(~lower(q), -torch.inf).softmax(-1) @ v


def heads_within_rows(q, k, v, mask):
    rows, length, _ = q.shape
    q, k, v = (heads(each).reshape(rows * HEADS, length, -1) for each in (q, k, v))
    bias = torch.where(mask, 0.0, torch.finfo(q.dtype).min).repeat_interleave(HEADS, 0)[:, None]
    mixed = torch.bmm((torch.bmm(q, k.mT) + bias).softmax(-1), v)
    return mixed.view(rows, HEADS, length, -1).transpose(1, 2).flatten(2)


def slopes(q, k, v, mask):
    """A mask of three dimensions, the first of which has the heads."""
    distance = (torch.arange(q.shape[1]) - torch.arange(q.shape[1])[:, None]).to(q.device)
    bias = (distance * torch.arange(1.0, HEADS + 1, device=q.device)[:, None, None]).masked_fill(
        distance > 0, -torch.inf
    )
    return F.scaled_dot_product_attention(heads(q), heads(k), heads(v), bias).transpose(1, 2).flatten(2)


def einsums(q, k, v, mask):
    scores = torch.einsum("bhid,bhjd->bhij", heads(q), heads(k)) - 1e9 * ~lower(q)
    weights = scores.masked_fill(~mask[:, None, None], -1e9).softmax(-1)
    return torch.einsum("bhij,bhjd->bhid", weights, heads(v)).transpose(1, 2).flatten(2)


def assembled_keys(q, k, v, mask):
    keys = k.new_empty(k.shape)
    keys[..., :4], keys[..., 4:] = v[..., :4], k[..., 4:]
    return fused_causal(q, keys, v, mask)


def sliced_bias(q, k, v, mask):
    """The trace writes the size of the slice's first dimension in terms of the length."""
    table, length = torch.arange(LONGEST, device=q.device).view(1, 1, -1) / 4, q.shape[1]
    bias = table[:, max(0, 1 - length) :, max(0, LONGEST - length) :]
    return (q @ k.mT + bias).masked_fill(~lower(q), -torch.inf).softmax(-1) @ v


def convolved_keys(q, k, v, mask):
    """The packed queries are then other tokens than the packed keys."""
    return fused_causal(q, F.avg_pool1d(k.mT, 3, 1, 1).mT, v.cumsum(1), mask)


def two_masks(q, k, v, mask):
    """Where the first hides all the keys that the second shows, the others count."""
    seen = lower(q).to(q.dtype)
    scores = ((q @ k.mT) * seen - 1e9 * (1 - seen)).view(len(q), *seen.shape)
    return scores.masked_fill(~mask[:, None], -1e9).softmax(-1) @ v


def best_keys(q, k, v, mask):
    scores = q @ k.mT
    scores = scores.masked_fill(scores < scores.topk(2).values[..., 1:], -1e9)
    return scores.masked_fill(~mask[:, None], -1e9).softmax(-1) @ v


def weak_mask(q, k, v, mask):
    return (q @ k.mT - 2.0 * ~mask[:, None]).softmax(-1) @ v


def smoothed(q, k, v, mask):
    return ((q @ k.mT).masked_fill(~mask[:, None], -1e9).softmax(-1) + 0.1) @ v


def over_queries(q, k, v, mask):
    return (q @ k.mT).masked_fill(~mask[:, None], -1e9).softmax(1) @ v


def unmasked_mean(q, k, v, mask):
    return q * k + v.mean(1, keepdim=True)


def next_token(q, k, v, mask):
    return q * k + F.pad(v[:, 1:], (0, 0, 0, 1))


def by_label(model, hidden, mask, labels):
    return F.cross_entropy(model.head(hidden).transpose(1, 2), labels)


def shifted(model, hidden, mask, labels):
    return F.cross_entropy(model.head(hidden)[:, :-1].flatten(0, 1), labels[:, 1:].flatten())


def times_mask(model, hidden, mask, labels):
    log_probabilities = (
        model.head(hidden)[:, :-1].log_softmax(-1).gather(2, labels[:, 1:, None].clamp(min=0)).squeeze(2)
    )
    return F.softplus((log_probabilities * (labels[:, 1:] >= 0)).sum(1)).mean()


def unreduced(model, hidden, mask, labels):
    losses = F.cross_entropy(model.head(hidden).flatten(0, 1), labels.clamp(min=0).flatten(), reduction="none")
    return (losses.view(labels.shape) * (labels >= 0).float()).sum() / (labels >= 0).sum()


def selected(model, hidden, mask, labels):
    return F.cross_entropy(model.head(hidden[labels >= 0]), labels[labels >= 0])


def few_classes(model, hidden, mask, labels):
    return F.cross_entropy(model.head(hidden)[..., :4].transpose(1, 2), labels.where(labels < 0, labels % 4))


def first_token(model, hidden, mask, labels):
    return model.head(hidden[:, 0]).square().mean()


def last_token(model, hidden, mask, labels):
    last = (mask * torch.arange(mask.shape[1], device=mask.device)).argmax(1)
    return model.head(hidden[torch.arange(len(hidden), device=mask.device), last]).square().mean()


def gathered(model, hidden, mask, labels):
    last = (mask * torch.arange(mask.shape[1], device=mask.device)).argmax(1)
    return model.head(hidden.gather(1, last.view(-1, 1, 1).expand(-1, 1, WIDTH))).square().mean()


def zeroed(model, hidden, mask, labels):
    losses = -model.head(hidden).log_softmax(-1).gather(2, labels[..., None].clamp(min=0)).squeeze(2).clone()
    losses[labels < 0] = 0
    return losses.sum(1).mean()


def masked_mean(model, hidden, mask, labels):
    weights = mask.unsqueeze(-1).expand(hidden.shape).float()
    return model.head((hidden * weights).sum(1) / weights.sum(1).clamp(min=1)).square().mean()


def with_penalty(model, hidden, mask, labels):
    return by_label(model, hidden, mask, labels) + hidden.square().mean()


class Handwritten(nn.Module):
    def __init__(self, mix=fused_causal, loss=by_label):
        super().__init__()
        self.mix, self.loss = mix, loss
        self.tokens, self.positions = nn.Embedding(zoo.VOCABULARY, WIDTH), nn.Parameter(torch.randn(LONGEST, WIDTH))
        self.blocks = nn.ModuleList(
            nn.ModuleList([nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)]) for _ in range(2)
        )
        self.head = nn.Linear(WIDTH, zoo.VOCABULARY)

    def forward(self, input_ids, attention_mask, labels):
        x, mask = self.tokens(input_ids) + self.positions[: input_ids.shape[1]], attention_mask.bool()
        for norm, before, after in self.blocks:
            x = x + after(self.mix(*before(norm(x)).chunk(3, -1), mask)).relu_()
        return self.loss(self, x, mask, labels)


class TorchEncoder(nn.Module):
    """It has the positions first inside its attention."""

    def __init__(self):
        super().__init__()
        self.tokens, self.head = nn.Embedding(zoo.VOCABULARY, WIDTH), nn.Linear(WIDTH, zoo.VOCABULARY)
        layer = nn.TransformerEncoderLayer(WIDTH, HEADS, 24, 0.0, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)

    def forward(self, input_ids, attention_mask, labels):
        hidden = self.encoder(self.tokens(input_ids), src_key_padding_mask=attention_mask == 0)
        return by_label(self, hidden, attention_mask, labels)
