"""Position encodings: the paper's sinusoids (section 3.5), tables, RoPE, T5's bias and ALiBi."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Real

from tformer.config.model import Layer, ModelConfig
from tformer.kernels.implementation import unfused
from tformer.layers.call import Call
from tformer.layers.embedding import init_table, look_up
from tformer.layers.linear import Params
from tformer.layers.norm import widened
from tformer.layers.slots import Positions, by_name, choose_layer, no_cost, no_parameters


def sinusoidal_positions(
    positions: Real[Array, "..."], d_model: int
) -> Float[Array, "... d_model"]:
    """The paper's position vectors, for any positions, whole or not.

    PE(pos, 2i) = sin(pos / 10000^(2i / d_model)), and PE(pos, 2i + 1) is the cosine of that angle.

    >>> with jnp.printoptions(precision=2):
    ...     print(tformer.sinusoidal_positions(jnp.arange(2), d_model=2))
    [[0.   1.  ]
     [0.84 0.54]]
    """
    angles = _angles(positions, _frequencies(d_model, 10000.0))
    pairs = jnp.stack([jnp.sin(angles), jnp.cos(angles)], axis=-1)
    return jax.lax.collapse(pairs, pairs.ndim - 2)[..., :d_model]


def sinusoidal(
    params: Params, config: ModelConfig, positions: Array, key_positions: Array, call: Call
) -> Positions:
    """The paper's fixed position vectors, which are added to the embeddings."""
    return Positions(vectors=sinusoidal_positions(positions, config.d_model))


def init_learned(key: Array, config: ModelConfig) -> Params:
    """A table with a learned vector for each position."""
    return {"table": init_table(key, config.max_positions, config)}


def learned(
    params: Params, config: ModelConfig, positions: Array, key_positions: Array, call: Call
) -> Positions:
    """Learned position vectors: rows of a table, scaled as the token embeddings are."""
    return Positions(vectors=look_up(params["table"], positions) * config.input_scale)


def rotary(
    params: Params, config: ModelConfig, positions: Array, key_positions: Array, call: Call
) -> Positions:
    """RoPE turns queries and keys, so their product depends on the distance (Su et al., 2021)."""
    frequencies, kept = _frequencies(config.rotary_width, config.rotary_base), np.zeros(())
    if config.rotary_ramp:
        kept = np.interp(frequencies, 2 * np.pi / np.flip(config.rotary_ramp), [0, 1])
    frequencies *= kept + (1 - kept) / config.rotary_stretch
    return Positions(angles=_angles(positions, frequencies))


def init_relative(key: Array, config: ModelConfig) -> Params:
    """A table with a learned score for each bucket of distances and each head."""
    return {"table": jax.random.normal(key, (config.relative_buckets, config.num_heads), "float32")}


def relative(
    params: Params, config: ModelConfig, positions: Array, key_positions: Array, call: Call
) -> Positions:
    """T5's bias: near distances have a bucket each, and far ones share buckets that widen."""
    behind = jnp.subtract(*jnp.broadcast_arrays(positions[..., None], key_positions[..., None, :]))
    count = config.relative_buckets if call.causal else config.relative_buckets // 2
    exact, farthest = count // 2, config.relative_distance
    far = np.log(np.arange(exact, farthest + 1) / exact) / math.log(farthest / exact)
    buckets = np.append(np.arange(exact), exact + (far * (count - exact) + 1e-6).astype(int))
    bucket = jnp.asarray(np.minimum(buckets, count - 1))[jnp.minimum(jnp.abs(behind), farthest)]
    bucket = jnp.where(behind >= 0, bucket, 0 if call.causal else bucket + count)
    return Positions(bias=jnp.moveaxis(look_up(params["table"], bucket), -1, -3))


def alibi(
    params: Params, config: ModelConfig, positions: Array, key_positions: Array, call: Call
) -> Positions:
    """ALiBi lowers each score by the distance times the head's slope (Press et al., 2022).

    n heads have the slopes 2^(-8/n), 2^(-16/n)… Those past a power of two lie halfway between.
    """
    n = 2 ** int(math.log2(config.num_heads))
    steps = np.append(np.arange(n) + 1, np.arange(config.num_heads - n) + 0.5)
    behind = jnp.subtract(*jnp.broadcast_arrays(positions[..., None], key_positions[..., None, :]))
    bias = jnp.stack([-(2 ** (-8 * step / n)) * jnp.abs(behind) for step in steps.tolist()], -3)
    return Positions(bias=bias)


POSITIONS = by_name(
    Layer("sinusoidal", no_parameters, sinusoidal, no_cost),
    Layer("learned", init_learned, learned, no_cost),
    Layer("rotary", no_parameters, rotary, no_cost),
    Layer("relative", init_relative, relative, no_cost),
    Layer("alibi", no_parameters, alibi, no_cost),
    Layer("none", no_parameters, lambda *_: Positions(), no_cost),
)


def init_positions(key: Array, config: ModelConfig) -> Params:
    """The parameters of the layer that `config.positions` names."""
    return choose_layer(config, "positions", POSITIONS).init(key, config)


def rotate(
    x: Float[Array, "... heads n d"], angles: Float[Array, "... n pairs"] | None
) -> Float[Array, "... heads n d"]:
    """Applies RoPE: turns features i and i + pairs by angle i, and leaves any other features.

    In a layer of your own, pass `call.angles`. If that is None, `x` is returned as it is.

    >>> with jnp.printoptions(precision=2):
    ...     print(tformer.rotate(jnp.array([[[1.0, 0.0]]]), jnp.array([[jnp.pi / 3]])))
    [[[0.5  0.87]]]
    """
    if angles is None:
        return x
    pairs, angles = angles.shape[-1], angles[..., None, :, :]
    first, second, rest = jnp.split(widened(x), [pairs, 2 * pairs], axis=-1)
    cos, sin = (jnp.broadcast_to(unfused(f, angles), first.shape) for f in (jnp.cos, jnp.sin))
    turned = [first * cos - second * sin, second * cos + first * sin]
    return jnp.concatenate([*turned, rest], axis=-1).astype(x.dtype)


def _frequencies(width: int, base: float) -> np.ndarray:
    return base ** (-np.arange(0, width, 2) / width)


def _angles(positions: Real[Array, "..."], frequencies: np.ndarray) -> Float[Array, "... pairs"]:
    """Each position times each frequency, in at least float32: bfloat16 cannot count past 256."""
    return jnp.tensordot(jnp.asarray(positions, float), frequencies, axes=0, precision="highest")
