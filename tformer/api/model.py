"""The whole model with keywords: a full pass, and decoding step by step with a KV cache."""

import numbers
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from tformer.api import checks
from tformer.api.taps import checked_for_model, checks_its_tap
from tformer.config.model import ModelConfig
from tformer.errors import InputError
from tformer.kernels.implementation import Implementation
from tformer.layers.cache import Cache
from tformer.layers.call import Call
from tformer.layers.embedding import summed_cross_entropy, to_logits
from tformer.layers.linear import Params
from tformer.layers.taps import Tap, no_tap
from tformer.models import decoder, transformer
from tformer.models.tokens import Tokens, within_positions


@checks_its_tap
def apply_model(
    params: Params,
    config: ModelConfig,
    tokens: Int[Array, "... length"] | Float[Array, "... length d_model"],
    source: Int[Array, "... source_length"]
    | Float[Array, "... source_length d_model"]
    | None = None,
    *,
    segment_ids: Int[Array, "... length"] | None = None,
    source_segment_ids: Int[Array, "... source_length"] | None = None,
    positions: Array | None = None,
    source_positions: Array | None = None,
    token_types: Int[Array, "... length"] | None = None,
    side_input: Any = None,
    dropout_key: Array | None = None,
    implementation: Implementation = "plain",
    remat: bool = False,
    return_aux: bool = False,
    tap: Tap = no_tap,
) -> Any:
    """Runs the whole model, and returns the logits at each of `tokens`: [..., length, vocab_size].

    An encoder-decoder reads `source` with its encoder and `tokens` with its decoder; a model
    with one stack takes `tokens` alone. Vectors in place of ids stand for rows of the table of
    embeddings. Nothing is shifted and no id means padding: segment ids mark padding (0) and the
    sequences that share a row, and positions count within each segment. `token_types` tell
    the two texts of a pair apart, in a model that has `config.token_types`. The model computes in
    the dtype of its parameters.

    `tap(name, value)` is called on each intermediate, and what it returns takes its place. With
    `return_aux` the result is `(logits, aux)`, with the `losses` and `metrics` that layers added.

    >>> sizes = dict(vocab_size=100, d_model=16, d_ff=32, num_heads=2)
    >>> config = tformer.ModelConfig(**sizes, encoder_layers=0, decoder_layers=1)
    >>> params = tformer.init_model(jax.random.key(0), config)
    >>> tformer.apply_model(params, config, jnp.array([[1, 7, 4]])).shape
    (1, 3, 100)
    """
    call = Call(
        side_input=side_input,
        dropout_key=dropout_key,
        implementation=implementation,
        remat=remat,
        tap=tap,
    )
    checked_source = _checked_source(
        params, config, call, source, source_segment_ids, source_positions
    )
    inputs = _checked_inputs(config, "tokens", tokens, segment_ids, positions)
    inputs = checks.with_token_types(config, inputs, token_types)
    logits = transformer.apply_model(params, config, inputs, checked_source, call)
    return (logits, call.aux) if return_aux else logits


@checks_its_tap
def hidden_states(
    params: Params,
    config: ModelConfig,
    tokens: Int[Array, "... length"] | Float[Array, "... length d_model"],
    source: Int[Array, "... source_length"]
    | Float[Array, "... source_length d_model"]
    | None = None,
    *,
    segment_ids: Int[Array, "... length"] | None = None,
    source_segment_ids: Int[Array, "... source_length"] | None = None,
    positions: Array | None = None,
    source_positions: Array | None = None,
    token_types: Int[Array, "... length"] | None = None,
    side_input: Any = None,
    dropout_key: Array | None = None,
    implementation: Implementation = "plain",
    remat: bool = False,
    return_aux: bool = False,
    tap: Tap = no_tap,
) -> Any:
    """The last stack's output, [..., length, d_model]: `apply_model` without its output layer.

    >>> sizes = dict(vocab_size=100, d_model=16, d_ff=32, num_heads=2)
    >>> config = tformer.ModelConfig(**sizes, encoder_layers=0, decoder_layers=1)
    >>> params = tformer.init_model(jax.random.key(0), config)
    >>> tformer.hidden_states(params, config, jnp.array([[1, 7, 4]])).shape
    (1, 3, 16)
    """
    call = Call(
        side_input=side_input,
        dropout_key=dropout_key,
        implementation=implementation,
        remat=remat,
        tap=tap,
    )
    checked_source = _checked_source(
        params, config, call, source, source_segment_ids, source_positions
    )
    inputs = _checked_inputs(config, "tokens", tokens, segment_ids, positions)
    inputs = checks.with_token_types(config, inputs, token_types)
    dtype = transformer.parameter_dtype(params)
    x = transformer.hidden_states(params, config, inputs, checked_source, call, dtype)
    return (x, call.aux) if return_aux else x


