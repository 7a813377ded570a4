import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tformer
from tests.helpers import MODERN, assert_trees_close, normal, random_params, small_config

TOKENS, SOURCE = jnp.array([[1, 5, 7, 2], [3, 3, 9, 4]]), jnp.array([[4, 6, 8], [9, 2, 2]])
CONFIG = small_config()
PARAMS = random_params(tformer.init_model, CONFIG)


def forward(params=PARAMS, tokens=TOKENS, **keywords):
    return tformer.apply_model(params, CONFIG, tokens, SOURCE, **keywords)


@pytest.mark.parametrize("traits", [{}, MODERN])
@pytest.mark.parametrize("how", [{}, {"remat": True, "implementation": "blockwise"}])
def test_capturing_changes_no_logit(traits, how):
    config = small_config(**traits)
    inputs = random_params(tformer.init_model, config), config, TOKENS, SOURCE
    logits, seen = tformer.capture(tformer.apply_model)(*inputs, **how)
    np.testing.assert_allclose(logits, tformer.apply_model(*inputs, **how), 0, 1e-5 * bool(how))
    assert seen["decoder/1/cross_attention/weights"].shape == (2, 2, 4, 3)


def test_a_tap_that_only_passes_values_on_leaves_the_program_as_it_is():
    tapped = jax.make_jaxpr(lambda params: forward(params, tap=lambda name, value: value))
    assert str(tapped(PARAMS)) == str(jax.make_jaxpr(forward)(PARAMS))


def test_the_names_lead_from_the_embeddings_to_the_logits_as_in_numpy():
    _, seen = jax.jit(tformer.capture(forward))(PARAMS)
    seen = jax.device_get(seen)
    block = jax.tree.map(lambda x: x[1], PARAMS["decoder"]["blocks"])
    own = {name.split("/")[-1]: x for name, x in seen.items() if "/1/cross_attention/" in name}

    def linear(part, name, x):
        return x @ block[part][name]["kernel"] + block[part][name]["bias"]

    def heads(name, x):
        return linear("cross_attention", name, x).reshape(2, -1, 2, 8).swapaxes(1, 2)

    powers, memory = np.exp(own["scores"]), seen["encoder/output"]
    joined = own["context"].swapaxes(1, 2).reshape(2, 4, 16)
    expected = {
        "input": own["input"],
        "queries": heads("query", own["input"]),
        "keys": heads("key", memory),
        "values": heads("value", memory),
        "scores": own["queries"] @ own["keys"].swapaxes(-1, -2) / 8**0.5,
        "weights": powers / powers.sum(-1, keepdims=True),
        "context": own["weights"] @ own["values"],
        "output": linear("cross_attention", "output", joined),
    }
    assert_trees_close(own, expected, 1e-5)
    expanded = linear("feed_forward", "expand", seen["decoder/1/feed_forward/input"])
    expected = {
        "decoder/embeddings": 4 * PARAMS["embedding"]["tokens"][TOKENS],
        "decoder/input": seen["decoder/embeddings"] + seen["decoder/positions"],
        "decoder/1/self_attention/input": seen["decoder/0/output"],
        "decoder/1/feed_forward/hidden": np.maximum(expanded, 0),
        "logits": seen["decoder/output"] @ PARAMS["embedding"]["tokens"].T,
    }
    assert_trees_close({name: seen[name] for name in expected}, expected, 1e-5)


def test_every_value_can_be_replaced_and_has_a_gradient():
    logits, seen = tformer.capture(forward)()

    def loss(nudges):
        return (forward(tap=lambda name, value: value + nudges[name]) ** 2).sum()

    gradients = jax.jit(jax.grad(loss))(jax.tree.map(jnp.zeros_like, seen))
    assert [name for name, gradient in gradients.items() if not gradient.any()] == []
    np.testing.assert_allclose(gradients["logits"], 2 * logits, atol=1e-5)


def test_ablating_a_head_equals_zeroing_its_rows_of_the_output_matrix():
    cut = jax.tree.map(np.copy, PARAMS)
    cut["encoder"]["blocks"]["self_attention"]["output"]["kernel"][:, 8:] = 0
    ablated = jax.jit(forward, static_argnames="tap")(tap=tformer.ablate({"encoder/*": 1}))
    np.testing.assert_allclose(ablated, forward(cut), atol=1e-5)
    assert abs(ablated - forward()).max() > 1e-3


def test_patching_an_embedding_equals_changing_that_token():
    _, seen = tformer.capture(forward, "decoder/embeddings")(tokens=TOKENS[::-1])
    mixed = TOKENS.at[:, 2].set(TOKENS[::-1, 2])
    np.testing.assert_array_equal(
        forward(tap=tformer.patch(seen, positions=2)), forward(tokens=mixed)
    )
    seen = {"d*/embeddings": seen["decoder/embeddings"]}
    np.testing.assert_array_equal(forward(tap=tformer.patch(seen)), forward(tokens=TOKENS[::-1]))


def test_patching_a_head_with_zeros_ablates_it_also_under_vmap():
    name = "decoder/1/self_attention"
    zeros = {f"{name}/context": np.zeros((2, 2, 4, 8))}
    found = jax.vmap(lambda head: forward(tap=tformer.patch(zeros, heads=head)))(jnp.arange(2))
    expected = [forward(tap=tformer.ablate({name: head})) for head in (0, 1)]
    assert_trees_close(list(found), expected, 1e-5)


@pytest.mark.parametrize(
    "function, init, name",
    [
        (tformer.multi_head_attention, tformer.init_multi_head_attention, "weights"),
        (tformer.block, tformer.init_block, "self_attention/weights"),
        (tformer.stack, lambda *a: tformer.init_stack(*a, 1), "0/self_attention/weights"),
    ],
)
def test_a_layer_names_its_values_from_itself_even_past_the_blockwise_length(function, init, name):
    inputs = random_params(init, CONFIG), CONFIG, normal(0, 600, 16)
    _, seen = tformer.capture(function, "*weights")(*inputs, implementation="blockwise")
    assert {name: x.shape for name, x in seen.items()} == {name: (2, 600, 600)}


@pytest.mark.parametrize(
    "run, message",
    [
        (
            lambda: tformer.capture(forward, "decoder/1/cross_atention/weights")(),
            "did you mean 'decoder/1/cross_attention/weights'",
        ),
        (lambda: forward(tap=tformer.ablate({"encoder/2/self_attention": 0})), "did you mean"),
        (lambda: tformer.capture(forward)(tap=tformer.patch({"logit": TOKENS})), "mean 'logits'"),
        (lambda: forward(tap=tformer.patch({"logits": forward()}, heads=0)), "has no heads"),
        (lambda: forward(tap=tformer.ablate({"*": 2})), "no head 2: choose from 0 to 1"),
        (lambda: forward(tap=tformer.patch({"logits": TOKENS})), r"but its patch \(2, 4\)"),
        (lambda: forward(tap=tformer.ablate({"*": [False, True]})), "no head False"),
        (lambda: tformer.capture(forward, "weights")(), r"mean '\*/weights'"),
        (lambda: tformer.capture(lambda tap: forward())(), "must pass its tap= on"),
        (lambda: tformer.attention(*normal(0, 3, 2, 2), tap=lambda *_: None), "for scores"),
        (lambda: forward(tap=lambda name, value: None), "encoder/embeddings, a tap must return"),
    ],
)
def test_a_tap_that_cannot_act_says_why(run, message):
    with pytest.raises(tformer.InputError, match=message):
        run()
