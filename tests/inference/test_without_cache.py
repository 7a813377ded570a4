"""A model whose layers keep no state is decoded by full passes."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tformer
from tests.helpers import random_model, small_config
from tformer.data.readers.files import warn_once
from tformer.inference.searching import decodes_with_cache


def running_mean(params, config, x, call):
    mask = jnp.tril(tformer.segment_mask(call.segment_ids, call.segment_ids))
    return 3 * jnp.sin(3 * mask @ x)


def with_the_mask(params, config, x, call, past=lambda call, x: x):
    """Without its `past` it fails outright while decoding, which has more keys than queries."""
    return 3 * jnp.sin(3 * call.mask[..., 0, :, :] @ past(call, x)) if call.causal else x


def stateless(letters, mixer, **traits):
    own = {"own_layers": [tformer.Layer("own", lambda *_: {}, mixer)], "mixer": "own"}
    return random_model(letters, **own, decoder_layers=1, tie_embeddings=False, **traits)


def test_greedy_text_is_that_of_full_passes_and_the_log_says_how_to_make_it_fast(letters, caplog):
    warn_once.cache_clear()
    model, prompts = stateless(letters, running_mean, encoder_layers=0), ["a", "the quick"]
    forward, expected = jax.jit(tformer.apply_model, static_argnums=1), []
    for prompt in prompts:
        ids = letters.as_prompt(letters.encode(prompt))
        while len(ids) < 1 + len(prompt) + 6 and ids[-1] != letters.end_id:
            logits = np.array(forward(model.params, model.config, np.resize(ids, 16))[len(ids) - 1])
            logits[letters.roles.banned] = -np.inf
            ids.append(int(logits.argmax()))
        expected.append(
            "".join(letters.decode_stream(ids[1 + len(prompt) :], ids[1:][: len(prompt)]))
        )
    assert model.generate(prompts, max_new_tokens=6, beam_size=1) == expected
    assert "decoded without a cache" in caplog.text and "call.read_state" in caplog.text


def test_a_layer_that_mixes_tokens_only_high_in_the_stack_is_found():
    def late(params, config, x, call):
        return jnp.where(call.layer == 5, running_mean(params, config, x, call), x)

    own = {"own_layers": [tformer.Layer("own", lambda *_: {}, late)], "mixer": "own"}
    assert not decodes_with_cache(small_config(**own, encoder_layers=0, decoder_layers=6))


@pytest.mark.slow
def test_the_beams_of_a_translation_are_those_of_a_twin_that_keeps_its_past(letters):
    mixers = with_the_mask, functools.partial(with_the_mask, past=tformer.Call.with_past)
    models = [stateless(letters, mixer, encoder_layers=1) for mixer in mixers]
    assert [decodes_with_cache(model.config) for model in models] == [False, True]
    slow, fast = (
        sum(model.translate(["ab", "the fox"], beam_size=3, num_outputs=3, max_new_tokens=5), [])
        for model in models
    )
    assert [each.text for each in slow] == [each.text for each in fast]
    assert [each.score for each in slow] == pytest.approx([each.score for each in fast], rel=1e-4)
