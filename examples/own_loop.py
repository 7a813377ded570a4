"""A training loop of one's own, in plain optax: a language model learns to count."""

import jax
import numpy as np
import optax

import tformer

config = tformer.ModelConfig(
    vocab_size=10, d_model=32, d_ff=64, num_heads=2, encoder_layers=0, decoder_layers=1
)
optimizer = optax.adamw(0.01)
params = tformer.init_model(jax.random.key(0), config)
state = optimizer.init(params)


def loss(params: dict, tokens: jax.Array, key: jax.Array) -> jax.Array:
    logits = tformer.apply_model(params, config, tokens[:, :-1], dropout_key=key)
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


@jax.jit
def step(params: dict, state: optax.OptState, tokens: jax.Array, key: jax.Array) -> tuple:
    updates, state = optimizer.update(jax.grad(loss)(params, tokens, key), state, params)
    return optax.apply_updates(params, updates), state


for number in range(60):
    starts = np.random.default_rng(number).integers(10, size=(16, 1))
    params, state = step(params, state, (starts + np.arange(6)) % 10, jax.random.key(number))

following = tformer.apply_model(params, config, jax.numpy.array([7, 8, 9])).argmax(-1)
assert following.tolist() == [8, 9, 0]
print("After 7, 8, 9 come", following)
