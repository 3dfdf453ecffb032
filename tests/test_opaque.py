"""Code that cannot be traced runs as an opaque call, and trains as it does in one process."""

import copy
import random
from functools import partial

import numpy as np
import pytest
import torch
from oracle import assert_close, assert_same_gradients, assert_same_step, backward, split_and_twin
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import shardwright.torch as swt
from shardwright import CaptureError, InputError
from shardwright.report.summary import caveats

WIDTH, VOCABULARY = 8, 20


class Block(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.up, self.down, self.body = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH), body

    def forward(self, hidden, mask):
        return hidden + self.down(self.body(self.up(hidden), mask))


def plain_loss(hidden, weight, labels):
    return functional.cross_entropy((hidden @ weight.T).flatten(0, 1), labels.flatten())


class Net(nn.Module):
    def __init__(self, body=lambda: smooth, loss=plain_loss):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.loss = nn.Embedding(VOCABULARY, WIDTH), loss
        self.blocks = nn.ModuleList(Block(body()) for _ in range(3))
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)

    def forward(self, tokens, mask, labels):
        hidden = self.embed(tokens)
        for block in self.blocks:
            hidden = block(hidden, mask)
        return self.loss(hidden, self.head.weight, labels)


def batch(rows=4, length=WIDTH, seed=0):
    """Its length is also the model's width, so sizes alone do not tell the two apart."""
    draws = torch.Generator().manual_seed(seed)
    tokens = torch.randint(VOCABULARY, (rows, length), generator=draws)
    mask = torch.arange(length) < torch.randint(2, length + 1, (rows, 1), generator=draws)
    return {"tokens": tokens, "mask": mask.long(), "labels": tokens.roll(1, 0).where(mask, -100)}


def smooth(hidden, mask):
    return hidden.tanh()


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(context, hidden, mask):
        return hidden.view_as(hidden)

    @staticmethod
    def backward(context, gradient):
        return -gradient, None


class InNumpy(torch.autograd.Function):
    """As a foreign kernel does, it needs real memory."""

    @staticmethod
    def forward(context, hidden, mask):
        context.save_for_backward(hidden)
        return torch.from_numpy(np.sin(hidden.detach().cpu().numpy())).to(hidden.device)

    @staticmethod
    def backward(context, gradient):
        return gradient * context.saved_tensors[0].cos(), None


def lengths_of(mask):
    return mask.sum(1).tolist()


def unpadded_attention(hidden, mask):
    rows = [row[:length] for row, length in zip(hidden, lengths_of(mask), strict=True)]
    results = [functional.scaled_dot_product_attention(*[row[None]] * 3, is_causal=True)[0] for row in rows]
    return hidden.new_zeros(hidden.shape).index_put((mask.bool(),), torch.cat(results))


class Experts(nn.Module):
    """The last of them is never chosen."""

    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(WIDTH, 3), nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(4))

    def forward(self, hidden, mask):
        tokens = hidden.flatten(0, 1)
        gates, chosen = self.router(tokens).softmax(-1).max(-1)
        result = torch.zeros_like(tokens)
        for number in chosen.unique().tolist():
            [own] = torch.where(chosen == number)
            result.index_add_(0, own, self.experts[number](tokens[own]) * gates[own, None])
        return result.view_as(hidden)


