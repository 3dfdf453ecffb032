"""`swj.derive` and `swj.check`, against what XLA compiles for CPU devices."""

import re
import warnings
from functools import partial

import flax
import flax_nets as nets
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen
from hlo import QUICKLY, collectives, compile_step, make_mesh
from jax import lax
from jax.sharding import PartitionSpec as P

import shardwright.jax as swj
from shardwright import InputError, Rules
from shardwright.jax.jaxpr_relations import trace
from shardwright.jax.named_shardings import named_leaves

jax.config.update("jax_num_cpu_devices", 8)
pytestmark = pytest.mark.filterwarnings("error::UserWarning")

# The split dimension of each weight, counted from the last.
MLP = {"gate": -1, "up": -1, "down": -2}
MEGATRON = {"table": -2, "q": -1, "k": -1, "v": -1, "o": -2, **MLP}
MODELS = {
    "scanned": (partial(nets.decoder, scan=True), MEGATRON),
    "remat, grouped queries": (partial(nets.decoder, remat=True, key_heads=4), MEGATRON),
    "fused": (partial(nets.decoder, fused=True), {"table": -2, "qkv": -1, "o": -2, **MLP}),
    "nnx": (
        nets.encoder,
        {"table": -2, "query": -2, "key": -2, "value": -2, "out": -3, "up": -1, "down": -2, "head": -1},
    ),
    "convolutions": (nets.convnet, {"widen": -1, "depthwise": -1, "narrow": -2}),
    "experts": (nets.experts, {"up": -3, "down": -3}),
    "ragged experts": (partial(nets.experts, ragged=True), {"up": -1, "down": -2}),
}


def shaped(*shape, dtype="float32"):
    return jax.ShapeDtypeStruct(shape, dtype)


def split_dims(params, rules, mesh):
    found = {}
    for name, box in named_leaves(swj.partition_specs(params, rules, mesh)):
        (spec,) = jax.tree.leaves(box)
        if "model" in spec and not name.endswith(("bias", "scale")):
            found[re.sub("/(kernel|embedding)$", "", name).rpartition("/")[2]] = list(spec).index("model") - len(spec)
    return found


def mlp(params, x):
    return jnp.mean((jax.nn.relu(x @ params["a"]) @ params["b"]) ** 2)


MLP_CASE = mlp, {"a": shaped(64, 256), "b": shaped(256, 64)}, shaped(8, 64)
PAIRED = {"a": P(None, "model"), "b": P("model", None)}


def derived_specs(loss, params, batch, mesh="model=4", **options):
    return swj.partition_specs(params, swj.derive(loss, params, batch, mesh=mesh, **options), mesh)


@pytest.mark.wide
@pytest.mark.parametrize("model", MODELS)
def test_derived_rules_are_the_usual_ones_and_keep_the_gradients(model):
    build, expected = MODELS[model]
    (loss, abstract, batch), mesh = build(), make_mesh(data=2, model=4)
    rules = swj.derive(loss, abstract, batch, mesh=mesh)
    assert split_dims(abstract, rules, mesh) == expected
    step, params = compile_step(loss, abstract, batch, rules, mesh), nets.filled(abstract)
    whole = jax.jit(jax.value_and_grad(loss), compiler_options=QUICKLY)(params, batch)
    jax.tree.map(partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-6), step.run(params, batch), whole)
    check = swj.check(loss, abstract, batch, rules, mesh=mesh)
    assert check.traffic == check.derived_traffic
    assert check.traffic.bytes_per_device == pytest.approx(step.sent_bytes, rel=0.05)
    assert [finding.code for finding in check.findings] == (["split-fused"] if model == "fused" else [])


def test_an_odd_vocabulary_stays_whole():
    (loss, abstract, batch), mesh = nets.decoder(509), make_mesh(model=4)
    with pytest.warns(UserWarning, match="does not divide 509. Pad that to 512"):
        rules = swj.derive(loss, abstract, batch, mesh=mesh)
    assert split_dims(abstract, rules, mesh) == {name: dim for name, dim in MEGATRON.items() if name != "table"}
    step, params = compile_step(loss, abstract, batch, rules, mesh), nets.filled(abstract)
    whole = jax.jit(jax.value_and_grad(loss), compiler_options=QUICKLY)(params, batch)
    jax.tree.map(partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-6), step.run(params, batch), whole)


