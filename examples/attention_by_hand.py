"""Attention on three word vectors, step by step, and then in one call."""

import jax
import jax.numpy as jnp

import tformer

words = ["the", "river", "bank"]
x = jnp.array([[0.1, 0.0], [0.0, 2.0], [1.0, 1.0]])

scores = x @ x.T / jnp.sqrt(2)  # With no learned matrices, Q = K = V = x.
weights = jax.nn.softmax(scores)  # Each row sums to 1.
context = weights @ x  # "bank" moves towards "river".

assert jnp.allclose(context, tformer.attention(x, x, x), atol=1e-6)
for word, row, vector in zip(words, weights, context, strict=True):
    terms = " + ".join(f"{weight:.2f} {other}" for weight, other in zip(row, words, strict=True))
    print(f"{word:>5} -> {terms} = ({vector[0]:.2f}, {vector[1]:.2f})")
