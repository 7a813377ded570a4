"""The attention slot: gives the heads to `attention`, to a faster kernel or to a user's layer."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from tformer.config.model import Layer, ModelConfig
from tformer.errors import InputError
from tformer.kernels.blockwise import BLOCK, gains_by_halves, in_blocks, in_halves
from tformer.kernels.dropout import dropout, fold_into_dropout_key
from tformer.kernels.fused_attention import fused_attention
from tformer.kernels.implementation import on_its_own
from tformer.layers.attention import attention
from tformer.layers.call import Call
from tformer.layers.linear import Params
from tformer.layers.masks import MaskRule
from tformer.layers.slots import Cost, Workload, by_name, choose_layer, no_parameters
from tformer.layers.taps import no_tap

EDITED = "tformer/layers/attention.py has been edited to compute something else"


def softmax_attention(
    params: Params,
    config: ModelConfig,
    query: Float[Array, "... heads q d_k"],
    key: Float[Array, "... kv_heads k d_k"],
    value: Float[Array, "... kv_heads k d_v"],
    call: Call,
) -> Float[Array, "... heads q d_v"]:
    """`attention` in every head, with dropout on the weights. No key or value is copied."""
    kernel = call.implementation if call.tap is no_tap else "plain"  # A tap needs all the weights.
    if kernel in ("cudnn", "splash") and (call.cache is None or len(query) == len(key)):
        return _fused(config, query, key, value, call)
    if kernel == "blockwise" and query.shape[-2] > BLOCK:
        attend = _of_part(config, query, key, value, call)
        return in_blocks(attend, query.shape[-2], call.mask_rule.reach)
    if kernel == "tuned" and call.causal and call.cache is None and gains_by_halves(query):
        return in_halves(_of_part(config, query, key, value, call), query.shape[-2])
    groups = _Groups(query, key, call)
    mask, bias = _mask_and_bias(call, groups.beams)
    context = attention(
        groups.fold(query),
        key,
        value,
        None if mask is None else groups.fold(mask),
        config.score_scale,
        None if bias is None else groups.fold(bias),
        tap=groups.tap,
        dropout=lambda x: dropout(
            x, config.attention_dropout, call.dropout_key, call.implementation
        ),
    )
    return groups.unfold(context)


class _Groups:
    """Lays the queries that share keys end to end, so that one matmul serves them all.

    Heads share keys in grouped-query attention (GQA), and beams do while decoding.
    """

    def __init__(self, query: Array, key: Array, call: Call) -> None:
        self.kv_heads, self.heads = key.shape[-3], query.shape[-3] // key.shape[-3]
        self.beams = 1 if call.cache is None else len(query) // len(key)
        self.query_shape, self.call = query.shape, call

    def fold(self, x: Array) -> Array:
        """Reshapes [rows, heads or 1, q, n] to [batch, kv_heads or 1, beams × group × q, n]."""
        if self.heads == self.beams == 1:
            return x
        kv_heads, q, n = 1 if x.shape[-3] == 1 else self.kv_heads, self.query_shape[-2], x.shape[-1]
        rows = x.shape[:-3] if self.beams == 1 else self.query_shape[:1]
        x = jnp.broadcast_to(x, (*rows, kv_heads * self.heads, q, n))
        if self.beams == 1:
            return x.reshape(*rows, kv_heads, self.heads * q, n)
        x = x.reshape(-1, self.beams, kv_heads, self.heads * q, n).swapaxes(1, 2)
        return x.reshape(len(x), kv_heads, -1, n)

    def unfold(self, x: Array) -> Array:
        """Undoes `fold`."""
        if self.beams > 1:
            x = x.reshape(len(x), self.kv_heads, self.beams, -1).swapaxes(1, 2)
            return x.reshape(*self.query_shape[:-1], -1)
        return x.reshape(*x.shape[:-3], *self.query_shape[-3:-1], x.shape[-1])

    def tap(self, name: str, x: Array) -> Array:
        """Applies the call's tap, to which `x` is shown with its rows and heads unfolded."""
        return x if self.call.tap is no_tap else self.fold(self.call.tap(name, self.unfold(x)))


def _mask_and_bias(call: Call, beams: int) -> tuple[Array | None, Array | None]:
    """The call's mask and bias, widened where beams share a KV cache.

    Each position then has a key from every beam, and the mask leaves a beam only its ancestor's.
    """
    cache, mask, bias = call.cache, call.mask, call.bias
    if beams == 1 or call.cross:
        return mask, bias
    assert cache is not None and cache.ancestors is not None and mask is not None
    mask = mask.repeat(beams, -1) & cache.ancestors[:, None, None]
    return mask, None if bias is None else bias.repeat(beams, -1)


