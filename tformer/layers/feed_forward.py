"""The position-wise feed-forward network (section 3.3 of the paper), and its gated form."""

import functools
from collections.abc import Callable

import jax
from jaxtyping import Array, Float

from tformer.config.model import Layer, ModelConfig
from tformer.layers.call import Call
from tformer.layers.linear import Params, init_linear, linear
from tformer.layers.slots import Cost, Workload

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "relu": jax.nn.relu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": functools.partial(jax.nn.gelu, approximate=True),
    "silu": jax.nn.silu,
    "squared_relu": lambda x: jax.nn.relu(x) ** 2,
}


def init_dense(key: Array, config: ModelConfig) -> Params:
    """The network's parameters: W1 and b1 as `expand`, W2 and b2 as `contract`."""
    (expand_key, contract_key), zero = jax.random.split(key), config.zero_init_outputs
    return {
        "expand": init_linear(expand_key, config.d_model, config.d_ff, config.bias),
        "contract": init_linear(contract_key, config.d_ff, config.d_model, config.bias, zero),
    }


def dense(
    params: Params, config: ModelConfig, x: Float[Array, "... d_model"], call: Call
) -> Float[Array, "... d_model"]:
    """activation(x W1 + b1) W2 + b2, equation 2 of the paper, where the activation is ReLU."""
    hidden = ACTIVATIONS[config.activation](linear(params["expand"], x, call.implementation))
    return linear(params["contract"], call.tap("hidden", hidden), call.implementation)


def init_gated(key: Array, config: ModelConfig) -> Params:
    """The parameters of `init_dense`, and Wg and bg as `gate`."""
    dense_key, gate_key = jax.random.split(key)
    gate = init_linear(gate_key, config.d_model, config.d_ff, config.bias)
    return init_dense(dense_key, config) | {"gate": gate}


def gated(
    params: Params, config: ModelConfig, x: Float[Array, "... d_model"], call: Call
) -> Float[Array, "... d_model"]:
    """(activation(x Wg + bg) ⊙ (x W1 + b1)) W2 + b2: SwiGLU with SiLU, and GEGLU with GELU.

    The gated forms are those of Shazeer (2020).
    """
    gate = ACTIVATIONS[config.activation](linear(params["gate"], x, call.implementation))
    hidden = gate * linear(params["expand"], x, call.implementation)
    return linear(params["contract"], call.tap("hidden", hidden), call.implementation)


def network_cost(config: ModelConfig, workload: Workload, gates: int = 0) -> Cost:
    """A token's FLOPs and activations. The counts of arrays are those of XLA's CPU compiler."""
    arrays = (2.25 if config.activation == "relu" else 3.25) + 2 * gates
    kept = arrays * config.d_ff / workload.tensor * workload.itemsize
    return 2 * (2 + gates) * config.d_model * config.d_ff, kept


DENSE = Layer("dense", init_dense, dense, network_cost)
GATED = Layer("gated", init_gated, gated, functools.partial(network_cost, gates=1))
