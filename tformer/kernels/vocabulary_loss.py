"""The last linear layer and the cross-entropy in one, so that the logits need not all exist."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float, Int

from tformer.kernels.hardware import on_cpu
from tformer.kernels.implementation import Implementation, is_tuned
from tformer.kernels.matmul import as_right_factor, transposed_dot, wide_dot
from tformer.kernels.mesh import AXES, on_each_device, padded, shards

# Rows of logits at a time: what stays in a CPU's cache, and what keeps an accelerator busy. On a
# CPU, any number from 128 to 1,024 is as fast.
_CPU_ROWS, ACCELERATOR_ROWS = 256, 4096
_GUESSED_LOSS, _MOST_ABOVE = 50, 65


class Terms(NamedTuple):
    """What a loss has beside the plain cross-entropy, as `vocabulary_loss` describes it."""

    smoothing: float
    z_loss: float
    cap: float | None


def soft_capped(logits: Array, cap: float | None) -> Array:
    """cap · tanh(logits / cap), as in Gemma 2. Without a cap, the logits as they are."""
    return cap * jnp.tanh(logits / cap) if cap else logits


def vocabulary_loss(
    x: Float[Array, "... d_model"],
    table: Float[Array, "vocab d_model"],
    targets: Int[Array, "..."],
    weights: Float[Array, "..."],
    label_smoothing: float = 0.0,
    implementation: Implementation = "plain",
    *,
    z_loss: float = 0.0,
    cap: float | None = None,
) -> Float[Array, ""]:
    """The weighted sum of the cross-entropies between softmax(x tableᵀ) and the targets.

    Label smoothing moves that share of a target's probability evenly onto all tokens (section
    5.4 of the paper). `z_loss` weighs the square of the softmax's log-denominator (Chowdhery et
    al., 2022). `weights` are constants: no gradient flows into them.
    """
    x, targets = x.reshape(-1, x.shape[-1]), targets.reshape(-1)
    weights = jax.lax.stop_gradient(weights).reshape(-1)
    loss = _chunked_loss if is_tuned(implementation) else _plain_loss
    return loss(x, table, targets, weights, Terms(label_smoothing, z_loss, cap))


def _plain_loss(x: Array, table: Array, targets: Array, weights: Array, terms: Terms) -> Array:
    return cross_entropy(wide_dot(x, table.T), targets, weights, terms)


def cross_entropy(logits: Array, targets: Array, weights: Array, terms: Terms) -> Array:
    """The weighted sum over rows of logits, [rows, classes], that exist whole."""
    logits = soft_capped(logits, terms.cap)
    log_total = jax.nn.logsumexp(logits, -1)
    of_target = jnp.take_along_axis(logits, targets[:, None], axis=-1)[:, 0]
    wanted = (1 - terms.smoothing) * of_target + terms.smoothing * logits.mean(-1)
    return jnp.sum(weights * (log_total - wanted + terms.z_loss * log_total**2))


def _loss_and_gradients(
    x: Array, table: Array, targets: Array, weights: Array, terms: Terms
) -> tuple[Array, tuple[Array, Array]]:
    """Forms both gradients while a chunk's logits are at hand. Unused ones are compiled away.

    Each device takes its share of the tokens, and the whole table in their dtype.
    """
    chunked = _of_any_terms if terms.cap or terms.z_loss else _of_cross_entropy_alone

    def own_part(table: Array, x: Array, targets: Array, weights: Array) -> tuple[Array, ...]:
        loss, x_gradient, table_gradient = chunked(x, table, targets, weights, terms)
        return loss[None], x_gradient.astype(x.dtype), table_gradient[None]

    tokens = [padded(each, shards(*AXES)) for each in (x, targets, weights)]
    on_all = on_each_device(own_part, (P(), *[P(AXES)] * 3), P(AXES))
    loss, x_gradient, table_gradient = on_all(table.astype(x.dtype), *tokens)
    return loss.sum(), (x_gradient[: len(x)], table_gradient.sum(0).astype(table.dtype))


def _chunks(array: Array) -> Array:
    count = -(-len(array) // (_CPU_ROWS if on_cpu() else ACCELERATOR_ROWS))
    return padded(array, count).reshape(count, -1, *array.shape[1:])


def _aligned(table: Array) -> Array:
    """The table with rows of zeros up to a size that an accelerator's tiles divide."""
    return table if on_cpu() else padded(table, 128)


