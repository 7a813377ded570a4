import jax
import numpy as np
import pytest

import tformer
from tformer.tasks.loss import with_token_dropout


@pytest.mark.parametrize("implementation", ["plain", "tuned"])
def test_a_share_of_the_ordinary_tokens_read_is_hidden(trained, implementation):
    tokenizer = tformer.load(trained).tokenizer
    ids = np.random.default_rng(0).integers(10, 200, (100, 200))
    ids[:, 0], ids[:, -1] = tokenizer.start_id, tokenizer.end_id
    batch = {"source": ids, "tokens": ids, "targets": ids}
    shown = with_token_dropout(lambda _, batch, keys: batch, 0.25, tokenizer, implementation)
    found = shown({}, batch, jax.random.split(jax.random.key(0), 100))

    source, tokens = (np.asarray(found[name] != ids) for name in ("source", "tokens"))
    assert [source.mean(), tokens.mean()] == pytest.approx([0.25, 0.25], abs=0.015)
    assert (source & tokens).mean() == pytest.approx(0.25**2, abs=0.01)
    assert (found["source"][source] == tokenizer.pad_id).all()
    assert not (source | tokens)[:, [0, -1]].any()
    np.testing.assert_array_equal(found["targets"], ids)
    np.testing.assert_array_equal(shown({}, batch, None)["tokens"], ids)
