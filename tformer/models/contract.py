"""What every variant of the model must keep to, as a test that users can run on their own."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from tformer.config.model import ModelConfig
from tformer.errors import ConfigError
from tformer.layers.linear import Params
from tformer.models.cache import Cache, beam_step, decode_step, empty_cache, prepare_decoder
from tformer.models.tokens import Tokens, within_positions
from tformer.models.transformer import apply_model, init_model

_EXTRA = 4  # Places of padding, or of other sequences.
_TOLERANCE = 1e-4  # Of the largest logit.


def check_contract(config: ModelConfig) -> None:
    """Raises a `ConfigError` that names each property that a model of this config breaks.

    Causality: a later token changes no earlier logit. Padding, packing: what lies before or after
    a sequence changes none of its logits. Cache: decoding step by step gives the logits of the
    full pass, whatever a translator's other beams hold. Gradients: they are finite, even beside a
    row of nothing but padding.
    """
    config = dataclasses.replace(config, vocab_size=29)
    random = np.random.RandomState(0)
    # Away from their start, where a scale of one or a gate of zero might hide a fault.
    params = jax.tree.map(
        lambda leaf: np.asarray(leaf) + np.float32(0.1 * random.randn(*leaf.shape)),
        jax.jit(init_model, static_argnums=1)(jax.random.key(0), config),
    )
    tokens = 1 + random.permutation(28)[: within_positions(config, 8)]
    source = (
        1 + random.permutation(28)[: len(tokens) // 2 + 1] if config.is_encoder_decoder else None
    )
    with jax.default_matmul_precision("highest"):
        alone = np.asarray(_apply(params, config, tokens, source))
        found, gradient = _among_others(params, config, tokens, source)
        found |= _decoded(params, config, tokens, source) if config.decoder_layers else {}
    faults = [
        f"{name} changes a logit by {error:.2g}"
        for name, logits in found.items()
        if not (error := np.abs(logits - alone[: len(logits)]).max())
        <= _TOLERANCE * np.abs(alone).max()
    ]
    if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradient)):
        faults.append("a row of padding makes the gradients NaN or infinite")
    if faults:
        raise ConfigError(f"the model breaks its contract: {'; '.join(faults)}")


_apply = jax.jit(apply_model, static_argnums=1)


def _among_others(
    params: Params, config: ModelConfig, tokens: np.ndarray, source: np.ndarray | None
) -> tuple[dict[str, np.ndarray], Params]:
    """The sequence's logits in each kind of row, and the gradient of all the rows' logits."""
    before = {"padding before": _EXTRA, "padding after": 0, "packing": _EXTRA // 2}

    def rows(ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        placed = [np.pad(ids, (count, _EXTRA - count)) for count in before.values()]
        rows = np.array([*placed, 0 * placed[0]])
        segment_ids = np.where(rows > 0, 2, 0)
        segment_ids[2, : _EXTRA // 2], segment_ids[2, -_EXTRA // 2 :] = 1, 3
        return rows, segment_ids

    ids, segment_ids = rows(tokens)
    source, source_ids = (None, None) if source is None else rows(source)

    def total(params: Params) -> tuple[Array, Array]:
        logits = _apply(
            params, config, ids, source, segment_ids=segment_ids, source_segment_ids=source_ids
        )
        return jnp.where(segment_ids[..., None] > 0, logits, 0).sum(), logits

    gradient, logits = jax.device_get(jax.jit(jax.grad(total, has_aux=True))(params))
    starts = enumerate(before.items())
    return {name: logits[row, at : at + len(tokens)] for row, (name, at) in starts}, gradient


def _decoded(
    params: Params, config: ModelConfig, tokens: np.ndarray, source: np.ndarray | None
) -> dict[str, np.ndarray]:
    half = len(tokens) // 2
    other_ending = np.append(tokens[:half], 0 * tokens[half:])
    found = {
        "a later token (causality)": _apply(params, config, other_ending, source)[:half],
        "cached decoding": _step_by_step(params, config, tokens, source),
    }
    if source is not None:
        found["another beam"] = _among_beams(params, config, tokens, source)
    return jax.device_get(found)


@functools.partial(jax.jit, static_argnums=1)
def _step_by_step(
    params: Params, config: ModelConfig, tokens: Array, source: Array | None
) -> Float[Array, "length vocab"]:
    """A padded prompt at once, then token by token, in a cache with room to spare."""
    decoder = prepare_decoder(params, config, None if source is None else Tokens(source), _EXTRA)
    padded, prompt = jnp.pad(tokens, (_EXTRA, 0)), _EXTRA + len(tokens) // 2
    step = functools.partial(decode_step, params, config, decoder)
    logits, cache = step(empty_cache(params, config, (), len(padded) + 2), padded[:prompt], 0)
    _, later = jax.lax.scan(
        lambda cache, place: step(cache, padded[place][None], place)[::-1],
        cache,
        jnp.arange(prompt, len(padded)),
    )
    return jnp.concatenate([logits[_EXTRA:], later[:, 0]])


@functools.partial(jax.jit, static_argnums=1)
def _among_beams(
    params: Params, config: ModelConfig, tokens: Array, source: Array
) -> Float[Array, "length vocab"]:
    """As one of two beams, which change places at every step."""
    decoder = prepare_decoder(params, config, Tokens(source[None]))
    beams, places = jnp.arange(2), jnp.arange(len(tokens))

    def step(cache: Cache, place: Array) -> tuple[Cache, Array]:
        last = jnp.where(beams == place % 2, tokens[place], 0)
        lineage = (beams[:, None] + places[None] + place) % 2
        logits, cache = beam_step(
            params, config, decoder, cache, last[None], place[None], lineage[None]
        )
        return cache, logits[0, place % 2]

    return jax.lax.scan(step, empty_cache(params, config, (1,), 2 * len(tokens)), places)[1]
