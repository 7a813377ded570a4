"""A block inside an Equinox model: its tree is a field like any other. Needs `equinox`."""

import equinox as eqx
import jax

import tformer

CONFIG = tformer.ModelConfig(d_model=16, d_ff=32, num_heads=2)


class Regressor(eqx.Module):
    block: dict
    head: eqx.nn.Linear

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.head(tformer.block(self.block, CONFIG, x).mean(0))


@eqx.filter_jit
@eqx.filter_value_and_grad
def loss(model: Regressor, x: jax.Array) -> jax.Array:
    return ((jax.vmap(model)(x) - 1) ** 2).mean()


keys = jax.random.split(jax.random.key(0), 3)
model = Regressor(tformer.init_block(keys[0], CONFIG), eqx.nn.Linear(16, "scalar", key=keys[1]))
x = jax.random.normal(keys[2], (4, 5, 16))
before, gradient = loss(model, x)
after, _ = loss(eqx.apply_updates(model, jax.tree.map(lambda g: -0.01 * g, gradient)), x)
assert after < before
print(f"One step takes the loss from {before:.3f} to {after:.3f}")
