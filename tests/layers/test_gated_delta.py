"""Gated DeltaNet against token-by-token references in NumPy and `transformers`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special

import tformer
from tests.helpers import assert_trees_close, normal, random_params, small_config
from tformer.kernels.delta_rule import gated_delta_rule
from tformer.layers.gated_delta import gated_delta, init_gated_delta
from tformer.layers.sequence import for_sequence

RECURRENT = dict(mixer="gated_delta", encoder_layers=0)


def inputs(length, heads=()):
    """Query, key, value, log α, β and a state."""
    key = normal(1, *heads, length, 6)
    log_alpha, beta = (
        -0.1 * normal(3, *heads, length) ** 2,
        scipy.special.expit(normal(4, *heads, length)),
    )
    key /= np.linalg.norm(key, axis=-1, keepdims=True)
    return (
        normal(0, *heads, length, 6),
        key,
        normal(2, *heads, length, 5),
        log_alpha,
        beta,
        normal(5, *heads, 6, 5),
    )


def token_by_token(query, key, value, log_alpha, beta, resets, state):
    outputs = []
    for q, k, v, g, b, resets_here in zip(query, key, value, log_alpha, beta, resets, strict=True):
        state = np.float64(state) * (0 if resets_here else np.exp(g))
        state = state + np.outer(k, b * (v - k @ state))
        outputs.append(q @ state)
    return np.array(outputs), state


@pytest.mark.parametrize("length, starts", [(1, []), (7, [0]), (100, [31, 32, 64, 70])])
def test_chunks_give_the_outputs_and_the_state_of_the_recurrence(length, starts):
    *given, state = inputs(length)
    given += [np.isin(range(length), starts), state]
    assert_trees_close(jax.jit(gated_delta_rule)(*given), token_by_token(*given), 2e-5)


def test_one_key_repeated_and_a_decay_to_nothing_stay_exact():
    query, key, value, log_alpha, beta, state = inputs(100)
    log_alpha = np.where(np.arange(100) < 64, 0, log_alpha - 50 * (np.arange(100) % 2))
    given = query, key[[0] * 100], value, log_alpha, beta * 0 + 1, np.zeros(100, bool), state
    assert_trees_close(jax.jit(gated_delta_rule)(*given), token_by_token(*given), 2e-4)


@pytest.mark.torch
def test_the_gradients_are_those_of_transformers_token_by_token():
    import torch
    from transformers.models.qwen3_next.modeling_qwen3_next import torch_recurrent_gated_delta_rule

    def total(query, *given):
        output, state = gated_delta_rule(
            query / 6**0.5, *given[:4], np.zeros((2, 1, 75), bool), given[4]
        )
        return jnp.sin(output).sum() + jnp.sin(state).sum()

    tensors = [torch.tensor(x, requires_grad=True) for x in inputs(75, (2, 3))]
    output, state = torch_recurrent_gated_delta_rule(
        *(x.transpose(1, 2) for x in tensors[:5]), tensors[5], True
    )
    (output.sin().sum() + state.sin().sum()).backward()
    found = jax.jit(jax.grad(total, range(6)))(*inputs(75, (2, 3)))
    assert_trees_close([*found], [x.grad.numpy() for x in tensors], 1e-4)


@pytest.mark.torch
def test_the_whole_layer_is_that_of_qwen3_next():
    import torch
    from transformers.models.qwen3_next import Qwen3NextConfig, modeling_qwen3_next

    config = small_config(**RECURRENT, d_k=6, d_v=4, bias=False)
    params, x = random_params(init_gated_delta, config), normal(20, 2, 45, 16)
    heads = dict(
        linear_num_key_heads=2,
        linear_num_value_heads=2,
        linear_key_head_dim=6,
        linear_value_head_dim=4,
    )
    theirs = modeling_qwen3_next.Qwen3NextGatedDeltaNet(
        Qwen3NextConfig(hidden_size=16, rms_norm_eps=1e-5, **heads), 0
    )

    def by_head(*names):
        return (
            np.concatenate([params[x]["kernel"].reshape(16, 2, -1) for x in names], -1)
            .reshape(16, -1)
            .T
        )

    tensors = {
        "in_proj_qkvz.weight": by_head("query", "key", "value", "gate"),
        "in_proj_ba.weight": by_head("beta", "alpha"),
        "conv1d.weight": np.hstack([params[x]["convolution"] for x in ("query", "key", "value")]).T[
            :, None
        ],
        "dt_bias": params["alpha"]["bias"],
        "A_log": params["alpha"]["scale"],
        "norm.weight": params["output_norm"]["scale"],
        "out_proj.weight": params["output"]["kernel"].T,
    }
    theirs.load_state_dict({name: torch.tensor(each) for name, each in tensors.items()})
    found = gated_delta(params, config, x, for_sequence(tformer.Call(), (2, 45), causal=True))
    assert_trees_close(found, theirs(torch.tensor(x)).detach().numpy(), 1e-4)


@pytest.mark.parametrize("causal", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_documents_packed_across_chunks_are_read_as_if_alone(causal):
    config = small_config(**RECURRENT)
    params, x = random_params(init_gated_delta, config), normal(20, 90, 16)
    params["alpha"]["scale"] -= 4  # A long memory.
    ids = np.repeat([0, 5, 2, 0, 3], [3, 29, 40, 2, 16])

    @jax.jit
    def mixed(x, ids):
        return gated_delta(
            params, config, x, for_sequence(tformer.Call(), (90,), causal=causal, segment_ids=ids)
        )

    packed = mixed(x, ids)
    for each in 5, 2, 3:
        first, count = np.argmax(ids == each), np.sum(ids == each)
        alone = mixed(np.roll(x, -first, 0), 1 * (np.arange(90) < count))
        assert_trees_close(packed[ids == each], alone[:count], 2e-5)
    assert np.allclose(mixed(x * (np.arange(90) != 60)[:, None], ids)[40], packed[40]) == causal


def test_the_decoding_state_has_one_size():
    config = small_config(**RECURRENT)
    params = random_params(tformer.init_model, config)
    for capacity in 4, 100_000:
        cache = tformer.init_cache(params, config, 1, capacity)
        assert sum(x.size for x in jax.tree.leaves(cache)) == 1 + 2 * (2 * 8 * 8 + 3 * 3 * 16)


def test_a_mask_on_pairs_is_refused():
    config = small_config(**RECURRENT)
    with pytest.raises(tformer.InputError, match="mask= would be ignored: mixer=gated_delta"):
        tformer.block(
            random_params(tformer.init_block, config), config, normal(0, 3, 16), mask=np.eye(3) > 0
        )
