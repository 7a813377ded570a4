"""The hardware that a program is traced for: this machine's, unless `plan` assumes another."""

from pathlib import Path
from typing import NamedTuple

import jax


class Hardware(NamedTuple):
    """A `platform`, which is "cpu", "gpu" or "tpu", and a CUDA GPU's compute `capability`."""

    platform: str
    capability: float | None = None


# Inside `with assumed(Hardware(…))`, kernels and defaults are those of that hardware. `jit` knows
# of this context, and traces anew in it.
assumed = jax.make_user_context(default_value=None)


def hardware() -> Hardware:
    """The assumed hardware, or else JAX's default device."""
    if assumed.value:
        return assumed.value
    device = jax.local_devices()[0]
    capability = str(getattr(device, "compute_capability", ""))  # ROCm's is a name, not a number.
    return Hardware(device.platform, float(capability) if capability[:1].isdecimal() else None)


def on_cpu() -> bool:
    """Whether programs are traced for a CPU."""
    return hardware().platform == "cpu"


def on_one_cpu() -> bool:
    """Whether programs are traced for a CPU that is JAX's only device."""
    return on_cpu() and jax.device_count() == 1


def has_native_bfloat16() -> bool:
    """Whether the hardware multiplies bfloat16 itself. To emulate it is slower than float32."""
    platform, capability = hardware()
    if platform == "cpu":
        features = Path("/proc/cpuinfo")
        return features.exists() and "avx512_bf16" in features.read_text()
    return capability is None or capability >= 8  # Only GPUs before Ampere lack it.
