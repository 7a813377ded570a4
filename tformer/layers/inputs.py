"""Checks the arguments that multi-head attention and the block share."""

import jax.numpy as jnp
from jaxtyping import Array

from tformer.config.model import ModelConfig
from tformer.errors import InputError


def checked_vectors(
    config: ModelConfig,
    x: Array,
    memory: Array | None,
    segment_ids: Array | None,
    memory_segment_ids: Array | None,
    mask: Array | None,
) -> tuple[Array, Array | None]:
    """`x` and `memory` as float arrays of x's dtype, once all the shapes fit."""
    x = jnp.asarray(x)
    x = x.astype(jnp.result_type(x, float))
    memory = None if memory is None else jnp.asarray(memory, x.dtype)
    for name, vectors, ids in (("x", x, segment_ids), ("memory", memory, memory_segment_ids)):
        if vectors is None:
            continue
        if vectors.ndim < 2 or vectors.shape[-1] != config.d_model:
            raise InputError(f"{name} must be [..., length, {config.d_model}], not {vectors.shape}")
        if ids is not None and (shape := jnp.asarray(ids).shape)[-1:] != vectors.shape[-2:-1]:
            raise InputError(f"{name} has shape {vectors.shape}, but its segment ids have {shape}")
    if mask is not None and (shape := jnp.asarray(mask).shape)[: -x.ndim]:
        raise InputError(f"mask must be [..., queries, keys] with no axis for heads, not {shape}")
    return x, memory
