"""Small JAX models. Each function gives a loss function, abstract parameters and a batch."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen, nnx

WIDTH, HIDDEN, HEADS, LENGTH, ROWS = 64, 256, 8, 16, 4
_WORDS = 128


def cross_entropy(logits, labels):
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def tokens(vocabulary):
    return dict(
        zip(
            ("ids", "labels"), np.random.default_rng(0).integers(0, vocabulary, (2, ROWS, LENGTH), "int32"), strict=True
        )
    )


def filled(params):
    """Random values everywhere, so that no bias is zero."""
    generator = np.random.default_rng(0)
    return jax.tree.map(lambda leaf: generator.normal(0, 0.1, leaf.shape).astype(leaf.dtype), params)


class Block(linen.Module):
    heads: int = HEADS
    key_heads: int = HEADS
    fused: bool = False

    @linen.compact
    def __call__(self, x, _=None):
        normed, size = linen.LayerNorm(name="before")(x), WIDTH // self.heads
        if self.fused:
            parts = jnp.split(linen.Dense(3 * WIDTH, name="qkv")(normed), 3, axis=-1)
        else:
            counts = {"q": self.heads, "k": self.key_heads, "v": self.key_heads}
            parts = [linen.Dense(count * size, name=name)(normed) for name, count in counts.items()]
        q, k, v = (part.reshape(*x.shape[:2], -1, size) for part in parts)
        k, v = (jnp.repeat(part, self.heads // self.key_heads, axis=2) for part in (k, v))
        x += linen.Dense(WIDTH, name="o")(linen.dot_product_attention(q, k, v).reshape(x.shape))
        normed = linen.RMSNorm(name="between")(x)
        hidden = linen.silu(linen.Dense(HIDDEN, name="gate")(normed)) * linen.Dense(HIDDEN, name="up")(normed)
        return x + linen.Dense(WIDTH, name="down")(hidden), None


def decoder(vocabulary=512, scan=False, remat=False, layers=1, **options):
    class Decoder(linen.Module):
        @linen.compact
        def __call__(self, ids):
            table, block = linen.Embed(vocabulary, WIDTH, name="table"), linen.remat(Block) if remat else Block
            x = table(ids)
            if scan:
                stack = linen.scan(block, variable_axes={"params": 0}, split_rngs={"params": True}, length=4)
                x, _ = stack(name="blocks", **options)(x, None)
            for layer in range(0 if scan else layers):
                x, _ = block(name=f"block_{layer}", **options)(x)
            return table.attend(x)

    model, batch = Decoder(), tokens(vocabulary)
    params = jax.eval_shape(model.init, jax.random.key(0), batch["ids"])
    return lambda params, batch: cross_entropy(model.apply(params, batch["ids"]), batch["labels"]), params, batch


class Encoder(nnx.Module):
    def __init__(self, rngs, dropout=0.0):
        self.table = nnx.Embed(512, WIDTH, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(HEADS, WIDTH, decode=False, rngs=rngs)
        self.norm = nnx.LayerNorm(WIDTH, rngs=rngs)
        self.up, self.down = nnx.Linear(WIDTH, HIDDEN, rngs=rngs), nnx.Linear(HIDDEN, WIDTH, rngs=rngs)
        self.dropout = nnx.Dropout(dropout, rngs=rngs if dropout else None)
        self.head = nnx.Linear(WIDTH, 512, rngs=rngs)

    def __call__(self, ids):
        x = self.table(ids)
        x += self.attention(x)
        return self.head(x + self.down(self.dropout(nnx.gelu(self.up(self.norm(x))))))


def encoder(dropout=0.0):
    graph, state = nnx.split(nnx.eval_shape(lambda: Encoder(nnx.Rngs(0), dropout)))

    def loss(state, batch):
        return cross_entropy(nnx.merge(graph, state, copy=True)(batch["ids"]), batch["labels"])

    return loss, state, tokens(512)


class ConvNet(linen.Module):
    @linen.compact
    def __call__(self, images):
        x = linen.max_pool(linen.Conv(32, (1, 1), name="stem")(images), (2, 2), (2, 2))
        hidden = linen.relu(linen.GroupNorm(8, name="norm")(linen.Conv(128, (3, 3), name="widen")(x)))
        hidden = linen.Conv(128, (3, 3), feature_group_count=128, name="depthwise")(hidden)
        x += linen.Conv(32, (3, 3), name="narrow")(hidden)
        return linen.Dense(10, name="head")(x.mean((1, 2)))


def convnet():
    model, images = ConvNet(), np.random.default_rng(0).normal(size=(ROWS, 8, 8, 3)).astype("float32")
    params = jax.eval_shape(model.init, jax.random.key(0), images)
    return (
        lambda params, batch: cross_entropy(model.apply(params, batch[0]), batch[1]),
        params,
        (images, np.arange(ROWS)),
    )


def experts(ragged=False, count=4):
    def loss(params, x):
        weights, picked = jax.lax.top_k(jax.nn.softmax(x @ params["router"]), 2)
        if ragged:
            order, sizes = jnp.argsort(picked.ravel()), jnp.bincount(picked.ravel(), length=count)
            hidden = jax.nn.relu(jax.lax.ragged_dot(x[order // 2], params["up"], sizes))
            each = jax.lax.ragged_dot(hidden, params["down"], sizes)[jnp.argsort(order)]
            mixed = jnp.einsum("tkd,tk->td", each.reshape(-1, 2, WIDTH), weights)
        else:
            gates = jnp.einsum("tke,tk->te", jax.nn.one_hot(picked, count), weights)
            hidden = jax.nn.relu(jnp.einsum("td,edh->teh", x, params["up"]))
            mixed = jnp.einsum("teh,ehd->td", hidden * gates[..., None], params["down"])
        return jnp.mean((x + mixed) ** 2)

    shapes = {"router": (WIDTH, count), "up": (count, WIDTH, HIDDEN), "down": (count, HIDDEN, WIDTH)}
    params = {name: jax.ShapeDtypeStruct(shape, "float32") for name, shape in shapes.items()}
    return loss, params, np.random.default_rng(0).normal(size=(ROWS * LENGTH, WIDTH)).astype("float32")


class _Expert(linen.Module):
    @linen.compact
    def __call__(self, x):
        return linen.Dense(WIDTH, name="down")(linen.gelu(linen.Dense(HIDDEN, name="up")(x)))


class _SparseBlock(linen.Module):
    """GShard's: each expert takes up to a number of each row's tokens. It has as many heads as experts."""

    count: int

    @linen.compact
    def __call__(self, x, _=None):
        x = x + linen.MultiHeadDotProductAttention(self.count, name="attention")(x)
        weights, picked = jax.lax.top_k(linen.softmax(linen.Dense(self.count, name="router")(x)), 2)
        chosen = jax.nn.one_hot(picked, self.count)
        places = jax.nn.one_hot((chosen.sum(2).cumsum(1) - 1).astype(int), LENGTH // 2)
        dispatch = chosen.sum(2)[..., None] * places
        stacked = linen.vmap(_Expert, variable_axes={"params": 0}, split_rngs={"params": True})
        results = stacked(name="experts")(jnp.einsum("btec,btd->ebcd", dispatch, x))
        combine = jnp.einsum("btk,btke->bte", weights, chosen)[..., None] * places
        return x + jnp.einsum("btec,ebcd->btd", combine, results), None


class _SparseDecoder(linen.Module):
    count: int
    scan: bool

    @linen.compact
    def __call__(self, tokens):
        x = linen.Embed(_WORDS, WIDTH, name="table")(tokens)
        if self.scan:
            layers = linen.scan(
                _SparseBlock, variable_axes={"params": 0}, split_rngs={"params": True}, length=self.count
            )
            x, _ = layers(self.count, name="layers")(x, None)
        for _ in range(0 if self.scan else 2):
            x, _ = _SparseBlock(self.count)(x)
        return linen.Dense(_WORDS, name="head")(x)


def sparse_decoder(count=4, scan=False):
    model, batch = _SparseDecoder(count, scan), np.random.default_rng(0).integers(_WORDS, size=(ROWS, LENGTH))

    def loss(params, batch):
        return cross_entropy(model.apply(params, batch), batch)

    return loss, jax.eval_shape(model.init, jax.random.key(0), batch), batch
