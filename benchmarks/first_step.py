"""Seconds from the launch of a training run to the end of its first step, cold and warm.

python -m benchmarks.first_step [FLAGS OF THE LAUNCH]
"""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Generator


def timed_log(flags: list[str], cache: str) -> Generator[tuple[float, str], None, None]:
    """Each line that a launch logs, with the seconds since it began. Closing this ends it."""
    start, environment = time.perf_counter(), os.environ | {"XDG_CACHE_HOME": cache}
    argv = [sys.executable, "launch.py", *flags]
    with subprocess.Popen(
        argv, stderr=subprocess.PIPE, text=True, env=environment, start_new_session=True
    ) as process:
        try:
            for line in process.stderr or ():
                sys.stderr.write(line)
                yield time.perf_counter() - start, line
            if process.wait():
                raise SystemExit(process.returncode)
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


def main() -> None:
    """The second launch finds the first one's tokens and compiled programs."""
    with tempfile.TemporaryDirectory() as folder:
        for name in ("cold", "warm"):
            flags = [*sys.argv[1:], f"--workdir={folder}/{name}", "--train.log_every=1"]
            with contextlib.closing(timed_log(flags, folder)) as log:
                seconds = next(seconds for seconds, line in log if line.startswith("train 1/"))
            print(f"{name}: {seconds:.1f} s")


if __name__ == "__main__":
    main()