@pytest.mark.parametrize("key_heads", [1, 2])
def test_too_few_key_heads_stay_whole_and_the_queries_are_split(key_heads):
    loss, params, batch = nets.decoder(key_heads=key_heads)
    with warnings.catch_warnings(action="ignore"):  # of the heads
        dims = split_dims(params, swj.derive(loss, params, batch, mesh="model=4"), "model=4")
    assert dims == {name: dim for name, dim in MEGATRON.items() if name not in ("k", "v")}


def test_more_layers_take_no_more_rules():
    shallow, deep = (swj.derive(*nets.decoder(layers=layers), mesh="model=4") for layers in (1, 3))
    assert shallow == deep and len(deep.rules) <= 12


@pytest.mark.parametrize(
    ("sizes", "spec"), [({"model": 4}, P(None, "model")), ({"model": 4}, P("model")), ({"fsdp": 2, "model": 2}, None)]
)
def test_traffic_is_predicted_when_xla_has_conflicts_to_settle(sizes, spec):
    (loss, params, batch), mesh = nets.decoder(), make_mesh(**sizes)
    if spec is None:
        rules = swj.derive(loss, params, batch, mesh=mesh)
    else:
        rules = Rules.from_search([("kernel|embedding", spec), (".*", P())])
    check = swj.check(loss, params, batch, rules, mesh=mesh)
    sent_bytes = compile_step(loss, params, batch, rules, mesh).sent_bytes
    assert check.traffic.bytes_per_device == pytest.approx(sent_bytes, rel=0.2 if spec is None else 0.1)
    assert spec is None or check.traffic.bytes_per_device > 2 * check.derived_traffic.bytes_per_device


COLUMNS_OVER_BOTH = [("(widen|depthwise)/kernel", P(None, None, None, ("model", "fsdp"))), (".*", P())]
WIDTHS_OVER_FSDP = [
    ("embedding", P("model", "fsdp")),
    ("(o|down)/kernel", P(None, "model", "fsdp")),
    ("kernel", P(None, "fsdp", "model")),
    (".*", P()),
]
# What XLA does under FSDP, with a model, a mesh and rules (or the derived ones) for which the traffic depends on it.
FSDP_CASES = {
    "a sum that was sliced is gathered again": (nets.decoder, {"fsdp": 4}, None),
    "a weight is gathered again in other groups": (nets.encoder, {"fsdp": 2, "model": 2}, None),
    "a bias passes on its sharding last": (nets.encoder, {"data": 2, "fsdp": 4}, [("bias", P("fsdp")), (".*", P())]),
    "a window does not make a kernel large": (nets.convnet, {"fsdp": 4}, None),
    "a convolution gathers a whole dimension": (nets.convnet, {"fsdp": 2, "model": 2}, COLUMNS_OVER_BOTH),
    "a loop's body comes before its carry": (
        partial(nets.decoder, scan=True),
        {"fsdp": 2, "model": 2},
        WIDTHS_OVER_FSDP,
    ),
}


@pytest.mark.parametrize("case", FSDP_CASES)
def test_traffic_is_predicted_under_fsdp(case, monkeypatch):
    monkeypatch.setattr(nets, "ROWS", 8)
    build, sizes, rules = FSDP_CASES[case]
    (loss, params, batch), mesh = build(), make_mesh(**sizes)
    rules = rules or swj.derive(loss, params, batch, mesh=mesh)
    predicted = swj.check(loss, params, batch, rules, mesh=mesh).traffic.bytes_per_device
    assert predicted == pytest.approx(compile_step(loss, params, batch, rules, mesh).sent_bytes, rel=0.04)


def test_traffic_has_its_closed_forms():
    paired = swj.check(*MLP_CASE, PAIRED, mesh="model=4").traffic
    assert (paired.collectives, paired.bytes_per_device) == ({"all-reduce": 1}, 2 * 3 / 4 * 8 * 64 * 4)
    replicas = swj.check(*MLP_CASE, [(".*", P())], mesh="data=2").traffic
    assert replicas.bytes_per_device == 2 * 64 * 256 * 4 + 4  # both gradients, and the loss


