"""`vmap` over examples gives each its own gradient, and over parameters an ensemble."""

import jax
import jax.numpy as jnp
import optax

import tformer

config = tformer.ModelConfig(
    vocab_size=10, d_model=16, d_ff=32, num_heads=2, encoder_layers=0, decoder_layers=1
)
tokens = jax.random.randint(jax.random.key(0), (4, 6), 0, 10)
members = jax.vmap(lambda key: tformer.init_model(key, config))(
    jax.random.split(jax.random.key(1), 3)
)
first = jax.tree.map(lambda x: x[0], members)


def loss(params: dict, tokens: jax.Array) -> jax.Array:
    logits = tformer.apply_model(params, config, tokens[..., :-1])
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[..., 1:]).mean()


each = jax.jit(jax.vmap(jax.grad(loss), in_axes=(None, 0)))(first, tokens)
whole = jax.jit(jax.grad(loss))(first, tokens)
assert jnp.allclose(each["embedding"]["tokens"].mean(0), whole["embedding"]["tokens"], atol=1e-3)
print("Each example's gradient norm:", jax.vmap(optax.tree.norm)(each))

logits = jax.jit(jax.vmap(lambda params: tformer.apply_model(params, config, tokens)))(members)
print("The ensemble's next tokens:", jax.nn.softmax(logits).mean(0)[:, -1].argmax(-1))
