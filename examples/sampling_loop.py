"""A sampling loop of one's own, compiled whole under `lax.scan`, with the public KV cache."""

import jax
import jax.numpy as jnp

import tformer

config = tformer.ModelConfig(
    vocab_size=50, d_model=32, d_ff=64, num_heads=2, encoder_layers=0, decoder_layers=2
)
params = tformer.init_model(jax.random.key(0), config)
NEW_TOKENS = 8


@jax.jit
def sample(params: dict, prompts: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The new tokens, and the logits from which each was drawn."""
    batch, length = prompts.shape
    cache = tformer.init_cache(params, config, batch, capacity=length + NEW_TOKENS)
    logits, cache = tformer.decode_step(params, config, cache, prompts)

    def step(carry: tuple, key: jax.Array) -> tuple[tuple, tuple]:
        cache, logits = carry
        tokens = jax.random.categorical(key, logits)
        next_logits, cache = tformer.decode_step(params, config, cache, tokens[:, None])
        return (cache, next_logits[:, 0]), (tokens, logits)

    keys = jax.random.split(key, NEW_TOKENS)
    _, drawn = jax.lax.scan(step, (cache, logits[:, -1]), keys)
    return jax.tree.map(lambda x: x.swapaxes(0, 1), drawn)


prompts = jnp.array([[1, 2, 3], [7, 7, 7]])
tokens, logits = sample(params, prompts, jax.random.key(1))

full_pass = tformer.apply_model(params, config, jnp.hstack([prompts, tokens]))
assert jnp.allclose(logits, full_pass[:, 2:-1], atol=1e-2)
print(tokens)
