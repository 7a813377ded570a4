"""Today's parts against NumPy, and the contract over every one of them."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special

import tformer
from tests.helpers import MODERN, assert_trees_close, normal, random_params, small_config
from tformer import ConfigError, InputError, Layer, Positions, check_contract
from tformer.config.experiment import specs
from tformer.config.model import SLOTS
from tformer.layers.attention_kernels import ATTENTIONS
from tformer.layers.block import BLOCKS, FEED_FORWARDS, MIXERS
from tformer.layers.feed_forward import ACTIVATIONS, dense, init_dense
from tformer.layers.norm import NORMS
from tformer.layers.positions import POSITIONS, rotate
from tformer.layers.sequence import for_sequence
from tformer.models.stack import STACKS

# Between them, these few have every built-in layer and activation, which a test below checks.
VARIANTS = [
    dict(positions="learned", activation="gelu", block="parallel", tie_embeddings=False),
    dict(positions="rotary", activation="silu", feed_forward="gated", norm="rms", num_kv_heads=1)
    | dict(qk_norm=True, bias=False, norm_placement="pre"),
    dict(positions="relative", activation="gelu_tanh", block="canon", window=3),
    dict(positions="alibi", activation="squared_relu", feed_forward="experts"),
    dict(mixer="gated_delta"),
    dict(norm_placement="sandwich", block="parallel", positions="rotary", rotary_fraction=0.5),
    dict(positions="none", attention_bias="qkv", logit_cap=2.0, zero_init_outputs=True),
]
TABLES = dict(
    zip(SLOTS, [STACKS, BLOCKS, MIXERS, ATTENTIONS, FEED_FORWARDS, NORMS, POSITIONS], strict=True)
)
ONE_LAYER = dict(encoder_layers=1, decoder_layers=1)


def test_the_variants_have_every_built_in_layer_and_activation():
    configs = [small_config(**traits) for traits in VARIANTS]
    for name, choices in (SLOTS | {"activation": ACTIVATIONS}).items():
        assert {getattr(config, name) for config in configs} == {*choices}, name


@pytest.mark.slow
@pytest.mark.parametrize("traits", VARIANTS, ids=str)
def test_every_variant_keeps_the_contract(traits):
    assert check_contract(small_config(**ONE_LAYER | traits)) is None


@pytest.mark.parametrize(
    "traits",
    [
        dict(encoder_layers=0, window=3) | MODERN,
        dict(decoder_layers=0, window=3, positions="relative"),
        dict(encoder_layers=0, positions="learned", max_positions=6),
    ],
    ids=["modern", "encoder", "learned"],
)
def test_a_lone_stack_keeps_the_contract(traits):
    assert check_contract(small_config(**ONE_LAYER | traits)) is None


def test_the_config_names_exactly_the_layers_that_exist():
    assert {slot: tuple(table) for slot, table in TABLES.items()} == SLOTS
    assert specs(tformer.Experiment())["model.activation"].choices == tuple(ACTIVATIONS)


def own(slot, apply, init=lambda key, config: {}, **traits):
    traits = dict(encoder_layers=0, decoder_layers=1) | traits
    return small_config(**{slot: "mine"}, own_layers=[Layer("mine", init, apply)], **traits)


def unmasked(params, config, query, key, value, call):
    return tformer.attention(query, key, value)


def by_index(params, config, positions, key_positions, call):
    return Positions(vectors=tformer.sinusoidal_positions(jnp.arange(positions.shape[-1]), 16))


def forgetful(params, config, x, call):
    """Right in a full pass, but it keeps no state."""
    ids = call.segment_ids
    return jnp.tril(tformer.segment_mask(ids, ids)) @ x


def token_shift(params, config, x, call):
    """Right but for padding after earlier steps, which it takes for the token before."""
    x = x * (call.segment_ids != 0)[..., None]
    before = jnp.concatenate([call.read_state(0 * x[..., :1, :]), x[..., :-1, :]], -2)
    call.write_state(x[..., -1:, :])
    return before * (call.positions > 0)[..., None]


def unmasked_further_up(params, config, query, key, value, call):
    return tformer.attention(query, key, value, call.mask | (call.layer == 5))


def far_ahead(params, config, x, call):
    return jnp.roll(x, -16, -2) if x.shape[-2] > 16 else x


def over_the_batch(params, config, x, call):
    return jnp.broadcast_to(x.mean(0), x.shape)


def reverse_mode_only(params, config, x, call):
    return jax.custom_gradient(lambda x: (2 * x, lambda gradient: 2 * gradient))(x)


def kinked(params, config, x, call):
    return x + jnp.abs(x - jax.lax.stop_gradient(x)) ** 1.5


def minus_infinity(params, config, query, key, value, call):
    scores = jnp.where(call.mask, query @ key.mT, -jnp.inf)
    return jnp.nan_to_num(jax.nn.softmax(scores + query.sum(-1, keepdims=True))) @ value


@pytest.mark.slow
@pytest.mark.parametrize(
    "config, message",
    [
        (own("attention", unmasked), "padding before.*padding after.*packing.*causality.*cached"),
        (own("positions", by_index), "padding before .*; packing .*; cached decoding"),
        (own("attention", minus_infinity), "contract: the gradients are NaN"),
        (own("mixer", forgetful), "contract: cached decoding [^;]*; another beam"),
        (own("mixer", token_shift), "contract: padding between decoding steps [^;]*$"),
        (own("attention", unmasked_further_up, decoder_layers=6), "contract: a later token [^;]*$"),
        (own("feed_forward", far_ahead), "contract: a later token [^;]*$"),
        (own("mixer", over_the_batch), "another beam"),
        (own("feed_forward", reverse_mode_only), "contract: forward mode fails"),
        (own("feed_forward", kinked), "contract: the second derivatives are NaN"),
        (own("attention", unmasked, pattern=[{"attention": "softmax"}] * 2 + [{}]), "causality"),
    ],
    ids=[
        "mask",
        "positions",
        "gradient",
        "state",
        "padded step",
        "deep",
        "far",
        "beams",
        "forward",
        "second",
        "pattern",
    ],
)
def test_the_contract_names_what_a_layer_breaks(config, message):
    with pytest.raises(ConfigError, match=message):
        check_contract(config)


def test_own_layers_in_every_slot_equal_the_built_in_ones_that_they_copy():
    names = dict(attention="softmax", feed_forward="gated", norm="rms", positions="relative")
    names |= dict(block="sequential", mixer="attention")
    copies = [
        Layer(f"my_{slot}", TABLES[slot][name].init, TABLES[slot][name].apply)
        for slot, name in names.items()
    ]
    built_in = small_config(**names, **ONE_LAYER)
    mine = small_config(**{slot: f"my_{slot}" for slot in names}, own_layers=copies, **ONE_LAYER)
    params, apply = (
        random_params(tformer.init_model, mine),
        jax.jit(tformer.apply_model, static_argnums=1),
    )
    ids = np.arange(5)
    assert_trees_close(apply(params, mine, ids, ids), apply(params, built_in, ids, ids), 0)


def test_an_attention_sees_all_heads_its_parameters_and_where_it_is():
    calls = []

    def apply(params, config, query, key, value, call):
        calls.append((int(call.layer), call.causal, call.cross, params["w"].shape, key.shape))
        return tformer.attention(query, key, value, call.mask)

    init = lambda key, config: {"w": jnp.ones(3)}  # noqa: E731
    config = own("attention", apply, init, encoder_layers=1, decoder_layers=2, num_kv_heads=1)
    params = random_params(tformer.init_model, config)
    tformer.apply_model(params, config, np.arange(4), np.arange(5))
    assert [call[:3] for call in calls] == [(0, 0, 0), (0, 1, 0), (0, 0, 1), (1, 1, 0), (1, 0, 1)]
    assert calls[0][3:] == ((3,), (2, 5, 8))


@pytest.mark.parametrize("slot", SLOTS)
def test_a_layer_that_returns_the_wrong_thing_is_named(slot):
    config = own(slot, lambda *_: jnp.ones(1))
    with pytest.raises(InputError, match="layer 'mine' must return"):
        tformer.stack(random_params(tformer.init_stack, config, 1), config, normal(0, 3, 16))


def rms(x, scale):
    return x / np.sqrt(np.mean(x**2, -1, keepdims=True) + 1e-5) * scale


def turned(x, positions):
    """Features i and i + d/2 as one complex number, multiplied by e^(i · position · frequency)."""
    half = x.shape[-1] // 2
    z = (x[..., :half] + 1j * x[..., half:]) * np.exp(
        1j * np.outer(positions, 10000.0 ** (-np.arange(half) / half))
    )
    return np.concatenate([z.real, z.imag], -1)


def test_a_modern_decoder_matches_numpy():
    traits = MODERN | dict(num_heads=4, num_kv_heads=2, window=3)
    config = small_config(encoder_layers=0, decoder_layers=1, **traits)
    params, tokens = random_params(tformer.init_model, config), np.array([3, 1, 4, 1, 5, 9])
    block = jax.tree.map(lambda leaf: leaf[0].astype(float), params["decoder"]["blocks"])
    own, network, places = block["self_attention"], block["feed_forward"], np.arange(6)

    x = params["embedding"]["tokens"][tokens] * 4
    h = rms(x, block["self_attention_norm"]["scale"])
    q, k, v = (
        (h @ own[name]["kernel"]).reshape(6, -1, 4).swapaxes(0, 1)
        for name in ("query", "key", "value")
    )
    q = turned(rms(q, own["query_norm"]["scale"]), places)
    k = turned(rms(k, own["key_norm"]["scale"]), places)
    seen = np.tri(6) - np.tri(6, k=-3)
    heads = [
        scipy.special.softmax(np.where(seen, q[i] @ k[i // 2].T / 2, -np.inf), -1) @ v[i // 2]
        for i in range(4)
    ]
    x = x + np.concatenate(heads, -1) @ own["output"]["kernel"]
    h = rms(x, block["feed_forward_norm"]["scale"])
    gate, plain = (h @ network[name]["kernel"] for name in ("gate", "expand"))
    x = x + (gate * scipy.special.expit(gate) * plain) @ network["contract"]["kernel"]
    expected = rms(x, params["decoder"]["final_norm"]["scale"]) @ params["embedding"]["output"].T

    assert "bias" not in str(jax.tree.structure(params))
    assert_trees_close(tformer.apply_model(params, config, tokens), expected, 1e-5)


@pytest.mark.parametrize(
    "name, formula",
    [
        ("relu", lambda x: np.maximum(x, 0)),
        ("squared_relu", lambda x: np.maximum(x, 0) ** 2),
        ("gelu", lambda x: x * scipy.special.ndtr(x)),
        ("gelu_tanh", lambda x: x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3)))),
    ],
)
def test_activations(name, formula):
    config, x = small_config(activation=name), normal(0, 3, 16)
    params = random_params(init_dense, config)
    hidden = formula(x @ params["expand"]["kernel"] + params["expand"]["bias"])
    expected = hidden @ params["contract"]["kernel"] + params["contract"]["bias"]
    assert_trees_close(dense(params, config, x, tformer.Call()), expected, 1e-5)


def test_rotary_positions_in_bfloat16_stay_near_float64():
    positions, config = jnp.arange(4096), small_config(positions="rotary", d_k=64)
    x = jnp.asarray(np.tanh(normal(0, 1, 4096, 64)), jnp.bfloat16)
    found = rotate(
        x, POSITIONS["rotary"].apply({}, config, positions, positions, tformer.Call()).angles
    )
    assert found.dtype == jnp.bfloat16
    assert np.abs(np.float64(found) - turned(np.float64(x), np.arange(4096))).max() < 0.01


@pytest.mark.parametrize("causal", [True, False])
def test_relative_positions_have_the_buckets_of_t5(causal):
    def bucket(behind):
        count, side = (32, 0) if causal else (16, 16 * (behind < 0))
        n, exact = max(behind, 0) if causal else abs(behind), count // 2
        if n < exact:
            return side + n
        return side + min(
            count - 1, exact + int(math.log2(n / exact) / math.log2(128 / exact) * exact)
        )

    table, config = np.arange(64.0).reshape(2, 32).T, small_config(positions="relative")
    call, relative = for_sequence(tformer.Call(), (1,), causal=causal), POSITIONS["relative"].apply
    bias = relative({"table": table}, config, jnp.array([200]), jnp.arange(400), call).bias
    assert (bias[1, 0] - 32).tolist() == [bucket(200 - key) for key in range(400)]


def test_a_window_reaches_both_ways_without_a_causal_mask():
    config, x = small_config(window=2), normal(0, 5, 16)
    params = random_params(tformer.init_multi_head_attention, config)
    band = np.abs(np.subtract.outer(range(5), range(5))) <= 1
    expected = tformer.multi_head_attention(params, small_config(), x, mask=band)
    assert_trees_close(tformer.multi_head_attention(params, config, x), expected, 1e-6)


def test_a_lone_block_has_rotary_positions_and_refuses_those_of_a_stack():
    rotary, x = small_config(positions="rotary"), normal(0, 5, 16)
    params = random_params(tformer.init_block, rotary)
    plain = tformer.block(params, small_config(positions="learned"), x)
    assert not np.allclose(tformer.block(params, rotary, x), plain, atol=1e-3)
    assert_trees_close(tformer.block(params, rotary, x, positions=np.full(5, 7)), plain, 1e-5)
    with pytest.raises(InputError, match="use init_stack"):
        tformer.block(params, small_config(positions="relative"), x)
