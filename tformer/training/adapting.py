"""LoRA in training: splits a task's parameters into those that train and a frozen base."""

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array

from tformer.config.experiment import Experiment
from tformer.errors import ConfigError, InputError
from tformer.layers.linear import Params, merge_lora
from tformer.models.lora import init_lora, init_row_adapters, with_lora


@struct.dataclass
class Base:
    """The weights that LoRA freezes, and the scale of its adapters.

    `merges` is set for a task of the user's own, which may read a kernel directly: it gets kernels
    with the adapters merged in.
    """

    params: Params
    scale: float = struct.field(pytree_node=False)
    merges: bool = struct.field(pytree_node=False)

    def adapted(self, adapters: Params) -> Params:
        """The whole model's parameters: the base with these adapters attached or merged in."""
        params = with_lora(self.params, adapters, self.scale)
        return merge_lora(params) if self.merges else params


def split_for_lora(
    key: Array, params: Params, experiment: Experiment, tokens: tuple[int, ...]
) -> tuple[Params, Base | None]:
    """The parameters to train, which are new adapters and any heads, and the frozen base.

    The embeddings of the `tokens` get adapters too. Without LoRA, returns all parameters and None.
    """
    if not (train := experiment.train).lora_rank:
        return params, None
    try:
        adapters = init_lora(key, params, train.lora_rank, train.lora_paths)
        with_lora(params, adapters)  # Refuses containers that cannot hold adapters.
    except InputError as error:
        raise ConfigError(f"train.lora_rank cannot be used: {error}") from None
    adapters |= {"embedding": init_row_adapters(params["embedding"], tokens)} if tokens else {}
    frozen = {"embedding", "encoder", "decoder", *adapters}
    base = {name: x for name, x in params.items() if name in frozen}
    heads = {name: x for name, x in params.items() if name not in frozen}
    base, heads = _cast(base, train.base_dtype), _cast(heads, "float32")
    return adapters | heads, Base(base, train.lora_scale, merges=bool(experiment.task))


def _cast(params: Params, dtype: str) -> Params:
    return jax.tree.map(
        lambda x: x.astype(dtype) if jnp.issubdtype(x.dtype, jnp.floating) else x, params
    )
