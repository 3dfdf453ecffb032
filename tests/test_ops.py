"""The op registry's entries, and the analysis that is derived from them, against what torch really computes."""

import random

import pytest
import torch
from oracle import assert_same_step, split_and_twin
from torch import fx, nn
from torch.nn import functional as F

import shardwright.torch as swt
from shardwright import InputError
from shardwright.torch import passes
from shardwright.torch.analysis.dimension_flow import DimensionFlow, Layout, Pooled
from shardwright.torch.analysis.sharding_strategies import relate
from shardwright.torch.batch import Batch
from shardwright.torch.capture import capture
from shardwright.torch.internals import tree_leaves
from shardwright.torch.nodes import op_name, operations, producer
from shardwright.torch.ops import OpCall, entry, register, registry
from shardwright.torch.ops.factors import all_but_last
from shardwright.torch.passes.rewriting import copy_graph, with_graph
from shardwright.torch.program import MEAN, facts

aten = torch.ops.aten


def traced(function, lengths=(), **inputs):
    """A program that has all the ops of `function(**inputs)`."""

    def loss(model, **batch):
        results = (each.abs() if each.is_complex() else each for each in tree_leaves(function(**batch)))
        return torch.stack([model.bias.sum(), *(each.double().sum() for each in results)]).sum()

    return capture(nn.Linear(1, 1).double(), loss, Batch.of(inputs), lengths)


def run(node, value_of):
    args, kwargs = fx.map_arg((node.args, node.kwargs), value_of)
    return node.target(*((args[0].clone(), *args[1:]) if facts(node).in_place else args), **kwargs)


def evaluated(program, **inputs):
    """The value of each of the program's nodes."""
    batch, values = Batch.of(inputs), {}
    sizes = program.signature.bind(batch)
    for node in program.fx_graph.find_nodes(op="placeholder"):
        kind, key = facts(node).source
        given = batch.tensors[key] if kind == "input" else sizes[key] if kind == "size" else key
        values[node] = torch.ones(1).double() if kind == "parameter" else given
    for node in program.nodes:
        values[node] = run(node, values.__getitem__)
    return values


def call_all(names, *args, **kwargs):
    return [getattr(aten, name)(*args, **kwargs) for name in names.split()]


def elementwise(x, y, **_):
    unary = "negative absolute arccos arcsin arcsinh arctan arctanh fix special_erf special_erfinv special_expit "
    unary += "special_logit special_ndtr special_gammaln log_sigmoid hardswish neg gelu clone"
    binary = "mul multiply div divide subtract floor_divide greater less_equal not_equal isclose arctan2 max min rsub"
    number = torch.polar(x, y)
    return [
        *call_all(unary, x),
        *call_all(binary, x, y[0, :, :1]),
        *call_all("real imag conj", number),
        [torch.special.polygamma(1, x), torch.special.multigammaln(x + 1, 2)],
        *torch.broadcast_tensors(x[:, :1], y[0]),
        x.masked_fill(y[0] > 0.5, 2).where(x > y, y).float(),
    ]


def reductions(x, y, **_):
    reducing = "sum mean nansum amax amin prod nanmean logsumexp count_nonzero any all argmax argmin max min median "
    reducing += "nanmedian mode softmax log_softmax cumsum cumprod cummax cummin logcumsumexp sort argsort unbind glu "
    reducing += "aminmax special_softmax special_log_softmax diff fft_fft fft_ifft fft_rfft fft_irfft"
    reducing += " fft_hfft fft_ihfft trapz cumulative_trapezoid gradient"
    listed = "std var var_mean std_mean linalg_norm linalg_vector_norm fft_fftshift fft_ifftshift fft_fftn fft_rfftn"
    return [
        *(call_all(reducing, x, dim=dim) for dim in (0, -2)),
        *call_all(f"{listed} fft_fft2 fft_irfft2 fft_hfft2 fft_ihfftn linalg_matrix_norm nuclear_norm", x, dim=[1, 3]),
        *call_all("cosine_similarity linalg_vecdot", x, y[0], dim=1),
        *call_all("topk kthvalue", x, 2, 1),
        [x.sum(1, keepdim=True), x.flip(1), x.roll(1, 2), x.roll(1), x[:, 1], x.diagonal(0, 1, 3)],
        [x.rot90(1, (1, 2)), x.quantile(0.3, dim=1), torch.trapezoid(x, dim=2), torch.diag_embed(x), x.mH],
        [x.quantile(y[0, 0, 0, :2], 1, keep) for keep in (False, True)],
        [torch.trapezoid(x, points, dim=1) for points in (y, y[0, :, 0, 0], y[:1])],
        [torch.diag_embed(x, 1, 2, 0), x.renorm(2, 1, 0.5), torch.linalg.vander(x, N=2), x[0, 0].H],
        torch.linalg.cross(x[..., :3], y[..., :3]),
    ]


