"""Checks and times tformer on the default device, within ten minutes and with no download.

    python -m benchmarks.accelerator

Each part is a process of its own, so one that crashes or hangs hides no other. The exit status is 1
if any failed. A part also runs alone, with no limit, as `python -m benchmarks.accelerator.kernels`.
"""

import contextlib
import os
import signal
import subprocess
import sys
import time

# The second by which each part must end, so that it has the time that earlier ones left over.
DEADLINES = {"kernels": 150, "resuming": 290, "attention": 380, "gpt2": 590}


def failure_of(command: list[str], seconds: float) -> str | None:
    """Runs a command for at most that long, and says what went wrong if anything did."""
    with subprocess.Popen(command, start_new_session=True) as process:
        try:
            status = process.wait(seconds)
        except subprocess.TimeoutExpired:
            return "ran out of time"
        finally:
            with contextlib.suppress(ProcessLookupError):  # Its children would hold the device.
                os.killpg(process.pid, signal.SIGKILL)
    return f"failed with status {status}" if status else None


def main() -> int:
    """Runs the parts in turn, and ends with a verdict on each."""
    start, failures = time.monotonic(), {}
    for part, deadline in DEADLINES.items():
        print(f"\n== {part}, from second {time.monotonic() - start:.0f}", flush=True)
        command = [sys.executable, "-u", "-m", f"benchmarks.accelerator.{part}"]
        failures[part] = failure_of(command, start + deadline - time.monotonic())
    print(f"\n== After {time.monotonic() - start:.0f} seconds")
    for part, failure in failures.items():
        print(f"{part:<12}{failure or 'passed'}")
    return int(any(failures.values()))


if __name__ == "__main__":
    sys.exit(main())
