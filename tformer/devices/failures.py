"""Turns the two failures of the hardware that a user can cure into messages."""

import contextlib
import re
from collections.abc import Iterator

from tformer.errors import RunError, TformerError

_LOST_PEER = re.compile("Gloo.*(closed|reset|[Tt]imed out)|[Cc]oordination service|heartbeat")


def is_out_of_memory(error: Exception) -> bool:
    """Whether the error means that the host or a device ran out of memory."""
    return isinstance(error, MemoryError) or bool(
        re.search("RESOURCE_EXHAUSTED|Out of memory", str(error))
    )


@contextlib.contextmanager
def explained_failures(to_save_memory: str) -> Iterator[None]:
    """Turns running out of memory, or losing another process, into a `RunError` with advice."""
    try:
        yield
    except (RuntimeError, MemoryError, ValueError) as error:  # JAX raises all three.
        cause = str(error).partition("\n")[0][:200]
        if isinstance(error, TformerError):
            raise
        if is_out_of_memory(error):
            raise RunError(f"out of memory ({cause}). Try {to_save_memory}") from error
        if _LOST_PEER.search(str(error)):
            raise RunError(f"lost another process ({cause}); the same command resumes") from error
        raise
