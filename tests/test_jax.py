"""`shardwright.jax` on 8 CPU devices."""

import runpy
import warnings
from functools import partial
from pathlib import Path

import checkpoints
import flax
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from checkpoints import ARRAYS, WRITERS
from flax import linen, nnx
from flax.training.train_state import TrainState
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import shardwright
import shardwright.jax as swj
from shardwright import InputError
from shardwright.core.partition_specs import parse_mesh, shard_shape
from shardwright.formats.checkpoint import Checkpoint

jax.config.update("jax_num_cpu_devices", 8)

RULES = [(("kernel",), P("data", "model")), ((".*",), None)]
LOGICAL = (("embed", "data"), ("mlp", "model"))


def make_mesh(**sizes):
    return Mesh(np.reshape(jax.devices("cpu"), tuple(sizes.values())), tuple(sizes))


@pytest.fixture(scope="module")
def mesh():
    return make_mesh(data=2, model=4)


def dense():
    return {"dense": {"bias": np.ones(16, "float32"), "kernel": np.arange(128, dtype="float32").reshape(8, 16)}}


def linen_boxes():
    layer = linen.Dense(16, kernel_init=linen.with_logical_partitioning(linen.initializers.ones, ("embed", "mlp")))
    return layer.init(jax.random.key(0), jnp.ones((1, 8)))


def nnx_state():
    return nnx.state(nnx.Linear(8, 16, rngs=nnx.Rngs(0)))


def specs_of(tree):
    return [getattr(leaf, "sharding", leaf).spec for leaf in jax.tree.leaves(tree)]


@given(
    st.lists(
        st.tuples(st.sampled_from([1, 2, 3, 4, 6, 8, 16]), st.lists(st.sampled_from("abc"), max_size=2)), max_size=3
    ),
    st.sampled_from([(2, 2, 2), (1, 2, 4), (8, 1, 1)]),
)
def test_shard_shapes_and_verdicts_are_jaxs(dims, sizes):
    mesh = make_mesh(**dict(zip("abc", sizes, strict=True)))
    shape, spec = tuple(size for size, _ in dims), P(*(tuple(axes) for _, axes in dims))
    check = shardwright.check({"w": shape}, {"w": spec}, mesh)
    try:
        theirs = NamedSharding(mesh, spec).shard_shape(shape)
    except Exception:  # it has a class of its own for a repeated axis
        assert not check.ok
    else:
        assert check.ok and shard_shape(shape, check.specs["w"], parse_mesh(mesh)) == theirs
        assert check.bytes_per_device == 4 * np.prod(theirs)


@pytest.mark.parametrize(
    ("make", "rules"),
    [
        (dense, RULES),
        (lambda: flax.core.freeze(dense()), RULES),
        (lambda: [(dense(), None)], RULES),
        (nnx_state, RULES),
        (lambda: nnx.Linear(8, 16, rngs=nnx.Rngs(0)), RULES),
        (linen_boxes, RULES),
        (linen_boxes, LOGICAL),
    ],
)
def test_shardings_have_the_structure_of_the_parameters(mesh, make, rules):
    params = make()
    shardings = swj.shardings(jax.eval_shape(lambda: params), rules, mesh)
    placed = jax.device_put(params, shardings)
    assert [leaf.addressable_shards[0].data.shape for leaf in jax.tree.leaves(placed)] == [(16,), (4, 4)]


@pytest.mark.parametrize("make", [dense, nnx_state, linen_boxes])
def test_a_tree_of_specs_serves_as_rules(mesh, make):
    specs = swj.partition_specs(make(), RULES)
    assert specs_of(swj.shardings(make(), specs, mesh)) == [P(None), P("data", "model")]


def test_a_tree_of_bare_shapes():
    assert swj.partition_specs({"kernel": (8, 16), "step": ()}, RULES) == {"kernel": P("data", "model"), "step": P()}


