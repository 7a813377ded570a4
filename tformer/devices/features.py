"""What the device offers: native bfloat16 for mixed precision, and its peak FLOP/s."""

import re
from pathlib import Path

import jax
import jax.numpy as jnp

# Peak bfloat16 TFLOP/s, by a pattern in the device's kind. The first that matches counts.
_TERAFLOPS = {
    **{"TPU v3": 61.5, "TPU v4": 275, "TPU v5( lite|e)": 197, "TPU v5": 459, "TPU v6": 918},
    **{r"A100\b": 312, "H100 PCIe": 756, "H(100|200) NVL": 835, "H(100|200)": 989, r"\bB200": 2250},
    **{"L40S": 362, r"L4\b": 121},
}


def compute_dtype(precision: str) -> jnp.dtype:
    """The dtype to compute in for `train.precision`: "auto" is bfloat16 where that is native."""
    if precision == "auto":
        precision = "bfloat16" if has_native_bfloat16() else "float32"
    return jnp.dtype(precision)


def has_native_bfloat16() -> bool:
    """Whether the default device multiplies bfloat16 in hardware; emulating it is slower."""
    device = jax.local_devices()[0]
    if device.platform == "cpu":
        features = Path("/proc/cpuinfo")
        return features.exists() and "avx512_bf16" in features.read_text()
    # CUDA's compute capability reads "9.0". Only GPUs before Ampere, 8.0, lack bfloat16.
    major = str(getattr(device, "compute_capability", "")).split(".")[0]
    return not (major.isdecimal() and int(major) < 8)


def peak_flops(dtype: jnp.dtype) -> float | None:
    """Dense FLOP/s of one device, as its maker states them. Known for bfloat16 only."""
    kind = jax.local_devices()[0].device_kind
    known = (teraflops for name, teraflops in _TERAFLOPS.items() if re.search(name, kind))
    return next((1e12 * each for each in known), None) if dtype == jnp.bfloat16 else None
