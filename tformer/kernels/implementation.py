"""The static choice between the kernels and their plain twins."""

import typing
from typing import Literal

import jax

from tformer.errors import InputError

# The last three are "tuned" with that kernel for attention.
Implementation = Literal["plain", "tuned", "blockwise", "cudnn", "splash"]

LONG = 1024  # From this length on, attention's weights take more memory than all the rest.


def is_tuned(implementation: Implementation) -> bool:
    """Whether to take the tuned path. A misspelt name must not fall back in silence."""
    if implementation not in (known := typing.get_args(Implementation)):
        raise InputError(
            f"implementation must be one of {', '.join(known)}, not {implementation!r}"
        )
    return implementation != "plain"


def for_reading(length: int) -> Implementation:
    """The path on which a trained model reads that many tokens at once."""
    return "blockwise" if length >= LONG else "plain"


def compiler_options(implementation: str) -> dict[str, str]:
    """XLA's options for a training step. On a CPU, its library of kernels gets only the matmuls.

    The library would take norms and softmaxes too, no faster, and keep their inputs in float32.
    """
    if implementation == "plain" or jax.default_backend() != "cpu":
        return {}
    return {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"}
