"""Peak memory and time of causal self-attention with its gradients, plain and blockwise.

    python -m benchmarks.attention [--lengths 1024 4096 16384]

One sequence, in float32, at the paper's width of 512 with 8 heads. Each figure comes from a process
of its own, and counts what the call adds to that process's peak. A call for which the compiler asks
more than half of the device's memory is not made.
"""

import argparse
import multiprocessing
import os
import time
from typing import Any

import tformer
from benchmarks.contenders import peak_bytes


def measure(implementation: Any, length: int) -> str:
    """The figures for one row of the table."""
    import jax

    config, key = tformer.ModelConfig(), jax.random.key(0)

    def total(params: dict, x: jax.Array) -> jax.Array:
        how = {"causal": True, "implementation": implementation}
        return (tformer.multi_head_attention(params, config, x, **how) ** 2).sum()

    inputs = tformer.init_multi_head_attention(key, config), jax.random.normal(key, (length, 512))
    gradient = jax.jit(jax.grad(total, (0, 1))).lower(*inputs).compile()
    asked = gradient.memory_analysis().temp_size_in_bytes  # type: ignore[union-attr]
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if asked > (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", installed) / 2:
        return f"{asked / 1e6:>13,.0f}  does not fit"
    before = peak_bytes()
    jax.block_until_ready(gradient(*inputs))
    start = time.perf_counter()
    jax.block_until_ready(gradient(*inputs))
    seconds = time.perf_counter() - start
    return f"{asked / 1e6:>13,.0f}{(peak_bytes() - before) / 1e6:>13,.0f}{seconds:>9.3f}"


def main() -> None:
    """Prints a row for each length and path."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lengths", nargs="+", type=int, default=[1024, 4096, 16384])
    print(f"{'length':>6}{'':<12}{'compiler MB':>13}{'measured MB':>13}{'seconds':>9}")
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for length in parser.parse_args().lengths:
            for name in ("plain", "blockwise"):
                print(f"{length:>6}  {name:<10}{pool.apply(measure, (name, length))}", flush=True)


if __name__ == "__main__":
    main()