def _of_part(config: ModelConfig, query: Array, key: Array, value: Array, call: Call) -> Callable:
    """A function that gives the context vectors of some queries, from a slice of the keys."""

    def attend(queries: Array | slice, keys: slice) -> Array:
        some_keys, some_values = key[..., keys, :], value[..., keys, :]
        mask, indices = call.mask_rule.dense(queries, keys), jnp.arange(query.shape[-2])[queries]
        part = dataclasses.replace(
            call,
            mask_rule=MaskRule(queries=len(indices), keys=some_keys.shape[-2], allowed=mask),
            bias=None if call.bias is None else call.bias[..., queries, keys],
            dropout_key=fold_into_dropout_key(call.dropout_key, indices[0]),
        )
        return softmax_attention({}, config, query[..., queries, :], some_keys, some_values, part)

    return attend


def _fused(config: ModelConfig, query: Array, key: Array, value: Array, call: Call) -> Array:
    rule, kernel = call.mask_rule, call.implementation
    drops = config.attention_dropout and call.dropout_key is not None
    if drops or call.bias is not None or rule.allowed is not None:
        raise InputError(
            f"implementation={kernel!r} takes no mask=, bias or attention dropout: use 'blockwise'"
        )
    if not is_the_papers_attention():
        raise InputError(f"implementation={kernel!r} cannot be used, because {EDITED}")
    # In a KV cache a query's place is not that of its key, so only the mask can describe it.
    is_aligned = rule.query_indices is None
    is_described = is_aligned and rule.query_ids is None and rule.key_ids is None
    is_described &= rule.causal or not rule.window
    mask = None if is_described else rule.dense()
    how = rule.segment_ids(), rule.causal and is_aligned, rule.window
    return fused_attention(kernel, query, key, value, config.score_scale, mask, *how)


def is_the_papers_attention() -> bool:
    """Whether `attention`, which anyone may edit, still computes what the fused kernels do."""
    return _agrees_with_kernels(attention)


@functools.cache
def _agrees_with_kernels(function: Callable) -> bool:
    """Compares values and gradients, for many keys, and for scores from near 0 to over 100."""
    query, key, value = np.random.RandomState(0).standard_normal((3, 2, 512, 16)).astype("float32")
    query *= np.geomspace(0.01, 40, 512, dtype="float32")[:, None]
    mask = np.stack([np.tri(512, dtype=bool)] * 2)

    def by_jax(*heads: Array) -> Array:
        by_token = (x.swapaxes(0, 1) for x in heads)
        return jax.nn.dot_product_attention(*by_token, is_causal=True).swapaxes(0, 1)

    def errors(*heads: Array) -> list[Array]:
        functions = lambda *x: function(*x, mask, 0.25), by_jax
        found, wanted = ((y, *back(value)) for y, back in (jax.vjp(f, *heads) for f in functions))
        return [abs(x - y).max() / abs(y).max() for x, y in zip(found, wanted, strict=True)]

    def largest_error() -> float:
        with jax.numpy_rank_promotion("allow"), jax.default_matmul_precision("highest"):
            return np.max(jax.jit(errors)(query, key, value))

    return bool(on_its_own(largest_error) < 1e-3)


def _for_every_head(x: Array, query: Array, call: Call) -> Array:
    """Copies keys or values for each head (under GQA) and each beam that shares them."""
    groups = _Groups(query, x, call)
    return x.repeat(groups.heads, -3).repeat(groups.beams, 0)


def _softmax_cost(config: ModelConfig, workload: Workload) -> Cost:
    """Counts the keys that causality masks too (Chowdhery et al., 2022), but none past a window.

    The softmax is kept in float32 for every key. Blockwise attention copies keys and values.
    """
    width, heads = config.key_width + config.value_width, workload.heads(config)
    kept = {
        "blockwise": 3 * heads * width * workload.itemsize,
        "cudnn": 0,
        "splash": 0,
    }
    all_weights = heads * workload.length * (8 + workload.itemsize)
    flops = 2 * config.num_heads * workload.keys * width
    return flops, kept.get(workload.implementation, all_weights)


ATTENTIONS = by_name(Layer("softmax", no_parameters, softmax_attention, _softmax_cost))


def attention_layer(config: ModelConfig) -> Layer:
    """The layer that `config.attention` names.

    One of the user's own gets keys and values for every head and beam. Its queries carry whatever
    the model's scale has beside 1/√d_k, so that `tformer.attention` is right for it as it is.
    """
    layer = choose_layer(config, "attention", ATTENTIONS)
    if not config.own_layer("attention"):
        return layer

    def apply(
        params: Params, config: ModelConfig, query: Array, key: Array, value: Array, call: Call
    ) -> Array:
        key, value = (_for_every_head(x, query, call) for x in (key, value))
        query *= config.score_scale / config.key_width**-0.5
        return layer.apply(params, config, query, key, value, call)

    return dataclasses.replace(layer, apply=apply)
