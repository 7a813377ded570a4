import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tformer.kernels.implementation import compiler_options
from tformer.kernels.matmul import matmul, stored_dot


# XLA picks a kernel by shape, and not every kernel takes bfloat16.
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 64, 3), (5, 1, 70), (130, 96, 32), (130, 32, 96)])
def test_the_tuned_product_and_both_gradients_are_numpys(shape, dtype):
    (rows, inputs, outputs), random = shape, np.random.default_rng(0)
    # Their sums of products stay small integers, which bfloat16 holds exactly.
    x, weights, above = (
        random.integers(-1, 2, size).astype(np.float32)
        for size in ((rows, inputs), (inputs, outputs), (rows, outputs))
    )

    def both_ways(x, weights, above):
        y, backward = jax.vjp(lambda *factors: matmul(*factors, "tuned"), x, weights)
        return y, *backward(above)

    compiled = jax.jit(both_ways, compiler_options=compiler_options("tuned"))
    found = compiled(x.astype(dtype), weights, above.astype(dtype))
    for actual, expected in zip(found, (x @ weights, above @ weights.T, x.T @ above), strict=True):
        np.testing.assert_array_equal(actual.astype(np.float32), expected)


def test_every_product_of_the_backward_pass_stays_in_bfloat16():
    def total(x, weights):
        return jnp.square(matmul(x, weights, "tuned").astype(jnp.float32)).sum()

    step = jax.jit(jax.grad(total, (0, 1)), compiler_options=compiler_options("tuned"))
    text = step.lower(jnp.ones((256, 128), jnp.bfloat16), jnp.ones((128, 64))).compile().as_text()
    products = [line for line in text.splitlines() if " dot(" in line]
    if jax.default_backend() != "cpu":
        pytest.skip("other compilers lay their products out as they like")
    # XLA widens any other form to float32.
    usual = "lhs_contracting_dims={1}, rhs_contracting_dims={0}"
    assert len(products) == 3 and all(usual in line for line in products)


@pytest.mark.parametrize("rows", [(), (1,), (2, 3), (64,), (65,)])
def test_the_product_with_a_table_is_numpys_for_few_rows_and_for_many(rows):
    random = np.random.default_rng(0)
    x, table = (random.integers(-3, 4, (*n, 5)).astype(np.float32) for n in (rows, (11,)))
    np.testing.assert_array_equal(
        jax.jit(stored_dot, static_argnums=2)(x, table, True), x @ table.T
    )


@pytest.mark.parametrize("rows", [1, 2])
def test_adding_a_bias_to_few_rows_does_not_make_a_cpu_transpose_the_table(rows):
    if jax.default_backend() != "cpu":
        pytest.skip("other compilers lay their products out as they like")
    logits = jax.jit(lambda x, table, bias: stored_dot(x, table, True) + bias)
    text = logits.lower(jnp.ones((rows, 64)), jnp.ones((999, 64)), jnp.ones((rows, 999)))
    assert "f32[64,999]" not in text.compile().as_text()
