"""The accelerators' own FlashAttention kernels: cuDNN on a GPU, and Splash on a TPU."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Bool, Float, Int

from tformer.kernels.mesh import ROWS, on_each_device, padded, shards

SPLASH_TILE = 128
TRIALS = "trials"  # The `axis_name` of a `vmap` under which cuDNN can take a mask or lengths.


def fused_attention(
    kernel: str,
    query: Float[Array, "... heads q d_k"],
    key: Float[Array, "... kv_heads k d_k"],
    value: Float[Array, "... kv_heads k d_v"],
    scale: float,
    mask: Bool[Array, "... q k"] | None,
    segment_ids: tuple[Array, ...],
    causal: bool,
    window: int | None,
) -> Float[Array, "... heads q d_v"]:
    """Gives "cudnn" or "splash" its one axis of rows, and zeros to the queries that have no key.

    The arguments after `mask` describe it, as each kernel is faster with a description. It is None
    if `causal` and a causal `window` say it all.
    """
    of_mask = () if mask is None else mask.shape[:-2]
    batch = jnp.broadcast_shapes(query.shape[:-3], key.shape[:-3], of_mask)

    def rows(x: Array, axes: int) -> Array:
        return jnp.broadcast_to(x, batch + x.shape[-axes:]).reshape(-1, *x.shape[-axes:])

    query, key, value = (rows(each, 3) for each in (query, key, value))
    attends = True if mask is None else rows(mask, 2).any(-1, keepdims=True)
    if kernel == "splash":
        ids = rows(segment_ids[0], 1), rows(segment_ids[1], 1)
        context = splash_attention(query * scale, key, value, ids, causal, window)
    elif mask is None:
        context = cudnn_attention(query, key, value, None, causal, scale, window)
    else:  # cuDNN takes no window beside a mask.
        context = cudnn_attention(query, key, value, rows(mask, 2) | ~attends, causal, scale)
    context = context if mask is None else jnp.where(jnp.expand_dims(attends, 1), context, 0)
    return context.reshape(batch + context.shape[1:])


def cudnn_attention(
    query: Float[Array, "rows heads q d_k"],
    key: Float[Array, "rows kv_heads k d_k"],
    value: Float[Array, "rows kv_heads k d_v"],
    mask: Bool[Array, "rows q k"] | None,
    causal: bool,
    scale: float | None = None,
    window: int | None = None,
) -> Float[Array, "rows heads q d_v"]:
    """cuDNN's attention, in bfloat16 or float16. Each query must have a key to attend to.

    Packed rows need the mask: cuDNN's sequence lengths describe one sequence in a row, and its
    offsets, which describe several, are not in JAX's public API and need a Hopper GPU.
    """
    queries, keys = query.shape[2], key.shape[2]
    # The backward pass takes only even lengths. A mask, causality or lengths hide an added key.
    query, key, value = (padded(each, 2, 2) for each in (query, key, value))
    mask = None if mask is None else ~padded(~padded(mask, 2, 2), 2, 1)

    def kernel(query: Array, key: Array, value: Array, mask: Array | None) -> Array:
        rows, heads, even_queries, _ = query.shape
        masking = {}
        if mask is not None:
            masking["mask"] = mask[:, None]
        elif keys % 2 and not causal:
            masking["query_seq_lengths"] = jnp.full(rows, even_queries, jnp.int32)
            masking["key_value_seq_lengths"] = jnp.full(rows, keys, jnp.int32)
        query, key, value = (each.swapaxes(1, 2) for each in (query, key, value))
        how: dict[str, Any] = {"scale": scale, "is_causal": causal} | _for_trials(masking, heads)
        how |= {"local_window_size": (window - 1, 0)} if window and window < keys else {}
        context = jax.nn.dot_product_attention(query, key, value, implementation="cudnn", **how)
        return context.swapaxes(1, 2)

    return _over_rows_and_heads(kernel, query, key, value, mask)[:, :, :queries]


def _for_trials(masking: dict[str, Array], heads: int) -> dict[str, Any]:
    """JAX's batching rule needs a mask for each head, and a mask or lengths for each trial.

    Those copies multiply the memory of cuDNN's bias, so only the `vmap` of `TRIALS` gets them.
    """
    try:
        trial = jax.lax.axis_index(TRIALS)
    except NameError:
        return masking
    if "mask" in masking:
        masking = {"mask": masking["mask"].repeat(heads, 1)}
    # This changes no value, but an array that the trials share gets their axis.
    return {name: jnp.where(trial >= 0, each, each) for name, each in masking.items()}


def splash_attention(
    query: Float[Array, "rows heads q d_k"],
    key: Float[Array, "rows kv_heads k d_k"],
    value: Float[Array, "rows kv_heads k d_v"],
    segment_ids: tuple[Int[Array, "rows q"], Int[Array, "rows k"]],
    causal: bool,
    window: int | None,
) -> Float[Array, "rows heads q d_v"]:
    """Splash attention, on queries that are scaled already. Off a TPU it is interpreted.

    A query with no key to attend to gets finite nonsense.
    """
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    queries = query.shape[2]
    query, key, value = (padded(each, SPLASH_TILE, 2) for each in (query, key, value))
    segment_ids = jax.tree.map(lambda ids: padded(ids, SPLASH_TILE, 1), segment_ids)
    shape, reach = (query.shape[2], key.shape[2]), None if window is None else window - 1
    mask: splash.Mask = splash.CausalMask(shape) if causal else splash.FullMask(shape)
    if reach is not None:
        mask = splash.LocalMask(shape, (reach, 0 if causal else reach), offset=0)
    q, k = (math.gcd(length, 4 * SPLASH_TILE) for length in shape)

    def kernel(query: Array, key: Array, value: Array, ids: tuple, interpret: bool) -> Array:
        of_row = splash.make_splash_mha_single_device(
            splash.MultiHeadMask([mask] * query.shape[1]),
            block_sizes=splash.BlockSizes(q, k, k, q, k, k, q, k),
            interpret=interpret,
        )
        return jax.vmap(of_row)(query, key, value, splash.SegmentIds(*ids))

    def on_any_platform(*arrays: Array) -> Array:
        real, interpreted = (functools.partial(kernel, interpret=each) for each in (False, True))
        return jax.lax.platform_dependent(*arrays, tpu=real, default=interpreted)

    return _over_rows_and_heads(on_any_platform, query, key, value, segment_ids)[:, :, :queries]


def _over_rows_and_heads(
    kernel: Callable, query: Array, key: Array, value: Array, by_row: object
) -> Array:
    heads = P(ROWS, None if key.shape[1] % shards("tensor") else "tensor")
    arrays = jax.tree.map(lambda each: padded(each, shards(*ROWS)), (query, key, value, by_row))
    return on_each_device(kernel, (heads, heads, heads, P(ROWS)), heads)(*arrays)[: len(query)]
