"""Keeps float32 matmuls in float32. By default a GPU rounds them to TF32, and a TPU to bfloat16."""

import contextlib
from collections.abc import Iterator

import jax


@contextlib.contextmanager
def full_precision() -> Iterator[None]:
    """Asks for full float32 in the matmuls traced inside, unless the user set JAX's own default."""
    with jax.default_matmul_precision(jax.config.jax_default_matmul_precision or "highest"):  # type: ignore[attr-defined]
        yield
