"""Blockwise, Splash and cuDNN attention against the plain path, gradients included."""

import functools
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tformer
from tests.helpers import assert_trees_close, normal, random_params, small_config
from tformer.kernels.hardware import Hardware, assumed
from tformer.layers import attention_kernels
from tformer.tasks.kernel_choice import choose_implementation

LENGTH = 301  # Odd, and over two blocks or tiles.
SEGMENTS = np.array([np.repeat([1, 2, 0], [140, 120, 41]), np.repeat([0, 1], [9, 292])])
CASES = {
    "all": ({}, {}),
    "causal": ({"num_kv_heads": 1}, {"causal": True}),
    "packed": ({"positions": "rotary"}, {"causal": True, "segment_ids": SEGMENTS}),
    "window": ({"window": 50}, {"segment_ids": SEGMENTS}),
    "causal window": ({"window": 50}, {"causal": True}),
    "cross": (
        {},
        {
            "memory": normal(2, 2, 77, 16),
            "segment_ids": SEGMENTS,
            "memory_segment_ids": np.array([np.repeat([1, 0], [60, 17]), np.zeros(77, int)]),
        },
    ),
}


def compare(implementation, traits, keywords, dtype=jnp.float32, tolerance=1e-4):
    config, x = small_config(**traits), jnp.asarray(normal(0, 2, LENGTH, 16), dtype)
    params = random_params(tformer.init_multi_head_attention, config)

    def total(params, x, implementation):
        y = tformer.multi_head_attention(
            params, config, x, implementation=implementation, **keywords
        )
        return jnp.sum(y * normal(1, *y.shape)) / LENGTH**0.5, y

    both = jax.jit(jax.grad(total, (0, 1), has_aux=True), static_argnums=2)
    assert_trees_close(both(params, x, implementation), both(params, x, "plain"), tolerance)


@pytest.mark.parametrize("case", CASES)
def test_blockwise(case):
    compare("blockwise", *CASES[case])


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_splash_which_is_interpreted_off_a_tpu(case):
    compare("splash", *CASES[case])


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_cudnn_or_without_a_gpu_all_that_surrounds_it(case, monkeypatch):
    if jax.default_backend() == "gpu":
        with jax.numpy_rank_promotion("allow"):
            return compare("cudnn", *CASES[case], jnp.bfloat16, 0.15)
    real = jax.nn.dot_product_attention
    stand_in = lambda *arrays, implementation=None, **how: real(*arrays, **how)  # noqa: E731
    monkeypatch.setattr(jax.nn, "dot_product_attention", stand_in)
    compare("cudnn", *CASES[case])


def test_blockwise_takes_a_mask_a_bias_and_remat():
    config, x = small_config(positions="relative"), normal(0, LENGTH, 16)
    params, mask = random_params(tformer.init_stack, config, 1), normal(1, LENGTH, LENGTH) > 0

    def gradient(**how):
        layers = functools.partial(tformer.stack, config=config, x=x, mask=mask, causal=True, **how)
        return jax.jit(jax.grad(lambda own: (layers(own) * x).mean()))(params)

    assert_trees_close(gradient(implementation="blockwise", remat=True), gradient(), 1e-5)
    with pytest.raises(tformer.InputError, match="takes no mask=.*use 'blockwise'"):
        gradient(implementation="splash")


def test_each_block_drops_out_weights_of_its_own():
    config, x = small_config(attention_dropout=0.5, positions="none"), np.ones((256, 16), "f4")
    params = random_params(tformer.init_multi_head_attention, config)
    layer = jax.jit(tformer.multi_head_attention, static_argnames=("config", "implementation"))
    y = layer(params, config, x, dropout_key=jax.random.key(0), implementation="blockwise")
    assert not np.allclose(y[:128], y[128:], atol=1e-3)
    np.testing.assert_allclose(y.mean(0), layer(params, config, x)[0], atol=0.05)


def test_a_long_prompt_fills_the_cache_as_the_full_pass_reads_it():
    config = small_config(encoder_layers=0, decoder_layers=1, window=200, positions="rotary")
    params, tokens = random_params(tformer.init_model, config), np.arange(1030) % 23

    def cached(params):
        cache = tformer.init_cache(params, config, 1, 1040)
        return tformer.decode_step(params, config, cache, tokens[None])[0][0]

    full = jax.jit(tformer.apply_model, static_argnums=1)(params, config, tokens)
    np.testing.assert_allclose(jax.jit(cached)(params), full, atol=1e-4)


@pytest.mark.parametrize(
    "platform, overrides, path, reason",
    [
        ("cpu", {}, "tuned", ""),
        ("cpu", {"data.max_length": 1024}, "blockwise", ""),
        ("tpu", {}, "splash", ""),
        ("tpu", {"data.max_length": 64}, "tuned", "below its tile"),
        ("tpu", {"model.positions": "relative", "data.max_length": 4096}, "blockwise", "a bias"),
        ("gpu", {"model.attention_dropout": 0.1}, "tuned", "attention_dropout"),
        ("gpu", {"train.precision": "float32"}, "tuned", "bfloat16"),
        ("tpu", {"train.implementation": "plain"}, "plain", ""),
    ],
)
def test_the_trainer_says_why_it_passes_a_kernel_over(platform, overrides, path, reason):
    with assumed(Hardware(platform)):
        found = choose_implementation(tformer.load_experiment("wmt14_base", overrides))
    assert found[0] == path and reason in found[1] and bool(reason) == bool(found[1])


@pytest.mark.parametrize(
    "capability, reason",
    [("7.5", "bfloat16, which this GPU lacks"), ("8.0", "train.precision=bfloat16")],
    ids=["T4", "A100"],
)
def test_bfloat16_is_advised_only_on_a_gpu_that_has_it(capability, reason, monkeypatch):
    experiment = tformer.load_experiment("wmt14_base", {"train.precision": "float32"})
    gpu = SimpleNamespace(platform="gpu", compute_capability=capability)
    monkeypatch.setattr(jax, "local_devices", lambda: [gpu])
    assert choose_implementation(experiment)[1].endswith(f"it needs {reason}")


def test_a_forced_kernel_that_cannot_be_used_is_refused():
    forced = tformer.load_experiment("differential", {"train.implementation": "blockwise"})
    with pytest.raises(tformer.ConfigError, match="differential is a layer of your own"):
        choose_implementation(forced)


@pytest.mark.parametrize(
    "edit",
    [lambda x: 50 * jnp.tanh(x / 50), lambda x: 0.99 * x + jax.lax.stop_gradient(0.01 * x)],
    ids=["a cap on the scores", "only their gradient"],
)
def test_no_fused_kernel_replaces_an_attention_that_was_edited(edit, monkeypatch):
    tap = lambda name, x: edit(x) if name == "scores" else x  # noqa: E731
    edited = functools.partial(attention_kernels.attention, tap=tap)
    experiment = tformer.load_experiment("wmt14_base")
    with assumed(Hardware("gpu", 9.0)):
        assert choose_implementation(experiment) == ("cudnn", "")
        monkeypatch.setattr(attention_kernels, "attention", edited)
        path, reason = choose_implementation(experiment)
    assert path == "tuned" and "attention.py has been edited" in reason
    with pytest.raises(tformer.InputError, match="has been edited"):
        compare("splash", {}, {})
