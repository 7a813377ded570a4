"""Choices that follow from the processor."""

from pathlib import Path

import jax
import jax.numpy as jnp


def compute_dtype(precision: str) -> jnp.dtype:
    """The dtype for `train.precision`."""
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
