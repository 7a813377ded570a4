"""Diagnostics on a training batch: the size of each block's output, and attention's sharpness."""

import collections
import re

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array

from tformer.config.model import ModelConfig
from tformer.kernels.mesh import ROWS, by_rows, padded, replicated, shards
from tformer.layers.call import Call
from tformer.layers.linear import Params
from tformer.models.packed import MODEL_INPUTS, Batch, predicting_vectors

# The most attention weights for each head and device. A tap materialises them, whatever the kernel.
_WEIGHTS_AT_ONCE = 2**20


def activation_statistics(
    params: Params, batch: Batch, config: ModelConfig, dtype: DTypeLike
) -> dict[str, Array]:
    """Each layer's activation RMS, largest attention score and attention entropy.

    They are taken without padding and without dropout, and come in the order of the forward pass.
    """
    if not batch.keys() >= MODEL_INPUTS:  # A task has replaced the batch.
        return {}
    rows, length = batch["tokens"].shape
    size = min(-(-rows // shards(*ROWS)), max(1, _WEIGHTS_AT_ONCE // length**2)) * shards(*ROWS)

    def in_parts(x: Array) -> Array:
        return padded(replicated(x), size).reshape(-1, size, *x.shape[1:])

    def of_part(part: Batch) -> dict[str, Array]:
        return _sums(params, jax.tree.map(by_rows, part), config, dtype)

    found = {}
    for name, parts in jax.lax.map(of_part, jax.tree.map(in_parts, batch)).items():
        value = parts.max() if parts.ndim == 1 else parts[:, 0].sum() / parts[:, 1].sum()
        found[name] = jnp.sqrt(value) if name.startswith("activation_rms") else value
    return found


def _sums(params: Params, batch: Batch, config: ModelConfig, dtype: DTypeLike) -> dict[str, Array]:
    """The statistics of one part of a batch: a sum and a count for a mean, or else a maximum."""
    found, scores = collections.OrderedDict[str, Array](), dict[str, Array]()

    def tap(name: str, value: Array) -> Array:
        reads_source = name.startswith("encoder") and "source" in batch
        is_real = batch["source_segment_ids" if reads_source else "segment_ids"] != 0
        layer, _, kind = name.rpartition("/")
        x = value.astype(jnp.float32)

        def mean(values: Array) -> Array:
            return jnp.stack([jnp.where(is_real, values, 0).sum(), is_real.sum()])

        if (
            re.fullmatch(r"\w+/(input|output|[\d.]+/output)", name)
            and x.shape[:-1] == is_real.shape
        ):
            found[f"activation_rms/{layer if '/' in layer else name}"] = mean(
                jnp.square(x).mean(-1)
            )
        elif layer.endswith("_attention") and x.ndim == 4 and x.shape[::2] == is_real.shape:
            if kind == "scores":
                scores[layer] = x
            elif kind == "weights":
                # Scores come before the mask, and a key that it hides has no weight.
                if layer in scores and scores[layer].shape == x.shape:
                    is_seen = (x != 0) & is_real[:, None, :, None]
                    found[f"largest_score/{layer}"] = scores[layer].max(
                        where=is_seen, initial=-jnp.inf
                    )
                entropy = -jax.scipy.special.xlogy(abs(x), abs(x)).sum(-1)
                found[f"attention_entropy/{layer}"] = mean(entropy.mean(1))
        return value

    predicting_vectors(params, config, batch, Call(tap=tap), dtype)
    return found
