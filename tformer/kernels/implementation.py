"""The static choice between a kernel and its plain twin."""

from typing import Literal

from tformer.errors import InputError

Implementation = Literal["plain", "tuned"]


def is_tuned(implementation: Implementation) -> bool:
    """Whether to take the tuned path. A misspelt name must not fall back in silence."""
    if implementation not in ("plain", "tuned"):
        raise InputError(f"implementation must be 'plain' or 'tuned', not {implementation!r}")
    return implementation == "tuned"
