"""Incremental decoding: the decoder reads a few tokens at a time, with a KV cache."""

import dataclasses
import re
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from tformer.config.model import ModelConfig
from tformer.layers.cache import Cache, Memory
from tformer.layers.call import Call
from tformer.layers.embedding import to_logits
from tformer.layers.linear import Params
from tformer.layers.masks import MaskRule
from tformer.layers.multi_head import keys_and_values
from tformer.layers.taps import Tap, no_tap
from tformer.models.kernel_choice import for_reading
from tformer.models.pattern import BlockParams
from tformer.models.tokens import Tokens
from tformer.models.transformer import decode, encode, parameter_dtype, run_stack

_MOST_SHARING_BEAMS = 16  # Attention over a shared KV cache costs the square of their number.
# The matrices that layers multiply in their input's dtype. A router's, for one, is not among them.
_LARGE = re.compile(
    "(query|key|value|output|expand|gate|contract)/kernel$|^embedding/(tokens|output)$"
)


def encode_memory(
    params: Params, config: ModelConfig, source: Tokens, call: Call, *, project: bool = True
) -> Memory:
    """Runs the encoder, and projects its output for the cross-attention of each decoder block."""
    dtype = parameter_dtype(params)
    reading = dataclasses.replace(call, implementation=for_reading(config, dtype, source.shape[-1]))
    memory = encode(params, config, source, reading, None, dtype)
    if not project:
        return Memory({}, source.segment_ids, memory)
    projected = {}
    for layer, own in enumerate(_decoder_blocks(params, config)):
        path, block_config = f"decoder/{layer}", config.block_config(layer)
        inner = call.within(f"{path}/cross_attention")
        projected[path] = keys_and_values(own["cross_attention"], block_config, memory, inner)
    return Memory(projected, source.segment_ids)


def decode_step(
    params: Params,
    config: ModelConfig,
    cache: Cache,
    tokens: Array,
    segment_ids: Int[Array, "rows n"] | None = None,
    tap: Tap = no_tap,
) -> tuple[Float[Array, "rows n vocab_size"], Cache]:
    """The logits for `tokens`, which follow what each row of `cache` has read, and the new cache.

    Segment id 0 marks padding, which takes no position. A layer makes its state on first use.
    """
    _, length = shape = Tokens(tokens).shape
    is_real = jnp.ones(shape, bool) if segment_ids is None else segment_ids != 0
    positions = jnp.where(is_real, cache.position[:, None] + is_real.cumsum(-1) - 1, 0)
    rule = MaskRule(queries=length, query_ids=None if segment_ids is None else is_real * 1)
    cache = cache.opened()
    call = Call(
        side_input=cache.side_input,
        implementation=for_reading(config, parameter_dtype(params), length),
        tap=tap,
        shape=shape,
        query_positions=positions,
        mask_rule=dataclasses.replace(rule, causal=True, query_indices=positions),
        memory_mask_rule=_memory_mask_rule(rule, cache),
        cache=cache,
    )
    x = run_stack(
        params, config, "decoder", Tokens(tokens), call.within("decoder"), parameter_dtype(params)
    )
    logits = tap("logits", to_logits(params["embedding"], config, x))
    return logits, dataclasses.replace(cache, position=cache.position + is_real.sum(-1, jnp.int32))


def reread_step(
    params: Params,
    config: ModelConfig,
    cache: Cache,
    tokens: Int[Array, "rows n"],
    segment_ids: Int[Array, "rows n"] | None = None,
    tap: Tap = no_tap,
) -> tuple[Float[Array, "rows n vocab_size"], Cache]:
    """`decode_step` for any model, by a full pass over all the tokens so far.

    The cache keeps only those tokens, and its memory must be the encoder's output itself.
    """
    is_real = jnp.ones(tokens.shape, bool) if segment_ids is None else segment_ids != 0
    rows, end = jnp.arange(len(tokens))[:, None], cache.position + is_real.sum(-1, jnp.int32)
    places = jnp.where(is_real, cache.position[:, None] + is_real.cumsum(-1) - 1, cache.capacity)
    read = cache.states.get("tokens", jnp.zeros((len(tokens), cache.capacity), jnp.int32))
    read = read.at[rows, places].set(tokens, mode="drop")
    text = Tokens(read, (jnp.arange(cache.capacity)[None] < end[:, None]) * 1)

    memory = memory_ids = None
    if given := cache.memory:  # The beams of one input share it.
        pair = given.output, given.segment_ids
        memory, memory_ids = jax.tree.map(lambda x: x.repeat(len(tokens) // len(x), 0), pair)
    call = Call(
        implementation=for_reading(config, parameter_dtype(params), cache.capacity), tap=tap
    )
    x = decode(params, config, text, memory, memory_ids, call, None, parameter_dtype(params))
    logits = to_logits(params["embedding"], config, x.at[rows, places].get(mode="clip"))
    return tap("logits", logits), dataclasses.replace(cache, position=end, states={"tokens": read})


def with_all_state(
    params: Params, config: ModelConfig, cache: Cache, step: Callable = decode_step
) -> Cache:
    """A new cache with the arrays that `step` will make, so that a loop can carry it."""
    tokens = jnp.zeros((len(cache.position), 1), jnp.int32)
    _, shapes = jax.eval_shape(lambda: step(params, config, cache, tokens))
    keys_values, states = jax.tree.map(jnp.zeros_like, (shapes.keys_values, shapes.states))
    return dataclasses.replace(cache, keys_values=keys_values, states=states)


def for_beams(cache: Cache, beams: int, tap: Tap = no_tap) -> Cache:
    """The cache with a row for each beam. Under a tap, each has keys and values of its own."""
    share = beams <= _MOST_SHARING_BEAMS and tap is no_tap
    return cache if beams == 1 else cache.for_beams(beams, share)


def for_decoding(params: Params, config: ModelConfig, dtype: DTypeLike | None = None) -> Params:
    """The parameters as a decoding loop reads them fastest, with the matrices in any `dtype`.

    On one CPU the blocks are unstacked, as NumPy views of the same memory. There, XLA would copy a
    block's weights out of the stack whenever it applies that block.
    """

    def as_read(path: tuple, x: Array) -> Array:
        is_matrix = _LARGE.search(jax.tree_util.keystr(path, simple=True, separator="/"))
        own = dtype if is_matrix else None
        return x if own is None and isinstance(x, jax.Array) else jnp.asarray(x, own)

    params = jax.tree.map_with_path(as_read, params)
    sharding = params["embedding"]["tokens"].sharding
    if [device.platform for device in sharding.device_set] != ["cpu"]:
        return params

    def views(stacked: Array) -> list[Any]:
        return list(np.asarray(stacked))

    def unstacked(stack: Params) -> Params:
        return stack | {"blocks": BlockParams.of(stack["blocks"], config).unstack(views)}

    return params | {x: unstacked(params[x]) for x in ("encoder", "decoder") if x in params}


def _decoder_blocks(params: Params, config: ModelConfig) -> list[Params]:
    blocks = params["decoder"]["blocks"]
    return blocks if isinstance(blocks, list) else BlockParams.of(blocks, config).unstack()


def _memory_mask_rule(rule: MaskRule, cache: Cache) -> MaskRule:
    if cache.memory is None:
        return rule
    batch, _, _, length = next(iter(cache.memory.keys_values.values())).key.shape
    ids = cache.memory.segment_ids
    ids = None if ids is None else (ids != 0).repeat(len(cache.position) // batch, 0) * 1
    return dataclasses.replace(rule, keys=length, key_ids=ids)