def logits(
    params: Params, config: ModelConfig, hidden: Float[Array, "... d_model"]
) -> Float[Array, "... vocab_size"]:
    """The model's output layer on any vectors, with µP's scale, the bias and the cap, in float32.

    `apply_model` is `logits` of `hidden_states`.

    >>> config = tformer.ModelConfig(vocab_size=100, d_model=16, d_ff=32, num_heads=2)
    >>> params = tformer.init_model(jax.random.key(0), config)
    >>> tformer.logits(params, config, jnp.ones((3, 16))).shape
    (3, 100)
    """
    return to_logits(params["embedding"], config, checks.checked_hidden(config, hidden))


def cross_entropy(
    params: Params,
    config: ModelConfig,
    hidden: Float[Array, "... d_model"],
    targets: Int[Array, "..."],
    weights: Float[Array, "..."],
    *,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    implementation: Implementation = "plain",
) -> Float[Array, ""]:
    """The sum over tokens of weight · cross-entropy, between `hidden`'s logits and `targets`.

    With `implementation="tuned"` it goes in chunks, as in training, so that the logits never exist
    whole. That has first derivatives in reverse mode only. No gradient flows into the `weights`.

    >>> config = tformer.ModelConfig(vocab_size=100, d_model=16, d_ff=32, num_heads=2)
    >>> params = tformer.init_model(jax.random.key(0), config)
    >>> total = tformer.cross_entropy(params, config, jnp.zeros((1, 16)), [7], [1.0])
    >>> round(float(jnp.exp(total)))  # It is the perplexity of a guess.
    100
    """
    hidden, table = checks.checked_hidden(config, hidden), params["embedding"]["tokens"]
    checks.check_range(targets, len(table), "targets has id", "model.vocab_size")
    targets, weights = jnp.asarray(targets), jnp.asarray(weights, float)
    if not targets.shape == weights.shape == hidden.shape[:-1]:
        raise InputError(
            f"targets and weights must both be {hidden.shape[:-1]}, one for each vector, "
            f"not {targets.shape} and {weights.shape}"
        )
    scored = hidden, targets, weights, label_smoothing, z_loss, implementation
    return summed_cross_entropy(params["embedding"], config, *scored)


def init_cache(
    params: Params,
    config: ModelConfig,
    batch: int,
    capacity: int,
    source: Int[Array, "batch source_length"]
    | Float[Array, "batch source_length d_model"]
    | None = None,
    *,
    source_segment_ids: Int[Array, "batch source_length"] | None = None,
    side_input: Any = None,
    tap: Tap = no_tap,
) -> Cache:
    """An empty KV cache for `decode_step`, with `batch` rows of up to `capacity` tokens each.

    It is a pytree whose arrays all have rows on their first axis, and it holds the state of any
    other layer too. `cache.position` counts the tokens that each row has read. An encoder-decoder's
    `source` is encoded here, so pass a `tap` both here and to `decode_step`.

    >>> sizes = dict(vocab_size=100, d_model=16, d_ff=32, num_heads=2)
    >>> config = tformer.ModelConfig(**sizes, encoder_layers=0, decoder_layers=1)
    >>> params = tformer.init_model(jax.random.key(0), config)
    >>> tformer.init_cache(params, config, batch=1, capacity=8).position.tolist()
    [0]
    """
    if not config.decoder_layers:
        raise InputError("a model without a decoder has no KV cache: use apply_model")
    for name, size in (("batch", batch), ("capacity", capacity)):
        if isinstance(size, bool) or not isinstance(size, numbers.Integral) or size < 1:
            raise InputError(f"{name} must be an int of at least 1, static under jit, not {size!r}")
    side_input = jax.tree.map(jnp.asarray, side_input)
    if any(leaf.shape[:1] != (batch,) for leaf in jax.tree.leaves(side_input)):
        raise InputError(f"each array of side_input must have the {batch} rows on its first axis")
    tap = checked_for_model(tap, params, config, side_input)
    call, memory = Call(side_input=side_input, tap=tap), None
    if (tokens := _checked_source(params, config, call, source, source_segment_ids)) is not None:
        _check_rows("source", tokens, batch)
        ids = (
            None
            if tokens.segment_ids is None
            else jnp.broadcast_to(tokens.segment_ids, tokens.shape)
        )
        memory = decoder.encode_memory(params, config, Tokens(tokens.ids, ids), call)
    cache = Cache(jnp.zeros(batch, jnp.int32), int(capacity), memory=memory, side_input=side_input)
    return decoder.with_all_state(params, config, cache)


