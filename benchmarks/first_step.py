"""Seconds from the launch of a training run to the end of its first step, cold and warm.

    python -m benchmarks.first_step [--against=CHECKOUT] [FLAGS OF THE LAUNCH]

Another checkout, such as that of a release, takes turns with this one.
"""

import argparse
import contextlib
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Generator


def timed_log(
    flags: list[str], cache: str, checkout: str = "."
) -> Generator[tuple[float, str], None, None]:
    """Each line that a launch logs, with the seconds since it began. Closing this ends it."""
    start, environment = time.perf_counter(), os.environ | {"XDG_CACHE_HOME": cache}
    argv = [sys.executable, os.path.join(checkout, "launch.py"), *flags]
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


def cold_and_warm(flags: list[str], checkout: str) -> list[float]:
    """Times two launches, of which the second finds the first one's tokens and programs."""
    found = []
    with tempfile.TemporaryDirectory() as folder:
        for name in ("cold", "warm"):
            own = [*flags, f"--workdir={folder}/{name}", "--train.log_every=1"]
            with contextlib.closing(timed_log(own, folder, checkout)) as log:
                found.append(next(seconds for seconds, x in log if x.startswith("train 1/")))
    return found


def main() -> None:
    """Prints the medians of three rounds."""
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--against", action="append", default=[])
    given, flags = parser.parse_known_args()
    checkouts = [".", *given.against]
    rounds = [[cold_and_warm(flags, each) for each in checkouts] for _ in range(3)]
    for checkout, found in zip(checkouts, zip(*rounds, strict=True), strict=True):
        cold, warm = map(statistics.median, zip(*found, strict=True))
        print(f"{checkout}: {cold:.1f} s cold, {warm:.1f} s warm")


if __name__ == "__main__":
    main()
