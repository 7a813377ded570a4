"""The choice between the kernels and their plain twins, and what each asks of XLA."""

import contextlib
import typing
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Literal, TypeVar

import jax
from jax.experimental.xla_metadata import set_xla_metadata
from jaxtyping import Array

from tformer.errors import InputError
from tformer.kernels.hardware import on_cpu

# The last three are "tuned" with that kernel for attention.
Implementation = Literal["plain", "tuned", "blockwise", "cudnn", "splash"]

Result = TypeVar("Result")

LONG = 1024  # From this length on, attention's weights take more memory than all the rest.


def is_tuned(implementation: Implementation) -> bool:
    """Whether to take the tuned path. A misspelt name must not fall back in silence."""
    if implementation not in (known := typing.get_args(Implementation)):
        raise InputError(
            f"implementation must be one of {', '.join(known)}, not {implementation!r}"
        )
    return implementation != "plain"


def compiler_options(implementation: str) -> dict[str, str]:
    """XLA's options for a training step. On a CPU, its library of kernels gets only the matmuls.

    The library would take norms and softmaxes too, no faster, and keep their inputs in float32.
    """
    if implementation == "plain" or not on_cpu():
        return {}
    return {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"}


def unfused(compute: Callable[..., Array], *arguments: Array) -> Array:
    """Calls `compute` so that its result is stored whole.

    On a CPU, XLA would otherwise repeat a costly computation in each place that reads its result.
    An `optimization_barrier` would not do, for it is gone by the time that XLA fuses.
    """
    if not on_cpu():
        return compute(*arguments)
    return set_xla_metadata(jax.jit(compute)(*arguments), inlineable="false")


def on_its_own(function: Callable[[], Result]) -> Result:
    """Calls `function` outside any trace, mesh or setting of the caller, on a new thread."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function).result()


@contextlib.contextmanager
def full_precision(level: str = "highest") -> Iterator[None]:
    """Asks for full float32 in the matmuls traced inside, unless the user set JAX's own default.

    By default a GPU rounds them to TF32, and a TPU to bfloat16. An outer `level` holds inside.
    """
    with jax.default_matmul_precision(jax.config.jax_default_matmul_precision or level):  # type: ignore[attr-defined]
        yield
