"""The whole model (figure 1 of the paper)."""

import dataclasses
import functools
from typing import Any

import jax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from tformer.config.model import ModelConfig
from tformer.errors import InputError
from tformer.kernels.dropout import dropout, split_dropout_key
from tformer.kernels.implementation import Implementation
from tformer.layers.embedding import embed, init_embedding, to_logits
from tformer.layers.linear import Params
from tformer.layers.norm import init_norm, norm
from tformer.layers.placing import place
from tformer.layers.positions import Positions
from tformer.layers.slots import Call
from tformer.layers.taps import Tap, checks_its_tap, no_tap, under
from tformer.models.stack import init_stack, stack
from tformer.models.tokens import Tokens, checked_tokens


def init_model(key: Array, config: ModelConfig) -> Params:
    """Random float32 parameters: `embedding`, and `encoder` and `decoder` if they have layers."""
    keys = jax.random.split(key, 3)
    params = {"embedding": init_embedding(keys[0], config)}
    if config.encoder_layers:
        params["encoder"] = init_stack(keys[1], config, config.encoder_layers)
    if config.decoder_layers:
        params["decoder"] = init_stack(
            keys[2], config, config.decoder_layers, cross_attention=config.encoder_layers > 0
        )
    for name in ("encoder", "decoder") if config.embedding_norm else ():
        if name in params:
            params[name]["embedding_norm"] = init_norm(key, config)
    return params


@checks_its_tap
def apply_model(
    params: Params,
    config: ModelConfig,
    tokens: Int[Array, "... length"],
    source: Int[Array, "... source_length"] | None = None,
    *,
    segment_ids: Int[Array, "... length"] | None = None,
    source_segment_ids: Int[Array, "... source_length"] | None = None,
    positions: Int[Array, "... length"] | None = None,
    source_positions: Int[Array, "... source_length"] | None = None,
    dropout_key: Array | None = None,
    implementation: Implementation = "plain",
    remat: bool = False,
    tap: Tap = no_tap,
) -> Float[Array, "... length vocab_size"]:
    """The logits at each of `tokens`, in the parameters' dtype.

    An encoder-decoder reads `source` with its encoder and `tokens` with its decoder; a model
    with one stack takes `tokens` alone. Nothing is shifted and no id means padding: segment ids
    mark padding (0) and the sequences that share a row, and positions count within each segment.
    `tap(name, value)` is called on each intermediate, and what it returns takes its place.
    """
    if (source is None) == config.is_encoder_decoder:
        raise InputError("pass source= if, and only if, the model has an encoder and a decoder")
    _check_parameters(params, config)
    inputs, source_inputs = checked_tokens(config, "tokens", tokens, segment_ids, positions), None
    if source is not None:
        source_inputs = checked_tokens(
            config, "source", source, source_segment_ids, source_positions
        )
    dtype = params["embedding"]["tokens"].dtype
    x = final_vectors(
        params, config, inputs, source_inputs, dtype, implementation, dropout_key, remat, tap
    )
    return tap("logits", to_logits(params["embedding"], config, x).astype(dtype))


def final_vectors(
    params: Params,
    config: ModelConfig,
    tokens: Tokens,
    source: Tokens | None,
    dtype: DTypeLike,
    implementation: Implementation,
    dropout_key: Array | None = None,
    remat: bool = False,
    tap: Tap = no_tap,
) -> Float[Array, "... length d_model"]:
    """All of the model but its last linear layer, computed in `dtype`."""
    source_key, key = split_dropout_key(dropout_key, 2)
    through = functools.partial(
        read, params, config, dtype=dtype, implementation=implementation, remat=remat, tap=tap
    )
    if source is None:
        return through("decoder" if config.decoder_layers else "encoder", tokens, dropout_key=key)
    memory = through("encoder", source, dropout_key=source_key)
    return through(
        "decoder", tokens, dropout_key=key, memory=memory, memory_segment_ids=source.segment_ids
    )


def read(
    params: Params,
    config: ModelConfig,
    stack_name: str,
    tokens: Tokens,
    dtype: DTypeLike,
    implementation: Implementation,
    dropout_key: Array | None = None,
    remat: bool = False,
    memory: Float[Array, "... source_length d_model"] | None = None,
    memory_segment_ids: Int[Array, "... source_length"] | None = None,
    tap: Tap = no_tap,
) -> Float[Array, "... length d_model"]:
    """Embeds tokens and passes them through the encoder or the decoder."""
    embedding_key, stack_key = split_dropout_key(dropout_key, 2)
    positions, causal = tokens.positions, stack_name == "decoder"
    placed = place(params[stack_name].get("positions", {}), config, positions, positions, causal)
    tap = under(stack_name, tap)
    x = first_vectors(params, config, stack_name, tokens.ids, placed, tap).astype(dtype)
    return stack(
        params[stack_name],
        config,
        dropout(x, config.dropout, embedding_key, implementation),
        memory,
        causal=causal,
        segment_ids=tokens.segment_ids,
        memory_segment_ids=memory_segment_ids,
        positions=positions,
        dropout_key=stack_key,
        implementation=implementation,
        remat=remat,
        tap=tap,
    )


def first_vectors(
    params: Params,
    config: ModelConfig,
    stack_name: str,
    ids: Array,
    placed: Positions,
    tap: Tap = no_tap,
) -> Float[Array, "... length d_model"]:
    """What the first block of a stack reads."""
    x = embed(params["embedding"], config, ids, placed.vectors, tap)
    if config.embedding_norm:
        x = norm(params[stack_name]["embedding_norm"], config, x, Call())
    return x


def _check_parameters(params: Params, config: ModelConfig) -> None:
    """Refuses parameters made for another config, some of which would be ignored in silence."""
    expected = parameter_shapes(config, config.vocab_size or len(params["embedding"]["tokens"]))
    own: Params = {
        name: params[name] for name in ("embedding", "encoder", "decoder") if name in params
    }
    found = {path: leaf.shape for path, leaf in by_path(own).items()}
    for path in sorted(expected.keys() | found.keys()):
        if expected.get(path) != found.get(path):
            raise InputError(
                f"the parameters were made for another config: {path} is "
                f"{found.get(path, 'missing')}, and should be {expected.get(path, 'absent')}"
            )


@functools.lru_cache(maxsize=16)
def parameter_shapes(config: ModelConfig, vocab_size: int) -> dict[str, tuple[int, ...]]:
    """By path."""
    sized = dataclasses.replace(config, vocab_size=vocab_size)
    shapes = jax.eval_shape(lambda: init_model(jax.random.key(0), sized))
    return {path: leaf.shape for path, leaf in by_path(shapes).items()}


def by_path(params: Params) -> dict[str, Any]:
    """Each array under a name such as "decoder/blocks/feed_forward/expand/kernel"."""
    return {
        jax.tree_util.keystr(path, simple=True, separator="/"): leaf
        for path, leaf in jax.tree.leaves_with_path(params)
    }
