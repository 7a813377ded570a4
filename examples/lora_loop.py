"""LoRA in a training loop of one's own: adapters of rank 4 teach a frozen model to count."""

import jax
import numpy as np
import optax

import tformer

config = tformer.ModelConfig(
    vocab_size=10, d_model=32, d_ff=64, num_heads=2, encoder_layers=0, decoder_layers=2
)
base = tformer.init_model(jax.random.key(0), config)  # Or tformer.load(NAME).params.
adapters = tformer.init_lora(jax.random.key(1), base, rank=4)
optimizer = optax.adamw(0.01)
state = optimizer.init(adapters)


def loss(adapters: dict, base: dict, tokens: jax.Array) -> jax.Array:
    logits = tformer.apply_model(tformer.with_lora(base, adapters), config, tokens[:, :-1])
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


@jax.jit
def step(adapters: dict, state: optax.OptState, base: dict, tokens: jax.Array) -> tuple:
    updates, state = optimizer.update(jax.grad(loss)(adapters, base, tokens), state, adapters)
    return optax.apply_updates(adapters, updates), state


for number in range(150):
    starts = np.random.default_rng(number).integers(10, size=(16, 1))
    adapters, state = step(adapters, state, base, (starts + np.arange(6)) % 10)

merged = tformer.merge_lora(tformer.with_lora(base, adapters))  # Plain parameters again.
following = tformer.apply_model(merged, config, jax.numpy.array([7, 8, 9])).argmax(-1)
assert following.tolist() == [8, 9, 0]
print("After 7, 8, 9 come", following)
