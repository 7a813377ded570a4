"""Runs commands and functions in one lasting process that has eight virtual devices.

JAX fixes its count of devices when it starts, and a new process for each test would spend most of
its time on imports and on programs that the one before has compiled already.
"""

import concurrent.futures
import contextlib
import io
import multiprocessing
from types import SimpleNamespace

import jax

from tests.compiling import compile_quickly, renew_contexts
from tformer.cli.main import main
from tformer.cli.process import collect_rarely
from tformer.devices.allocator import keep_freed_memory


class EightDevices:
    def __init__(self):
        spawning = multiprocessing.get_context("spawn")
        self.process = concurrent.futures.ProcessPoolExecutor(1, spawning, _start)

    def call(self, function, *arguments):
        """The result of a function from the top level of a module, or its exception."""
        self.process.submit(renew_contexts).result(900)
        return self.process.submit(function, *arguments).result(900)

    def cli(self, *argv):
        """The `out` and `err` of a command line, which must succeed."""
        result = self.call(_command, [str(word) for word in argv])
        assert result.status == 0, result.err
        return result


def _start():
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 8)
    compile_quickly()
    collect_rarely()
    keep_freed_memory()


def _command(argv):
    out, err = (io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True) for _ in range(2))
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        status = main(argv)
    out, err = (stream.buffer.getvalue().decode() for stream in (out, err))
    return SimpleNamespace(status=status, out=out, err=err)
