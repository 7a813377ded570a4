"""ALiBi, Canon layers, losses on the logits, outputs that start at zero, a window's KV cache.

The families in `tests/interop` check partial RoPE, biases, the parallel block and sandwich norms.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special

import tformer
from tests.helpers import assert_trees_close, normal, random_params, small_config, tiny_experiment
from tformer.kernels.implementation import compiler_options
from tformer.kernels.vocabulary_loss import vocabulary_loss
from tformer.layers.positions import alibi
from tformer.models.parameters import by_path


def alibi_bias(heads):
    config = small_config(positions="alibi", num_heads=heads, d_k=2, d_v=2)
    return alibi({}, config, jnp.arange(5), jnp.arange(5), tformer.Call()).bias


def test_alibi_has_the_papers_slopes_in_both_directions():
    distance = abs(np.subtract.outer(range(5), range(5)))
    assert_trees_close(alibi_bias(8), np.array([-distance / 2**n for n in range(1, 9)]), 1e-7)


@pytest.mark.torch
@pytest.mark.parametrize("heads", [1, 3, 12, 16])
def test_alibi_is_that_of_bloom(heads):
    import torch
    from transformers.models.bloom.modeling_bloom import build_alibi_tensor

    theirs = build_alibi_tensor(torch.ones(1, 5), heads, torch.float32).numpy()[:, 0]
    assert_trees_close(alibi_bias(heads)[:, -1], theirs - theirs[:, -1:], 1e-6)


@pytest.mark.parametrize("z_loss, cap", [(0.1, None), (0.0, 2.0)])
def test_z_loss_and_capped_logits_in_the_loss(z_loss, cap):
    x, table, weights = normal(0, 301, 8), normal(1, 11, 8), normal(2, 301) ** 2
    targets, logits = np.arange(301) % 11, np.float64(x) @ table.T
    logits = cap * np.tanh(logits / cap) if cap else logits
    wanted = 0.9 * np.eye(11)[targets] + 0.1 / 11
    losses = -(wanted * scipy.special.log_softmax(logits, -1)).sum(-1)
    losses += z_loss * scipy.special.logsumexp(logits, -1) ** 2

    def loss(x, table, path):
        return vocabulary_loss(x, table, targets, weights, 0.1, path, z_loss=z_loss, cap=cap)

    plain, tuned = (
        jax.jit(jax.value_and_grad(loss, (0, 1)), static_argnums=2)(x, table, path)
        for path in ("plain", "tuned")
    )
    assert plain[0] == pytest.approx(weights @ losses, 1e-5)
    assert_trees_close(tuned, plain, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("vocab, width", [(2000, 128), (64, 128)])
def test_a_single_chunk_with_z_loss_has_its_gradient_in_bfloat16(vocab, width):
    x, table = jnp.bfloat16(normal(0, 256, width)), 0.1 * normal(1, vocab, width)

    def gradient(path):
        def loss(x, table):
            return vocabulary_loss(
                x, table, np.arange(256) % vocab, np.ones(256), 0, path, z_loss=0.1
            )

        given = x if path == "tuned" else jnp.float32(x), table
        return jax.jit(jax.grad(loss, (0, 1)), compiler_options=compiler_options(path))(*given)

    assert_trees_close(gradient("tuned"), gradient("plain"), 0.1)


@pytest.mark.slow
def test_training_adds_the_z_loss_to_the_capped_logits_loss(corpus_dir):
    changes = {
        "train.z_loss": 0.5,
        "model.logit_cap": 1.0,
        "model.dropout": 0.0,
        "train.label_smoothing": 0.0,
    }
    task = tformer.text_task(experiment := tiny_experiment(corpus_dir, changes))
    params, batch = task.init(jax.random.key(0)), task.batch(1)
    given = {name: batch[name] for name in ("source", "segment_ids", "source_segment_ids")}
    config = dataclasses.replace(experiment.model, vocab_size=task.tokenizer.vocab_size)
    logits = np.asarray(tformer.apply_model(params, config, batch["tokens"], **given))
    log_total = scipy.special.logsumexp(logits, -1)
    losses = (
        log_total
        + 0.5 * log_total**2
        - np.take_along_axis(logits, batch["targets"][..., None], -1)[..., 0]
    )
    assert abs(logits).max() < 1
    assert task.loss(params, batch, None)[0] == pytest.approx(
        (losses * batch["weights"]).sum(), 1e-5
    )


@pytest.mark.slow
def test_each_sublayers_last_matrix_can_start_at_zero():
    pattern = [{}, {"mixer": "gated_delta", "feed_forward": "experts"}]
    config = small_config(encoder_layers=1, zero_init_outputs=True, pattern=pattern)
    params = by_path(jax.jit(tformer.init_model, static_argnums=1)(jax.random.key(0), config))
    zero = [path.split("/")[-2] for path, x in params.items() if "kernel" in path and not x.any()]
    assert sorted(zero) == ["contract"] * 3 + ["output"] * 4


def test_a_parallel_block_with_post_norm_normalises_one_sum():
    config, x = small_config(block="parallel"), normal(0, 5, 16)
    params = random_params(tformer.init_block, config)
    network, norm = params["feed_forward"], params["feed_forward_norm"]
    hidden = np.maximum(x @ network["expand"]["kernel"] + network["expand"]["bias"], 0)
    y = x + np.asarray(tformer.multi_head_attention(params["self_attention"], config, x))
    y += hidden @ network["contract"]["kernel"] + network["contract"]["bias"]
    y = (y - y.mean(-1, keepdims=True)) / np.sqrt(y.var(-1, keepdims=True) + 1e-5)
    assert_trees_close(tformer.block(params, config, x), y * norm["scale"] + norm["bias"], 1e-5)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("placement", ["pre", "post"])
def test_a_canon_block_mixes_neighbours_within_a_document(causal, placement):
    config = small_config(block="canon", norm="rms", norm_placement=placement, bias=False)
    params, x = random_params(tformer.init_block, config), normal(0, 9, 16)

    def attend(y):
        return tformer.multi_head_attention(params["self_attention"], config, y, causal=causal)

    def network(y):
        matrices = params["feed_forward"]
        return np.maximum(y @ matrices["expand"]["kernel"], 0) @ matrices["contract"]["kernel"]

    def normalized(name, y):
        return y / np.sqrt((y**2).mean(-1, keepdims=True) + 1e-5) * params[f"{name}_norm"]["scale"]

    def convolved(name, y):
        columns = zip(y.T, params["variant"][name]["scale"].T, strict=True)
        whole = np.stack([np.convolve(column, taps[::-1]) for column, taps in columns], 1)
        return y + (whole[:-2] if causal else whole[1:-1])

    def alone(y):
        for name, layer in (("self_attention", attend), ("feed_forward", network)):
            if placement == "pre":
                y = y + np.asarray(layer(convolved(name, normalized(name, y))))
            else:
                y = normalized(name, y + np.asarray(layer(convolved(name, y))))
        return y

    ids = np.array([1, 1, 1, 1, 2, 2, 2, 0, 0])
    found = tformer.block(params, config, x, causal=causal, segment_ids=ids)
    assert_trees_close(found[:7], np.concatenate([alone(x[:4]), alone(x[4:7])]), 1e-5)


def test_a_canon_block_refuses_a_mask_that_its_convolutions_would_see_past():
    config = small_config(block="canon")
    params = random_params(tformer.init_block, config)
    with pytest.raises(tformer.InputError, match="mask= would be ignored: the convolutions"):
        tformer.block(params, config, normal(0, 3, 16), mask=tformer.causal_mask(3))


@pytest.mark.parametrize("positions", ["alibi", pytest.param("rotary", marks=pytest.mark.slow)])
def test_a_windows_cache_is_as_long_as_the_window_and_gives_the_full_pass(positions):
    config = small_config(
        encoder_layers=0, positions=positions, pattern=[{"window": 4}, {}], num_kv_heads=1
    )
    params, random = random_params(tformer.init_model, config), np.random.default_rng(0)
    tokens, cache = random.integers(23, size=(3, 40)), tformer.init_cache(params, config, 3, 40)
    assert sorted(x.size // (3 * 8) for x in jax.tree.leaves(cache) if x.ndim > 1) == [4, 4, 40, 40]
    expected, step = (
        np.asarray(tformer.apply_model(params, config, tokens)),
        jax.jit(tformer.decode_step, static_argnums=1),
    )
    for width, is_padded in [
        (6, True),
        (1, True),
        (1, False),
        (6, False),
        (1, False),
        (1, True),
    ] * 2:
        is_real = random.random((3, width)) < (0.7 if is_padded else 1)
        at = np.arange(3)[:, None], np.asarray(cache.position)[:, None] + is_real.cumsum(-1) - 1
        logits, cache = step(
            params, config, cache, tokens[at], segment_ids=is_real * 1 if is_padded else None
        )
        assert_trees_close(logits[is_real], expected[at][is_real], 2e-5)


@pytest.mark.slow
def test_a_long_prompt_is_read_in_blocks_into_a_window():
    config = small_config(encoder_layers=0, positions="rotary", window=130)
    params, tokens = random_params(tformer.init_model, config), np.arange(1105)[None] ** 2 % 23
    cache, found = tformer.init_cache(params, config, 1, 1200), []
    for part in np.split(tokens, [3, 1104], -1):
        logits, cache = tformer.decode_step(params, config, cache, part)
        found.append(logits)
    assert_trees_close(np.hstack(found), tformer.apply_model(params, config, tokens), 1e-4)


@pytest.mark.parametrize(
    "fields, message",
    [
        (
            dict(num_experts=8),
            "num_experts=8 would be ignored: it is for model.feed_forward=experts",
        ),
        (dict(active_experts=2), "active_experts=2 would be ignored"),
        (dict(balance_loss=0.1), "balance_loss=0.1 would be ignored"),
        (dict(normalize_routing=True), "normalize_routing=True would be ignored"),
        (dict(rotary_fraction=0.5), "rotary_fraction=0.5 would be ignored"),
        (dict(mixer="gated_delta", positions="rotary", rotary_fraction=0.5), "rotary_fraction=1.0"),
        (dict(zero_init_outputs=True, norm_placement="sandwich"), "cannot go with"),
        (dict(mixer="gated_delta", window=4), "window=4 would be ignored"),
        (dict(pattern=[{"num_experts": 4}, {"feed_forward": "experts"}]), "num_experts=4 would be"),
        (
            dict(feed_forward="experts", num_experts=4, pattern=[{"feed_forward": "dense"}]),
            "ignored",
        ),
        (dict(feed_forward="experts", num_experts=2, active_experts=3), "3 is more than the 2"),
        (
            dict(active_experts=3, pattern=[{"feed_forward": "experts", "num_experts": 2}]),
            "more than",
        ),
        (dict(positions="rotary", rotary_fraction=0.1), "turns none of a head's 8 features"),
    ],
)
def test_a_field_that_cannot_act_is_refused(fields, message):
    with pytest.raises(tformer.ConfigError, match=message):
        small_config(**fields)


def test_a_field_may_be_for_some_blocks_only():
    config = small_config(
        num_experts=4, window=3, pattern=[{"feed_forward": "experts"}, {"mixer": "gated_delta"}]
    )
    assert [(each.num_experts, each.window) for each in config.block_configs] == [
        (4, 3),
        (None, None),
    ]


def test_help_groups_the_models_fields(cli):
    text = cli("train", "--help").out
    group = text.partition("\nModel: feed-forward network and experts:\n")[2].partition("\n\n")[0]
    assert "--model.num_experts" in group and "--model.window" not in group and "\nData:\n" in text