def test_errors_raise_all_at_once_and_the_rest_warns(mesh):
    with pytest.raises(InputError, match=r"(?s)indivisible: kernel.*unmatched: other"):
        swj.shardings({"kernel": np.ones((3, 4)), "other": np.ones(3)}, RULES[:1], mesh)
    table = {"table": jax.ShapeDtypeStruct((1024, 1024), "float32")}
    with pytest.warns(UserWarning, match="large-replicated") as caught:
        swj.shardings(table, RULES[1:], mesh)
    assert caught[0].filename == __file__
    with warnings.catch_warnings(action="error"):  # 2% of the model, as derived rules may leave
        swj.shardings(table | {"kernel": jax.ShapeDtypeStruct((1024, 50 * 1024), "float32")}, RULES, mesh)
    with pytest.raises(InputError, match=r"jax\.sharding\.Mesh"):
        swj.shardings(dense(), RULES, "data=2,model=4")


@pytest.mark.parametrize("make", [dense, nnx_state, linen_boxes])
def test_adams_moments_follow_their_parameters(mesh, make):
    params = make()
    state = jax.eval_shape(optax.chain(optax.clip(1.0), optax.adamw(1e-3)).init, params)
    result = swj.optimizer_shardings(state, params, swj.shardings(params, RULES, mesh))
    assert specs_of(result) == [P(), *[P(None), P("data", "model")] * 2]
    assert jax.tree.leaves(swj.optimizer_shardings(state, params, swj.partition_specs(params, RULES))) == specs_of(
        result
    )


@pytest.mark.parametrize("shape", [(8, 16), (16, 8), (8, 8), (16, 4, 8)])
def test_adafactors_factors_are_split_as_xla_computes_them(mesh, shape):
    params, optimizer = {"kernel": jnp.ones(shape)}, optax.scale_by_factored_rms(min_dim_size_to_factor=4)
    shardings = swj.shardings(params, RULES if len(shape) == 2 else {"kernel": P("data", None, "model")}, mesh)
    params, state = jax.device_put(params, shardings), optimizer.init(params)
    ours, (_, computed) = swj.optimizer_shardings(state, params, shardings), optimizer.update(params, state, params)
    for sharding, factor in (ours.v_row, computed.v_row), (ours.v_col, computed.v_col):
        assert any(sharding["kernel"].spec)
        assert sharding["kernel"].is_equivalent_to(factor["kernel"].sharding, len(shape) - 1)


@pytest.mark.parametrize("writer", WRITERS)
def test_load_reads_each_slice_once_and_keeps_every_bit(mesh, tmp_path, monkeypatch, writer):
    windows, read = [], Checkpoint.read
    monkeypatch.setattr(Checkpoint, "read", lambda *arguments: windows.append(arguments[1:]) or read(*arguments))
    rules = [("embed", P("model", None)), ("h0_w", P(None, "data", "model")), (".*", None)]
    loaded = swj.load(writer(tmp_path, ARRAYS), rules, mesh)
    assert checkpoints.expected(jax.device_get(loaded)) == checkpoints.expected(ARRAYS)
    assert loaded["h0_w"].addressable_shards[0].data.shape == (2, 4, 4)
    assert sorted(window[0].start for tensor, window in windows if tensor.name == "embed") == [0, 6, 12, 18]


def test_load_restores_an_nnx_state_with_its_keys(mesh, tmp_path):
    rngs = nnx.Rngs(0)
    state = nnx.state(nnx.Sequential(nnx.Linear(8, 16, rngs=rngs), nnx.Dropout(0.1, rngs=rngs)))
    loaded = swj.load(checkpoints.orbax(tmp_path, state), swj.shardings(state, RULES, mesh))
    assert jax.tree.all(jax.tree.map(lambda a, b: a.dtype == b.dtype and bool(jnp.all(a == b)), loaded, state))


def test_load_restores_a_train_state_whose_step_is_a_plain_number(mesh, tmp_path):
    state = TrainState.create(apply_fn=None, params=dense(), tx=optax.adam(1e-3)).replace(step=300)
    (tmp_path / "state").write_bytes(flax.serialization.to_bytes(state))
    loaded = swj.load(tmp_path / "state", swj.shardings(state, RULES, mesh))
    assert jax.tree.all(jax.tree.map(np.array_equal, loaded, state))
    assert specs_of(swj.load(tmp_path / "state", RULES, mesh, prefix="params")) == [P(None), P("data", "model")]


