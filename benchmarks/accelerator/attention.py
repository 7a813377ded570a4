"""Times each attention kernel that the device has, with its gradients, from short rows to long.

Attention is causal, and a row packs two sequences, as in training. The device's own kernel is also
timed without packing, which shows what the mask costs it.
"""

import sys

import jax
import jax.numpy as jnp

from benchmarks.accelerator.kernels import fused_kernels
from benchmarks.accelerator.timing import seconds_each
from benchmarks.accelerator.twins import HEAD_WIDTH, attend
from tformer.config.sections import TrainConfig
from tformer.devices.allocator import keep_freed_memory
from tformer.devices.features import compute_dtype
from tformer.errors import one_line
from tformer.kernels.implementation import Implementation
from tformer.layers.masks import MaskRule

LENGTHS = (32, 128, 512, 1024, 2048, 4096)


def milliseconds(kernel: Implementation, packed: bool, rows: int, heads: int, length: int) -> float:
    """The milliseconds of one forward and backward pass."""

    def total(inputs: list[jax.Array], ids: jax.Array | None) -> jax.Array:
        rule = MaskRule(queries=length, keys=length, causal=True, query_ids=ids, key_ids=ids)
        return jnp.sum(attend(kernel, rule, *inputs).astype(jnp.float32) ** 2)

    shape, gradient = (3, rows, heads, length, HEAD_WIDTH), jax.jit(jax.grad(total))
    inputs = list(jax.random.normal(jax.random.key(0), shape, compute_dtype(TrainConfig())))
    ids = jnp.tile(1 + (jnp.arange(length) >= length // 3), (rows, 1)) if packed else None

    def repeat(count: int) -> None:
        for _ in range(count):
            result = gradient(inputs, ids)
        jax.block_until_ready(result)

    return 1e3 * seconds_each(repeat, 0.1)


def main() -> int:
    """Prints a row for each length. A kernel may run out of memory, but any other error fails."""
    keep_freed_memory()
    tokens, heads = (4096, 2) if jax.default_backend() == "cpu" else (16384, 8)
    kernels: list[Implementation] = ["tuned", "blockwise", *fused_kernels()]
    columns = {f"{kernel}": (kernel, True) for kernel in kernels}
    columns |= {f"{kernel}, unpacked": (kernel, False) for kernel in fused_kernels()}
    dtype, errors = compute_dtype(TrainConfig()), []
    print(f"Milliseconds for {tokens:,} tokens in {heads} heads of {HEAD_WIDTH}, in {dtype}")
    print("length" + "".join(f"{name:>18}" for name in columns))
    for length in LENGTHS:
        print(f"{length:>6}", end="")
        for name, column in columns.items():
            try:
                cell = f"{milliseconds(*column, tokens // length, heads, length):.2f}"
            except Exception as error:
                cell = "out of memory" if "RESOURCE_EXHAUSTED" in str(error) else "FAILED"
                errors += [f"{name} at {length}: {one_line(error)}"] if cell == "FAILED" else []
            print(f"{cell:>18}", end="")
        print()
    for line in errors:
        print(line)
    return int(bool(errors))


if __name__ == "__main__":
    sys.exit(main())
