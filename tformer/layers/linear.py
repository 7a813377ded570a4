"""The affine map that every other layer is made of."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float

from tformer.kernels.broadcast import for_each_token
from tformer.kernels.implementation import Implementation
from tformer.kernels.matmul import matmul, sum_of_matmuls

Params = dict[str, Any]


@struct.dataclass
class LowRank:
    """The term A B that LoRA adds to a kernel (Hu et al., 2021). It lies beside that, as "lora"."""

    a: Float[Array, "... inputs rank"]
    b: Float[Array, "... rank outputs"]


def init_linear(key: Array, inputs: int, outputs: int, bias: bool, zero: bool = False) -> Params:
    """Glorot-uniform or `zero` weights and, if there is to be one, a zero bias."""
    draw = jax.nn.initializers.zeros if zero else jax.nn.initializers.glorot_uniform()
    params = {"kernel": draw(key, (inputs, outputs), jnp.float32)}
    return params | {"bias": jnp.zeros(outputs, jnp.float32)} if bias else params


def linear(
    params: Params, x: Float[Array, "... inputs"], implementation: Implementation = "plain"
) -> Float[Array, "... outputs"]:
    """x W + b, or under LoRA x W + (x A) B + b."""
    if isinstance(lora := params.get("lora"), LowRank):
        low = matmul(x, lora.a, implementation)
        y = sum_of_matmuls(x, params["kernel"], low, lora.b, implementation)
    else:
        y = matmul(x, params["kernel"], implementation)
    if "bias" not in params:
        return y
    return y + for_each_token(params["bias"], y.shape, implementation).astype(y.dtype)


def merge_lora(params: Params) -> Params:
    """Turns the result of `with_lora` into plain parameters: each adapted W becomes W + A B.

    >>> adapter = {"lora": {"a": jnp.ones((2, 1)), "b": jnp.ones((1, 2))}}
    >>> tformer.merge_lora(tformer.with_lora({"kernel": jnp.eye(2)}, adapter))["kernel"].tolist()
    [[3.0, 2.0], [2.0, 3.0]]
    """

    def is_adapted(node: Any) -> bool:
        return isinstance(node, dict) and isinstance(node.get("lora"), LowRank)

    def merged(node: Any) -> Any:
        if not is_adapted(node):
            return node
        kernel = node["kernel"] + jnp.matmul(node["lora"].a, node["lora"].b, precision="highest")
        return merge_lora(
            {name: x for name, x in node.items() if name != "lora"} | {"kernel": kernel}
        )

    has_adapters = any(map(is_adapted, jax.tree.leaves(params, is_leaf=is_adapted)))
    return jax.tree.map(merged, params, is_leaf=is_adapted) if has_adapters else params
