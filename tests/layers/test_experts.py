"""The mixture of experts against NumPy, which runs each token through its own experts."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special

import tformer
from tests.helpers import assert_trees_close, normal, random_params, small_config
from tformer.kernels.routing import routed
from tformer.layers.experts import experts, init_experts
from tformer.layers.sequence import for_sequence
from tformer.models.packed import with_totals
from tformer.planning.estimates import plan
from tformer.tasks.loss import token_loss
from tformer.training.metrics import _shown
from tformer.training.step import mean_gradient

MOE = dict(feed_forward="experts", activation="silu", encoder_layers=0)


@functools.partial(jax.jit, static_argnums=1)
def applied(params, config, x, segment_ids=None):
    call = for_sequence(tformer.Call(), x.shape[:-1], causal=True, segment_ids=segment_ids)
    return experts(params, config, x, call), call.aux.losses, call.aux.metrics


@pytest.mark.parametrize("count, active, normalize", [(5, 2, False), (4, 3, True), (3, 1, False)])
def test_each_token_gets_the_weighted_outputs_of_its_own_experts(count, active, normalize):
    sizes = dict(num_experts=count, active_experts=active, normalize_routing=normalize)
    config = small_config(**MOE, **sizes)
    params, x = random_params(init_experts, config), normal(9, 37, 16)
    w = {name: each["kernel"].astype(float) for name, each in params.items()}
    expected = np.zeros(x.shape)
    for token, row in zip(x, expected, strict=True):
        p = scipy.special.softmax(token @ w["router"])
        for e in (best := np.argsort(-p)[:active]):
            gate = token @ w["gate"][e]
            output = (gate * scipy.special.expit(gate) * (token @ w["expand"][e])) @ w["contract"][
                e
            ]
            row += output * p[e] / (p[best].sum() if normalize else 1)
    assert_trees_close(applied(params, config, x)[0], expected, 1e-5)


def test_no_routing_drops_a_token_or_its_gradient():
    """300 tokens in 4 experts make blocks of 64. The loads are at, and around, their ends."""
    weights, x, gates = {"contract": normal(0, 4, 3, 3)}, normal(1, 300, 3), normal(2, 300, 1)

    def sorted_tokens(weights, x, gates, chosen):
        return routed(lambda linear, x: linear("contract", x), weights, x, chosen[:, None], gates)

    def one_by_one(weights, x, gates, chosen):
        return gates * jnp.einsum("ti,tio->to", x, weights["contract"][chosen])

    found, expected = (
        jax.jit(jax.value_and_grad(lambda *a, f=f: jnp.sin(f(*a)).sum(), (0, 1, 2)))
        for f in (sorted_tokens, one_by_one)
    )
    for loads in (
        [300, 0, 0, 0],
        [0, 0, 0, 300],
        [65, 65, 65, 105],
        [1, 1, 1, 297],
        [64, 0, 128, 108],
    ):
        chosen = np.random.default_rng(0).permutation(np.repeat(range(4), loads))
        assert_trees_close(
            found(weights, x, gates, chosen), expected(weights, x, gates, chosen), 2e-4
        )


def test_the_balancing_loss_and_the_loads_are_those_of_each_rows_real_tokens():
    config = small_config(**MOE, num_experts=4, balance_loss=0.5)
    params, x, lengths = random_params(init_experts, config), normal(9, 3, 9, 16), [9, 4, 0]
    total, counts = 0, np.zeros(4)
    for row, length in zip(x[:2], lengths, strict=False):
        p = scipy.special.softmax(row[:length] @ params["router"]["kernel"], -1)
        chosen = np.bincount(np.argsort(-p)[:, :2].ravel(), minlength=4)
        total, counts = total + length * 4 * (chosen / chosen.sum()) @ p.mean(0), counts + chosen
    _, losses, metrics = applied(
        params, config, x, np.array([np.arange(9) < n for n in lengths]) * 1
    )
    assert losses == {"balance_loss": pytest.approx(0.5 * total / 13, 1e-5)}
    assert metrics == pytest.approx({f"expert_load/{e}": counts[e] / 26 for e in range(4)})


@pytest.mark.slow
def test_loads_are_means_over_the_blocks_that_have_the_expert():
    pattern = [{"num_experts": 2}, {"feed_forward": "dense"}, {"num_experts": 1}]
    config = small_config(**MOE, decoder_layers=7, pattern=pattern)
    params = random_params(tformer.init_model, config)
    _, aux = tformer.apply_model(params, config, np.arange(5), remat=True, return_aux=True)
    assert aux.metrics == pytest.approx({"expert_load/0": (3 * 0.5 + 2) / 5, "expert_load/1": 0.5})


def test_the_log_lists_the_loads_in_the_experts_order():
    row = {"load/10": 0.5, "loss": 2.0, "load/2": 0.25}
    assert _shown(row) == ["loss 2", "load [0.25 0.5]"]


@pytest.mark.slow
def test_micro_batches_leave_the_gradient_as_it_is():
    config = small_config(**MOE, num_experts=4, balance_loss=3.0, dropout=0.0)
    ids = np.array([np.arange(8) < n for n in (8, 2, 5, 7)]) * 1
    tokens = np.random.default_rng(0).integers(23, size=ids.shape)
    batch = with_totals(
        dict(tokens=tokens, targets=tokens[::-1], segment_ids=ids, weights=1.0 * ids)
    )
    given = random_params(tformer.init_model, config), batch, jax.random.key(0)
    step = jax.jit(
        functools.partial(mean_gradient, token_loss(config, 0, "float32", "tuned")),
        static_argnums=3,
    )
    assert_trees_close(step(*given, 4), step(*given, 1), 1e-5)


def test_plan_counts_what_a_token_uses():
    def planned(**fields):
        return plan(
            tformer.load_experiment("shakespeare", {f"model.{x}": y for x, y in fields.items()})
        )

    dense, router = planned(feed_forward="gated", d_ff=256), 3 * 128 * 16
    sparse = planned(feed_forward="experts", d_ff=128, num_experts=16)
    assert sparse["active_parameters"] == dense["parameters"] + router
    assert sparse["parameters"] == sparse["active_parameters"] + 3 * 14 * 3 * 128 * 128
    assert sparse["flops_per_token"] == dense["flops_per_token"] + 6 * router