def test_a_loss_that_is_linear_in_the_output_gathers_nothing():
    def loss(params, x):
        return jnp.mean(jax.nn.relu(x @ params["a"]) @ params["b"])

    mesh = make_mesh(data=2, model=2)
    traffic = swj.check(loss, *MLP_CASE[1:], PAIRED, mesh=mesh).traffic
    step = compile_step(loss, *MLP_CASE[1:], PAIRED, mesh)
    assert (traffic.collectives, traffic.bytes_per_device) == (step.collectives, step.sent_bytes)


def test_the_mesh_that_jax_makes_by_default_serves():
    (loss, params, x), mesh = MLP_CASE, jax.make_mesh((2, 4), ("data", "model"))
    rules = swj.derive(loss, params, x, mesh=mesh)
    assert compile_step(loss, params, x, rules, mesh).collectives == {"all-reduce": 4}
    with jax.set_mesh(mesh):
        assert swj.shardings(params, rules, mesh)["a"].mesh == mesh


def test_a_large_batch_keeps_fsdp_off_the_tables_width():
    loss, params, _ = nets.decoder()
    batch = dict.fromkeys(("ids", "labels"), shaped(512, nets.LENGTH, dtype="int32"))
    specs = derived_specs(loss, params, batch, "fsdp=2,model=2")["params"]
    assert specs["table"]["embedding"] == P(("model", "fsdp"), None)
    assert specs["block_0"]["up"]["kernel"] == P("fsdp", "model")


def test_split_heads_are_reported_with_the_degrees_that_work():
    rules = [("(q|k|v)/kernel", P(None, "model")), (".*", P())]
    (finding,) = swj.check(*nets.decoder(heads=2, key_heads=2), rules, mesh="model=4").findings
    assert (finding.code, len(finding.tensors)) == ("split-head", 3)
    assert "2 heads cannot be split over model=4. Use model=1 or 2" in finding.message


def test_faulty_rules_are_reported_and_still_priced():
    check = swj.check(*MLP_CASE, {"a": P("model", "model", "model"), "b": P("nowhere")}, mesh="model=4")
    assert not check.ok and check.traffic


def test_keywords_give_axes_their_roles():
    assert derived_specs(*MLP_CASE, "x=2,model=4", data_axes="x", devices="8xh100") == PAIRED
    fully_sharded = derived_specs(*MLP_CASE[:2], shaped(4096, 64), "x=2,model=4", fsdp_axes=["x"])
    assert fully_sharded == {"a": P("x", "model"), "b": P("model", "x")}
    assert derived_specs(*MLP_CASE, "data=8") == dict.fromkeys("ab", P(None, None))


@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [
        (flax.core.freeze, dict),
        (lambda tree: [tree["a"], (tree["b"],)], lambda tree: {"a": tree[0], "b": tree[1][0]}),
        (partial(jax.tree.map, lambda leaf: linen.LogicallyPartitioned(leaf, ("in", "out"))), linen.unbox),
        (lambda tree: {"a": {"value": tree["a"]}, "b": tree["b"]}, lambda tree: {**tree, "a": tree["a"]["value"]}),
    ],
)
def test_any_tree_of_parameters_serves(wrap, unwrap):
    _, params, x = MLP_CASE
    assert unwrap(derived_specs(lambda params, x: mlp(unwrap(params), x), wrap(params), x)) == PAIRED


def test_random_state_gets_no_gradient():
    loss, state, batch = nets.encoder(dropout=0.1)
    graph, tree = trace(loss, state, batch, {})
    assert {tensor.path[-1] for tensor in tree if tensor.name not in graph.gradients} == {"key", "count"}
    assert split_dims(state, swj.derive(loss, state, batch, mesh="model=4"), "model=4") == MODELS["nnx"][1]


def test_a_batch_may_hold_keys_and_numbers_and_the_loss_may_have_aux():
    def loss(params, batch):
        x = batch["x"] * jax.random.bernoulli(batch["key"], batch["rate"], (8, 64)) + batch["shared"]
        return mlp(params, x), {"mean": x.mean(), "name": "mlp"}

    batch = {"key": jax.random.PRNGKey(0), "rate": 0.5, "shared": np.ones((1, 64)), "x": np.ones((8, 64))}
    assert derived_specs(loss, MLP_CASE[1], batch, "data=4,model=2") == PAIRED


