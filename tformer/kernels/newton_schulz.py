"""Muon's orthogonalisation of an update (Jordan et al., 2024)."""

from jaxtyping import Array, Float

_A, _B, _C = 3.4445, -4.7750, 2.0315
_ITERATIONS = 5


def orthogonalized(x: Float[Array, "... m n"]) -> Float[Array, "... m n"]:
    """Matrices of norm at most 1, with their singular values moved close to 1.

    optax iterates in a loop, which a CPU runs on one core, and for one parameter after the other.
    Batching the iterations over parameters of equal shapes gains nothing there.
    """
    if x.shape[-2] > x.shape[-1]:
        return orthogonalized(x.mT).mT
    for _ in range(_ITERATIONS):
        gram = x @ x.mT
        x = _A * x + (_B * gram + _C * gram @ gram) @ x
    return x
