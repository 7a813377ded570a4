import re

import jax
import jax.numpy as jnp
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


class RoundingEinsum(linen.Module):
    """An einsum on operands rounded to eighths, with a parameter, as a quantizing one has."""

    @linen.compact
    def __call__(self, equation, *operands):
        gain = self.param("gain", linen.initializers.constant(1.5), ())
        return gain * jnp.einsum(equation, *(jnp.round(8 * x) / 8 for x in operands))


def test_linen_gets_the_same_from_our_attention_with_its_einsum_hooks():
    def apply(**own):
        layer = linen.MultiHeadDotProductAttention(
            2,
            qk_attn_weights_einsum_cls=RoundingEinsum,
            attn_weights_value_einsum_cls=RoundingEinsum,
            **own,
        )
        return layer.init_with_output(
            jax.random.key(0), X, mask=MASK, sow_weights=True, mutable=True
        )

    assert_trees_close(apply(attention_fn=tformer.attention_fn), apply(), 1e-5)


def rounding_einsum(equation, *operands):
    return RoundingEinsum().apply({"params": {"gain": np.float32(1.5)}}, equation, *operands)


HOOKS = {"qk_attn_weights_einsum": rounding_einsum, "attn_weights_value_einsum": rounding_einsum}
QKV = normal(2, 2, 5, 3, 8), normal(3, 2, 7, 3, 8), normal(4, 2, 7, 3, 4)


@pytest.mark.parametrize("keywords", [HOOKS, {"precision": ("highest", "default")}])
def test_a_bias_counts_once_beside_hooks_or_a_precision_and_masks_where_it_is_infinite(keywords):
    bias = np.array(normal(5, 3, 5, 7))
    bias[:, 0], bias[:, :, 2] = -np.inf, -np.inf
    ours = tformer.attention_fn(*QKV, bias, **keywords)
    theirs = linen.dot_product_attention(*QKV, bias, **keywords)
    assert_trees_close(ours[:, 1:], theirs[:, 1:], 1e-5)
    assert not ours[:, 0].any()  # Flax gives NaN for the query that may attend to nothing.


@pytest.mark.parametrize(
    "precision",
    ["high", jax.lax.Precision.DEFAULT, ("high", "default"), tuple(jax.lax.Precision)[:2]],
    ids=str,
)
def test_both_products_have_the_precision_that_flax_gives_them(precision):
    def precisions(attend):
        """Read from the program, because a CPU computes the same at every precision."""
        program = jax.jit(lambda *qkv: attend(*qkv, precision=precision)).lower(*QKV).as_text()
        return re.findall(r"dot_general.* precision = (\[.*?\])", program)

    theirs = precisions(linen.dot_product_attention)
    assert len(theirs) == 2 and precisions(tformer.attention_fn) == theirs


def test_a_precision_beside_einsum_hooks_is_refused_as_in_flax():
    with pytest.raises(ValueError, match="mutually exclusive"):
        linen.dot_product_attention(*QKV, precision="high", **HOOKS)
    with pytest.raises(tformer.InputError, match="would ignore precision"):
        tformer.attention_fn(*QKV, precision="high", **HOOKS)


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