def decode_step(
    params: Params,
    config: ModelConfig,
    cache: Cache,
    tokens: Int[Array, "batch n"] | Float[Array, "batch n d_model"],
    *,
    segment_ids: Int[Array, "batch n"] | None = None,
    tap: Tap = no_tap,
) -> tuple[Float[Array, "batch n vocab_size"], Cache]:
    """Reads the next `tokens` with a KV cache, and returns their logits and the new cache.

    They are the logits of `apply_model` on all of a row's tokens. Segment id 0 marks padding, on
    either side, which takes no position and no capacity. A row that outgrows the capacity, or
    has several segments, is refused; under `jit`, where that cannot be known, its logits are NaN.

    >>> sizes = dict(vocab_size=100, d_model=16, d_ff=32, num_heads=2)
    >>> config = tformer.ModelConfig(**sizes, encoder_layers=0, decoder_layers=1)
    >>> params = tformer.init_model(jax.random.key(0), config)
    >>> cache = tformer.init_cache(params, config, batch=1, capacity=8)
    >>> logits, cache = tformer.decode_step(params, config, cache, jnp.array([[1, 7, 4]]))
    >>> logits.shape, cache.position.tolist()
    ((1, 3, 100), [3])
    """
    if not isinstance(cache, Cache):
        raise InputError(f"cache must come from init_cache, and not be a {type(cache).__name__}")
    checks.check_parameters(params, config)
    inputs = checks.checked_tokens(config, "tokens", tokens, segment_ids)
    _check_rows("tokens", inputs, len(cache.position))
    tap, is_packed = checked_for_model(tap, params, config, cache.side_input), jnp.array([False])
    if inputs.segment_ids is None and (length := inputs.shape[-1]) > cache.capacity:
        raise InputError(f"{length} tokens do not fit a cache of capacity={cache.capacity}")
    if inputs.segment_ids is None:
        logits, cache = decoder.decode_step(params, config, cache, inputs.ids, tap=tap)
    else:  # Layers get the padding first, so that a state ends with its row's last token.
        ids = jnp.broadcast_to(inputs.segment_ids, inputs.shape)
        is_real = ids != 0
        is_packed = (is_real & (ids != ids.max(-1, keepdims=True))).any(-1)
        if not isinstance(is_packed, jax.core.Tracer) and is_packed.any():
            raise InputError("a row of the cache holds one sequence: give it one segment id, and 0")
        rows, order = jnp.arange(len(is_real))[:, None], jnp.argsort(is_real, stable=True)
        moved = inputs.ids[rows, order], is_real[rows, order]
        logits, cache = decoder.decode_step(params, config, cache, *moved, tap)
        logits = logits[rows, jnp.argsort(order)]
    last = jnp.maximum(cache.position - 1, 0)
    checks.check_range(last, cache.capacity, "tokens reach position", "the cache's capacity")
    limit = within_positions(config, cache.capacity)
    checks.check_range(last, limit, "tokens reach position", "model.max_positions")
    logits = jnp.where(((last < cache.capacity) & ~is_packed)[:, None, None], logits, jnp.nan)
    return logits.astype(transformer.parameter_dtype(params)), cache


def _checked_source(
    params: Params,
    config: ModelConfig,
    call: Call,
    source: Array | None,
    segment_ids: Array | None,
    positions: Array | None = None,
) -> Tokens | None:
    """The source if the model has one, once the parameters and the call fit the config too."""
    if (source is None) == config.is_encoder_decoder:
        raise InputError("pass source= if, and only if, the model has an encoder and a decoder")
    checks.check_parameters(params, config)
    checks.check_side_input(config, call.side_input)
    if source is not None:
        return _checked_inputs(config, "source", source, segment_ids, positions)
    unused = {"source_segment_ids": segment_ids, "source_positions": positions}
    checks.refuse_unused("there is no source", **unused)
    return None


def _checked_inputs(
    config: ModelConfig, name: str, ids: Array, segment_ids: Array | None, positions: Array | None
) -> Tokens:
    if config.positions == "none" and not config.own_slots:
        checks.refuse_unused("model.positions is none", positions=positions)
    tokens = checks.checked_tokens(config, name, ids, segment_ids, positions)
    checks.check_table_of_positions(config, name, tokens)
    return tokens


def _check_rows(name: str, tokens: Tokens, batch: int) -> None:
    if tokens.shape[:-1] != (batch,):
        raise InputError(f"{name} must be [{batch} rows, length], not {tokens.ids.shape}")