def _of_any_terms(
    x: Array, table: Array, targets: Array, weights: Array, terms: Terms
) -> tuple[Array, Array, Array]:
    vocab, table = len(table), _aligned(table)
    columns = as_right_factor(table)

    def add_chunk(table_gradient: Array, chunk: tuple[Array, Array, Array]) -> tuple[Array, tuple]:
        x, scored = chunk[0], chunk[1:]
        of_logits = jax.value_and_grad(lambda each: cross_entropy(each[:, :vocab], *scored, terms))
        loss, slopes = of_logits(wide_dot(x, columns))
        slopes = slopes.astype(x.dtype)
        return table_gradient + transposed_dot(slopes, x), (loss, wide_dot(slopes, table))

    zeros = jnp.zeros_like(table, jnp.promote_types(table.dtype, jnp.float32))
    chunks = _chunks(x), _chunks(targets), _chunks(weights)
    table_gradient, (losses, x_gradient) = jax.lax.scan(add_chunk, zeros, chunks)
    return losses.sum(), jax.lax.collapse(x_gradient, 0, 2)[: len(x)], table_gradient[:vocab]


def _of_cross_entropy_alone(
    x: Array, table: Array, targets: Array, weights: Array, terms: Terms
) -> tuple[Array, Array, Array]:
    """loss = logsumexp(logits) - x · wanted, where wanted is the smoothed target's mean embedding.

    Only the first term needs the logits, which saves passes over them. An accelerator saves the
    pass for each row's maximum too: it subtracts the target's logit plus `_GUESSED_LOSS`. That is
    exact for a token whose loss is below 115 nats, and gives any other at least so much.
    """
    rows, smoothing = _aligned(table), terms.smoothing
    columns, is_real = as_right_factor(rows), jnp.arange(len(rows))[None] < len(table)
    wide = jnp.promote_types(table.dtype, jnp.float32)
    of_target = table[targets].astype(wide)
    is_guessed = not on_cpu() and x.dtype != jnp.float16

    def add_chunk(table_gradient: Array, chunk: tuple[Array, ...]) -> tuple[Array, tuple]:
        x, weights, guess = chunk
        logits = wide_dot(x, columns)
        logits = logits if len(rows) == len(table) else jnp.where(is_real, logits, -jnp.inf)
        peak = guess if is_guessed else logits.max(-1, keepdims=True)
        odds = jnp.exp(jnp.minimum(logits - peak, _MOST_ABOVE))
        total = odds.sum(-1, keepdims=True)
        odds, scale = odds.astype(x.dtype), weights[:, None] / total
        table_gradient += transposed_dot((scale * x).astype(x.dtype), odds)
        return table_gradient, (peak + jnp.log(total), scale * wide_dot(odds, rows))

    guesses = (x * of_target).sum(-1, keepdims=True) + _GUESSED_LOSS
    chunks = _chunks(x), _chunks(weights), _chunks(guesses)
    table_gradient, per_row = jax.lax.scan(add_chunk, jnp.zeros_like(rows.T, wide), chunks)
    log_total, x_gradient = (jax.lax.collapse(part, 0, 2)[: len(x)] for part in per_row)

    wanted = (1 - smoothing) * of_target + smoothing * table.mean(0, wide, keepdims=True)
    weighted = weights[:, None] * x.astype(wide)
    loss = jnp.sum(weights * log_total[:, 0]) - jnp.sum(weighted * wanted)
    x_gradient -= weights[:, None] * wanted
    table_gradient = table_gradient.T[: len(table)]
    table_gradient -= smoothing / len(table) * weighted.sum(0, keepdims=True)
    table_gradient = table_gradient.at[targets].add((smoothing - 1) * weighted)
    return loss, x_gradient, table_gradient


@functools.partial(jax.custom_vjp, nondiff_argnums=(4,))
def _chunked_loss(x: Array, table: Array, targets: Array, weights: Array, terms: Terms) -> Array:
    return _loss_and_gradients(x, table, targets, weights, terms)[0]


def _backward(terms: Terms, gradients: tuple[Array, Array], scale: Array) -> tuple:
    return *((scale * gradient).astype(gradient.dtype) for gradient in gradients), None, None


_chunked_loss.defvjp(_loss_and_gradients, _backward)