def test_load_holds_an_abstract_array_to_its_shape_and_dtype(mesh, tmp_path):
    source = checkpoints.npz(tmp_path, {"a.w": np.arange(8, dtype="float32")})
    wanted = partial(jax.ShapeDtypeStruct, sharding=NamedSharding(mesh, P("model")))
    loaded = swj.load(source, {"a": {"w": wanted((8,), "bfloat16")}})["a"]["w"]
    assert (loaded.dtype, loaded.tolist()) == ("bfloat16", list(range(8)))
    for target, message in (
        ({"a/w": wanted((4,), "float32")}, r"shape \[8\], not \[4\]"),
        ({"a/w": wanted((8,), "int32")}, "cannot stand for int32"),
        ({"a/v": wanted((8,), "float32")}, "no single tensor for a/v"),
        ({"a/w": NamedSharding(mesh, P(None, "model"))}, "does not fit its sharding"),
        (RULES, "rules and a mesh"),
    ):
        with pytest.raises(InputError, match=message):
            swj.load(source, target)


def test_load_warns_of_what_it_leaves_or_narrows(mesh, tmp_path):
    source = checkpoints.npz(tmp_path, {"wide": np.ones(2), "spare": np.ones(2)})
    with pytest.warns(UserWarning, match="not loaded: spare"), pytest.warns(UserWarning, match="narrowed.*wide"):
        swj.load(source, {"wide": NamedSharding(mesh, P())})


def test_load_refuses_a_tensorflow_index_alone(mesh, tmp_path):
    Path(f"{checkpoints.tensorflow(tmp_path, ARRAYS)}.data-00000-of-00001").unlink()
    with pytest.raises(InputError, match="only an index"):
        swj.load(tmp_path, RULES, mesh)


@pytest.mark.wide
def test_the_t5_example_trains_with_the_loss_of_one_device():
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "flax_t5.py"))
    network = example["T5"](layers=1)
    params = example["initialize"](network)
    runs = {name: example["train"](network, params, layout, steps=4) for name, layout in example["LAYOUTS"].items()}
    losses, whole_bytes = runs.pop("one device")
    assert losses[-1] < 0.9 * losses[0]
    for split_losses, held_bytes in runs.values():
        np.testing.assert_allclose(split_losses, losses, rtol=1e-5)
        assert held_bytes < whole_bytes / 3
    assert list(runs) == ["tensor parallel", "FSDP"]


def test_a_flattened_dict_gets_the_specs_of_the_nested_one(mesh):
    specs = swj.partition_specs(flax.traverse_util.flatten_dict(dense()), RULES, mesh)
    assert specs == {("dense", "bias"): P(None), ("dense", "kernel"): P("data", "model")}


def test_rules_that_split_nothing_are_warned_about(mesh):
    with pytest.warns(UserWarning, match="dead-rule"):
        swj.shardings({"params": dense()}, shardwright.Rules.from_fullmatch([("dense/kernel", P("data"))]), mesh)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda w, b: [(w, b), (), (w, b)],
        lambda w, b: {"layers": [(w, b), (w, b)]},
        lambda w, b: {"adam": optax.ScaleByAdamState(b, w, w)},
        lambda w, b: TrainState(b, None, {"kernel": w}, None, ()),
    ],
)
def test_any_tree_of_specs_serves_as_rules(mesh, wrap):
    specs = wrap(P("data", "model"), P(None))
    assert swj.partition_specs(wrap(np.ones((8, 16)), np.ones(16)), specs, mesh) == specs


def test_load_refuses_integers_that_the_wanted_dtype_cannot_hold(mesh, tmp_path):
    np.savez(tmp_path / "counts.npz", **{"small/n": np.array([7]), "large/n": np.array([2**40])})
    wanted = {"n": jax.ShapeDtypeStruct((1,), "int32", sharding=NamedSharding(mesh, P()))}
    assert swj.load(tmp_path / "counts.npz", wanted, prefix="small")["n"] == 7
    with pytest.raises(InputError, match="int32 cannot hold"):
        swj.load(tmp_path / "counts.npz", wanted, prefix="large")
