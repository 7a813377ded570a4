import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

import tformer
from tests.helpers import assert_trees_close, normal, random_params, small_config
from tformer import ConfigError, InputError, ModelConfig, init_model
from tformer.models.parameters import by_path

apply_model = jax.jit(tformer.apply_model, static_argnums=1)
TOKENS, SOURCE = np.array([0, 5, 2, 7, 22, 0, 3, 9]), np.array([4, 0, 8, 1, 6])
variants = pytest.mark.parametrize(
    "config",
    [small_config(), small_config(norm_placement="pre", positions="learned", d_k=3, d_v=5)],
    ids=["paper", "pre-learned"],
)


@pytest.mark.parametrize(
    "changes, millions",
    [
        ({}, 65),
        (dict(num_heads=1), 65),
        (dict(num_heads=32), 65),
        (dict(d_k=16), 58),
        (dict(d_k=32), 60),
        (dict(encoder_layers=2, decoder_layers=2), 36),
        (dict(encoder_layers=4, decoder_layers=4), 50),
        (dict(encoder_layers=8, decoder_layers=8), 80),
        (dict(d_model=256, d_k=32, d_v=32), 28),
        (dict(d_model=1024, d_k=128, d_v=128), 168),
        (dict(d_ff=1024), 53),
        (dict(d_ff=4096), 90),
        (dict(d_model=1024, d_ff=4096, num_heads=16, vocab_size=36000), 213),
    ],
)
def test_the_parameter_counts_of_table_3(changes, millions):
    config = ModelConfig(**{"vocab_size": 41000} | changes)
    shapes = jax.eval_shape(lambda: init_model(jax.random.key(0), config))
    assert sum(x.size for x in jax.tree.leaves(shapes)) / 1e6 == pytest.approx(millions, abs=1)


@variants
def test_a_later_token_never_changes_an_earlier_logit(config):
    params = random_params(init_model, config)
    before = apply_model(params, config, TOKENS, SOURCE)
    after = apply_model(params, config, np.where(np.arange(8) == 5, 11, TOKENS), SOURCE)
    np.testing.assert_array_equal(before[:5], after[:5])
    assert (before[5:] != after[5:]).any(-1).all()


@variants
def test_padding_and_neighbours_leave_a_sequences_logits_alone(config):
    params = random_params(init_model, config)

    def placed(ids, padding, neighbours):
        """Three rows: padding before, padding after, and between two other sequences."""
        extra = [13] * 4
        rows = [[*extra, *ids], [*ids, *extra], [*extra[:2], *ids, *extra[:2]]]
        ones, twos = [1] * len(ids), [2] * len(ids)
        return np.array(rows), np.array([padding + ones, ones + padding, neighbours(twos)])

    tokens, segments = placed(TOKENS, [0] * 4, lambda own: [1, 1, *own, 3, 0])
    source, source_segments = placed(SOURCE, [0] * 4, lambda own: [3, 3, *own, 1, 1])
    logits = apply_model(
        params, config, tokens, source, segment_ids=segments, source_segment_ids=source_segments
    )
    alone = apply_model(params, config, TOKENS, SOURCE)
    assert_trees_close([logits[0, 4:], logits[1, :8], logits[2, 2:10]], [alone] * 3, 1e-5)
    assert np.isfinite(logits).all()


def test_a_model_with_one_stack_leaves_the_other_out():
    changed = np.where(np.arange(8) == 7, 11, TOKENS)
    for absent, looks_ahead in (("encoder", False), ("decoder", True)):
        config = small_config(**{f"{absent}_layers": 0})
        params = random_params(init_model, config)
        assert absent not in params and "cross_attention" not in str(jax.tree.structure(params))
        first = [apply_model(params, config, tokens)[0] for tokens in (TOKENS, changed)]
        assert (first[0] != first[1]).any() == looks_ahead


def test_any_leading_axes_equal_vmap():
    config = small_config(encoder_layers=1, decoder_layers=1)
    params, tokens = random_params(init_model, config), np.arange(24).reshape(2, 3, 4) % 23
    mapped = jax.vmap(jax.vmap(lambda ids: apply_model(params, config, ids, ids)))(tokens)
    assert_trees_close(apply_model(params, config, tokens, tokens), mapped, 1e-5)


def test_the_plain_stack_has_second_derivatives_in_both_modes():
    config = small_config()
    params = random_params(tformer.init_stack, config, 1)
    with jax.enable_x64():
        run = jax.jit(lambda x: tformer.stack(params, config, x, causal=True))
        check_grads(run, [normal(0, 3, 16).astype(np.float64)], order=2, eps=1e-6)


