"""Real launches on real text, against PyTorch on the same text: speed and peak memory.

    python -m benchmarks.training [--sizes tiny base decoder] [--multi30k DIR] [--shakespeare DIR]

tiny is `multi30k_published` with dropout 0.1 and 4,096 tokens a step, base is that with the paper's
model, and decoder is `shakespeare` without its Canon layers. Only real targets count, and no
padding. Each contender is a process of its own. They take turns, and a row shows the median over
the rounds. The memory is the host's. On an accelerator, give `--compiled` every size.
"""

import argparse
import contextlib
import functools
import json
import os
import re
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from benchmarks.contenders import describe_machine, peak_resident
from benchmarks.examples import examples_of, trained_tokenizer
from benchmarks.turns import SPAWN, TUNED_MALLOC, taking_turns
from tformer.config.experiment import Experiment
from tformer.config.loading import load_experiment
from tformer.config.record import with_derived_fields
from tformer.data.batches import Encoded

_TINY = {"model.dropout": 0.1, "train.batch_tokens": 4096}
_BASE = {"d_model": 512, "d_ff": 2048, "num_heads": 8, "encoder_layers": 6, "decoder_layers": 6}
# The experiment, its flags, and the steps of a turn on a CPU.
SIZES: dict[str, tuple[str, dict[str, Any], int]] = {
    "tiny": ("multi30k_published", _TINY, 6),
    "base": ("multi30k_published", _TINY | {f"model.{x}": n for x, n in _BASE.items()}, 1),
    "decoder": ("shakespeare", {"model.block": "sequential"}, 25),
}
_NEVER = {f"train.{x}": 10**6 for x in ("steps", "eval_every", "checkpoint_every")}

Turn = Callable[[], tuple[float, int]]  # Tokens a second, and the process's peak bytes so far.


@contextlib.contextmanager
def launch(name: str, flags: dict[str, Any], steps: int) -> Iterator[Turn]:
    """The command itself, which is suspended between its turns."""
    with tempfile.TemporaryDirectory() as folder:
        flags = flags | _NEVER | {"experiment": name, "workdir": folder, "train.log_every": steps}
        argv = [sys.executable, "launch.py", *(f"--{x}={value}" for x, value in flags.items())]
        with subprocess.Popen(argv, stderr=subprocess.PIPE, text=True) as process:

            def next_row() -> tuple[float, int]:
                for line in process.stderr or ():
                    if logged := re.match(r"train (\d+)/", line):
                        return time.perf_counter(), int(logged[1])
                raise SystemExit(f"the launch failed: {' '.join(argv)}")

            def turn() -> tuple[float, int]:
                process.send_signal(signal.SIGCONT)
                (start, first), (end, last) = next_row(), next_row()
                status = Path(f"/proc/{process.pid}/status").read_text()
                time.sleep(0.05)  # For the row to reach its file.
                process.send_signal(signal.SIGSTOP)
                rows = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
                tokens = {row["step"]: row["tokens"] for row in rows}
                peak = 1024 * int(status.partition("VmHWM:")[2].split()[0])
                return (tokens[last] - tokens[first]) / (end - start), peak

            try:
                turn()
                yield turn
            finally:
                process.kill()


def pytorch(experiment: Experiment, train: list[Encoded], setting: str, steps: int) -> Turn:
    """The peer, on batches of like lengths. Its first steps, which compile, are not timed."""
    from benchmarks.pytorch_recipe import Training

    training = Training(experiment, train, setting)

    def turn() -> tuple[float, int]:
        training.step()  # As the launch's, its first step after a pause is not timed.
        start = time.perf_counter()
        tokens = sum(training.step() for _ in range(steps))
        next(training.model.parameters()).sum().item()  # Waits for an accelerator.
        return tokens / (time.perf_counter() - start), peak_resident()

    turn()
    return turn


def measure(size: str, given: argparse.Namespace, is_cpu: bool) -> None:
    """Prints one size's table."""
    name, flags, steps = SIZES[size]
    folder, precision = given.shakespeare if size == "decoder" else given.multi30k, given.precision
    flags = flags | {"train.precision": precision} | ({"data.dir": folder} if folder else {})
    experiment, steps = load_experiment(name, flags), steps if is_cpu else 20 * steps
    train = examples_of(experiment, tokenizer := trained_tokenizer(experiment))
    peer = functools.partial(pytorch, with_derived_fields(experiment, tokenizer.vocab_size), train)
    ways = ["", ", compiled"] if size in given.compiled else [""]
    peers = {
        f"PyTorch{how}": (functools.partial(peer, precision + how, steps), TUNED_MALLOC)
        for how in ways
    }
    with launch(name, flags, steps) as ours, taking_turns(peers) as theirs:
        contenders = {"tformer": ours} | theirs
        found = [{name: turn() for name, turn in contenders.items()} for _ in range(given.rounds)]

    speeds = {name: statistics.median(each[name][0] for each in found) for name in contenders}
    best = max(speeds[name] for name in peers)
    print(f"\n{f'{size}, {precision}':<20}  tokens/s  × best PyTorch  peak MB")
    for name, speed in speeds.items():
        peak = found[-1][name][1] / 1e6
        print(f"{name:<20}{speed:>10,.0f}{speed / best:>16.2f}{peak:>9,.0f}", flush=True)


def main() -> None:
    """Prints the machine, then a table for each size."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument(
        "--compiled",
        nargs="*",
        choices=SIZES,
        default=["decoder"],
        help="the sizes that get torch.compile too; on a CPU it loses where batches vary in shape",
    )
    parser.add_argument("--precision", choices=("float32", "bfloat16"), default="float32")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--multi30k", help="a folder with tok/, in place of the download")
    parser.add_argument("--shakespeare", help="a folder with input.txt, in place of the download")
    given = parser.parse_args()
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # The contenders share one GPU.
    with SPAWN.Pool(1) as pool:
        machine = pool.apply(describe_machine)
    print(machine.description)
    for size in given.sizes:
        measure(size, given, machine.is_cpu)


if __name__ == "__main__":
    main()
