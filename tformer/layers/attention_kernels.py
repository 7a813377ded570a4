"""The attention slot: gives the heads to `attention`, to a faster kernel or to a user's layer."""

import dataclasses
from collections.abc import Callable

import jax.numpy as jnp
from jaxtyping import Array, Float

from tformer.config.model import Layer, ModelConfig
from tformer.errors import InputError
from tformer.kernels.blockwise import BLOCK, gains_by_halves, in_blocks, in_halves
from tformer.kernels.dropout import dropout, fold_into_dropout_key
from tformer.kernels.fused_attention import fused_attention
from tformer.layers.attention import attention
from tformer.layers.call import Call
from tformer.layers.linear import Params
from tformer.layers.masks import MaskRule
from tformer.layers.slots import Cost, Workload, by_name, choose_layer, no_parameters
from tformer.layers.taps import no_tap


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
    if kernel in ("cudnn", "splash"):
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
    causal_at_most = all(each is None for each in (rule.query_ids, rule.key_ids, rule.window))
    key, value = (_for_every_head(x, query, call) for x in (key, value))
    mask = rule.dense(), rule.segment_ids(), rule.causal, rule.window, causal_at_most
    return fused_attention(kernel, query, key, value, config.score_scale, *mask)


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
        "cudnn": workload.length * workload.itemsize,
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
