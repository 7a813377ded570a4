"""Each kernel beside its plain twin, with inputs whose sizes fill no tile or chunk evenly."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from tformer.config.model import ModelConfig
from tformer.kernels.delta_rule import gated_delta_rule
from tformer.kernels.dropout import dropout
from tformer.kernels.fused_attention import TRIALS
from tformer.kernels.implementation import Implementation
from tformer.kernels.matmul import matmul, sum_of_matmuls
from tformer.kernels.routing import Linear, Weights, routed
from tformer.kernels.vocabulary_loss import vocabulary_loss
from tformer.layers.attention_kernels import softmax_attention
from tformer.layers.call import Call
from tformer.layers.masks import MaskRule

HEAD_WIDTH = 64


class Twins(NamedTuple):
    """Two functions that should agree on `activations` of each dtype and on float32 `weights`."""

    name: str
    kernel: Callable
    plain: Callable
    activations: tuple
    weights: tuple = ()
    dtypes: tuple[str, ...] = ("float32", "bfloat16")
    noise: float = 0.0  # By so much they may differ at random, beyond rounding.


def all_twins(attention_kernels: list[Implementation]) -> Iterator[Twins]:
    """The twins of every kernel, with these kernels for attention."""
    x, y, matrix, other = _normal((3, 67, 96), (3, 67, 40), (96, 200), (40, 200))
    yield Twins("matmul", *_tuned_and_plain(matmul), (x,), (matrix,))
    yield Twins("sum of matmuls", *_tuned_and_plain(_sum_of_matmuls), (x, y), (matrix, other))
    dropouts = _tuned_and_plain(_dropout_shares)
    yield Twins("dropout's rate", *dropouts, (1.0,), dtypes=("float32",), noise=0.01)
    yield from _vocabulary_losses()
    for kernel in attention_kernels:
        yield from _attentions(kernel)
    yield _delta_rule()
    yield _routing()


def attend(kernel: Implementation, rule: MaskRule, query: Array, key: Array, value: Array) -> Array:
    """Attention in heads of `HEAD_WIDTH`, without the projections around it."""
    call = Call(implementation=kernel, mask_rule=rule)
    return softmax_attention({}, ModelConfig(d_k=HEAD_WIDTH), query, key, value, call)


def _normal(*shapes: tuple[int, ...]) -> tuple[np.ndarray, ...]:
    generator = np.random.default_rng(0)
    return tuple(generator.standard_normal(shape, np.float32) for shape in shapes)


def _tuned_and_plain(function: Callable) -> tuple[Callable, Callable]:
    tuned, plain = (functools.partial(function, implementation=x) for x in ("tuned", "plain"))
    return tuned, plain


def _sum_of_matmuls(x: Array, y: Array, matrix: Array, other: Array, **how: Any) -> Array:
    return sum_of_matmuls(x, matrix, y, other, **how)


def _dropout_shares(x: Array, implementation: Implementation) -> tuple[Array, Array]:
    """The share of zeros and the mean, among four million copies of x."""
    y = dropout(jnp.full(2**22, x), 0.25, jax.random.key(0), implementation)
    return (y == 0).mean(), y.mean()


def _vocabulary_losses() -> Iterator[Twins]:
    tokens, vocabulary = 4501, 1003
    x, table, weights = _normal((tokens, 64), (vocabulary, 64), (tokens,))
    targets = np.random.default_rng(0).integers(vocabulary, size=tokens)
    scored = {"targets": targets, "weights": np.maximum(weights, 0), "label_smoothing": 0.1}
    for name, terms in {"": {}, ", z-loss and cap": {"z_loss": 0.01, "cap": 3.0}}.items():
        loss = functools.partial(vocabulary_loss, **scored, **terms)  # type: ignore[arg-type]
        yield Twins(f"vocabulary loss{name}", *_tuned_and_plain(loss), (x,), (table / 8,))


def _attentions(kernel: Implementation) -> Iterator[Twins]:
    """The twins of attention on packed rows. In cross-attention, some queries have no key."""
    ids = jnp.array([np.repeat([1, 2, 0], [140, 120, 41]), np.repeat([0, 1], [9, 292])])
    memory_ids = jnp.array([np.repeat([1, 2, 0], [30, 30, 17]), np.zeros(77, int)])
    rule = functools.partial(MaskRule, queries=301, keys=301, query_ids=ids, key_ids=ids)
    rules = {
        "unmasked": rule(query_ids=None, key_ids=None),
        "causal": rule(causal=True, query_ids=None, key_ids=None),
        "packed": rule(causal=True),
        "window": rule(window=50),
        "cross": rule(keys=77, key_ids=memory_ids),
    }
    dtypes = ("bfloat16",) if kernel == "cudnn" else ("float32", "bfloat16")
    for name, each in rules.items():
        fast, plain = (functools.partial(attend, path, each) for path in (kernel, "plain"))
        shapes = [(2, 4, length, HEAD_WIDTH) for length in (each.queries, each.keys, each.keys)]
        yield Twins(f"{kernel}, {name}", fast, plain, _normal(*shapes), dtypes=dtypes)
        if name == "packed":
            together = jax.vmap(fast, axis_name=TRIALS), jax.vmap(plain)
            trials = _normal(*[(3, *shape) for shape in shapes])
            yield Twins(f"{kernel}, under vmap", *together, trials, dtypes=dtypes[-1:])


def _delta_rule() -> Twins:
    length, width = 101, 32
    query, key, value, decay, beta = _normal(*[(length, width)] * 3, (length,), (length,))
    key /= np.linalg.norm(key, axis=-1, keepdims=True)
    resets, empty = jnp.isin(jnp.arange(length), jnp.array([32, 70])), jnp.zeros((width, width))

    def next_state(state: Array, token: tuple) -> tuple[Array, Array]:
        query, key, value, log_alpha, beta, resets = token
        state *= jnp.where(resets, 0, jnp.exp(log_alpha))
        state += jnp.outer(key, beta * (value - key @ state))
        return state, query @ state

    def token_by_token(*tokens: Array) -> tuple[Array, Array]:
        state, outputs = jax.lax.scan(next_state, empty, (*tokens, resets))
        return outputs, state

    in_chunks = functools.partial(gated_delta_rule, resets=resets, state=empty)
    tokens = query, key, value, -0.1 * decay**2, 1 / (1 + np.exp(beta))
    return Twins("delta rule", in_chunks, token_by_token, tokens, dtypes=("float32",))


def _routing() -> Twins:
    tokens, experts = 333, 8
    x, scores, expand, contract = _normal(
        (tokens, 64), (tokens, experts), (experts, 64, 96), (experts, 96, 64)
    )
    chosen = jnp.asarray(scores.argsort()[:, :2])

    def network(linear: Linear, x: Array) -> Array:
        return linear("contract", jax.nn.silu(linear("expand", x)))

    def chosen_experts(x: Array, gates: Array, weights: Weights) -> Array:
        return routed(network, weights, x, chosen, gates)

    def all_experts(x: Array, gates: Array, weights: Weights) -> Array:
        outputs = jax.vmap(lambda own: network(lambda name, x: x @ own[name], x))(weights)
        return jnp.einsum("tk,tke,etd->td", gates, jax.nn.one_hot(chosen, experts), outputs)

    weights = {"expand": expand / 8, "contract": contract / 8}
    return Twins("routing", chosen_experts, all_experts, (x, scores[:, :2]), (weights,))
