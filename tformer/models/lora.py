"""LoRA (Hu et al., 2021): adapters of low rank, which are trained in place of a model's kernels."""

import re
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import unflatten_dict
from jaxtyping import Array

from tformer.errors import InputError
from tformer.layers.linear import LowRank, Params
from tformer.models.parameters import by_path, fitting

_IN_A_BLOCK = re.compile(r"(.*/)?(blocks|self_attention|cross_attention|feed_forward)/(.*/)?kernel")


def init_lora(key: Array, params: Params, rank: int, paths: Sequence[str] = ()) -> Params:
    """LoRA adapters for a model, a stack or a block: `lora/a` and `lora/b` for each kernel.

    `paths` choose among the blocks' kernels, as in ["*/query", "*/value"]; by default all are
    adapted. A starts as in `peft`, and B at zero, so that the model starts as it is.

    >>> config = tformer.ModelConfig(d_model=16, d_ff=32, num_heads=2)
    >>> base = tformer.init_block(jax.random.key(0), config)
    >>> adapters = tformer.init_lora(jax.random.key(1), base, rank=4, paths=["*/query"])
    >>> jax.tree.map(jnp.shape, adapters)
    {'self_attention': {'query': {'lora': {'a': (16, 4), 'b': (4, 16)}}}}
    """
    if rank < 1 or isinstance(paths, str):
        raise InputError(f"rank must be at least 1 and paths a list, not {rank} and {paths!r}")
    kernels = {
        path: x
        for path, x in by_path(params).items()
        if _IN_A_BLOCK.fullmatch(path) and x.ndim > 1 + ("blocks" in path.split("/"))
    }
    if not kernels:
        raise InputError("LoRA adapts the matrices named kernel inside blocks, and there are none")
    chosen = {
        path
        for pattern in paths or ["*"]
        for path in fitting(kernels, pattern, f"for LoRA, {pattern} fits no kernel in a block")
    }
    adapters = {}
    for index, path in enumerate(sorted(chosen)):
        *leading, inputs, outputs = kernels[path].shape
        own, bound = jax.random.fold_in(key, index), inputs**-0.5
        adapters[path.removesuffix("kernel") + "lora"] = {
            "a": jax.random.uniform(own, (*leading, inputs, rank), jnp.float32, -bound, bound),
            "b": jnp.zeros((*leading, rank, outputs), jnp.float32),
        }
    return unflatten_dict(adapters, sep="/")


def init_row_adapters(embedding: Params, tokens: Sequence[int]) -> Params:
    """Adapters for the embedding that start at zero, and are added to these tokens' rows."""
    tables = {name: embedding[name] for name in ("tokens", "output") if name in embedding}
    zeros = {x: {str(row): jnp.zeros(tables[x].shape[1]) for row in tokens} for x in tables}
    return {"lora_rows": zeros}


def with_lora(params: Params, adapters: Params, scale: float = 2.0) -> Params:
    """Joins parameters and adapters, so that each adapted kernel W acts as W + scale · A B.

    Every tformer function takes the result, and nothing is copied or merged. Call it inside your
    loss, and take the gradient with respect to `adapters` alone. Any other arrays among them, such
    as a new head's, join the parameters as they are.

    >>> config = tformer.ModelConfig(d_model=16, d_ff=32, num_heads=2)
    >>> base = tformer.init_block(jax.random.key(0), config)
    >>> adapters = tformer.init_lora(jax.random.key(1), base, rank=4, paths=["*/query"])
    >>> tformer.block(tformer.with_lora(base, adapters), config, jnp.ones((3, 16))).shape
    (3, 16)
    """
    if not isinstance(params, Mapping):
        raise InputError(f"LoRA needs parameters in nested dicts, not a {type(params).__name__}")
    joined = dict(params)
    for name, part in adapters.items():
        if name == "lora":
            a, b, shape = part["a"], part["b"], jnp.shape(params.get("kernel", ()))
            if shape != (*a.shape[:-1], b.shape[-1]):
                raise InputError(f"adapters of {a.shape} and {b.shape} fit no kernel of {shape}")
            joined[name] = LowRank(a, scale * b)
        elif name == "lora_rows":
            for table, rows in part.items():
                changes = (scale * jnp.stack([*rows.values()])).astype(params[table].dtype)
                joined[table] = jnp.asarray(params[table]).at[np.array([*rows], int)].add(changes)
        elif isinstance(part, Mapping):
            joined[name] = with_lora(params.get(name, {}), dict(part), scale)
        else:
            joined[name] = part
    return joined