def test_the_model_computes_in_its_parameters_dtype_but_for_the_scores():
    config = small_config()
    params = jax.tree.map(lambda x: x.astype(jnp.bfloat16), random_params(init_model, config))
    forward = tformer.capture(tformer.apply_model)
    _, seen = jax.eval_shape(lambda: forward(params, config, TOKENS, SOURCE))
    wider = {name.rpartition("/")[2] for name, x in seen.items() if x.dtype != jnp.bfloat16}
    assert wider == {"scores"} and len(seen) > 70


def test_the_paths_of_the_parameters_are_those_that_the_manual_lists():
    config = small_config(encoder_layers=0, bias=False, positions="learned", norm_placement="pre")
    shapes = {path: x.shape for path, x in by_path(random_params(init_model, config)).items()}
    assert shapes == {
        "embedding/tokens": (23, 16),
        "decoder/positions/table": (512, 16),
        **{
            f"decoder/blocks/self_attention/{name}/kernel": (2, 16, 16)
            for name in ("query", "key", "value", "output")
        },
        "decoder/blocks/feed_forward/expand/kernel": (2, 16, 24),
        "decoder/blocks/feed_forward/contract/kernel": (2, 24, 16),
        "decoder/blocks/self_attention_norm/scale": (2, 16),
        "decoder/blocks/feed_forward_norm/scale": (2, 16),
        "decoder/final_norm/scale": (16,),
    }


def test_dropout_follows_the_key():
    config = small_config(encoder_layers=0, decoder_layers=1)
    params = random_params(init_model, config)
    one, again, other = (
        apply_model(params, config, TOKENS, dropout_key=jax.random.key(seed)) for seed in (0, 0, 1)
    )
    assert (one == again).all() and (one != other).any()


@pytest.mark.parametrize(
    "arguments, message",
    [
        (dict(tokens=[1, 23]), "tokens has id 23"),
        (dict(tokens=[-1]), "tokens has id -1"),
        (dict(tokens=np.array([2**32 + 1])), "tokens has id 4294967297"),
        (dict(source=[99]), "source has id 99"),
        (dict(tokens=[1.0]), "integer ids"),
        (dict(tokens=np.zeros(0, int)), "length of at least 1"),
        (dict(tokens=[1] * 9), "position 8.*max_positions=8"),
        (dict(tokens=[1], positions=[8]), "position 8"),
        (dict(segment_ids=[1, 1]), r"segment ids have \(2,\)"),
        (dict(source=None), "pass source="),
    ],
)
def test_bad_input_is_refused_at_the_boundary(arguments, message):
    config = small_config(positions="learned", max_positions=8)
    params = random_params(init_model, config)
    with pytest.raises(InputError, match=message):
        tformer.apply_model(params, config, **dict(tokens=TOKENS, source=SOURCE) | arguments)


def test_under_jit_a_bad_length_is_refused_and_a_bad_id_is_never_clamped():
    config = small_config(positions="learned", max_positions=8, encoder_layers=0)
    params = random_params(init_model, config)
    with pytest.raises(InputError, match="position 8"):
        apply_model(params, config, np.ones(9, int))
    assert np.isnan(apply_model(params, config, np.array([[23], [-1]]))).all()


def test_a_missing_vocabulary_or_memory_is_named():
    with pytest.raises(ConfigError, match="vocab_size"):
        init_model(jax.random.key(0), ModelConfig())
    params = random_params(tformer.init_block, ModelConfig(d_model=8), cross_attention=True)
    with pytest.raises(InputError, match="memory"):
        tformer.block(params, ModelConfig(d_model=8), normal(0, 2, 8))


@pytest.mark.parametrize(
    "change, path",
    [
        (dict(norm_placement="pre"), "final_norm"),
        (dict(decoder_layers=3), r"decoder/blocks.* is \(3,"),
        (dict(tie_embeddings=False), "embedding/output"),
        (dict(feed_forward="gated"), "gate"),
        (dict(positions="relative"), "positions/table"),
    ],
    ids=str,
)
def test_parameters_of_another_config_are_refused(change, path):
    params = random_params(init_model, small_config(**change))
    with pytest.raises(InputError, match=f"another config.*{path}"):
        apply_model(params, small_config(), TOKENS, SOURCE)


def test_packed_targets_all_read_a_source_that_has_no_segments():
    config, source = small_config(), np.array([4, 5, 6])
    params = random_params(tformer.init_model, config)
    alone = tformer.apply_model(params, config, np.array([7, 8]), source)
    packed = tformer.apply_model(
        params, config, np.array([9, 7, 8, 0]), source, segment_ids=np.array([1, 2, 2, 0])
    )
    np.testing.assert_allclose(packed[1:3], alone, atol=1e-5)
