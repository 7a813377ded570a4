"""Makes JAX compile the tests' small programs quickly, at the price of slower machine code."""

import functools
import gc
import os
import threading
import time
from pathlib import Path

import jax
from jax._src.interpreters import mlir

# Less of LLVM's polish on a CPU saves a seventh of a short launch.
_QUICK = "--xla_llvm_disable_expensive_passes=true --xla_backend_optimization_level=1"
if jax.__version_info__ < (0, 11):  # An unknown flag is fatal. These save 40% of a small test.
    _QUICK += " --xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"


def compile_quickly():
    """Call it before JAX computes. Child processes inherit all but the shared MLIR context."""
    os.environ.setdefault("XLA_FLAGS", _QUICK)
    optimize(False)
    _configure(jax_traceback_in_locations_limit=0)
    # JAX has no option for this. A new MLIR context takes as long as compiling a small operation.
    mlir.make_ir_context = lambda: _context_of(threading.get_ident())


def optimize(is_on):
    """Compiling is most of a small test's time, and takes a quarter as long unoptimized."""
    _configure(jax_disable_most_optimizations=not is_on)


def _configure(**settings):
    for name, value in settings.items():
        jax.config.update(name, value)
        os.environ[name.upper()] = str(value)


@functools.cache
def _context_of(thread, new_context=mlir.make_ir_context):
    return new_context()


def renew_contexts():
    """A context holds each constant that was lowered in it, so none may last for ever."""
    _context_of.cache_clear()


def drop_programs_if_many():
    """Each one that JAX keeps holds memory maps, and Linux ends a process at 65,530 of those."""
    _drop_programs_if_many(second=int(time.monotonic()))


@functools.lru_cache(maxsize=1)  # Counting takes longer than many a test, so once a second will do.
def _drop_programs_if_many(second):
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 30_000:
        jax.clear_caches()
        gc.unfreeze()
        gc.collect()
