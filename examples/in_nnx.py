"""A block inside a Flax NNX model, trained by NNX's own optimizer."""

import jax
import optax
from flax import nnx

import tformer


class Classifier(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        config = tformer.ModelConfig(d_model=16, d_ff=32, num_heads=2)
        self.block, self.head = tformer.NNXBlock(config, rngs=rngs), nnx.Linear(16, 2, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.head(self.block(x).mean(-2))


x = jax.random.normal(jax.random.key(0), (32, 5, 16))
labels = (x[..., 0].sum(-1) > 0).astype(int)
model = Classifier(nnx.Rngs(0))
optimizer = nnx.Optimizer(model, optax.adam(0.01), wrt=nnx.Param)


@nnx.jit
def step(model: Classifier, optimizer: nnx.Optimizer) -> None:
    def loss(model: Classifier) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(model(x), labels).mean()

    optimizer.update(model, nnx.grad(loss)(model))


for _ in range(50):
    step(model, optimizer)
model.eval()  # No more dropout.
accuracy = (model(x).argmax(-1) == labels).mean()
assert accuracy > 0.9
print(f"Accuracy {accuracy:.2f}")
