"""Attention, the block and the stack with keywords. Each checks them, and calls its namesake."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from tformer.api import checks
from tformer.api.taps import checks_its_tap
from tformer.config.model import ModelConfig
from tformer.errors import InputError
from tformer.kernels.implementation import Implementation
from tformer.layers import attention as paper_attention
from tformer.layers import block as paper_block
from tformer.layers import multi_head as paper_multi_head
from tformer.layers.call import Call
from tformer.layers.linear import Params
from tformer.layers.masks import MASK_SHAPES
from tformer.layers.positions import init_positions
from tformer.layers.sequence import encode_positions, for_sequence, position_parts
from tformer.layers.taps import Tap, no_tap
from tformer.models import stack as paper_stack


@checks_its_tap
def attention(
    query: Float[Array, "... q d_k"],
    key: Float[Array, "... k d_k"],
    value: Float[Array, "... k d_v"],
    mask: Bool[Array, "... q k"] | None = None,
    *,
    scale: float | Array | None = None,
    bias: Float[Array, "... q k"] | None = None,
    tap: Tap = no_tap,
) -> Float[Array, "... q d_v"]:
    """Scaled dot-product attention, softmax(Q Kᵀ / √d_k) V: equation 1 of the paper.

    Each query's context vector is a weighted mean of the values. `mask` is True where a query may
    attend to a key, `scale` replaces 1/√d_k, and `bias` is added to the scores.

    >>> words = jnp.array([[1.0, 0.0], [0.0, 1.0]])
    >>> context = tformer.attention(words, words, words, mask=tformer.causal_mask(2))
    >>> with jnp.printoptions(precision=2):
    ...     print(context)
    [[1.   0.  ]
     [0.33 0.67]]
    """
    query, key, mask, scale, bias = _checked_scores(query, key, mask, scale, bias)
    if (value := jnp.asarray(value)).shape[-2:-1] != key.shape[-2:-1]:
        raise InputError(f"{key.shape[-2]} keys need as many values, not shape {value.shape}")
    return paper_attention.attention(query, key, value, mask, scale, bias, tap)


@checks_its_tap
def attention_weights(
    query: Float[Array, "... q d_k"],
    key: Float[Array, "... k d_k"],
    mask: Bool[Array, "... q k"] | None = None,
    *,
    scale: float | Array | None = None,
    bias: Float[Array, "... q k"] | None = None,
    tap: Tap = no_tap,
) -> Float[Array, "... q k"]:
    """The attention weights softmax(Q Kᵀ · scale + bias), over the keys that `mask` allows.

    `scale` defaults to 1/√d_k. A bias of -inf masks too, and a query that may attend to nothing
    gets zeros. The softmax runs in at least float32. `tap` sees the `scores` before the mask, and
    the `weights`.

    >>> words = jnp.ones((2, 4))
    >>> print(tformer.attention_weights(words, words, mask=tformer.causal_mask(2)))
    [[1.  0. ]
     [0.5 0.5]]
    """
    query, key, mask, scale, bias = _checked_scores(query, key, mask, scale, bias)
    return paper_attention.attention_weights(query, key, mask, scale, bias, tap)


@checks_its_tap
def multi_head_attention(
    params: Params,
    config: ModelConfig,
    x: Float[Array, "... q d_model"],
    memory: Float[Array, "... k d_model"] | None = None,
    *,
    causal: bool = False,
    segment_ids: Int[Array, "... q"] | None = None,
    memory_segment_ids: Int[Array, "... k"] | None = None,
    mask: Bool[Array, "... q k"] | None = None,
    bias: Float[Array, "... heads q k"] | None = None,
    positions: Array | None = None,
    side_input: Any = None,
    dropout_key: Array | None = None,
    implementation: Implementation = "plain",
    tap: Tap = no_tap,
) -> Float[Array, "... q d_model"]:
    """Multi-head attention from `x` to itself, or with a `memory`, cross-attention to that.

    It is Concat(head_1, …, head_h) W^O, where head_i = attention(x W_i^Q, m W_i^K, m W_i^V), and m
    is `memory` or `x`. The result has the shape of `x`. A query attends where `causal`, the segment
    ids and `mask` all allow it; every head gets the same mask, and its own `bias` or a shared one.
    `config.window` and RoPE concern self-attention only.

    >>> config = tformer.ModelConfig(d_model=16, d_ff=32, num_heads=2)
    >>> params = tformer.init_multi_head_attention(jax.random.key(0), config)
    >>> x, memory = jnp.ones((3, 16)), jnp.ones((7, 16))
    >>> tformer.multi_head_attention(params, config, x, memory).shape
    (3, 16)
    """
    call = Call(
        side_input=side_input, dropout_key=dropout_key, implementation=implementation, tap=tap
    )
    given = causal, segment_ids, memory_segment_ids, mask, bias, positions
    x, call = _checked_call(config, call, x, memory, *given, cross=memory is not None)
    if memory is None:
        call = _with_positions(None, config, call, positions)
    else:
        checks.refuse_unused("cross-attention knows no positions", positions=positions)
        own, call = call.mask_rule, call.across()
        rule = dataclasses.replace(call.mask_rule, causal=causal, allowed=own.allowed)
        call = dataclasses.replace(call, mask_rule=rule, bias=call.callers_bias)
    return paper_multi_head.multi_head_attention(params, config, x, call)


@checks_its_tap
def block(
    params: Params,
    config: ModelConfig,
    x: Float[Array, "... length d_model"],
    memory: Float[Array, "... memory_length d_model"] | None = None,
    *,
    causal: bool = False,
    segment_ids: Int[Array, "... length"] | None = None,
    memory_segment_ids: Int[Array, "... memory_length"] | None = None,
    mask: Bool[Array, "... length length"] | None = None,
    bias: Float[Array, "... heads length length"] | None = None,
    positions: Array | None = None,
    side_input: Any = None,
    dropout_key: Array | None = None,
    implementation: Implementation = "plain",
    return_aux: bool = False,
    tap: Tap = no_tap,
) -> Any:
    """One Transformer layer: self-attention, any cross-attention, and the feed-forward network.

    The result has the shape of `x`. A block with cross-attention attends to `memory`. `causal`,
    `mask` and `bias` concern the self-attention; segment ids limit both attentions. `positions` are
    for what acts inside a block, such as RoPE: no vectors are added here. With `return_aux` the
    result is `(vectors, aux)`, with the `losses` and `metrics` that layers added.

    >>> config = tformer.ModelConfig(d_model=16, d_ff=32, num_heads=2)
    >>> params = tformer.init_block(jax.random.key(0), config)
    >>> tformer.block(params, config, jnp.ones((3, 16)), causal=True).shape
    (3, 16)
    """
    _check_memory(params, memory)
    checks.check_masks_are_read(config, mask=mask, bias=bias)
    call = Call(
        side_input=side_input, dropout_key=dropout_key, implementation=implementation, tap=tap
    )
    given = causal, segment_ids, memory_segment_ids, mask, bias, positions
    x, call = _checked_call(config, call, x, memory, *given)
    x = paper_block.block(params, config, x, _with_positions(None, config, call, positions))
    return (x, call.aux) if return_aux else x


@checks_its_tap
def stack(
    params: Params,
    config: ModelConfig,
    x: Float[Array, "... length d_model"],
    memory: Float[Array, "... memory_length d_model"] | None = None,
    *,
    causal: bool = False,
    segment_ids: Int[Array, "... length"] | None = None,
    memory_segment_ids: Int[Array, "... memory_length"] | None = None,
    mask: Bool[Array, "... length length"] | None = None,
    bias: Float[Array, "... heads length length"] | None = None,
    positions: Array | None = None,
    side_input: Any = None,
    dropout_key: Array | None = None,
    implementation: Implementation = "plain",
    remat: bool = False,
    return_aux: bool = False,
    tap: Tap = no_tap,
) -> Any:
    """An encoder or a decoder from vectors to vectors: each block in turn, and any final norm.

    The arguments and the result are those of `block`. With `remat` (activation checkpointing) the
    backward pass computes each block again, and only their inputs are kept. A `tap` turns that off,
    because what it reads could not leave a block.

    >>> config = tformer.ModelConfig(d_model=16, d_ff=32, num_heads=2)
    >>> params = tformer.init_stack(jax.random.key(0), config, layers=2)
    >>> is_real = jnp.array([1, 1, 0])  # The last token is padding.
    >>> tformer.stack(params, config, jnp.ones((3, 16)), segment_ids=is_real).shape
    (3, 16)
    """
    _check_memory(params["blocks"], memory)
    checks.check_blocks(params["blocks"], config)
    checks.check_masks_are_read(config, mask=mask, bias=bias)
    if ("final_norm" in params) != (config.norm_placement != "post"):
        raise InputError(
            f"these parameters were not made for norm_placement={config.norm_placement}"
        )
    call = Call(
        side_input=side_input, dropout_key=dropout_key, implementation=implementation, tap=tap
    )
    given = causal, segment_ids, memory_segment_ids, mask, bias, positions
    x, call = _checked_call(config, dataclasses.replace(call, remat=remat), x, memory, *given)
    call = _with_positions(params.get("positions", {}), config, call, positions)
    x = paper_stack.stack(params, config, x, call)
    return (x, call.aux) if return_aux else x


def _checked_scores(query: Any, key: Any, mask: Any, scale: Any, bias: Any) -> tuple[Any, ...]:
    query, key = jnp.asarray(query), jnp.asarray(key)
    if min(query.ndim, key.ndim) < 2 or query.shape[-1] != key.shape[-1]:
        raise InputError(
            f"query and key must be [..., length, d_k] with one d_k, not {query.shape}, {key.shape}"
        )
    mask = None if mask is None else checks.checked_mask(mask, query.shape[-2], key.shape[-2])
    if mask is not None:
        pairs = zip(mask.shape[-3::-1], query.shape[-3::-1], strict=False)
        if any(1 not in pair and pair[0] != pair[1] for pair in pairs):
            raise InputError(
                f"a mask of {mask.shape} fits no queries of {query.shape}. {MASK_SHAPES}"
            )
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    return query, key, mask, scale, None if bias is None else jnp.asarray(bias)


def _check_memory(params: Params, memory: Array | None) -> None:
    if (memory is None) == ("cross_attention" in params):
        raise InputError("pass a memory if, and only if, the block has cross_attention=True")


def _checked_call(
    config: ModelConfig,
    call: Call,
    x: Array,
    memory: Array | None,
    causal: bool,
    segment_ids: Array | None,
    memory_segment_ids: Array | None,
    mask: Array | None,
    bias: Array | None,
    positions: Array | None,
    cross: bool = False,
) -> tuple[Array, Call]:
    """`x` with the leading axes of all the arguments, and its call. `cross` aims mask and bias."""
    checks.check_side_input(config, call.side_input)
    x = checks.checked_vectors(config, "x", x)
    segment_ids = checks.checked_segment_ids("x", x, segment_ids)
    if memory is None:
        checks.refuse_unused("there is no memory", memory_segment_ids=memory_segment_ids)
    else:
        memory = checks.checked_vectors(config, "memory", memory, x.dtype)
        memory_segment_ids = checks.checked_segment_ids("memory", memory, memory_segment_ids)
    lengths = x.shape[-2], (memory if cross and memory is not None else x).shape[-2]
    if mask is not None and (shape := jnp.asarray(mask).shape)[: -x.ndim]:
        raise InputError(
            f"mask must be [..., queries, keys] with no axis for heads, not {shape}. {MASK_SHAPES}"
        )
    mask = None if mask is None else checks.checked_mask(mask, *lengths)
    bias = None if bias is None else checks.checked_bias(config, bias, *lengths)
    own_axes = (x, 2), (memory, 2), (segment_ids, 1), (memory_segment_ids, 1), (mask, 2), (bias, 3)
    leading = jnp.broadcast_shapes(*(each.shape[:-n] for each, n in own_axes if each is not None))
    x = jnp.broadcast_to(x, leading + x.shape[-2:])
    if positions is not None:
        positions = checks.checked_positions(config, positions, x.shape[:-1])
    return x, for_sequence(
        dataclasses.replace(call, stack_input=x, callers_bias=bias),
        x.shape[:-1],
        causal=causal,
        segment_ids=segment_ids,
        positions=positions,
        mask=mask,
        memory=memory,
        memory_segment_ids=memory_segment_ids,
    )


def _with_positions(
    params: Params | None, config: ModelConfig, call: Call, given: Array | None
) -> Call:
    """`params` are those of a stack's position layer. A lone block or attention has None."""
    acts_in_attention = any(position_parts(config, call)[1:])
    if not acts_in_attention and not config.own_slots.keys() - {"positions"}:
        checks.refuse_unused(
            f"model.positions={config.positions} does nothing inside a block. Add position vectors "
            "to x yourself, such as sinusoidal_positions(positions, d_model), or use rotary ones",
            positions=given,
        )
    if params is not None:
        return encode_positions(params, config, call)[1]
    if config.pattern:
        raise InputError("model.pattern is for a stack: use init_stack and stack")
    if not acts_in_attention:
        return encode_positions({}, config.with_layers(positions="none"), call)[1]
    if jax.eval_shape(lambda: init_positions(jax.random.key(0), config)):
        raise InputError(
            f"the blocks of a stack share the parameters of positions={config.positions!r}: "
            "use init_stack and stack, with one layer if need be"
        )
    return encode_positions({}, config, call)[1]
