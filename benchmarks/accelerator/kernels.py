"""Compares each kernel with its plain twin, in its values and in the gradients of all its inputs.

The twin computes in float32 at full precision. A difference is the largest in any one array, as a
share of the largest entry of the twin's.
"""

import functools
import sys
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.accelerator.twins import Twins, all_twins
from tformer.errors import one_line
from tformer.kernels.hardware import has_native_bfloat16
from tformer.kernels.implementation import Implementation

TOLERANCES = {"float32": 1e-4, "bfloat16": 3e-2}


def fused_kernels() -> list[Implementation]:
    """The device's own attention kernel, if it has one."""
    if jax.default_backend() == "tpu":
        return ["splash"]
    return ["cudnn"] if jax.default_backend() == "gpu" and has_native_bfloat16() else []


def all_agree(twins: Iterable[Twins]) -> bool:
    """Prints a row for each kernel and dtype, whatever became of those before it."""
    print(f"{'':<42}{'values':>9}{'gradients':>11}{'allowed':>9}")
    return all([_agree(each, dtype) for each in twins for dtype in each.dtypes])


def _agree(twins: Twins, dtype: str) -> bool:
    label, allowed = f"{twins.name:<33}{dtype:<9}", max(TOLERANCES[dtype], twins.noise)
    try:
        # Rounded first, so that both have the same inputs.
        activations = [np.asarray(x, jnp.dtype(dtype)) for x in twins.activations]
        widened = [x.astype(np.float32) for x in activations]
        with jax.default_matmul_precision("highest"):
            expected = _with_gradients(twins.plain)(*widened, *twins.weights)
        with jax.default_matmul_precision("highest" if dtype == "float32" else None):
            found = _with_gradients(twins.kernel)(*activations, *twins.weights)
        gradients, values = map(_difference, found, expected)
    except Exception as error:
        print(f"{label}FAILED: {one_line(error)}")
        return False
    agrees = values <= allowed and gradients <= allowed
    print(f"{label}{values:>9.0e}{gradients:>11.0e}{allowed:>9.0e}{'' if agrees else '  DIFFERS'}")
    return agrees


@functools.cache  # A twin is compiled once for both dtypes.
def _with_gradients(function: Callable) -> Callable:
    """Gives the gradients of the outputs' sum under fixed random weights, and the outputs."""

    def weighted_sum(inputs: tuple) -> tuple[jax.Array, Any]:
        outputs, generator = function(*inputs), np.random.default_rng(1)
        terms = [
            jnp.sum(x * generator.standard_normal(x.shape, np.float32))
            for x in jax.tree.leaves(outputs)
        ]
        return jnp.stack(terms).sum(), outputs

    return jax.jit(lambda *inputs: jax.grad(weighted_sum, has_aux=True)(inputs))


def _difference(found: Any, expected: Any) -> float:
    """The largest difference, as a share of the largest expected entry. NaN if either has one."""
    found, expected = jax.tree.map(lambda x: np.asarray(x, np.float64), (found, expected))
    shares = jax.tree.map(lambda a, b: np.abs(a - b).max() / np.abs(b).max(), found, expected)
    return float(np.max(jax.tree.leaves(shares)))


def main() -> int:
    """Fails if any kernel disagrees. A CPU interprets Splash."""
    print(f"{jax.local_devices()[0].device_kind}, jax {jax.__version__}")
    fused: list[Implementation] = ["splash"] if jax.default_backend() == "cpu" else fused_kernels()
    for kernel, needs in {"cudnn": "a GPU with bfloat16", "splash": "a TPU"}.items():
        if kernel not in fused:
            print(f"Left out: {kernel}, which needs {needs}")
    return int(not all_agree(all_twins(["blockwise", *fused])))


if __name__ == "__main__":
    sys.exit(main())
