import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tformer import InputError
from tformer.kernels.dropout import dropout

both = pytest.mark.parametrize("implementation", ["plain", "tuned"])


def kept(key, rate, implementation, shape=(512, 512)):
    return np.asarray(dropout(jnp.ones(shape), rate, key, implementation)) != 0


@both
@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_masks_look_like_independent_coin_flips(implementation, rate):
    mask = kept(jax.random.key(0), rate, implementation)
    z = (mask - (1 - rate)) / np.sqrt(rate * (1 - rate))
    assert abs(z.mean()) < 4 / 512
    for axis in (0, 1):
        assert z.mean(axis).std() * np.sqrt(512) == pytest.approx(1, abs=0.12)
    # The correlation at every lag, with itself and with another key's mask, stays within noise.
    other = (kept(jax.random.key(1), rate, implementation) - (1 - rate)) / np.sqrt(
        rate * (1 - rate)
    )
    for second in (z, other):
        spectrum = np.fft.rfft(z.ravel()) * np.fft.rfft(second.ravel()).conj()
        assert np.abs(np.fft.irfft(spectrum)[1:]).max() / 512 < 6


@both
def test_kept_values_and_gradients_are_scaled_up(implementation):
    x, key = jnp.full((8, 64), 3.0), jax.random.key(0)
    mask = kept(key, 0.25, implementation, x.shape)
    np.testing.assert_allclose(dropout(x, 0.25, key, implementation), 4 * mask, 1e-6)
    gradient = jax.grad(lambda x: dropout(x, 0.25, key, implementation).sum())(x)
    np.testing.assert_allclose(gradient, mask / 0.75, 1e-6)


@both
@pytest.mark.parametrize("make_key", [jax.random.key, jax.random.PRNGKey])
def test_a_rows_mask_depends_on_its_own_key_alone(implementation, make_key):
    keys = jax.random.split(make_key(0), 4)
    together = kept(keys, 0.5, implementation, (4, 6, 8))
    np.testing.assert_array_equal(together[2], kept(keys[2], 0.5, implementation, (6, 8)))
    assert (together[0] != together[1]).any()


def test_a_misspelt_implementation_is_refused():
    with pytest.raises(InputError, match="'fast'"):
        kept(jax.random.key(0), 0.5, "fast")