def views(x, y, **_):
    return [
        [x.transpose(0, 2), x.permute(3, 0, 2, 1), x.movedim(1, -1), x.moveaxis(0, 2), x.mT, x[0, 0].T],
        [x[:, 1:3], x[:, ::2], x.narrow(2, 1, 2), x.split(2, 1), x.chunk(2, -1), x.tensor_split([1], 2)],
        [torch.cat([x, y, x], 1), torch.stack([x, y], 2), x.repeat(2, 1, 2, 1, 1), x.tile(2, 1)],
        [x.repeat_interleave(2, 1), F.pad(x, (1, 0, 0, 0, 2, -2)), x.unfold(2, 2, 1), x.tril(), x.triu(1)],
        [x.hsplit(2), x[0, 0, 0].hsplit(2), x.dsplit([2]), x.fliplr(), x.narrow_copy(1, 1, 2)],
        [call_all("vstack hstack dstack column_stack", [x, y]), x.repeat_interleave(torch.arange(4), 1, output_size=6)],
        torch.view_as_complex(x[..., :2].contiguous()),
    ]


def products(x, y, **_):
    a, b, square = x[0, 0], y[0, 0], x[..., :6] + 6 * torch.eye(6)
    weights = [y[0, :, 0].repeat(2, 1), y[1, :, 0, :2].repeat(2, 1)]
    return [
        [x @ y.mT, x @ b.T, x @ b[0], b[:, 0] @ x, a.mm(b.T), x[0].bmm(y[0].mT), a.mv(b[0]), a[0].dot(b[0])],
        [F.linear(x, b, b[:, 0]), torch.addmm(b[:, 0], a, b.T), torch.baddbmm(b[:, :6], x[0], y[0].mT)],
        [x.inner(b), a.inner(y), a[0].outer(b[1]), torch.cdist(x, y[0]), F.bilinear(x, y[..., :6], y[0].mT)],
        [torch.einsum(equation, x, x) for equation in ("abcd,abed->abce", "...cd,...ed", "abcd,ebcd->a")],
        [torch.einsum("abcc->ab", square), torch.tensordot(x, y[0], ([3, 1], [2, 0]))],
        call_all("inverse det slogdet linalg_matrix_exp linalg_pinv linalg_svdvals linalg_eigvalsh", square),
        call_all("pinverse geqrf linalg_inv_ex linalg_cond linalg_eigvals linalg_lu linalg_lu_factor", square),
        [torch.linalg.solve(square[0, 0], y), y.cholesky_solve(square[0])],
        [torch.linalg.matmul(x, b.T), a[0].ger(b[1]), torch.linalg.householder_product(square, y[..., 0])],
        [torch.linalg.solve(square, y), torch.linalg.solve(square, y[..., 0])],
        torch.lstm_cell(a, [b[:, :2], a[:, :2]], *weights),
        torch.lstm(x[0], [y[:1, :, 0, :2], y[1:, :, 1, :2]], weights, False, 1, 0.0, False, False, True),
        torch.lstm(x[0], [y[:1, 0, :, :2], y[1:, 1, :, :2]], weights, False, 1, 0.0, False, False, False),
    ]


