"""Turns the two failures of the hardware that a user can cure into messages."""

import contextlib
import re
from collections.abc import Iterator

from tformer.errors import RunError, TformerError

_OUT_OF_MEMORY = re.compile("RESOURCE_EXHAUSTED|Out of memory")
_LOST_PEER = re.compile("Gloo|NCCL|[Cc]oordination service|heartbeat")


@contextlib.contextmanager
def explained_failures(to_save_memory: str) -> Iterator[None]:
    """Running out of memory names the flags that help, and a lost process the way on."""
    try:
        yield
    except (RuntimeError, MemoryError, ValueError) as error:  # JAX raises all three.
        cause = str(error).partition("\n")[0][:200]
        if isinstance(error, TformerError):
            raise
        if isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(cause):
            raise RunError(f"out of memory ({cause}). Try {to_save_memory}") from error
        if _LOST_PEER.search(cause):
            raise RunError(f"lost another process ({cause}); the same command resumes") from error
        raise
