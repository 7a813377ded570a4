"""Inputs that are not text: biases, times as positions, and vectors in place of tokens."""

import jax
import numpy as np
import pytest

import tformer
from tests.helpers import assert_trees_close, normal, random_params, small_config
from tformer import InputError

X, TIMES = normal(0, 2, 5, 16), np.array([0, 0.5, 0.75, 4, 9.25], np.float32)


def test_a_bias_joins_the_scores_of_each_head():
    config, bias = small_config(), normal(1, 2, 5, 5)
    params = random_params(tformer.init_stack, config, 1)
    scores = tformer.capture(tformer.stack, "0/self_attention/scores")
    (_, plain), (_, biased) = scores(params, config, X), scores(params, config, X, bias=bias)
    assert_trees_close(biased, jax.tree.map(lambda x: x + bias[None], plain), 1e-5)


@pytest.mark.parametrize("name", ["multi_head_attention", "block"])
def test_a_bias_of_minus_infinity_is_a_mask(name):
    config, mask = small_config(num_kv_heads=1), normal(1, 5, 5) > -0.3
    params, layer = random_params(getattr(tformer, f"init_{name}"), config), getattr(tformer, name)
    found = layer(params, config, X, bias=np.where(mask, 0, -np.inf))
    assert_trees_close(found, layer(params, config, X, mask=mask), 1e-6)


def test_rotary_positions_take_times_and_see_only_their_differences():
    config = small_config(positions="rotary")
    params = random_params(tformer.init_stack, config, 1)
    first, shifted, rounded = (
        tformer.stack(params, config, X, positions=t) for t in (TIMES, TIMES + 0.3, TIMES.round())
    )
    assert_trees_close(first, shifted, 1e-5)
    assert not np.allclose(first, rounded, atol=1e-4)


@pytest.mark.parametrize(
    "positions, arguments, message",
    [
        ("sinusoidal", {"positions": TIMES}, "positions= would be ignored.*sinusoidal_positions"),
        ("relative", {"positions": TIMES}, "must be integers"),
        ("rotary", {"positions": np.zeros((2, 5, 3))}, "one number for each token"),
        ("rotary", {"side_input": X}, "side_input= would be ignored"),
        ("rotary", {"memory_segment_ids": np.ones(5, int)}, "memory_segment_ids= would be ignored"),
        ("rotary", {"bias": np.zeros((3, 5, 5))}, "2 heads or 1"),
    ],
)
def test_an_argument_that_cannot_act_is_refused(positions, arguments, message):
    config = small_config(positions=positions)
    with pytest.raises(InputError, match=message):
        tformer.stack(random_params(tformer.init_stack, config, 1), config, X, **arguments)


def test_vectors_stand_for_rows_of_the_table_and_hidden_states_come_before_the_logits():
    config, ids = small_config(encoder_layers=1, decoder_layers=1), np.array([3, 1, 4])
    params = random_params(tformer.init_model, config)
    table = params["embedding"]["tokens"]
    vectors = tformer.hidden_states(params, config, table[ids], table[ids[::-1]])
    assert_trees_close(vectors @ table.T, tformer.apply_model(params, config, ids, ids[::-1]), 1e-5)


def test_learned_positions_refuse_floats_and_export_with_any_length():
    config = small_config(encoder_layers=0, decoder_layers=1, positions="learned")
    params, ids = random_params(tformer.init_model, config), np.arange(5, dtype=np.int32)
    with pytest.raises(InputError, match="must be integers"):
        tformer.apply_model(params, config, ids, positions=TIMES)
    forward = jax.jit(lambda ids: tformer.apply_model(params, config, ids))
    exported = jax.export.export(forward)(
        jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), "int32")
    )
    assert_trees_close(exported.call(ids), forward(ids), 1e-6)