def layers(x, y, **_):
    kernel, channels = y[:, :, :3, :3], y[0, :, 0, 0]
    return [
        [F.conv2d(x, kernel), F.conv2d(x, kernel, y[:, 0, 0, 0]), F.conv1d(x[0, :, 0], kernel[..., 0])],
        [F.conv_transpose2d(x, kernel.transpose(0, 1)), F.conv2d(x, kernel[:, :2], groups=2)],
        call_all("max_pool2d avg_pool2d adaptive_avg_pool2d adaptive_max_pool2d", x, [2, 2]),
        [F.max_pool1d(x[0], 2), F.avg_pool3d(x, 2), F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2)],
        [F.interpolate(x, scale_factor=2, mode=mode) for mode in ("nearest", "nearest-exact", "bilinear", "bicubic")],
        [F.fold(F.unfold(x, 2), (6, 8), 2), F.pixel_shuffle(x, 2), F.pixel_unshuffle(x, 2), F.channel_shuffle(x, 2)],
        F.fractional_max_pool2d(x, 2, (3, 3), _random_samples=y[:, :, 0, :2].contiguous()),
        F.grid_sample(x, y[..., :2], align_corners=False),
        [F.layer_norm(x, (6, 8), y[0, 0]), F.rms_norm(x, (8,)), F.group_norm(x, 2, channels), F.prelu(x, channels)],
        [F.batch_norm(x, channels, channels), F.batch_norm(x, None, None, training=True), F.instance_norm(x)],
        [F.scaled_dot_product_attention(x, y, y, x[0, 0, :, :6]), F.scaled_dot_product_attention(x, x, x)],
        F.scaled_dot_product_attention(x, y[:, :2], y[:, 2:], is_causal=True, enable_gqa=True),
    ]


def indexing(x, y, at):
    vector, matrix, zeros = at[0, 0, 0], at[0, 0], y * 0
    return [
        [x[:, vector], x[:, matrix, matrix], x[:, vector, :, vector], x[vector % 2, :, matrix], F.one_hot(at, 4)],
        [x.index_select(1, vector), x.index_fill(1, vector, 2), x.index_add(3, vector, y), F.embedding(at, x[0, 0])],
        aten.index_put(x, [None, vector], y[:, :1, :, :], True),
        [x.gather(1, at), x.gather(1, at[:, :, :2]), x[:1].take_along_dim(at, 2), x.take(at)],
        [zeros.scatter_add(1, at, x), zeros.scatter_add(1, at[:1], x), x.scatter(2, at, 1.0)],
        [x.slice_scatter(y[:, :2], 1, 0, 2), torch.searchsorted(x.cumsum(3), y), torch.isin(at, vector[:2])],
        [torch.bucketize(x, y[0, 0, 0].cumsum(0)), x.select_scatter(y[:, 0], 1, 2)],
    ]


def losses(x, y, at):
    a, b, c, labels = x[0, 0], y[0, 0], x[1, 0], at[0, 0, :, 0]
    pointwise = "mse_loss l1_loss smooth_l1_loss huber_loss kl_div soft_margin_loss hinge_embedding_loss"
    return [
        [
            call_all(f"{pointwise} binary_cross_entropy binary_cross_entropy_with_logits", x, y, reduction=reduction),
            call_all("cross_entropy_loss nll_loss_nd", x, at[:, 0], reduction=reduction),
            call_all("cross_entropy_loss nll_loss multi_margin_loss", a, labels, reduction=reduction),
            aten.cosine_embedding_loss(a, b, labels % 2 * 2 - 1, reduction=reduction),
            call_all("triplet_margin_loss margin_ranking_loss", a, b, c, reduction=reduction),
        ]
        for reduction in (0, 1, 2)
    ] + [F.cross_entropy(x, y, reduction="none"), F.pairwise_distance(x, y[0])]


def results_on_part(call, factor, values, part):
    """The op's results when each operand that has the factor is cut down to that part."""
    dims = dict(zip(call.operands, factor.dims, strict=False))
    found = run(call.node, lambda n: values[n] if dims.get(n) is None else values[n].index_select(dims[n], part))
    return [found if result is call.node else found[result.args[1]] for result in call.results]


