import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen

import tformer
from tests.helpers import assert_trees_close, normal, random_params, small_config
from tformer import InputError, attention, attention_weights

QKV = tuple(
    normal(seed, 3, *shape).astype(np.float64)
    for seed, shape in enumerate([(4, 8), (5, 8), (5, 6)])
)
MASK = (normal(3, 3, 4, 5) > 0) | np.eye(4, 5, dtype=bool)


def numpy_attention(query, key, value, mask=MASK, scale=8**-0.5, bias=0):
    odds = np.exp(query @ key.swapaxes(-1, -2) * scale + bias) * mask
    return odds / odds.sum(-1, keepdims=True) @ value


def numpy_derivative(directions):
    """The complex-step derivative, which is exact to rounding."""
    moved = (x + 1e-30j * direction for x, direction in zip(QKV, directions, strict=True))
    return numpy_attention(*moved).imag / 1e-30


@pytest.fixture
def float64():
    with jax.enable_x64():
        yield


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit, jax.vmap])
def test_attention_matches_numpy_in_float64(float64, transform):
    context = transform(attention)(*QKV, MASK)
    assert context.dtype == np.float64
    assert_trees_close(context, numpy_attention(*QKV), 1e-12)


def test_jvp_matches_numpy_in_float64(float64):
    directions = tuple(normal(9, *x.shape).astype(np.float64) for x in QKV)
    _, change = jax.jvp(lambda *qkv: attention(*qkv, MASK), QKV, directions)
    assert_trees_close(change, numpy_derivative(directions), 1e-12)


def test_every_element_of_the_gradient_matches_numpy_in_float64(float64):
    weights = normal(7, 3, 4, 6)
    gradients = jax.grad(lambda qkv: jnp.sum(attention(*qkv, MASK) * weights))(QKV)
    for which, gradient in enumerate(map(np.asarray, gradients)):
        for index in np.ndindex(gradient.shape):
            directions = [np.zeros_like(x) for x in QKV]
            directions[which][index] = 1
            expected = np.sum(numpy_derivative(directions) * weights)
            assert gradient[index] == pytest.approx(expected, abs=1e-12)


def test_scale_and_bias_enter_before_the_softmax(float64):
    bias = normal(5, 4, 5)
    expected = numpy_attention(*QKV, mask=True, scale=0.7, bias=bias)
    assert_trees_close(attention(*QKV, scale=0.7, bias=bias), expected, 1e-12)


def test_a_row_with_no_keys_gives_zeros_and_finite_gradients():
    mask = np.arange(5) < np.array([3, 0, 5])[:, None, None]
    assert not attention(*QKV, mask)[1].any()
    gradients = jax.grad(lambda qkv: attention(*qkv, mask).sum())(QKV)
    assert all(np.isfinite(gradient).all() for gradient in gradients)
    assert_trees_close(attention_weights(*QKV[:2], mask).sum(-1)[:, 0], np.array([1, 0, 1]), 1e-6)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16])
def test_true_means_may_attend_and_the_dtype_is_kept(dtype):
    ones, values = jnp.ones((2, 1), dtype), jnp.array([[1], [9]], dtype)
    context = attention(ones[:1], ones, values, jnp.array([True, False]))
    assert context.item() == 1 and context.dtype == dtype


def test_a_float_mask_is_refused_by_name():
    with pytest.raises(InputError, match="mask must be boolean.*float32"):
        attention(*QKV, MASK.astype(np.float32))
    config = small_config()
    params = random_params(tformer.init_block, config)
    with pytest.raises(InputError, match="mask must be boolean"):
        tformer.block(params, config, normal(0, 3, 16), causal=True, mask=np.ones((3, 3)))


def test_shapes_that_do_not_fit_are_named():
    with pytest.raises(InputError, match="one d_k"):
        attention(QKV[0], QKV[2], QKV[2])
    with pytest.raises(InputError, match="5 keys need as many values"):
        attention(QKV[0], QKV[1], QKV[0])
    with pytest.raises(InputError, match=r"5 keys\], not \(7,\)"):
        attention(*QKV, np.ones(7, bool))


def test_multi_head_attention_is_the_one_head_function_under_vmap():
    config = small_config(num_heads=3, d_k=4, d_v=7)
    params = random_params(tformer.init_multi_head_attention, config)
    x, memory = normal(0, 4, 16), normal(1, 5, 16)

    def heads(name, vectors):
        return (vectors @ params[name]["kernel"] + params[name]["bias"]).reshape(
            len(vectors), 3, -1
        )

    each = jax.vmap(attention, (1, 1, 1, None), 1)
    context = np.asarray(
        each(heads("query", x), heads("key", memory), heads("value", memory), MASK[0])
    )
    expected = context.reshape(4, 21) @ params["output"]["kernel"] + params["output"]["bias"]
    actual = tformer.multi_head_attention(params, config, x, memory, mask=MASK[0])
    assert_trees_close(actual, expected, 1e-5)


def test_causal_self_attention_matches_flax():
    config, x = small_config(), normal(0, 3, 5, 16)
    params = random_params(tformer.init_multi_head_attention, config)
    theirs = {
        name: {"kernel": p["kernel"].reshape(16, 2, 8), "bias": p["bias"].reshape(2, 8)}
        for name, p in params.items()
    }
    theirs["out"] = params["output"] | {"kernel": theirs.pop("output")["kernel"].reshape(2, 8, 16)}
    mask = linen.make_causal_mask(x[..., 0])
    expected = linen.MultiHeadAttention(2).apply({"params": theirs}, x, mask=mask)
    assert_trees_close(tformer.multi_head_attention(params, config, x, causal=True), expected, 1e-5)


def test_attention_dropout_is_off_by_default_and_needs_a_key():
    params, x = random_params(tformer.init_multi_head_attention, small_config()), normal(0, 5, 16)

    def run(key, **changes):
        return tformer.multi_head_attention(params, small_config(**changes), x, dropout_key=key)

    np.testing.assert_array_equal(run(jax.random.key(0)), run(None))
    np.testing.assert_array_equal(run(None, attention_dropout=0.5), run(None))
    assert not np.allclose(run(jax.random.key(0), attention_dropout=0.5), run(None))


def test_a_bias_of_minus_infinity_masks():
    mask = MASK & (np.arange(4) > 0)[:, None]
    assert_trees_close(
        attention(*QKV, bias=np.where(mask, 0, -np.inf)), attention(*QKV, mask), 1e-6
    )


@pytest.mark.parametrize(
    "arguments, message",
    [
        (dict(mask=np.ones((2, 1, 3, 3), bool)), "no axis for heads"),
        (
            dict(mask=np.ones((2, 3), bool)),
            r"3 queries, 3 keys\], not \(2, 3\).*mask\[:, None, :\]",
        ),
        (dict(x=normal(0, 3, 8)), r"x must be \[..., length, 16\]"),
        (dict(memory=normal(0, 16)), "memory must be"),
        (dict(segment_ids=[1, 1]), r"segment ids have \(2,\)"),
    ],
)
def test_multi_head_attention_names_a_shape_that_does_not_fit(arguments, message):
    params = random_params(tformer.init_multi_head_attention, small_config())
    with pytest.raises(InputError, match=message):
        tformer.multi_head_attention(
            params, small_config(), **dict(x=normal(0, 2, 3, 16)) | arguments
        )
