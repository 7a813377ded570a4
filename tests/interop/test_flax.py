import jax
import numpy as np
import optax
import pytest
from flax import linen, nnx

import tformer
from tests.helpers import assert_trees_close, normal, random_params, small_config

X = normal(0, 2, 5, 16)
MASK = (normal(1, 2, 1, 5, 5) > 0) | np.eye(5, dtype=bool)


@pytest.fixture(autouse=True)
def as_flax_needs():
    with jax.numpy_rank_promotion("allow"):
        yield


@pytest.mark.parametrize("broadcast", [True, False])
def test_linen_gets_the_same_from_our_attention_with_its_float_mask_and_dropout(broadcast):
    def apply(**own):
        layer = linen.MultiHeadDotProductAttention(
            2, dropout_rate=0.3, broadcast_dropout=broadcast, deterministic=False, **own
        )
        return layer.init_with_output(
            jax.random.key(0), X, mask=np.float32(MASK), sow_weights=True, mutable=True
        )

    assert_trees_close(apply(attention_fn=tformer.attention_fn), apply(), 1e-5)


@pytest.mark.parametrize("keywords", [{"mask": MASK}, {"mask": MASK, "is_causal": True}, {}])
def test_nnx_gets_the_same_from_our_attention_with_grouped_heads(keywords):
    def apply(**own):
        layer = nnx.MultiHeadAttention(4, 16, num_kv_heads=2, decode=False, rngs=nnx.Rngs(0), **own)
        return layer(X, **keywords)

    assert_trees_close(apply(attention_fn=tformer.attention_fn), apply(), 1e-5)


@pytest.mark.parametrize(
    "module, function, sizes, inputs",
    [
        (tformer.NNXMultiHeadAttention, tformer.multi_head_attention, (), X),
        (tformer.NNXBlock, tformer.block, (), X),
        (tformer.NNXStack, tformer.stack, (2,), X),
        (tformer.NNXModel, tformer.apply_model, (), np.array([3, 1, 4])),
    ],
)
def test_nnx_steps_a_module_as_gradient_descent_steps_its_function(module, function, sizes, inputs):
    config = small_config(encoder_layers=0, decoder_layers=1)
    model = module(config, *sizes, rngs=nnx.Rngs(0))
    model.eval()
    before, optimizer = model.params, nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer):
        optimizer.update(model, nnx.grad(lambda model: model(inputs)[..., 0].sum())(model))

    step(model, optimizer)
    gradient = jax.jit(jax.grad(lambda x: function(x, config, inputs)[..., 0].sum()))(before)
    assert_trees_close(model.params, jax.tree.map(lambda x, g: x - 0.1 * g, before, gradient), 1e-4)


def test_dropout_draws_anew_in_training_and_stops_for_evaluation():
    config = small_config()
    params, call = random_params(tformer.init_block, config), nnx.jit(lambda model: model(X))
    model, plain = (
        tformer.NNXBlock(config, params=params, rngs=nnx.Rngs(0)),
        tformer.block(params, config, X),
    )
    assert not np.allclose(call(model), call(model))
    assert_trees_close(model(X, deterministic=True), plain, 1e-5)
    model.eval()
    assert not np.allclose(model(X, deterministic=False), plain, atol=1e-3)
    assert_trees_close([call(model), tformer.NNXBlock(config, params=params)(X)], [plain] * 2, 1e-5)
