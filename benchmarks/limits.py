"""Seconds and peak memory of unusual input, each beside an ordinary case of the same command.

    python -m benchmarks.limits [--checkout FOLDER] [CASE …]

Each is the second of two launches, so compilation is left out. `--checkout` measures another
version of tformer. A launch is given up after `--patience` seconds.
"""

import argparse
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import openpyxl

_TINY = "--train.steps=2 --optimizer.warmup_steps=0 --train.eval_samples=0 --model.d_model=32"
_TRANSLATOR = f"--experiment=translation {_TINY} --decode.max_new_tokens=2"
_LANGUAGE_MODEL = f"--experiment=language_model {_TINY} --tokenizer.vocab_size=2000"
_PAIRS = f"{_TRANSLATOR} --data.source=en --data.target=nl --workdir=new"
_RATES = ",".join(str(n / 1e5) for n in range(1, 208))
_BEAM = "translate --checkpoint=pairs --input=short.txt --decode.max_new_tokens=30"


def _mixture(count: int) -> str:
    names = ",".join(f"{number}.jsonl" for number in range(count))
    return f"--data.train={names} --data.weights={','.join('1' * count)}"


# The ordinary command, and the unusual one.
CASES = {
    "translate": [f"translate --checkpoint=pairs --input={x}.txt" for x in ("short", "long")],
    "score": [f"score --checkpoint=pairs --input={x}.txt" for x in ("short", "long")],
    "generate": [f"generate --checkpoint=text --flagfile={x}.prompt" for x in ("short", "long")],
    "explain": [f"explain --checkpoint=text --flagfile={x}.text" for x in ("short", "long")],
    "many lines": [f"score --checkpoint=pairs --input={x}.txt" for x in ("lines", "more_lines")],
    "wide beam": [f"{_BEAM} --decode.beam_size={x}" for x in (4, 1024)],
    "DNA": [f"{_LANGUAGE_MODEL} --workdir=new --data.train={x}.dna" for x in ("lines", "whole")],
    "JSON row": [f"{_PAIRS} --data.train={x}.jsonl" for x in ("short", "long")],
    "long pair": [f"{_PAIRS} --data.train={x}.jsonl" for x in ("short", "huge")],
    "stray cell": [f"{_PAIRS} --data.train={x}.xlsx" for x in ("short", "stray")],
    "sources": [f"{_PAIRS} {_mixture(count)}" for count in (4, 40)],
    "sweep": [f"sweep --print_trials --vary=optimizer.learning_rate={x}" for x in ("1", _RATES)],
}


def write_inputs(folder: Path) -> None:
    """The long line has 9.9 million characters, the DNA 1 million, and the JSON row 9 million."""
    dna = "".join(random.Random(0).choices("ACGT", k=1_000_000))
    rows = [{"en": f"number {n}", "nl": f"getal {n}"} for n in range(200)]
    files = {
        "lines.txt": "number 1 and number 2\tgetal 1 en getal 2\n" * 20_000,
        "more_lines.txt": "number 1 and number 2\tgetal 1 en getal 2\n" * 200_000,
        "lines.dna": "\n".join(dna[at : at + 80] for at in range(0, len(dna), 80)),
        "whole.dna": dna,
        "short.jsonl": "\n".join(map(json.dumps, rows)),
        "long.jsonl": "\n".join(map(json.dumps, [rows[0] | {"unused": [0] * 3_000_000}, *rows])),
    }
    for name, text in ("short", "number 1"), ("long", "number 1 " * 1_100_000):
        files |= {f"{name}.{flag}": f"--{flag}={text}" for flag in ("prompt", "text")}
        files[f"{name}.txt"] = f"{text}\tgetal 1\n"
    files["huge.jsonl"] = "\n".join(map(json.dumps, [*rows, {"en": text, "nl": "getal"}]))
    for source in range(40):
        own = ({name: f"{x} {source} {n}" for name, x in rows[0].items()} for n in range(2000))
        files[f"{source}.jsonl"] = "\n".join(map(json.dumps, own))
    book = openpyxl.Workbook()
    book.active.append([*rows[0]])
    for row in rows:
        book.active.append([*row.values()])
    book.save(folder / "short.xlsx")
    book.active["CL1048576"] = "x"
    book.save(folder / "stray.xlsx")
    for name, text in files.items():
        (folder / name).write_text(text)


def launch(checkout: Path, flags: str, folder: Path, patience: float) -> tuple[float, float, int]:
    """Seconds, peak MB and the exit status. Only compiled code is kept from earlier launches."""
    for made in (folder / "new", *(folder / "cache" / "tformer").glob("[!c]*")):
        shutil.rmtree(made, ignore_errors=True)
    environment = os.environ | {"XDG_CACHE_HOME": str(folder / "cache")}
    argv, start = [sys.executable, str(checkout / "launch.py"), *flags.split()], time.perf_counter()
    quiet = subprocess.DEVNULL
    process = subprocess.Popen(argv, cwd=folder, env=environment, stdout=quiet, stderr=quiet)
    (timer := threading.Timer(patience, process.kill)).start()
    _, status, usage = os.wait4(process.pid, 0)
    timer.cancel()
    return time.perf_counter() - start, usage.ru_maxrss / 1e3, os.waitstatus_to_exitcode(status)


def main() -> None:
    """Prints a row for each case."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("--checkout", type=Path, default=Path(__file__).parents[1])
    parser.add_argument("--patience", type=float, default=90)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        write_inputs(folder := Path(name))
        for flags in (
            f"{_PAIRS} --data.train=short.jsonl --workdir=pairs",
            f"{_LANGUAGE_MODEL} --data.train=lines.dna --workdir=text",
        ):
            if launch(given.checkout, flags, folder, 600)[2]:
                raise SystemExit(f"tformer {flags} failed")
        print(f"{'':<12}{'ordinary':>16}{'unusual':>16}{'× time':>8}{'× memory':>10}  status")
        for case in given.cases:
            ordinary, unusual = (
                [launch(given.checkout, flags, folder, given.patience) for _ in range(2)][1]
                for flags in CASES[case]
            )
            both = "".join(f"{x[0]:>6.1f} s{x[1]:>5.0f} MB" for x in (ordinary, unusual))
            ratios = f"{unusual[0] / ordinary[0]:>8.1f}{unusual[1] / ordinary[1]:>10.1f}"
            print(f"{case:<12}{both}{ratios}  {ordinary[2]}, {unusual[2]}", flush=True)


if __name__ == "__main__":
    main()
