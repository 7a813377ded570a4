"""The machine that a benchmark runs on, and the memory that a contender takes."""

import importlib.metadata
import importlib.util
import resource
import sys
import timeit
from typing import NamedTuple


class Machine(NamedTuple):
    """A device. `peak` is its maker's bfloat16 FLOP/s if known, or else a large matmul's."""

    description: str
    is_cpu: bool
    bfloat16: bool
    peak: float


def describe_machine() -> Machine:
    """The default device, as JAX sees it."""
    import jax

    from tformer.config.sections import TrainConfig
    from tformer.devices.features import compute_dtype, peak_flops
    from tformer.kernels.hardware import has_native_bfloat16
    from tformer.kernels.matmul import wide_dot

    def matmul_speed(dtype: str) -> float:
        matrix, dot = jax.random.normal(jax.random.key(0), (2048, 2048), dtype), jax.jit(wide_dot)
        times = timeit.repeat(lambda: dot(matrix, matrix).block_until_ready(), number=1, repeat=20)
        return 2 * 2048**3 / min(times)

    device, best = jax.local_devices()[0], compute_dtype(TrainConfig())
    speeds = {name: matmul_speed(name) for name in dict.fromkeys(["float32", best.name])}
    matmuls = " and ".join(f"{speed / 1e9:,.0f} in {name}" for name, speed in speeds.items())
    installed = filter(importlib.util.find_spec, ("jax", "torch"))
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in installed)
    description = f"{device.device_kind}: a large matmul's GFLOP/s are {matmuls}; {versions}"
    peak = peak_flops(best) or max(speeds.values())
    return Machine(description, device.platform == "cpu", has_native_bfloat16(), peak)


def peak_bytes() -> int:
    """The most that JAX has held on the default device or, on a CPU, this process in all."""
    import jax

    return (jax.local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use") or peak_resident()


def peak_resident() -> int:
    """The most bytes of memory that this process has held."""
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
