"""A mixture of experts (MoE) with top-k routing, in the feed-forward network's place."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from tformer.config.model import Layer, ModelConfig
from tformer.errors import InputError
from tformer.kernels.routing import Linear, routed
from tformer.layers.call import Call
from tformer.layers.feed_forward import ACTIVATIONS, init_gated, network_cost
from tformer.layers.linear import Params, init_linear, linear, merge_lora
from tformer.layers.norm import widened
from tformer.layers.slots import Cost, Workload


def init_experts(key: Array, config: ModelConfig) -> Params:
    """A `router`, and the matrices of `init_gated` with a leading [experts] axis. No biases."""
    keys, unbiased = (
        jax.random.split(key, config.expert_count + 1),
        dataclasses.replace(config, bias=False),
    )
    router = init_linear(keys[0], config.d_model, config.expert_count, bias=False)
    return jax.vmap(lambda key: init_gated(key, unbiased))(keys[1:]) | {"router": router}


def experts(
    params: Params, config: ModelConfig, x: Float[Array, "... length d_model"], call: Call
) -> Float[Array, "... length d_model"]:
    """Σ p_e · expert_e(x) over the k experts e with the largest p = softmax(x W_router)."""
    probabilities = call.tap("routing", jax.nn.softmax(linear(params["router"], widened(x))))
    gates, chosen = jax.lax.top_k(probabilities, config.experts_per_token)
    if config.normalize_routing:
        gates /= gates.sum(-1, keepdims=True)
    _balance(config, probabilities, jax.nn.one_hot(chosen, config.expert_count).mean(-2), call)
    return apply_experts(params, config, x, chosen, gates)


def apply_experts(
    params: Params,
    config: ModelConfig,
    x: Float[Array, "... d_model"],
    indices: Int[Array, "... k"],
    weights: Float[Array, "... k"],
) -> Float[Array, "... d_model"]:
    """Σ weight · expert(x) over the k experts that each token has chosen. No other expert runs.

    An expert is (activation(x Wg) ⊙ x W1) W2. `params` has those matrices as the `kernel` of
    `gate`, `expand` and `contract`, each with a leading [experts] axis.

    >>> config = tformer.ModelConfig(d_model=16, d_ff=32, num_heads=2, feed_forward="experts")
    >>> params = tformer.init_block(jax.random.key(0), config)["feed_forward"]
    >>> chosen, weights = jnp.array([[0, 7], [3, 1]]), jnp.full((2, 2), 0.5)
    >>> tformer.apply_experts(params, config, jnp.ones((2, 16)), chosen, weights).shape
    (2, 16)
    """
    if not indices.shape == weights.shape == (*x.shape[:-1], *indices.shape[-1:]):
        raise InputError(
            f"indices and weights must both be [..., k] for vectors of {x.shape}, "
            f"not {indices.shape} and {weights.shape}"
        )

    def expert(linear: Linear, x: Array) -> Array:
        gate = ACTIVATIONS[config.activation](linear("gate", x))
        return linear("contract", gate * linear("expand", x))

    kernels = {name: merge_lora(params[name])["kernel"] for name in ("gate", "expand", "contract")}
    # Traced indices cannot be checked, so one that is out of range gives NaN.
    weights = jnp.where((indices >= 0) & (indices < len(kernels["gate"])), weights, jnp.nan)
    tokens = (each.reshape(-1, each.shape[-1]) for each in (x, indices, weights))
    return routed(expert, kernels, *tokens).reshape(x.shape)


def _balance(
    config: ModelConfig,
    probabilities: Float[Array, "... length experts"],
    shares: Float[Array, "... length experts"],
    call: Call,
) -> None:
    """Adds the load-balancing loss E · Σ load_e · p_e of Fedus et al. (2021).

    It is 1 if all E experts are used alike. Loads are counted within each row, so neither
    micro-batches nor a mesh changes the loss.
    """
    is_real = (call.segment_ids != 0)[..., None]
    load = (shares * is_real).sum(-2, keepdims=True) / jnp.maximum(
        is_real.sum(-2, keepdims=True), 1
    )
    imbalance = config.expert_count * (load * probabilities).sum(-1)
    call.add_loss("balance_loss", config.balance_loss * imbalance)
    call.add_shares("expert_load", shares)


def _cost(config: ModelConfig, workload: Workload) -> Cost:
    flops, kept = network_cost(config, workload, gates=1)
    assert flops and kept
    kept += 2 * config.d_model * workload.itemsize  # An expert's own input and output.
    active = config.experts_per_token
    return active * flops + 2 * config.d_model * config.expert_count, active * kept


def _inactive(config: ModelConfig) -> int:
    return (config.expert_count - config.experts_per_token) * 3 * config.d_model * config.d_ff


EXPERTS = Layer("experts", init_experts, experts, _cost, _inactive)
