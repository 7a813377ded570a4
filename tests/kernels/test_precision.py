"""A CPU ignores a product's precision, so these read it from the traced program."""

import re

import jax
import jax.numpy as jnp
import pytest

import tformer
from tformer.config.sections import TrainConfig
from tformer.training.feeding import DeviceBatch
from tformer.training.optimizers import optimizer_for
from tformer.training.step import Frozen, compile_step, init_state

SIZE = {"vocab_size": 11, "d_model": 8, "d_ff": 8, "num_heads": 2, "decoder_layers": 1}
TOKENS = jnp.ones((2, 4), jnp.int32)


def precisions(jitted, *arguments):
    """Of each product in the program, as lowered for a GPU."""
    text = jitted.trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()
    products = [line for line in text.splitlines() if "stablehlo.dot_general" in line]
    return {"".join(re.findall(r"precision = \[(\w+)", line)) or "DEFAULT" for line in products}


def gradient_of(implementation, **traits):
    config = tformer.ModelConfig(**SIZE, encoder_layers=1, **traits)
    params = jax.eval_shape(lambda: tformer.init_model(jax.random.key(0), config))

    def total(params):
        return tformer.apply_model(
            params, config, TOKENS, TOKENS, implementation=implementation
        ).sum()

    return jax.jit(jax.grad(total)), params


@pytest.mark.parametrize("implementation", ["plain", "tuned"])
@pytest.mark.parametrize(
    "traits", [{}, {"mixer": "gated_delta", "feed_forward": "experts", "positions": "rotary"}]
)
def test_a_float32_model_and_its_gradient_ask_for_full_precision(implementation, traits):
    assert precisions(*gradient_of(implementation, **traits)) == {"HIGHEST"}


def test_the_users_own_default_wins():
    with jax.default_matmul_precision("tensorfloat32"):
        assert precisions(*gradient_of("tuned", positions="learned")) == {"HIGH"}


@pytest.mark.parametrize(("precision", "wanted"), [("float32", "HIGHEST"), ("bfloat16", "DEFAULT")])
def test_a_step_in_float32_covers_a_users_own_products_and_the_optimizer(precision, wanted):
    def loss(params, batch, keys):
        return (batch["x"] @ params["kernel"]).sum(), 1.0, {}

    train, muon = TrainConfig(precision=precision), tformer.OptimizerConfig(name="muon")
    optimizer = optimizer_for(tformer.Experiment(optimizer=muon))
    state = init_state({"kernel": jnp.ones((4, 4))}, optimizer, train)
    arguments = state, Frozen(), DeviceBatch({"x": jnp.ones((2, 4))}, 2), jax.random.key(0), 1, 0.1
    assert precisions(compile_step(loss, optimizer, train).jitted, *arguments) == {wanted}
