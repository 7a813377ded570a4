"""Settings for the whole process. They belong to the command line, never to `import tformer`."""

import atexit
import contextlib
import gc
import logging
import os
import sys
import warnings

from tformer.cli.flags import Arguments
from tformer.devices.allocator import keep_freed_memory


def collect_rarely() -> None:
    """Makes garbage collection rare: it is slow over the millions of objects that JAX keeps."""
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)  # Or Python would search them all once more as it exits.


def set_up_jax(arguments: Arguments) -> None:
    """Sets up the allocator, the caches of compiled and traced programs, and debugging aids."""
    collect_rarely()
    # Code that replaces a layer or a library's function, as an experiment's file may, imports JAX.
    is_untouched = "jax" not in sys.modules
    import jax

    from tformer.devices.compilation_cache import use_compilation_cache
    from tformer.devices.kept import keep_traces

    keep_freed_memory()
    use_compilation_cache()
    if is_untouched:
        file = arguments.experiment and arguments.experiment.origin.file
        keep_traces([os.path.abspath(file)] if file else [])
    for name in ("jax_debug_nans", "jax_disable_jit"):
        if arguments.options[name]:
            jax.config.update(name, True)


class _Stderr(logging.Handler):
    """Logs to whatever `sys.stderr` is at each record, because the progress bar replaces it."""

    def __init__(self, label: str) -> None:
        super().__init__()
        self._label = label

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        # Ctrl-C also ends the `tee` that the log is piped into, and the run must still save.
        with contextlib.suppress(OSError):
            sys.stderr.write(f"{self._label}{prefix}{record.getMessage()}\n")


def set_up_logging(label: str = "") -> None:
    """Sends tformer's log to stderr, and drops Orbax's, whose failures arrive as exceptions.

    Each line starts with the `label`.
    """
    logger = logging.getLogger("tformer")
    logger.handlers, logger.propagate = [_Stderr(label)], False
    logger.setLevel(logging.INFO)
    for used_by_orbax in ("absl", "asyncio"):
        logging.getLogger(used_by_orbax).setLevel(logging.CRITICAL)
    warnings.filterwarnings("ignore", "coroutine .* was never awaited")
    warnings.filterwarnings("ignore", "flock not supported")  # `data/locks.py` copes with that.
    # TensorStore reports from its own threads, through one hook or the other.
    sys.excepthook = lambda *error: None if _is_noise(error[1]) else sys.__excepthook__(*error)
    sys.unraisablehook = lambda it: None if _is_noise(it.exc_value) else sys.__unraisablehook__(it)


def _is_noise(error: BaseException | None) -> bool:
    """Whether this is the error that each pending transfer reports after a failed save or load."""
    return str(error) == "Event loop is closed"
