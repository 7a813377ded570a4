"""A block inside a Flax Linen model. Its whole tree is one Linen parameter."""

import jax
import jax.numpy as jnp
from flax import linen

import tformer

CONFIG = tformer.ModelConfig(d_model=16, d_ff=32, num_heads=2)


class Classifier(linen.Module):
    @linen.compact
    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        params = self.param("block", tformer.init_block, CONFIG)
        key = self.make_rng("dropout") if train else None
        return linen.Dense(3)(tformer.block(params, CONFIG, x, dropout_key=key).mean(-2))


model, x = Classifier(), jax.random.normal(jax.random.key(0), (4, 5, 16))
variables = jax.jit(model.init)(jax.random.key(1), x)


@jax.jit
@jax.grad
def gradient(variables: dict, key: jax.Array) -> jax.Array:
    return jnp.square(jnp.asarray(model.apply(variables, x, True, rngs={"dropout": key}))).mean()


of_block = gradient(variables, jax.random.key(2))["params"]["block"]
assert of_block["self_attention"]["query"]["kernel"].any()
print("The block's gradient has", list(of_block))
