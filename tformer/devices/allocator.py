"""Stops glibc from returning large freed buffers, which each step would page-fault in again."""

import contextlib
import ctypes
import platform
from collections.abc import Iterator

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4
# Where glibc's own settings end up in a process that frees large buffers.
_USUAL = {_M_TRIM_THRESHOLD: 64 << 20, _M_MMAP_THRESHOLD: 32 << 20, _M_MMAP_MAX: 65536}
_kept = False


def keep_freed_memory() -> None:
    """Makes glibc keep freed memory for reuse, for the rest of the process.

    That works in the main thread's arena only, so JAX must allocate there and not on a dispatch
    thread, which it decides when it first computes. Forcing all threads into one arena would do
    too, but it doubles the peak memory and makes tokenizing three times slower.
    """
    global _kept
    import jax

    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, -1)
        ctypes.CDLL(None).mallopt(_M_MMAP_MAX, 0)
        jax.config.update("jax_cpu_enable_async_dispatch", False)
        _kept = True


@contextlib.contextmanager
def keeping_freed_memory() -> Iterator[None]:
    """`keep_freed_memory` for one block of a user's program. Afterwards the memory is returned."""
    global _kept
    was_kept = _kept
    keep_freed_memory()
    try:
        yield
    finally:
        if _kept and not was_kept:
            for setting in _USUAL.items():
                ctypes.CDLL(None).mallopt(*setting)
            return_freed_memory()
            _kept = False


def return_freed_memory() -> None:
    """Returns the freed memory that has been kept so far to the system."""
    if _kept:
        ctypes.CDLL(None).malloc_trim(0)
