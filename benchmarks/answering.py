"""Seconds that an import adds to `import jax`, and that the command line takes to answer.

python -m benchmarks.answering
"""

import statistics
import subprocess
import sys
import time

_REPEATS = 7
_IMPORTS = ("import tformer", "from tformer import block, attention, ModelConfig")
_COMMANDS = ("--help", "--model.dmodel=8", "translate --chekpoint=x", "sweep --vray=x")


def import_seconds(statement: str) -> float:
    """The seconds that an import takes in a new process that has imported JAX."""
    script = f"import jax, timeit; print(timeit.timeit({statement!r}, number=1))"
    return float(subprocess.check_output([sys.executable, "-c", script]))


def command_seconds(flags: str) -> float:
    """The seconds from a command's launch to its exit."""
    start = time.perf_counter()
    subprocess.run([sys.executable, "launch.py", *flags.split()], capture_output=True)
    return time.perf_counter() - start


def main() -> None:
    """Prints the median of each."""
    for measure, cases in ((import_seconds, _IMPORTS), (command_seconds, _COMMANDS)):
        for case in cases:
            print(f"{statistics.median(measure(case) for _ in range(_REPEATS)):6.3f}  {case}")


if __name__ == "__main__":
    main()
