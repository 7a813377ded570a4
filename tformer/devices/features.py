"""What the device offers: 16 bits for mixed precision, and its peak FLOP/s."""

import re

import jax
import jax.numpy as jnp

from tformer.config.sections import TrainConfig
from tformer.devices.gpus import GPUS
from tformer.kernels.hardware import hardware, has_native_bfloat16

# Peak TFLOP/s in 16 bits, by a pattern in the device's kind. The first that matches counts.
_TERAFLOPS = {
    **{"TPU v3": 61.5, "TPU v4": 275, "TPU v5( lite|e)": 197, "TPU v5": 459, "TPU v6": 918},
    **{"TPU7": 1153.5, "H100 PCIe": 756, "H(100|200) NVL": 835, "GH200": 989, "GB200": 2500},
    **{rf"\b{gpu.kind}\b": gpu.teraflops for gpu in GPUS.values()},
}


def compute_dtype(train: TrainConfig) -> jnp.dtype:
    """The dtype in which a step computes. "auto" is the 16 bits that the device multiplies fast.

    Weights that were trained in another dtype often overflow float16, so those do not get it.
    """
    if train.precision != "auto":
        return jnp.dtype(train.precision)
    has_float16 = (hardware().capability or 0) >= 7 and not train.init_from
    return jnp.dtype(
        "bfloat16" if has_native_bfloat16() else "float16" if has_float16 else "float32"
    )


def peak_flops(dtype: jnp.dtype) -> float | None:
    """Dense FLOP/s of one device, as its maker states them. Known for 16 bits only."""
    kind = jax.local_devices()[0].device_kind
    known = (teraflops for name, teraflops in _TERAFLOPS.items() if re.search(name, kind))
    return next((1e12 * each for each in known), None) if jnp.dtype(dtype).itemsize == 2 else None