@jax.custom_vjp
def clipped(x):
    return x


clipped.defvjp(lambda x: (x, None), lambda _, gradient: (jnp.clip(gradient, -1, 1),))


@pytest.mark.parametrize(
    "between",
    [
        clipped,
        lambda h: lax.cond(h[0, 0] > 0, jnp.sin, jnp.cos, h),
        lambda h: h * lax.while_loop(lambda c: c.max() > 1, lambda c: c / 2, lax.stop_gradient(h)),
        lambda h: lax.scan(lambda state, row: (jnp.tanh(state + row),) * 2, jnp.zeros(256), h)[1],
        lambda h: jnp.cumsum(jnp.sort(h, axis=0)[::-1], axis=0),
        lambda h: lax.top_k(h.T, 3)[0].T,
        lambda h: jnp.pad(jnp.concatenate([h[:2], h[5:]]), ((1, 0), (0, 0))),
        lambda h: lax.dynamic_update_slice(h, lax.dynamic_slice_in_dim(h, h.argmax(), 2), (h.argmin(), 0)),
        lambda h: jnp.tile(jnp.stack([h, h], 1), (2, 1, 1)).prod(1),
        lambda h: jnp.take_along_axis(h, h.argmax(0, keepdims=True), 0),
        lambda h: h.at[jnp.array([1, 1])].add(h[:2]),
        lambda h: h * jax.random.normal(jax.random.split(jax.random.key(0))[1], h.shape),
        lambda h: lax.optimization_barrier((h, h.T))[0],
        lambda h: lax.conv_general_dilated(h[..., None], jnp.ones((256, 32, 1)), (1,), "SAME", feature_group_count=8)[
            ..., 0
        ],
    ],
)
def test_a_split_passes_through_ops_that_keep_its_dimension(between):
    def loss(params, x):
        return jnp.mean((between(x @ params["a"]) @ params["b"]) ** 2)

    assert derived_specs(loss, *MLP_CASE[1:]) == PAIRED
    graph, _ = trace(loss, *MLP_CASE[1:], {})
    for op in graph.ops:
        for strategy in op.strategies:
            sizes = {
                graph.values[at].shape[dim] for at, dim in zip(op.ends, strategy.dims, strict=True) if dim is not None
            }
            assert len(sizes) == 1 or strategy.scales or strategy.starts, op
    check = swj.check(loss, *MLP_CASE[1:], PAIRED, mesh="model=4")
    assert set(check.traffic.collectives) <= {"all-reduce", "all-gather"} and check.traffic.bytes_per_device < 12_000


def test_an_op_without_a_rule_is_reported_and_a_dead_one_is_not():
    def loss(params, x):
        jnp.linalg.eigh(params["a"][:, :64])
        scale = jax.pure_callback(np.abs, shaped(8, 256), lax.stop_gradient(x @ params["a"]))
        return mlp(params, x) * scale.sum()

    with pytest.warns(UserWarning, match=r"whole tensors: pure_callback \(1\)\.$"):
        swj.derive(loss, *MLP_CASE[1:], mesh="model=4")


def test_what_the_prediction_cannot_honour_is_warned_about():
    explicit = jax.make_mesh((8,), ("model",))
    with pytest.warns(UserWarning, match="Explicit axes"), jax.set_mesh(explicit):
        swj.derive(*MLP_CASE, mesh=explicit)
    with pytest.warns(UserWarning, match="Explicit axes"):
        swj.derive(*MLP_CASE[:2], jax.device_put(np.ones((8, 64)), jax.NamedSharding(explicit, P())), mesh=explicit)
    with pytest.warns(UserWarning, match="A batch of 8 cannot be split over data=3"):
        swj.derive(*MLP_CASE, mesh="data=3,model=2")
    with pytest.warns(UserWarning, match="sharding constraints"):
        swj.derive(
            lambda p, x: mlp(p, lax.with_sharding_constraint(x, P("data"))), *MLP_CASE[1:], mesh="data=2,model=2"
        )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"loss_fn": None}, "must be a function"),
        ({"loss_fn": lambda params, x: x @ params["a"]}, r"scalar.*float32\[8,256\]"),
        ({"loss_fn": lambda params, x: {"loss": mlp(params, x)}}, "its loss is a dict"),
        ({"loss_fn": lambda params, x: params["c"]}, "cannot trace.*KeyError: 'c'"),
        ({"params": {}}, "no tensors"),
        ({"params": {"a": (64, 256)}}, "shapes and dtypes"),
        ({"params": {"a": shaped(64, 256, dtype="int32")}}, "no floating-point arrays"),
        ({"batch": {"text": "words"}}, r"batch\['text'\] is 'words', not an array"),
        ({"mesh": 4}, "must give each axis"),
        ({"data_axes": "rows"}, "one of the mesh's axes"),
        ({"devices": "4xabacus"}, "Unknown device"),
    ],
)
def test_bad_input_gets_one_clear_error(change, message):
    arguments = dict(zip(("loss_fn", "params", "batch"), MLP_CASE, strict=True), mesh="model=4")
    with pytest.raises(InputError, match=message):
        swj.derive(**arguments | change)


