"""A training step with 2 of 16 experts, against a dense one of the same active size.

python -m benchmarks.experts
"""

from unittest import mock

import jax
import jax.numpy as jnp

from benchmarks.decoder_step import BASE, Step, median_seconds
from tformer import ModelConfig
from tformer.devices.allocator import keep_freed_memory
from tformer.kernels import routing

_SHAPE = 16, 256  # Rows, and their length.


def with_ragged_dot(
    network: routing.Network, weights: routing.Weights, x: jax.Array, chosen: jax.Array
) -> jax.Array:
    """What `in_sorted_blocks` computes, with JAX's own grouped matmul."""
    order = jnp.argsort(chosen.ravel())
    loads = jnp.bincount(chosen.ravel(), length=len(weights["gate"]))
    outputs = network(
        lambda name, x: jax.lax.ragged_dot(x, weights[name], loads), x[order // chosen.shape[1]]
    )
    return outputs[jnp.argsort(order)].reshape(*chosen.shape, -1)


def main() -> None:
    """Prints a row for each contender."""
    keep_freed_memory()
    sparse = dict(feed_forward="experts", num_experts=16, active_experts=2, d_ff=BASE["d_ff"] // 2)
    steps = {"dense": Step(ModelConfig(**BASE), *_SHAPE)}
    steps["experts"] = Step(ModelConfig(**BASE | sparse), *_SHAPE)
    seconds = median_seconds(steps, rounds=7)
    with mock.patch.object(routing, "in_sorted_blocks", with_ragged_dot):
        steps["experts with ragged_dot"] = ragged = Step(ModelConfig(**BASE | sparse), *_SHAPE)
    seconds |= median_seconds({"experts with ragged_dot": ragged}, rounds=1)
    for name, step in steps.items():
        ratio = seconds[name] / seconds["dense"]
        print(
            f"{name}: {seconds[name]:.3f} s, {ratio:.2f}× the dense step; {step.megabytes:.0f} MB"
        )


if __name__ == "__main__":
    main()
