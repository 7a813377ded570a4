"""What the device offers: native bfloat16 for mixed precision, and its peak FLOP/s."""

import re
from pathlib import Path

import jax
import jax.numpy as jnp

from tformer.devices.gpus import GPUS
from tformer.kernels.hardware import hardware

# Peak TFLOP/s in 16 bits, by a pattern in the device's kind. The first that matches counts.
_TERAFLOPS = {
    **{"TPU v3": 61.5, "TPU v4": 275, "TPU v5( lite|e)": 197, "TPU v5": 459, "TPU v6": 918},
    **{"TPU7": 1153.5, "H100 PCIe": 756, "H(100|200) NVL": 835, "GH200": 989, "GB200": 2500},
    **{rf"\b{gpu.kind}\b": gpu.teraflops for gpu in GPUS.values()},
}


def compute_dtype(precision: str) -> jnp.dtype:
    """The dtype to compute in for `train.precision`: "auto" is bfloat16 where that is native."""
    if precision == "auto":
        precision = "bfloat16" if has_native_bfloat16() else "float32"
    return jnp.dtype(precision)


def has_native_bfloat16() -> bool:
    """Whether the device multiplies bfloat16 in hardware; emulating it is slower."""
    platform, capability = hardware()
    if platform == "cpu":
        features = Path("/proc/cpuinfo")
        return features.exists() and "avx512_bf16" in features.read_text()
    return capability is None or capability >= 8  # Only GPUs before Ampere lack it.


def peak_flops(dtype: jnp.dtype) -> float | None:
    """Dense FLOP/s of one device, as its maker states them. Known for bfloat16 only."""
    kind = jax.local_devices()[0].device_kind
    known = (teraflops for name, teraflops in _TERAFLOPS.items() if re.search(name, kind))
    return next((1e12 * each for each in known), None) if dtype == jnp.bfloat16 else None
