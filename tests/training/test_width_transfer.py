"""The coordinate check of Yang et al. (2022)."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import tformer
from tformer.training.optimizers import optimizer_for

TOKENS = np.random.RandomState(0).randint(32, size=(8, 17))


def sizes(name, width, mup_base_width):
    """How far four steps move the logits and the block's output, as root mean squares."""
    seen = []

    def noting_norm(params, config, x, call):
        seen.append(x)
        return x * jax.lax.rsqrt((x**2).mean(-1, keepdims=True) + 1e-6)

    config = tformer.ModelConfig(
        **dict(
            vocab_size=32, d_model=width, d_ff=2 * width, num_heads=4, mup_base_width=mup_base_width
        ),
        **dict(encoder_layers=0, decoder_layers=1, norm_placement="pre", norm="noting"),
        tie_embeddings=False,
        own_layers=[tformer.Layer("noting", lambda key, config: {}, noting_norm)],
    )
    experiment = tformer.Experiment(model=config, optimizer=tformer.OptimizerConfig(name=name))
    optimizer = optimizer_for(experiment)(0.02)

    def forward(params):
        logits = tformer.apply_model(params, config, TOKENS[:, :-1])
        loss = optax.softmax_cross_entropy_with_integer_labels(logits, TOKENS[:, 1:]).mean()
        return loss, (logits, seen[-1])

    def step(state, _):
        gradient, activations = jax.grad(forward, has_aux=True)(state[0])
        updates, moments = optimizer.update(gradient, state[1], state[0])
        return (optax.apply_updates(state[0], updates), moments), activations

    @jax.jit
    def changes(key):
        params = tformer.init_model(key, config)
        _, found = jax.lax.scan(step, (params, optimizer.init(params)), length=5)
        return jnp.array([jnp.sqrt(jnp.mean((x[-1] - x[0]) ** 2)) for x in found])

    return np.asarray(changes(jax.random.key(0)))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["adam", "muon"])
def test_activations_move_alike_at_any_width_under_mup_and_grow_with_it_otherwise(name):
    narrow = sizes(name, 64, 64)
    assert sizes(name, 512, 64) / narrow == pytest.approx([1, 1], abs=0.35)
    assert (sizes(name, 512, None) / sizes(name, 64, None) > 2).all()
