"""Chooses attention's kernel from the device and the model, and says why."""

import functools

import jax
import jax.numpy as jnp

from tformer.config.experiment import Experiment
from tformer.devices.features import compute_dtype, has_native_bfloat16
from tformer.errors import ConfigError
from tformer.kernels.fused_attention import SPLASH_TILE, cudnn_attention
from tformer.kernels.hardware import Hardware, assumed, hardware
from tformer.kernels.implementation import LONG, Implementation
from tformer.layers.call import Call
from tformer.layers.sequence import for_sequence, position_parts

_FUSED: dict[str, Implementation] = {"gpu": "cudnn", "tpu": "splash"}


def choose_implementation(experiment: Experiment) -> tuple[Implementation, str]:
    """Resolves `train.implementation`, and gives the reason if `auto` had to skip a kernel."""
    asked, length = experiment.train.implementation, experiment.data.max_length
    if asked != "auto":
        if obstacle := _obstacle(experiment, asked):
            raise ConfigError(f"train.implementation={asked} cannot be used: {obstacle}")
        return asked, ""
    reason, platform = "", hardware().platform
    kernels: list[Implementation] = [_FUSED[platform]] if platform in _FUSED else []
    kernels += ["blockwise"] if length >= LONG else []
    for kernel in kernels:
        obstacle = _obstacle(experiment, kernel)
        if kernel == "splash" and length < SPLASH_TILE:
            obstacle = f"data.max_length is below its tile of {SPLASH_TILE}"
        if not obstacle:
            return kernel, reason
        reason = reason or f"no {kernel} attention, because {obstacle}"
    return "tuned", reason


def _obstacle(experiment: Experiment, kernel: str) -> str | None:
    """Why the experiment cannot use this attention kernel, or None if it can."""
    model, dtype = experiment.model, compute_dtype(experiment.train.precision)
    if kernel in ("plain", "tuned"):
        return None
    if own := model.own_slots.get("attention"):
        return f"model.attention={min(own)} is a layer of your own"
    if kernel == "blockwise":
        return None
    if model.attention_dropout:
        return "model.attention_dropout is on"
    if position_parts(model, for_sequence(Call(), (1, 2), causal=False))[2]:
        return f"model.positions={model.positions} adds a bias to the scores"
    if kernel == "splash":
        return None
    if hardware().platform == "gpu" and not has_native_bfloat16():
        return "it needs bfloat16, which this GPU lacks"
    if dtype != jnp.bfloat16:
        return "it needs train.precision=bfloat16"
    refusals = (
        _cudnn_refusal(x.key_width, x.value_width, assumed.value) for x in model.block_configs
    )
    return next(filter(None, refusals), None)


@functools.cache
def _cudnn_refusal(d_k: int, d_v: int, absent: Hardware | None) -> str | None:
    """Why cuDNN's attention refuses heads of these widths, or None if it takes them.

    That depends on the GPU and on cuDNN's version, so a small example is compiled to find out.
    """
    if absent or jax.default_backend() != "gpu":  # These are the widths that every GPU takes.
        return None if d_k == d_v <= 128 and d_k % 8 == 0 else f"it refuses d_k={d_k}, d_v={d_v}"

    def total(key: jax.Array, value: jax.Array, mask: jax.Array) -> jax.Array:
        return cudnn_attention(key, key, value, mask, True).astype(jnp.float32).sum()

    key, value = (jax.ShapeDtypeStruct((2, 2, 64, d), jnp.bfloat16) for d in (d_k, d_v))
    try:
        with jax.set_mesh(None):
            jax.jit(jax.grad(total)).lower(key, value, jnp.ones((2, 64, 64), bool)).compile()
    except Exception as error:
        return f"it refuses d_k={d_k} and d_v={d_v} here ({str(error).splitlines()[0]})"
    return None
