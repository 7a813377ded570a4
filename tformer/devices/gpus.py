"""The common GPUs by name, as their maker describes them."""

from typing import NamedTuple

from tformer.errors import ConfigError


class Gpu(NamedTuple):
    """A GPU: its name in JAX, CUDA's compute capability, and its streaming multiprocessors.

    `gigabytes` is the memory that CUDA offers, `bandwidth` is in GB/s, and `teraflops` is the dense
    peak in 16 bits, with sums in float32.
    """

    kind: str
    capability: float
    cores: int
    gigabytes: float
    bandwidth: int
    teraflops: float


GPUS = {
    "t4": Gpu("T4", 7.5, 40, 15.6, 320, 65),
    "v100": Gpu("V100", 7.0, 80, 16.9, 900, 125),
    "a10": Gpu("A10", 8.6, 72, 23.6, 600, 125),
    "a100": Gpu("A100", 8.0, 108, 85.0, 2039, 312),
    "a100_40gb": Gpu("A100", 8.0, 108, 42.3, 1555, 312),
    "l4": Gpu("L4", 8.9, 58, 23.6, 300, 121),
    "l40s": Gpu("L40S", 8.9, 142, 47.6, 864, 362),
    "h100": Gpu("H100", 9.0, 132, 84.9, 3352, 989),
    "h200": Gpu("H200", 9.0, 132, 150.0, 4800, 989),
    "b200": Gpu("B200", 10.0, 148, 191.5, 8000, 2250),
    "rtx3090": Gpu("RTX 3090", 8.6, 82, 25.3, 936, 71),
    "rtx4090": Gpu("RTX 4090", 8.9, 128, 25.3, 1008, 165),
    "rtx5090": Gpu("RTX 5090", 12.0, 170, 33.6, 1792, 209.5),
}


def gpu_named(name: str) -> Gpu:
    """The GPU of that name, in any letter case."""
    if (key := name.lower().replace(" ", "").replace("-", "_")) not in GPUS:
        raise ConfigError(f"--device must be one of {', '.join(GPUS)}, not {name!r}")
    return GPUS[key]
