"""Which attention kernels a model can use on the hardware, and why not the others."""

import functools

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from tformer.config.model import ModelConfig
from tformer.kernels.fused_attention import SPLASH_TILE, cudnn_attention
from tformer.kernels.hardware import Hardware, assumed, hardware, has_native_bfloat16
from tformer.kernels.implementation import LONG, Implementation, on_its_own
from tformer.layers.attention_kernels import EDITED, is_the_papers_attention
from tformer.layers.call import Call
from tformer.layers.sequence import for_sequence, position_parts

_FUSED: dict[str, Implementation] = {"gpu": "cudnn", "tpu": "splash"}
_LEAST_FUSED = 64  # Fewer queries, as in a decoding step, would leave cuDNN's tiles mostly empty.


def best_kernel(config: ModelConfig, dtype: DTypeLike, length: int) -> tuple[Implementation, str]:
    """The fastest path for rows of that length, and the reason if a kernel was passed over."""
    reason, platform = "", hardware().platform
    kernels: list[Implementation] = [_FUSED[platform]] if platform in _FUSED else []
    kernels += ["blockwise"] if length >= LONG else []
    for kernel in kernels:
        found = obstacle(config, dtype, kernel)
        if kernel == "splash" and length < SPLASH_TILE:
            found = f"data.max_length is below its tile of {SPLASH_TILE}"
        if not found:
            return kernel, reason
        reason = reason or f"no {kernel} attention, because {found}"
    return "tuned", reason


def for_reading(config: ModelConfig, dtype: DTypeLike, length: int) -> Implementation:
    """The path on which a trained model reads that many tokens at once, with or without a cache."""
    # A user's layer may hand its attention a mask, which cuDNN would refuse.
    may_fuse = hardware().platform == "gpu" and length >= _LEAST_FUSED and not config.own_slots
    if may_fuse and not obstacle(config, dtype, "cudnn", trains=False):
        return "cudnn"
    return "blockwise" if length >= LONG else "plain"


def obstacle(config: ModelConfig, dtype: DTypeLike, kernel: str, trains: bool = True) -> str | None:
    """Why the model cannot use this attention kernel, or None if it can."""
    if kernel in ("plain", "tuned"):
        return None
    if own := config.own_slots.get("attention"):
        return f"model.attention={min(own)} is a layer of your own"
    if kernel == "blockwise":
        return None
    if config.attention_dropout and trains:
        return "model.attention_dropout is on"
    if position_parts(config, for_sequence(Call(), (1, 2), causal=False))[2]:
        return f"model.positions={config.positions} adds a bias to the scores"
    if not is_the_papers_attention():
        return EDITED
    if kernel == "splash":
        return None
    if hardware().platform == "gpu" and not has_native_bfloat16():
        return "it needs bfloat16, which this GPU lacks"
    if jnp.dtype(dtype) != jnp.bfloat16:
        return "it needs train.precision=bfloat16"
    refusals = (
        _cudnn_refusal(
            x.key_width, x.value_width, x.num_heads // x.key_value_heads, x.window, assumed.value
        )
        for x in config.block_configs
    )
    return next(filter(None, refusals), None)


@functools.cache
def _cudnn_refusal(
    d_k: int, d_v: int, group: int, window: int | None, absent: Hardware | None
) -> str | None:
    """Why cuDNN refuses such heads, `group` of which share their keys, or None if it takes them.

    That depends on the GPU and on cuDNN's version, so a small example is compiled to find out.
    """
    if absent or jax.default_backend() != "gpu":  # These are the widths that every GPU takes.
        return None if d_k == d_v <= 128 and d_k % 8 == 0 else f"it refuses d_k={d_k}, d_v={d_v}"

    def total(query: jax.Array, key: jax.Array, value: jax.Array, mask: jax.Array) -> jax.Array:
        masked = cudnn_attention(query, key, value, mask, True)
        windowed = cudnn_attention(query, key, value, None, True, window=window and 32)
        return (masked + windowed).astype(jnp.float32).sum()

    shapes = (2, 2 * group, 64, d_k), (2, 2, 64, d_k), (2, 2, 64, d_v)
    arrays = [jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in shapes]
    mask = jax.ShapeDtypeStruct((2, 64, 64), bool)
    try:
        on_its_own(lambda: jax.jit(jax.grad(total)).lower(*arrays, mask).compile())
    except Exception as error:
        return f"it refuses d_k={d_k} and d_v={d_v} here ({str(error).splitlines()[0]})"
    return None
