"""Turns a caller's arguments into arrays that the model can trust, or refuses them by name."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array

from tformer.config.model import ModelConfig
from tformer.errors import InputError
from tformer.layers.buffers import Tally
from tformer.layers.linear import LowRank, Params
from tformer.layers.sequence import count_positions
from tformer.models.parameters import block_shapes, by_path, parameter_shapes
from tformer.models.pattern import BlockParams
from tformer.models.tokens import Tokens


def refuse_unused(reason: str, **arguments: Any) -> None:
    """Refuses any of these arguments that was given, because it would be ignored."""
    for name in (name for name, value in arguments.items() if value is not None):
        raise InputError(f"{name}= would be ignored: {reason}")


def check_side_input(config: ModelConfig, side_input: Any) -> None:
    """Refuses a side input that no layer could read."""
    if not config.own_slots:
        refuse_unused("only a layer of your own reads it", side_input=side_input)


def check_masks_are_read(config: ModelConfig, mask: Array | None, bias: Array | None) -> None:
    """Refuses a mask or a bias that a recurrence or a convolution in the model cannot obey."""
    if any(x.mixer == "gated_delta" and not x.own_layer("mixer") for x in config.block_configs):
        reason = "mixer=gated_delta has no scores. Mark padding with segment_ids="
        refuse_unused(reason, mask=mask, bias=bias)
    if any(x.block == "canon" and not x.own_layer("block") for x in config.block_configs):
        refuse_unused("the convolutions of block=canon keep to causal= and segment_ids=", mask=mask)


def checked_vectors(config: ModelConfig, name: str, x: Array, dtype: Any = None) -> Array:
    """`x` as floats of shape [..., length, d_model], in `dtype` if there is one."""
    x = jnp.asarray(x)
    if x.ndim < 2 or x.shape[-1] != config.d_model:
        raise InputError(f"{name} must be [..., length, {config.d_model}], not {x.shape}")
    return x.astype(dtype or jnp.result_type(x, float))


def checked_hidden(config: ModelConfig, hidden: Array) -> Array:
    """`hidden` as floats of shape [..., d_model]."""
    hidden = jnp.asarray(hidden)
    if hidden.shape[-1:] != (config.d_model,):
        raise InputError(f"hidden must be [..., {config.d_model}], not {hidden.shape}")
    return hidden.astype(jnp.result_type(hidden, float))


def checked_segment_ids(name: str, vectors: Array, ids: Array | None) -> Array | None:
    """The segment ids as an array, if there is one for each of the vectors."""
    if ids is not None and (ids := jnp.asarray(ids)).shape[-1:] != vectors.shape[-2:-1]:
        raise InputError(f"{name} has shape {vectors.shape}, but its segment ids have {ids.shape}")
    return ids


def checked_mask(mask: Array, queries: int, keys: int) -> Array:
    """The mask as [..., queries, keys]. Floats are refused: libraries differ on what 0 means."""
    mask = jnp.asarray(mask)
    if mask.dtype != bool:
        raise InputError(
            f"mask must be boolean, with True for 'may attend', not {mask.dtype}: pass "
            "mask.astype(bool) for ones and zeros, or bias= for values to add to the scores, "
            "which in a layer with heads are [..., heads or 1, queries, keys]"
        )
    if not _ends_in(mask, (queries, keys)):
        raise InputError(
            f"mask must be [..., {queries} queries, {keys} keys], not {mask.shape}: for a "
            "[batch, keys] mask of padding, pass mask[:, None, :]"
        )
    return jnp.broadcast_to(mask, (*mask.shape[:-2], queries, keys))


def checked_bias(config: ModelConfig, bias: Array, queries: int, keys: int) -> Array:
    """The bias of the scores as [..., heads or 1, queries, keys]."""
    bias = jnp.asarray(bias)
    if bias.dtype == bool:
        raise InputError("bias holds numbers to add to the scores: pass booleans as mask=")
    if not all(_ends_in(bias, (each.num_heads, queries, keys)) for each in config.block_configs):
        raise InputError(
            f"bias must be [..., {config.num_heads} heads or 1, {queries} queries, {keys} keys], "
            f"not {bias.shape}: for one that all heads share, pass bias[..., None, :, :]"
        )
    return jnp.broadcast_to(bias, (*(bias.shape[:-2] or (1,)), queries, keys))


def _ends_in(x: Array, shape: tuple[int, ...]) -> bool:
    return all(n in (1, size) for n, size in zip(x.shape[::-1], shape[::-1], strict=False))


def checked_positions(config: ModelConfig, positions: Array, shape: tuple[int, ...]) -> Array:
    """The positions of tokens of this `shape`: a number for each, or coordinates for each."""
    positions = jnp.asarray(positions)
    is_built_in = not config.own_layer("positions")
    if positions.ndim <= len(shape) and positions.shape[-1:] == shape[-1:]:
        has_table = is_built_in and config.positions in ("learned", "relative")
        if has_table and not jnp.issubdtype(positions.dtype, jnp.integer):
            raise InputError(
                f"{config.positions} positions look up a table, so they must be integers, not "
                f"{positions.dtype}: sinusoidal and rotary positions take floats"
            )
        return positions
    if positions.ndim > len(shape) + 1 or positions.shape[-2:-1] != shape[-1:]:
        raise InputError(f"positions must be [..., {shape[-1]}], not {positions.shape}")
    if is_built_in and config.positions != "none":
        raise InputError(
            f"{config.positions} positions take one number for each token, not {positions.shape}: "
            "several coordinates are for a layer of your own, with model.positions=none or its name"
        )
    return jnp.broadcast_to(positions, (*shape, positions.shape[-1]))


def checked_tokens(
    config: ModelConfig,
    name: str,
    ids: Array,
    segment_ids: Array | None,
    positions: Array | None = None,
) -> Tokens:
    """Ids or vectors, with what goes with them. Values are checked wherever they are concrete."""
    # Keeps concrete what does not depend on a traced argument.
    with jax.ensure_compile_time_eval():
        array = jnp.asarray(ids)
        are_ids = jnp.issubdtype(array.dtype, jnp.integer)
        are_vectors = jnp.issubdtype(array.dtype, jnp.floating) and array.shape[-1:] == (
            config.d_model,
        )
        shape = Tokens(array).shape
        if not (are_ids or are_vectors) or shape[-1:] in ((), (0,)):
            raise InputError(
                f"{name} must be integer ids of shape [..., length] or vectors of shape "
                f"[..., length, {config.d_model}], with a length of at least 1, not {array.dtype} "
                f"of shape {array.shape}"
            )
        if segment_ids is not None:
            segment_ids = jnp.asarray(segment_ids)
            if segment_ids.shape != shape[-segment_ids.ndim :]:
                raise InputError(
                    f"{name} has shape {array.shape}, but its segment ids have {segment_ids.shape}"
                )
        if are_ids:
            check_range(ids, config.vocab_size or 2**31, f"{name} has id", "model.vocab_size")
        if positions is not None:
            positions = checked_positions(config, positions, shape)
    return Tokens(array, segment_ids, positions)


def with_token_types(config: ModelConfig, tokens: Tokens, types: Array | None) -> Tokens:
    """The tokens with a type for each, if any are given."""
    if types is None:
        return tokens
    if not config.token_types:
        refuse_unused("model.token_types is 0", token_types=types)
    check_range(types, config.token_types, "token_types has", "model.token_types")
    types = jnp.asarray(types)
    if types.shape != tokens.shape or not jnp.issubdtype(types.dtype, jnp.integer):
        raise InputError(
            f"token_types must be integers of shape {tokens.shape}, "
            f"not {types.dtype} of {types.shape}"
        )
    return dataclasses.replace(tokens, types=types)


def check_table_of_positions(config: ModelConfig, name: str, tokens: Tokens) -> None:
    """Refuses a position past a learned table. A symbolic length, in `jax.export`, is not known."""
    length = tokens.shape[-1]
    if config.positions != "learned" or config.own_layer("positions") or type(length) is not int:
        return
    with jax.ensure_compile_time_eval():
        positions = tokens.positions
        positions = count_positions(length, tokens.segment_ids) if positions is None else positions
    check_range(positions, config.max_positions, f"{name} has position", "model.max_positions")


def check_range(values: ArrayLike, limit: int, subject: str, field: str) -> None:
    """Refuses a value below 0, or from `limit` on, unless the values are traced."""
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(values)):
        return
    concrete = np.asarray(values)
    outside = concrete[(concrete < 0) | (concrete >= limit)]
    if outside.size:
        raise InputError(f"{subject} {outside[0]}, outside 0 to {limit - 1} ({field}={limit})")


def check_parameters(params: Params, config: ModelConfig) -> None:
    """Refuses parameters made for another config, some of which would be ignored in silence."""
    expected = parameter_shapes(config, config.vocab_size or len(params["embedding"]["tokens"]))
    parts = {"encoder", "decoder", *(path.partition("/")[0] for path in expected)}
    _check_shapes({name: params[name] for name in parts if name in params}, expected)


def check_blocks(blocks: Params, config: ModelConfig) -> None:
    """`check_parameters` for the blocks of a lone stack, which may have any depth."""
    depth = max(1, BlockParams.of(blocks, config).depth)
    _check_shapes(blocks, block_shapes(config, depth, "cross_attention" in blocks))


def _check_shapes(params: Params, expected: dict[str, tuple[int, ...]]) -> None:
    def is_added(node: Any) -> bool:
        return isinstance(node, LowRank | Tally)

    plain = jax.tree.map(lambda x: None if is_added(x) else x, params, is_leaf=is_added)
    found = {path: leaf.shape for path, leaf in by_path(plain).items()}
    for path in sorted(expected.keys() | found.keys()):
        if expected.get(path) != found.get(path):
            raise InputError(
                f"the parameters were made for another config: {path} is "
                f"{found.get(path, 'missing')}, and should be {expected.get(path, 'absent')}"
            )
