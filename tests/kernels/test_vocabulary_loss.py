import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from tests.helpers import assert_trees_close, normal
from tformer.kernels.vocabulary_loss import vocabulary_loss


def case(rows, vocab=37):
    random = np.random.default_rng(0)
    targets, weights = random.integers(vocab, size=rows), random.integers(3, size=rows) / 2
    return normal(0, rows, 8), normal(1, vocab, 8), targets, weights.astype(np.float32)


@pytest.mark.parametrize("implementation", ["plain", "tuned"])
@pytest.mark.parametrize("rows, smoothing", [(5, 0.0), (601, 0.1)])
def test_loss_and_gradients_match_optax(implementation, rows, smoothing):
    x, table, targets, weights = case(rows)

    def reference(x, table):
        labels = optax.smooth_labels(jax.nn.one_hot(targets, len(table)), smoothing)
        return 0.3 * jnp.sum(weights * optax.softmax_cross_entropy(x @ table.T, labels))

    def ours(x, table):
        return 0.3 * vocabulary_loss(x, table, targets, weights, smoothing, implementation)

    expected = jax.jit(jax.value_and_grad(reference, (0, 1)))(x, table)
    assert_trees_close(jax.jit(jax.value_and_grad(ours, (0, 1)))(x, table), expected, 5e-5)
    assert_trees_close(jax.jit(ours)(x, table), expected[0], 1e-5)


def test_the_tuned_loss_never_holds_all_logits():
    x, table, targets, weights = case(16384, vocab=999)

    def program(implementation):
        gradient = jax.grad(vocabulary_loss, (0, 1))
        return str(
            jax.make_jaxpr(lambda: gradient(x, table, targets, weights, 0.1, implementation))()
        )

    assert "16384,999" in program("plain")
    assert "16384,999" not in program("tuned")


def test_large_logits_do_not_overflow():
    x, table, targets, weights = case(5)
    tuned, plain = (
        vocabulary_loss(1e3 * x, table, targets, weights, 0.1, i) for i in ("tuned", "plain")
    )
    assert_trees_close(tuned, plain, 1e-5)
