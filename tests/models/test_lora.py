"""LoRA's functions against merged weights in NumPy, and against `peft`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import tformer
from tests.helpers import MODERN, assert_trees_close, normal, random_params, small_config
from tests.interop.theirs import both_logits, open_theirs, write_folder
from tformer.models.parameters import by_path

IDS = np.array([[5, 9, 7, 11, 6, 8]])
OWN = tformer.Layer(
    "own",
    lambda key, config: {"only": {"kernel": jnp.zeros((config.d_model, config.d_model))}},
    lambda params, config, x, call: x @ params["only"]["kernel"],
)
_apply = jax.jit(tformer.apply_model, static_argnums=1)


def trained_adapters(params, *paths):
    adapters = random_params(lambda key: tformer.init_lora(key, params, 3, paths))
    return jax.tree.map(lambda x: 0.3 * x, adapters)


def merged_by_hand(params, adapters, scale):
    flat = by_path(adapters)

    def merged(path, x):
        name = jax.tree_util.keystr(path, simple=True, separator="/").removesuffix("kernel")
        has_adapter = f"{name}lora/a" in flat
        return x + scale * flat[f"{name}lora/a"] @ flat[f"{name}lora/b"] if has_adapter else x

    return jax.tree.map_with_path(merged, params)


@pytest.mark.parametrize(
    "traits",
    [
        dict(encoder_layers=1, decoder_layers=1),
        dict(encoder_layers=0, pattern=[{"mixer": "gated_delta"}, {"feed_forward": "experts"}]),
        dict(decoder_layers=0, feed_forward="own", own_layers=[OWN]),
    ],
    ids=["encoder-decoder", "hybrid", "own layer"],
)
def test_an_adapted_model_is_the_one_with_merged_kernels(traits):
    params = random_params(tformer.init_model, config := small_config(**traits))
    inputs, adapters = [IDS] * (1 + config.is_encoder_decoder), trained_adapters(params)
    adapted, by_hand = (
        tformer.with_lora(params, adapters, 0.7),
        merged_by_hand(params, adapters, 0.7),
    )
    expected = _apply(by_hand, config, *inputs)
    np.testing.assert_allclose(_apply(adapted, config, *inputs), expected, atol=1e-4)
    assert_trees_close(tformer.merge_lora(adapted), by_hand, 1e-6)
    kernels = [path for path in by_path(params) if "blocks" in path and path.endswith("kernel")]
    assert len(by_path(adapters)) == 2 * len(kernels)


def test_new_adapters_change_nothing_and_follow_their_paths():
    config = small_config(encoder_layers=0, **MODERN)
    params = random_params(tformer.init_block, config)
    adapters = tformer.init_lora(jax.random.key(0), params, 3, ["*/query", "*/value"])
    assert {path: x.shape for path, x in by_path(adapters).items()} == {
        "self_attention/query/lora/a": (16, 3),
        "self_attention/query/lora/b": (3, 16),
        "self_attention/value/lora/a": (16, 3),
        "self_attention/value/lora/b": (3, 8),
    }
    x, block = normal(0, 4, 16), jax.jit(tformer.block, static_argnums=1)
    found = block(tformer.with_lora(params, adapters), config, x)
    np.testing.assert_allclose(found, block(params, config, x), atol=1e-6)
    with pytest.raises(tformer.ConfigError, match=r"did you mean \*/query"):
        tformer.init_lora(jax.random.key(0), params, 3, ["*/querry"])
    with pytest.raises(tformer.InputError, match="fit no kernel"):
        tformer.with_lora(random_params(tformer.init_block, small_config()), adapters)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("llama", marks=pytest.mark.torch),
        pytest.param("HuggingFaceTB/SmolLM2-135M-Instruct", marks=pytest.mark.hub),
    ],
)
def test_logits_gradients_and_a_merged_export_are_those_of_peft(name, tmp_path):
    import peft
    import torch

    folder = name if "/" in name else write_folder(tmp_path / "base", name)
    ours, (theirs, _) = tformer.load(folder), open_theirs(folder)
    # On arbitrary ids, float32 alone moves the gradients of a real model by a thousandth.
    ids = np.array([ours.tokenizer.encode("The capital of France is Paris.")])
    settings = peft.LoraConfig(r=3, lora_alpha=6, target_modules="all-linear")
    theirs = peft.get_peft_model(theirs, settings)
    adapters = jax.tree.map(lambda x: 0.2 * x, trained_adapters(ours.params))
    modules = dict(
        query="q", key="k", value="v", output="o", gate="gate", expand="up", contract="down"
    )

    def weights(path):
        *_, sublayer, projection, _, side = path.split("/")
        module = (
            f"{'mlp' if sublayer == 'feed_forward' else 'self_attn'}.{modules[projection]}_proj"
        )
        layers = theirs.base_model.model.model.layers
        return [x.get_parameter(f"{module}.lora_{side.upper()}.default.weight") for x in layers]

    for path, stacked in by_path(adapters).items():
        for weight, own in zip(weights(path), stacked, strict=True):
            weight.data = torch.tensor(own.T.copy())
    output = theirs(torch.tensor(ids), labels=torch.tensor(ids))
    output.loss.backward()

    def loss(adapters, params):
        adapted = tformer.with_lora(params, adapters)
        logits = tformer.apply_model(adapted, ours.config, ids, implementation="tuned")
        losses = optax.softmax_cross_entropy_with_integer_labels(logits[:, :-1], ids[:, 1:])
        return losses.mean(), logits

    gradient, logits = jax.jit(jax.grad(loss, has_aux=True))(adapters, ours.params)
    np.testing.assert_allclose(logits, output.logits.detach(), atol=5e-4)
    for path, found in by_path(gradient).items():
        expected = np.stack([weight.grad.T for weight in weights(path)])
        np.testing.assert_allclose(found, expected, atol=1e-3 * abs(expected).max())
    adapted = tformer.Model(tformer.with_lora(ours.params, adapters), ours.config, ours.tokenizer)
    tformer.export(adapted, tmp_path / "merged")
    merged = both_logits(adapted, open_theirs(tmp_path / "merged")[0], ids.tolist())
    np.testing.assert_allclose(*merged, atol=5e-4)


@pytest.mark.slow
def test_a_scanned_stack_has_the_plain_gradients_on_the_tuned_path():
    config = small_config(encoder_layers=0, decoder_layers=13, **MODERN)
    params = random_params(tformer.init_model, config)

    def gradients(implementation):
        def loss(params, adapters):
            adapted = tformer.with_lora(params, adapters)
            return tformer.apply_model(adapted, config, IDS, implementation=implementation).var()

        return jax.jit(jax.grad(loss, (0, 1)))(params, trained_adapters(params))

    assert_trees_close(gradients("tuned"), gradients("plain"), 1e-5)