@pytest.mark.parametrize("family", [elementwise, reductions, views, products, layers, indexing, losses])
def test_an_op_gives_the_same_on_any_parts_of_its_factors(family):
    """A factor that comes with sizes among the op's arguments is left to the next test."""
    torch.manual_seed(0)
    shape, checked = (2, 4, 6, 8), 0
    inputs = {"x": torch.rand(shape).double(), "y": torch.rand(shape).double(), "at": torch.randint(4, shape)}
    inputs = {name: tensor.unsqueeze(0) for name, tensor in inputs.items()}  # one row, so no size is symbolic
    program = traced(lambda **batch: family(**{name: rows[0] for name, rows in batch.items()}), **inputs)
    values, sizes = evaluated(program, **inputs), program.signature.traced
    for node in (node for node in program.nodes if producer(node) is node):
        assert entry(node).factors, f"{op_name(node)} has no entry"
        call = OpCall(node, [node] if facts(node).spec else list(node.users), sizes, sizes)
        for factor in entry(node).factors(call):
            ends = list(zip((*call.operands, *call.results), factor.dims, strict=True))
            lengths = {values[end].shape[dim] for end, dim in ends if dim is not None}
            sized = factor.scales or factor.starts or factor.groups or factor.vocabulary or "size" in call.named
            if (
                sized
                or factor.bias
                or len(lengths) > 1
                or min(lengths) % 2
                or set(factor.dims[: len(call.operands)]) <= {None}
            ):
                continue
            parts = torch.randperm(*lengths).chunk(2)
            found = zip(*(results_on_part(call, factor, values, part) for part in parts), strict=True)
            for (result, dim), pieces in zip(ends[len(call.operands) :], found, strict=True):
                averages = call.name == "mean" or call.named.get("reduction") == MEAN
                joined = sum(pieces) / (2 if averages else 1) if dim is None else torch.cat(pieces, dim)
                whole = values[result] if dim is None else values[result].index_select(dim, torch.cat(parts))
                torch.testing.assert_close(joined, whole, equal_nan=True, msg=f"{node.format_node()} along {factor}")
                checked += 1
    assert checked > 100


