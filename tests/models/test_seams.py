"""What a layer of the user's own can read and hand back, and blocks that differ."""

import dataclasses
import inspect

import jax
import numpy as np
import pytest

import tformer
from tests.helpers import assert_trees_close, normal, random_params, small_config
from tformer import ConfigError, InputError, Layer
from tformer.config.experiment import ignored_fields
from tformer.models.costs import flops_per_token
from tformer.models.parameters import by_path

X = normal(0, 2, 6, 16)


def own(slot, apply, cost=None, **traits):
    layer = Layer("mine", lambda key, config: {}, apply, cost)
    return small_config(**{slot: "mine", "encoder_layers": 0} | traits, own_layers=[layer])


def test_only_the_papers_functions_lie_between_the_model_and_the_softmax(monkeypatch):
    config, chain = small_config(encoder_layers=0, decoder_layers=1), []

    def softmax(scores):
        chain.extend(x.function for x in inspect.stack()[::-1] if "/tformer/layers/" in x.filename)
        return scores

    monkeypatch.setattr(jax.nn, "softmax", softmax)
    jax.eval_shape(
        lambda p: tformer.apply_model(p, config, [1]), random_params(tformer.init_model, config)
    )
    assert chain == [
        *("block", "sequential", "residual", "apply"),
        *("multi_head_attention", "softmax_attention", "attention", "attention_weights"),
    ]


@pytest.mark.parametrize("layers, remat", [(3, False), (3, True), (15, False)])
def test_a_layer_knows_its_index_and_its_loss_leaves_the_stack(layers, remat):
    def apply(params, config, x, sublayers, call):
        call.add_loss("size", call.layer * x[..., 0])
        return x + call.layer * call.stack_input

    config = own("block", apply, pattern=[{}, {"window": 2}])
    params, ids = random_params(tformer.init_stack, config, layers), np.tri(2, 6, 2, int)
    found, aux = tformer.stack(params, config, X, segment_ids=ids, remat=remat, return_aux=True)
    factors = 1 + np.cumsum(range(layers))  # Of the stack's input, after each block.
    loss = (np.arange(1, layers) * factors[:-1]).sum() * X[ids > 0, 0].mean()
    assert_trees_close((found, aux.losses), (factors[-1] * X, {"size": loss}), 1e-4)


def test_a_layer_that_takes_its_index_for_a_python_number_is_told_what_to_write():
    config = own("feed_forward", lambda params, config, x, call: x if call.layer else -x)
    with pytest.raises(InputError, match="call.layer is an array"):
        tformer.stack(random_params(tformer.init_stack, config, 2), config, X, remat=True)


def test_the_program_of_a_deep_stack_does_not_grow_with_its_depth():
    config = own("feed_forward", lambda params, config, x, call: x * call.layer)

    def size(layers):
        params = random_params(tformer.init_stack, config, layers)
        return len(jax.make_jaxpr(lambda p: tformer.stack(p, config, X))(params).eqns)

    assert size(16) == size(48) < size(6)


@pytest.mark.parametrize("remat", [False, True])
def test_a_pattern_equals_its_blocks_one_after_the_other(remat):
    pattern = [{"window": 2, "rotary_base": 5}, {"feed_forward": "gated", "num_heads": 4}]
    config = small_config(positions="rotary", pattern=pattern)
    params, expected = random_params(tformer.init_stack, config, 5), X
    shared = dict(params["blocks"])
    kinds = shared.pop("feed_forward")
    for layer in range(5):
        one = small_config(positions="rotary", **pattern[layer % 2])
        block = jax.tree.map(lambda x, at=layer: x[at], shared)
        block["feed_forward"] = jax.tree.map(
            lambda x, at=layer // 2: x[at], kinds[one.feed_forward]
        )
        expected = tformer.block(block, one, expected, causal=True)
    assert_trees_close(tformer.stack(params, config, X, causal=True, remat=remat), expected, 1e-5)
    assert by_path(params)["blocks/feed_forward/gated/gate/kernel"].shape == (2, 16, 24)


