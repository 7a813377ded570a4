import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import tformer
from tests.helpers import MODERN, assert_trees_close, pair, random_params, small_config
from tformer.data.batches import lay_out
from tformer.tasks.loss import token_loss

# Packed pairs, padding, and a row of nothing but padding.
ROWS = [[pair([3, 4, 2], [5, 2]), pair([6, 2], [7, 8, 9, 2])], [pair([9, 2], [4, 4, 2])]]
BATCH = lay_out(ROWS, 3, (6, 7))


def loss_and_gradient(config, dtype, implementation, batch=BATCH):
    loss = token_loss(config, 0.1, dtype, implementation)
    params = random_params(tformer.init_model, config)
    return jax.jit(jax.value_and_grad(lambda params: loss(params, batch, None)[0]))(params)


@pytest.mark.parametrize("traits", [{}, MODERN], ids=["paper", "modern"])
def test_the_tuned_model_has_the_plain_ones_loss_and_gradients(traits):
    config = small_config(d_k=4, d_v=6, encoder_layers=1, **traits)
    expected = loss_and_gradient(config, jnp.float32, "plain")
    assert_trees_close(loss_and_gradient(config, jnp.float32, "tuned"), expected, 2e-5)


@pytest.mark.parametrize(
    "traits", [MODERN, {"positions": "alibi", "window": 9}], ids=["modern", "window"]
)
def test_causal_attention_in_halves_has_the_plain_loss_and_gradients(traits):
    ids = np.random.default_rng(0).integers(3, 10, 70).tolist()
    rows = [[pair([3, 2], ids[:20]), pair([6, 2], ids[20:64])], [pair([9, 2], ids[:67])]]
    config, batch = small_config(encoder_layers=1, **traits), lay_out(rows, 2, (6, 67))
    expected = loss_and_gradient(config, jnp.float32, "plain", batch)
    assert_trees_close(loss_and_gradient(config, jnp.float32, "tuned", batch), expected, 2e-4)


@pytest.mark.parametrize("implementation", ["plain", "tuned"])
def test_bfloat16_stays_near_float32_and_gives_float32_gradients(implementation):
    config = small_config(encoder_layers=1, decoder_layers=1)
    exact_loss, exact = loss_and_gradient(config, jnp.float32, "plain")
    loss, gradient = loss_and_gradient(config, jnp.bfloat16, implementation)
    assert {leaf.dtype for leaf in jax.tree.leaves(gradient)} == {np.dtype("float32")}
    assert float(loss) == pytest.approx(float(exact_loss), rel=0.01)
    assert 0 < optax.tree.norm(optax.tree.sub(gradient, exact)) < 0.05 * optax.tree.norm(exact)