def random_step(draw, x, earlier):
    """An op that may move, join or cut any dimension, whatever it holds."""
    dim, other = (draw.randrange(x.ndim) for _ in range(2))
    size, rows = x.shape[dim], earlier[0].shape[0]
    alike = [each for each in earlier if repr(each.shape) == repr(x.shape)]
    halves = [lambda: draw.choice(x.chunk(2, dim)), lambda: x.narrow(dim, size // 2, size // 2)]
    halves += [lambda: x.unflatten(dim, (2, -1)), lambda: x.unflatten(dim, (-1, 2))]
    steps = [
        lambda: x.transpose(dim, other),
        lambda: x.flatten(min(dim, other), max(dim, other)),
        lambda: torch.cat([x, draw.choice(alike)], dim),
        lambda: torch.stack([x, draw.choice(alike)], dim),
        lambda: x * draw.choice(alike),
        lambda: x.repeat_interleave(2, dim),
        lambda: x.cumsum(dim),
        lambda: x.index_select(dim, torch.arange(size)),
        lambda: x.new_ones(x.shape).cumsum(other),
        lambda: torch.cat([torch.ones_like(x), torch.zeros_like(x)], dim),
        lambda: torch.arange(2.0).repeat(rows).view(rows, 2, 1),
    ]
    return draw.choice(steps + 2 * halves if size % 2 == 0 else steps)()


@pytest.mark.wide
@pytest.mark.parametrize("seed", range(4))
def test_a_layout_says_which_example_each_entry_comes_from(seed):
    def chains(x, y):
        draw, found = random.Random(seed), [x, y]
        for _ in range(120):
            small = [each for each in found[-12:] if len(repr(each.shape)) < 32 and "**" not in repr(each.shape)]
            found.append(random_step(draw, draw.choice([x, *small]), found))
        return found

    torch.manual_seed(seed)
    inputs, kept = {name: torch.rand(7, 2, 3).double() for name in "xy"}, torch.tensor([5, 0, 3])
    program = traced(chains, **inputs)
    flow = DimensionFlow.of_examples(program.fx_graph, program.signature)
    whole, part = evaluated(program, **inputs), evaluated(program, **{name: x[kept] for name, x in inputs.items()})
    layouts = {node: state for node, state in flow.state.items() if isinstance(state, Layout) and state.holds == "data"}
    for node, (dim, run, *_) in layouts.items():
        by_example = whole[node].unflatten(dim, (-1, 7, flow.sizes[run]))
        torch.testing.assert_close(part[node], by_example.index_select(dim + 1, kept).flatten(dim, dim + 2))
    assert len(layouts) > 60


def test_positions_are_followed_as_examples_are():
    def block(tokens):
        hidden = F.embedding(tokens, torch.ones(9, 8)).flatten(0, 1).softmax(-1).view(*tokens.shape, 2, 4)
        heads = hidden.transpose(1, 2)
        return F.scaled_dot_product_attention(heads, heads, heads, is_causal=True)

    program = traced(block, lengths=[(0, 1)], tokens=torch.ones(3, 5).long())
    _, length = program.signature.inputs[0].shape
    positions = DimensionFlow(program.fx_graph, program.signature.traced, length, inputs={0: 1}).state
    examples = DimensionFlow.of_examples(program.fx_graph, program.signature).state
    node = {op_name(node): node for node in program.nodes}
    assert positions[node["softmax"]] == Layout(0, 1, length) and examples[node["softmax"]].run == length
    assert positions[node["transpose"]] == Layout(2, 1, length)
    assert positions[attention := node["scaled_dot_product_attention"]] == Pooled(attention)
    assert examples[attention].dim == 0


@torch.library.custom_op("shardwright_tests::ranks", mutates_args=())
def ranks(x: torch.Tensor) -> torch.Tensor:
    return x.argsort(-1).argsort(-1).to(x.dtype)


ranks.register_fake(torch.empty_like)


def test_an_unknown_op_is_opaque_until_it_has_an_entry(monkeypatch):
    def loss(model, x):
        return (model(x) * ranks(x)).mean()

    def strategies():
        relations = relate(capture(model, loss, Batch.of(batch)), 4).relations
        return next(op.strategies for op in relations.ops if op.kind == "shardwright_tests::ranks")

    model, batch = nn.Linear(4, 4).double(), {"x": torch.randn(6, 3, 4).double()}
    assert strategies() is None
    with pytest.raises(InputError, match="only assumed, because Shardwright does not know the op shardwright_tests::r"):
        swt.plan(model, batch, devices="1xcpu", loss=loss)

    monkeypatch.setattr(registry, "_ENTRIES", dict(registry._ENTRIES))
    register("shardwright_tests::ranks", all_but_last(1))
    assert [strategy.dims for strategy in strategies()] == [(0, 0), (1, 1)]
    assert not swt.plan(model, batch, devices="1xcpu", loss=loss).microbatch_pinned
    assert_same_step(*split_and_twin(model, batch, loss, microbatch=2), batch, loss, tolerance=1e-12)


def test_a_pass_needs_only_its_line_in_the_list(monkeypatch):
    """The pass replaces every op, among them the loss, the count of labels that it divides by, and the outputs."""

    def replace_all_ops(program, context):
        graph = copy_graph(program)
        for node in operations(graph):
            with graph.inserting_after(node):
                node.replace_all_uses_with(graph.node_copy(node))
        seen.append(program)
        return with_graph(program, graph)

    def loss(model, input, y):
        return F.cross_entropy(model(input), y)

    seen = []
    monkeypatch.setattr(passes, "PASSES", (*passes.PASSES, replace_all_ops))
    batch = {"input": torch.randn(6, 4).double(), "y": torch.tensor([0, -100, 1, 2, -100, -100])}
    split, twin = split_and_twin(nn.Linear(4, 3).double(), batch, loss, microbatch=2)
    planned = len(seen)
    assert_same_step(split, twin, batch, loss, tolerance=1e-12)
    torch.testing.assert_close(split.predict(input=batch["input"]), twin(batch["input"]).detach())
    assert 0 < planned == len(seen) - 2