class Checkpointed(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Linear(WIDTH, WIDTH)

    def forward(self, hidden, mask):
        for _ in range(2):
            hidden = checkpoint(lambda given: self.inner(given) * mask[..., None], hidden, use_reentrant=True)
        return hidden


def hooked(hidden, mask):
    result = hidden.tanh()
    result.register_hook(torch.neg)
    return result


def hook_on_argument(hidden, mask):
    hidden.register_hook(torch.neg)
    return hidden.tanh()


def with_second_use(hidden, mask):
    return hook_on_argument(hidden, mask) + hidden


def scale_in_place(hidden, mask):
    hidden *= len(lengths_of(mask)) * 0 + 2
    return hidden.sum(-1, keepdim=True)


def after_a_write(hidden, mask):
    return scale_in_place(hidden, mask) * hidden


def mapped(hidden, mask):
    return torch.vmap(torch.sin)(hidden)


def with_backward_hook():
    module = Block(smooth)
    module.register_full_backward_hook(lambda _, given, __: (given[0] * 2, None))
    return module


class Noting(nn.Module):
    def forward(self, hidden, mask):
        self.note = hidden.sum(-1, keepdim=True) * bool(lengths_of(mask))
        return hidden


class ReadingNote(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = Noting()

    def forward(self, hidden, mask):
        return self.inner(hidden, mask) * self.inner.note.tanh()


class Flagged(nn.Module):
    factor = 1.0

    def forward(self, hidden, mask):
        return hidden * self.factor * bool(lengths_of(mask))


class SettingFlag(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = Flagged()

    def forward(self, hidden, mask):
        self.inner.factor = 3.0
        result = self.inner(hidden, mask)
        del self.inner.factor
        return result


# Each body, with the call that must become opaque.
INDEPENDENT = {
    "Reverse.apply": lambda: Reverse.apply,
    "InNumpy.apply": lambda: InNumpy.apply,
    "unpadded_attention": lambda: unpadded_attention,
    "blocks.*.body|experts": Experts,
    "blocks.*.body|checkpointed": Checkpointed,
    "hooked": lambda: hooked,
    "blocks.*|hook on an argument": lambda: with_second_use,
    "scale_in_place": lambda: after_a_write,
    "mapped": lambda: mapped,
    "blocks.*.body|backward hook": with_backward_hook,
    "blocks.*.body|note": ReadingNote,
    "blocks.*.body|flag": SettingFlag,
}


def opaque_names(split):
    return [call.partition(": ")[0] for call in split.plan.model.opaque]


@pytest.mark.wide
@pytest.mark.parametrize("name", INDEPENDENT)
def test_the_smallest_call_is_opaque_and_microbatches_stay_exact(name):
    split, twin = split_and_twin(Net(INDEPENDENT[name]), batch(), stages_per_device=2, microbatch=1, recompute="full")
    assert opaque_names(split) == [name.partition("|")[0]]
    assert split.plan.model.mixing is None
    for given in batch(), batch(3, 5, seed=1):
        assert_same_step(split, twin, given)


class FusedLoss(torch.autograd.Function):
    """Shaped like Liger's: the forward pass computes the gradients, in chunks."""

    @staticmethod
    def forward(context, hidden, weight, labels):
        count, loss = (labels != -100).sum().item(), 0.0
        gradients = torch.zeros_like(hidden), torch.zeros_like(weight)
        for start in range(0, len(hidden), 5):
            own, wanted = hidden[start : start + 5], labels[start : start + 5]
            logits = own @ weight.T
            loss += functional.cross_entropy(logits, wanted, reduction="sum") / count
            error = logits.softmax(-1) - functional.one_hot(wanted.clamp(min=0), len(weight))
            error = error * (wanted != -100)[:, None] / count
            gradients[0][start : start + 5] = error @ weight
            gradients[1].add_(error.T @ own)
        context.save_for_backward(*gradients)
        return loss

    @staticmethod
    def backward(context, gradient):
        return *(each * gradient for each in context.saved_tensors), None


def fused_loss(hidden, weight, labels):
    return FusedLoss.apply(hidden.flatten(0, 1), weight, labels.flatten())


def shifted_loss(hidden, weight, labels):
    assert lengths_of(labels)
    return plain_loss(hidden[:, :-1], weight, labels[:, 1:])


def summed_loss(hidden, weight, labels):
    return sum(
        row[:length].sum() for row, length in zip((hidden @ weight.T).sin(), lengths_of(labels >= 0), strict=True)
    )


def ctc_loss(hidden, weight, labels):
    frames = torch.full((hidden.shape[0],), hidden.shape[1], device=hidden.device)
    log_probabilities = (hidden @ weight.T).log_softmax(-1).transpose(0, 1)
    return functional.ctc_loss(log_probabilities, labels[:, :2].clamp(min=1), frames, (labels[:, :2] > 5).sum(1))


LOSSES = [fused_loss, shifted_loss, summed_loss, ctc_loss]


@pytest.mark.wide
@pytest.mark.parametrize("loss", LOSSES)
def test_an_opaque_loss_is_that_of_the_whole_batch(loss):
    full = batch() | {"labels": batch()["tokens"]}  # so the example does not show what the loss is a mean over
    split, twin = split_and_twin(Net(loss=loss), full, microbatch=1)
    assert split.plan.model.opaque
    assert (split.plan.model.mixing is None) == (loss is not summed_loss)  # which masks its terms
    unlabelled = batch(seed=2)
    unlabelled["labels"][1] = -100
    for given in full, batch(seed=1), unlabelled:
        assert_same_step(split, twin, given)


def with_z_loss(hidden, weight, labels):
    return shifted_loss(hidden, weight, labels) + 0.01 * (hidden @ weight.T).logsumexp(-1).square().mean()


def with_rare_term(hidden, weight, labels):
    rare = labels == VOCABULARY - 1
    return plain_loss(hidden, weight, labels) + (hidden[rare].square().mean() if rare.any() else 0)


def with_class_weights(hidden, weight, labels):
    classes = (torch.arange(VOCABULARY, device=labels.device) == VOCABULARY - 1) * 9.0 + bool(lengths_of(labels))
    return functional.cross_entropy((hidden @ weight.T).flatten(0, 1), labels.flatten(), classes)


def opaque_sum(hidden, weight, labels):
    assert lengths_of(labels)
    return with_z_loss(hidden, weight, labels)


@pytest.mark.wide
@pytest.mark.parametrize("loss", [opaque_sum, with_rare_term, with_class_weights])
def test_a_loss_that_other_labels_would_change_is_not_cut(loss):
    split, twin = split_and_twin(Net(loss=loss), batch() | {"labels": batch()["tokens"] % 7})
    assert split.plan.model.mixing
    assert_same_step(split, twin, batch(8, seed=3))


def test_the_trial_tells_means_apart_when_all_losses_are_alike():
    model = Net(loss=fused_loss)
    model.head = nn.Linear(WIDTH, 20000, bias=False)
    assert_same_step(*split_and_twin(model, batch() | {"labels": batch()["tokens"]}, microbatch=1), batch(seed=1))


def none_if_full(mask):
    return None if mask.all() else mask[..., None]


def optionally_masked(hidden, mask):
    return hidden if (kept := none_if_full(mask)) is None else hidden * kept


def same_tensor(hidden, mask):
    return hidden if lengths_of(mask) else None


def written_through_alias(hidden, mask):
    return same_tensor(hidden, mask).mul_(2) + hidden


@pytest.mark.wide
@pytest.mark.parametrize("body", [optionally_masked, written_through_alias])
def test_results_that_a_trace_would_misread_make_the_caller_opaque(body):
    split, twin = split_and_twin(Net(lambda: body), batch(), microbatch=1)
    assert opaque_names(split) == [body.__name__]
    assert_same_step(split, twin, batch() | {"mask": torch.ones_like(batch()["mask"])})


def masked_if_needed(hidden, kept):
    return hidden.tanh() if kept is None else hidden.tanh() * kept


class SharingItsMask(Net):
    def forward(self, tokens, mask, labels):
        return super().forward(tokens, none_if_full(mask), labels)


class TellingOfItsMask(Block):
    def forward(self, hidden, kept):
        return hidden + self.down(scaled(self.up(hidden), kept, 2.0 if kept is None else 1.0))


def scaled(hidden, kept, factor):
    return masked_if_needed(hidden, kept) * factor * bool(lengths_of(hidden[..., 0] > 9))


@pytest.mark.wide
@pytest.mark.parametrize("example", ["padded", "full"])
def test_a_result_that_may_be_none_is_left_to_the_calls_that_use_it(example):
    batches = {"padded": batch(), "full": batch() | {"mask": torch.ones_like(batch()["mask"])}}
    model = SharingItsMask(lambda: masked_if_needed)
    split, twin = split_and_twin(model, batches[example], stages_per_device=2, microbatch=1)
    assert opaque_names(split) == ["masked_if_needed"]
    for given in *batches.values(), batch(3, 5, seed=1):
        assert_same_step(split, twin, given)


@pytest.mark.wide
def test_traced_code_may_not_ask_whether_it_is_none():
    model = SharingItsMask(lambda: masked_if_needed)
    model.blocks[1] = TellingOfItsMask(None)
    split, twin = split_and_twin(model, batch(), microbatch=4)
    assert "blocks.*" in opaque_names(split)
    assert_same_step(split, twin, batch() | {"mask": torch.ones_like(batch()["mask"])})


class Choosing(Block):
    def forward(self, hidden, kept):
        return hidden + (self.up if kept is None else self.down)(hidden)


def test_traced_code_may_not_choose_by_it():
    model = SharingItsMask(lambda: masked_if_needed)
    model.blocks[1] = Choosing(None)
    split, twin = split_and_twin(model, batch(), microbatch=4)
    assert_same_step(split, twin, batch() | {"mask": torch.ones_like(batch()["mask"])})


def none_if_full_unless(mask, needed):
    return mask[..., None] if min(lengths_of(mask)) < mask.shape[1] or needed else None


def times(hidden, kept):
    return hidden * kept


class NeedingOneOfItsMasks(Net):
    def forward(self, tokens, mask, labels):
        none_if_full_unless(mask, False)
        return super().forward(tokens, none_if_full_unless(mask, True), labels)


def test_code_that_computes_with_such_a_result_is_all_that_becomes_opaque():
    split, twin = split_and_twin(NeedingOneOfItsMasks(lambda: times), batch(), microbatch=1)
    assert opaque_names(split) == ["times"]
    assert_same_step(split, twin, batch())


class Logging(nn.Module):
    def forward(self, hidden):
        self.largest = max(hidden.flatten().tolist())
        return hidden.tanh()


class LoggingTwice(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.between, self.second = Logging(), nn.Linear(WIDTH, WIDTH), Logging()

    def forward(self, hidden, mask):
        return self.second(self.between(self.first(hidden)))


def test_a_class_that_keeps_a_note_is_opaque_in_each_place_and_nothing_around_it_is():
    split, twin = split_and_twin(Net(LoggingTwice), batch(), microbatch=4)
    assert opaque_names(split) == ["Logging"]
    assert_same_step(split, twin, batch())


class Conditioned(nn.Module):
    """Only the backward pass of the checkpoint reaches the condition."""

    def __init__(self):
        super().__init__()
        self.condition = nn.Linear(WIDTH, WIDTH)

    def forward(self, hidden, mask):
        return checkpoint(
            partial(torch.mul, other=self.condition(mask[..., None].expand_as(hidden).float())),
            hidden,
            use_reentrant=True,
        )


def test_an_argument_that_only_a_nested_backward_pass_reaches():
    assert_same_step(*split_and_twin(Net(Conditioned), batch()), batch())


def with_extra_if_padded(hidden, extra, mask):
    return hidden if mask.all() else hidden + extra


class Offering(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(WIDTH, WIDTH), Checkpointed()

    def forward(self, hidden, mask):
        return with_extra_if_padded(hidden.tanh(), self.second(self.first(hidden), mask), mask)


def ignore_an_argument(pins):
    split, twin = split_and_twin(Net(Offering), batch(), **pins)
    full = batch() | {"mask": torch.ones_like(batch()["mask"])}
    one_padded_row = full | {"mask": full["mask"].index_put((torch.tensor(3), torch.tensor(-1)), torch.tensor(0))}
    for given in full, one_padded_row, full:
        for model in split, twin:
            model.zero_grad()
        split.forward_backward(**given)
        backward(twin, given, microbatch=None if split.plan.model.mixing is None else split.plan.microbatch)
        unused = {name for name, each in twin.named_parameters() if each.grad is None}
        assert bool(unused) == (given is full)
        assert all((each.grad is None) == (name in unused) for name, each in split.named_parameters())


@pytest.mark.wide
def test_layers_whose_result_a_call_ignores_get_no_gradient(workers):
    for pins in {"pp": 2, "microbatch": 1}, {"dp": 2, "state": "fully-sharded"}:
        workers.run(2, ignore_an_argument, pins)


def test_a_call_that_logs_is_not_recomputed():
    class Logging(nn.Module):
        def __init__(self):
            super().__init__()
            self.lengths = []

        def forward(self, hidden, mask):
            self.lengths.append(lengths_of(mask))
            return hidden.tanh()

    split, _ = split_and_twin(Net(Logging), batch(), microbatch=4, recompute="full")
    split.forward_backward(**batch())
    assert split.model.blocks[0].body.lengths == [lengths_of(batch()["mask"])]


def centred(hidden, mask):
    return hidden - hidden.mean(0) * bool(lengths_of(mask))


def clipped_when_large(hidden, mask):
    return hidden / hidden.abs().max() if hidden.abs().max() > 50 else hidden


class NormalisedGradient(torch.autograd.Function):
    @staticmethod
    def forward(context, hidden, mask):
        return hidden.clone()

    @staticmethod
    def backward(context, gradient):
        return gradient / gradient.norm(), None


class Counting(nn.Module):
    calls = 0

    def forward(self, hidden, mask):
        self.calls += 1
        return hidden / self.calls


class Remembering(nn.Module):
    mean = None

    def forward(self, hidden, mask):
        self.mean = hidden.detach().mean() if self.mean is None else 0.9 * self.mean
        return hidden - self.mean


class Normalising(nn.BatchNorm1d):
    def __init__(self):
        super().__init__(WIDTH)

    def forward(self, hidden, mask):
        return super().forward(hidden.mT).mT * bool(lengths_of(mask))


def drawing(hidden, mask):
    return hidden * random.random() + np.random.rand()


MIXING = {
    "centred": lambda: centred,
    "threshold": lambda: clipped_when_large,
    "backward": lambda: NormalisedGradient.apply,
    "counter": Counting,
    "memory": Remembering,
    "batch norm": Normalising,
    "draws": lambda: drawing,
}


def assert_same_seeded_step(split, twin, given, **accumulation):
    outcomes = []
    for run in lambda: split.forward_backward(**given).item(), lambda: backward(twin, given, **accumulation):
        random.seed(1)
        np.random.seed(1)
        outcomes.append((run(), random.random(), np.random.rand()))
    assert outcomes[0] == pytest.approx(outcomes[1], rel=1e-5)
    assert_same_gradients(split, twin)


@pytest.mark.wide
@pytest.mark.parametrize("name", MIXING)
def test_a_batch_stays_whole_unless_its_examples_are_known_to_be_independent(name):
    split, twin = split_and_twin(Net(MIXING[name]), batch(), recompute="full")
    assert any("so a batch stays whole" in line for line in caveats(split.plan))
    for given in batch(), batch(7, 5, seed=1):
        assert_same_seeded_step(split, twin, given)
    assert_close(split.model.state_dict(), twin.state_dict())


def count_labels(part):
    return int((part["labels"] != -100).sum())


@pytest.mark.wide
def test_a_pinned_microbatch_accumulates():
    split, twin = split_and_twin(Net(Counting, fused_loss), batch(), microbatch=2)
    assert_same_seeded_step(split, twin, batch(), microbatch=2, weigh=count_labels)
    assert split.model.blocks[0].body.calls == 2


class WhollyOpaque(Net):
    def forward(self, tokens, mask, labels):
        return super().forward(
            tokens[:, : max(lengths_of(mask))], *(t[:, : max(lengths_of(mask))] for t in (mask, labels))
        )


def train_in_layouts(layouts):
    for build, pins in layouts:
        split, twin = split_and_twin(build(), batch(), **pins)
        assert split.plan.model.opaque
        for given in batch(), batch(6, 5, seed=1):
            assert_same_seeded_step(split, twin, given)


def with_experts():
    return Net(Experts, fused_loss)


def with_checkpoints():
    return Net(Checkpointed, shifted_loss)


def with_draws():
    return Net(lambda: drawing)


@pytest.mark.wide
def test_on_two_ranks(workers):
    states = [{"dp": 2, "state": state} for state in ("replicated", "sharded", "fully-sharded")]
    layouts = [(with_experts, pins) for pins in (*states, {"pp": 2}, {"tp": 2})]
    layouts += [(with_checkpoints, states[2]), (WhollyOpaque, states[2]), (WhollyOpaque, {"dp": None, "tp": None})]
    workers.run(2, train_in_layouts, [*layouts, (with_draws, {"pp": 2})])


def shares_of_a_mixing_model():
    pins = {"dp": None, "tp": None}
    split, _ = split_and_twin(WhollyOpaque(lambda: centred), batch(), **pins)
    with pytest.raises(InputError, match="plan with dp=2"):
        split.forward_backward(**batch(seed=split.dp_rank))
    split, twin = split_and_twin(WhollyOpaque(lambda: centred), batch(), **pins | {"dp": 2})
    shares = [batch(seed=replica) | {"labels": batch()["labels"].clamp(min=0)} for replica in range(2)]
    for share in shares:
        (twin(**share | {"mask": batch()["mask"]}) / 2).backward()
    split.forward_backward(**shares[split.dp_rank] | {"mask": batch()["mask"]})
    assert_same_gradients(split, twin)


@pytest.mark.wide
def test_only_the_user_gives_shares_to_a_model_that_mixes_examples(workers):
    workers.run(2, shares_of_a_mixing_model)


class Growing(nn.Module):
    """It changes a value only for large inputs."""

    scale = 1.0

    def forward(self, hidden, mask):
        if hidden.abs().max() > 1e3:
            self.scale = 0.5
        return hidden


class UsingScale(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = Growing()

    def forward(self, hidden, mask):
        return self.inner(hidden, mask) * self.inner.scale


def test_a_change_that_no_probe_has_seen_is_an_error():
    split, twin = split_and_twin(Net(UsingScale), batch())
    assert_same_step(split, twin, batch())
    split.model.embed.weight.data *= 1e5
    with pytest.raises(CaptureError, match=r"changed Growing.scale, which .*self.inner.scale"):
        split.forward_backward(**batch())


def test_a_setting_that_makes_it_mix_examples_is_noticed():
    class Switch(nn.Module):
        mixes = False

        def forward(self, hidden, mask):
            return centred(hidden, mask) if lengths_of(mask) and self.mixes else hidden

    split, twin = split_and_twin(Net(Switch), batch())
    assert split.plan.model.mixing is None
    for model in split.model, twin:
        model.blocks[1].body.mixes = True
    assert_same_step(split, twin, batch())


@pytest.mark.wide
def test_evaluate_and_predict():
    class Logits(Net):
        def forward(self, tokens, mask, labels):
            return self.head(self.blocks[0](self.embed(tokens), mask))

    def loss(model, **given):
        return functional.cross_entropy(model(**given).mT, given["labels"])

    split, twin = split_and_twin(Logits(Experts), batch(), loss, microbatch=2)
    assert_close(split.predict(**batch(5)), twin(**batch(5)))
    assert_close(split.evaluate(**batch(5)), loss(twin, **batch(5)))


def test_planning_needs_no_weights_and_predicts_what_a_trace_would():
    def planned(body):
        with torch.device("meta"):
            layers = [each for _ in range(2) for each in (nn.Linear(4096, 4096), body())]
        example = torch.empty(4, 1024, 4096, device="meta")
        return swt.plan(
            nn.Sequential(*layers),
            example,
            devices="1xh100",
            microbatch=2,
            recompute="none",
            loss=lambda model, x: model(x).sum(),
        )

    class Traced(nn.Linear):
        def __init__(self):
            super().__init__(4096, 4096)

        def forward(self, hidden):
            return super().forward(hidden.tanh())

    class Opaque(Traced):
        def forward(self, hidden):
            assert torch.arange(3).tolist() == [0, 1, 2]
            return super().forward(hidden)

    traced, opaque = planned(Traced), planned(Opaque)
    assert opaque.model.opaque
    assert opaque.estimate.step_s == pytest.approx(traced.estimate.step_s, rel=0.1)
    assert opaque.estimate.peak_bytes == pytest.approx(traced.estimate.peak_bytes, rel=0.1)


def test_planning_leaves_no_trace():
    outside, generator = torch.zeros(()), torch.Generator()

    def using_all(hidden, mask):
        outside.add_(1)
        return drawing(hidden, mask) * outside * torch.rand(1, generator=generator).item()

    def states(model):
        generators = random.getstate(), np.random.get_state()[1].tolist(), generator.get_state().tolist()
        return generators, torch.get_rng_state().tolist(), outside.item(), copy.deepcopy(vars(model.blocks[0].body))

    for body in Counting, lambda: using_all:
        before = states(model := Net(body))
        swt.plan(model, batch(), devices="2xcpu")
        assert states(model) == before


@pytest.mark.parametrize(
    ("pins", "message"),
    [({"tp": 2}, "would each draw their own"), ({"schedule": "async"}, "cannot run an opaque call")],
)
def test_layouts_that_could_not_be_exact_are_refused(pins, message):
    with pytest.raises(InputError, match=message):
        swt.plan(with_draws(), batch(), devices="2xcpu", microbatch=1, **pins)


def test_a_pipeline_that_an_opaque_call_rules_out_names_it():
    def loss(model, tokens, mask, labels):
        return model(tokens[:, : max(lengths_of(mask))], mask, labels[:, : max(lengths_of(mask))])

    with pytest.raises(InputError, match="2 stages, since an opaque call is never cut: the whole forward pass"):
        swt.plan(Net(), batch(), loss=loss, devices="2xcpu", pp=2)


class Converting(nn.Linear):
    def forward(self, x):
        return functional.linear(x, self.to(x.device, x.dtype).weight, self.float().bias)


@pytest.mark.parametrize("after", [nn.Tanh, lambda: BranchesOnValues()], ids=["traced", "beside an opaque call"])
def test_a_module_may_be_converted_to_what_it_is(after):
    given, loss = {"x": torch.randn(2, 300)}, lambda model, x: model(x).square().mean()
    split, twin = split_and_twin(nn.Sequential(Converting(300, 300), after()), given, loss, microbatch=2)
    assert opaque_names(split) == ([] if after is nn.Tanh else ["*"])
    assert_same_step(split, twin, given, loss)


class AsksWhetherItIsCompiled(nn.Linear):
    def forward(self, x):
        return super().forward(x) if torch.compiler.is_compiling() else super().forward(x.clone())


class BranchesOnValues(nn.Module):
    def forward(self, x):
        return x.tanh() if x.sum() > 0 else x


def test_a_capture_does_not_leave_torch_believing_that_it_compiles():
    model, batch = nn.Sequential(AsksWhetherItIsCompiled(4, 4), BranchesOnValues()), {"x": torch.randn(4, 4)}
    plan = swt.plan(model, batch, devices="1xcpu", loss=lambda model, x: model(x).square().mean())
    assert plan.model.opaque and not torch.compiler.is_compiling()
