"""`init_cache` and `decode_step`, against full passes of `apply_model`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tformer
from tests.helpers import MODERN, assert_trees_close, random_params, small_config
from tformer import InputError, init_cache, init_model
from tformer.models.decoder import for_decoding

apply_model = jax.jit(tformer.apply_model, static_argnums=1)
decode_step = jax.jit(tformer.decode_step, static_argnums=1)
TOKENS = np.array([[0, 5, 2, 7, 22, 0, 3, 9], [4, 4, 1, 8, 2, 6, 6, 1]])
SOURCE = np.array([[4, 0, 8, 1, 6], [3, 2, 1, 0, 9]])
DECODER = small_config(encoder_layers=0, **MODERN)


@pytest.mark.parametrize(
    "config",
    [
        small_config(),
        small_config(norm_placement="pre", positions="learned", d_k=3, d_v=5),
        small_config(**MODERN, pattern=[{"window": 2, "rotary_base": 9}, {"num_heads": 4}]),
    ],
    ids=["paper", "learned", "pattern"],
)
@pytest.mark.parametrize("parts", [8, [5]], ids=["one by one", "in two"])
def test_cached_decoding_gives_the_logits_of_the_full_pass(config, parts):
    params, found = random_params(init_model, config), []
    cache = jax.jit(init_cache, static_argnums=(1, 2, 3))(params, config, 2, 10, SOURCE)
    for tokens in np.split(TOKENS, parts, 1):
        logits, cache = decode_step(params, config, cache, tokens)
        found.append(logits)
    assert_trees_close(np.concatenate(found, 1), apply_model(params, config, TOKENS, SOURCE), 1e-5)


def test_padding_on_either_side_takes_no_position():
    params, is_real = random_params(init_model, DECODER), np.array([[1, 1, 0, 0], [0, 1, 1, 1]])
    cache, padded = init_cache(params, DECODER, 2, 4), np.array([[0, 5, 9, 9], [9, 4, 4, 1]])
    first, cache = decode_step(params, DECODER, cache, padded, segment_ids=is_real)
    last, cache = decode_step(params, DECODER, cache, np.array([[2], [8]]))
    full = apply_model(params, DECODER, TOKENS)
    found, expected = (first[0, :2], first[1, 1:], *last[:, 0]), (full[0, :2], full[1, :3])
    assert_trees_close(found, (*expected, full[0, 2], full[1, 3]), 1e-5)
    assert cache.position.tolist() == [3, 4]


def test_it_works_under_scan_grad_and_vmap():
    params = random_params(init_model, DECODER)

    def cached(params):
        def step(cache, token):
            return tformer.decode_step(params, DECODER, cache, token[:, None])[::-1]

        return jnp.sin(jax.lax.scan(step, init_cache(params, DECODER, 2, 8), TOKENS.T)[1]).mean()

    def full(params):
        return jnp.sin(tformer.apply_model(params, DECODER, TOKENS)).mean()

    ensemble = jax.tree.map(lambda x: np.stack([x, -x]), params)
    found, expected = (jax.jit(jax.vmap(jax.grad(each)))(ensemble) for each in (cached, full))
    assert_trees_close(found, expected, 1e-5)


def test_a_full_cache_is_refused_and_under_jit_gives_nan():
    params = random_params(init_model, DECODER)
    _, cache = decode_step(params, DECODER, init_cache(params, DECODER, 2, 3), TOKENS[:, :2])
    with pytest.raises(InputError, match="position 3.*capacity=3"):
        tformer.decode_step(params, DECODER, cache, TOKENS[:, :2])
    assert np.isnan(decode_step(params, DECODER, cache, TOKENS[:, :2])[0]).all()
    with pytest.raises(InputError, match="8 tokens do not fit"):
        decode_step(params, DECODER, cache, TOKENS)
    with pytest.raises(InputError, match="2 rows"):
        tformer.decode_step(params, DECODER, cache, TOKENS[0])


def test_no_array_of_a_step_has_keys_for_each_head_of_a_group():
    config = small_config(encoder_layers=0, num_heads=4, num_kv_heads=1)
    params = random_params(init_model, config)
    cache = init_cache(params, config, 2, 1000)
    program = jax.make_jaxpr(lambda: tformer.decode_step(params, config, cache, TOKENS[:, :1]))()
    # As many as the scores have, or the keys of the one head, which has a width of 4.
    assert max(x.aval.size for each in program.eqns for x in each.outvars) == 2 * 1000 * 4


def test_the_blocks_that_decoding_reads_share_the_memory_of_the_parameters():
    params = tformer.init_model(jax.random.key(0), DECODER)
    stacked = params["decoder"]["blocks"]["feed_forward"]["expand"]["kernel"]
    second = for_decoding(params, DECODER)["decoder"]["blocks"][1]["feed_forward"]["expand"]
    assert np.shares_memory(np.asarray(second["kernel"]), np.asarray(stacked)[1])


def test_a_row_of_several_segments_is_refused_and_under_jit_gives_nan():
    params, packed = random_params(init_model, DECODER), np.array([[1, 2], [2, 2]])
    inputs = params, DECODER, init_cache(params, DECODER, 2, 3), TOKENS[:, :2]
    with pytest.raises(InputError, match="holds one sequence"):
        tformer.decode_step(*inputs, segment_ids=packed)
    logits, _ = decode_step(*inputs, segment_ids=packed)
    assert np.isnan(logits).all((1, 2)).tolist() == [True, False]


def test_one_tap_serves_the_encoder_and_the_steps():
    config = small_config(encoder_layers=1, decoder_layers=1)
    params = random_params(init_model, config)
    tap = tformer.ablate({"encoder/0/self_attention": 0, "decoder/0/cross_attention": 1})

    def cached():
        cache = init_cache(params, config, 2, 8, SOURCE, tap=tap)
        return tformer.decode_step(params, config, cache, TOKENS, tap=tap)[0]

    expected = tformer.apply_model(params, config, TOKENS, SOURCE, tap=tap)
    assert_trees_close(jax.jit(cached)(), expected, 1e-5)