@pytest.mark.parametrize(
    "pattern, message",
    [
        ([{"d_model": 8}], "cannot override 'd_model'.*window"),
        ([{"window": 0}], "in model.pattern, model.window"),
        ([{"mixer": "other"}], "model.mixer must be one of attention"),
        ([3], "JSON list of overrides"),
    ],
)
def test_a_bad_pattern_is_refused_by_name(pattern, message):
    with pytest.raises(ConfigError, match=message):
        small_config(pattern=pattern)


def test_flops_are_declared_or_left_out():
    def copy(params, config, x, call):
        return x

    dense = small_config(encoder_layers=0)
    full = flops_per_token(dense, 100)
    assert flops_per_token(own("feed_forward", copy), 100) is None
    declared = own("feed_forward", copy, lambda config, workload: (7, None))
    assert flops_per_token(declared, 100) == full + 3 * 2 * (7 - 2 * 2 * 16 * 24)
    local = dataclasses.replace(dense, pattern=[{"window": 10}, {}])
    assert flops_per_token(local, 100) == full - 3 * 2 * 2 * 16 * 90


def test_a_side_input_and_coordinates_reach_a_layer():
    def apply(params, config, x, sublayers, call):
        return x + call.side_input["shift"][:, None] + call.positions.prod(-1, keepdims=True)

    config = own("block", apply, positions="none")
    params, shift, grid = random_params(tformer.init_stack, config, 1), X[:, 0], normal(1, 2, 6, 3)
    found = tformer.stack(params, config, X, positions=grid, side_input={"shift": shift})
    assert_trees_close(found, X + shift[:, None] + grid.prod(-1, keepdims=True), 1e-5)


def test_a_side_input_stays_with_the_cache():
    config = own("feed_forward", lambda params, config, x, call: x * call.side_input[:, None])
    params, tokens = random_params(tformer.init_model, config), np.array([[1, 2], [3, 4]])
    cache = tformer.init_cache(params, config, 2, 2, side_input=X[:, 0])
    expected = tformer.apply_model(params, config, tokens, side_input=X[:, 0])
    assert_trees_close(tformer.decode_step(params, config, cache, tokens)[0], expected, 1e-5)


def test_a_mixer_can_apply_the_models_rope():
    def apply(params, config, x, call):
        return tformer.rotate(x[..., None, :, :], call.angles)[..., 0, :, :]

    config = own("mixer", apply, positions="rotary", num_heads=1)
    forward = tformer.capture(tformer.block, "self_attention/output")
    [found] = forward(random_params(tformer.init_block, config), config, X)[1].values()
    turned = (X[..., 0] + 1j * X[..., 8]) * np.exp(1j * np.arange(6))
    assert_trees_close((found[..., 0], found[..., 8]), (turned.real, turned.imag), 1e-5)


def both_named_alike(params, config, x, call):
    call.add_loss("a", 1)
    call.add_metric("a", 2)


@pytest.mark.parametrize(
    "made_for, config, message",
    [
        (None, own("attention", lambda params, config, x, call: x), "that slot's 6 arguments"),
        (None, own("mixer", both_named_alike), "both named 'a'"),
        (small_config(feed_forward="gated"), small_config(), "another config: feed_forward/gate"),
        (small_config(), small_config(pattern=[{}, {"d_ff": 8}]), "another config: feed_forward"),
    ],
)
def test_a_mistake_in_an_architecture_is_named(made_for, config, message):
    with pytest.raises(InputError, match=message):
        tformer.stack(random_params(tformer.init_stack, made_for or config, 2), config, X)


def test_a_field_that_a_layer_ignores_still_acts_in_the_other_blocks_of_a_pattern():
    config = own("mixer", tformer.ignores("model.window")(lambda params, config, x, call: x))
    hybrid = dataclasses.replace(config, pattern=[{}, {"mixer": "attention"}])
    found = [[*ignored_fields(tformer.Experiment(model=each))] for each in (config, hybrid)]
    assert found == [["model.window"], []]