def test_the_hlo_reader_counts_tuples_and_loops():
    text = """%body (p: f32[4]) -> f32[4] {
  %sum = (f32[4]{0}, bf16[2,4]{1,0}) all-reduce(%a, %b), replica_groups={{0,1},{2,3}}
}

ENTRY %main (p: f32[4]) -> f32[4] {
  %loop = f32[4]{0} while(%p), body=%body, backend_config={"known_trip_count":{"n":"3"}}
  %all = f32[8]{0} all-gather(%p), replica_groups=[1,4]<=[4]
}
"""
    assert list(collectives(text, 4)) == [("all-reduce", 2, 32, 3), ("all-gather", 1, 24, 1)]


@pytest.mark.parametrize(("dtype", "arithmetic"), [("bfloat16", "bf16"), ("float16", "fp16"), ("float32", "fp32")])
def test_a_product_has_the_precision_of_its_factors(dtype, arithmetic):
    def loss(params, x):
        return jnp.dot(x, params["w"].astype(dtype), preferred_element_type="float32").sum()

    graph, _ = trace(loss, {"w": shaped(64, 256)}, shaped(8, 64, dtype=dtype), {"model": 2})
    assert next(op.dtype for op in graph.ops if op.flops) == arithmetic


@pytest.mark.parametrize("scan", [False, True])
def test_an_expert_axis_splits_the_experts_as_one_would_by_hand(scan):
    """The model has as many heads and, under scan, as many layers as experts."""
    (loss, abstract, batch), mesh = nets.sparse_decoder(scan=scan), make_mesh(data=2, expert=4)
    layers = [None] * scan
    by_hand = [
        ("experts/.*kernel", (*layers, "expert", None, None)),
        ("experts/", (*layers, "expert", None)),
        (".*", None),
    ]
    rules = swj.derive(loss, abstract, batch, mesh=mesh)
    ours, theirs = (compile_step(loss, abstract, batch, each, mesh) for each in (rules, by_hand))
    assert ours.sent_bytes <= theirs.sent_bytes and ours.parameter_bytes == theirs.parameter_bytes


def test_an_expert_axis_goes_with_a_model_axis_and_stands_in_for_one():
    specs = derived_specs(*nets.experts(), mesh="expert=2,model=2")
    assert (specs["up"], specs["down"]) == (P("expert", None, "model"), P("expert", "model", None))
    assert derived_specs(*MLP_CASE, mesh="expert=4") == {"a": P(None, "expert"), "b": P("expert", None)}
    with pytest.warns(UserWarning, match="4 experts stay whole over expert=8"):
        derived_specs(*nets.experts(), mesh="expert=8")


def test_an_fsdp_axis_splits_layers_where_that_sends_less():
    (loss, abstract, batch), mesh = nets.encoder(), make_mesh(fsdp=2, model=2)
    mixed = swj.derive(loss, abstract, batch, mesh=mesh)
    apart = swj.derive(loss, abstract, jax.tree.map(lambda rows: np.concatenate([rows] * 32), batch), mesh=mesh)
    sent_bytes = [compile_step(loss, abstract, batch, rules, mesh).sent_bytes for rules in (mixed, apart)]
    assert sent_bytes[0] < 0.8 * sent_bytes[1]
