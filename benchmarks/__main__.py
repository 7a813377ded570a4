"""Measures every figure of speed and memory in docs/performance.md, one benchmark after another.

    python -m benchmarks MULTI30K SHAKESPEARE [--only training interfaces]

MULTI30K is a folder with that corpus's raw/ and tok/, and SHAKESPEARE one with input.txt.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path


def arguments_by_benchmark(multi30k: Path, shakespeare: Path, text: Path) -> dict[str, list[str]]:
    """The modules of this folder that are run, each with its arguments."""
    captions = multi30k / "raw" / "test_2016_flickr.en.gz"
    return {
        "training": [f"--multi30k={multi30k}", f"--shakespeare={shakespeare}"],
        "interfaces": [str(captions), str(text)],
        "first_step": ["--experiment=multi30k_tokenized", f"--data.dir={multi30k}"],
        "sweeps": [],
        "lora": [],
        "loading": [],
        "attention": [],
        "experts": [],
        "recurrence": [],
        "compiled": [],
    }


def main() -> None:
    """Prints what each benchmark prints. One that fails hides no other, and fails the whole."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("multi30k", type=Path)
    parser.add_argument("shakespeare", type=Path)
    names = [*arguments_by_benchmark(Path(), Path(), Path())]
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    given, failed = parser.parse_args(), []
    lines = (given.shakespeare / "input.txt").read_bytes().splitlines(keepends=True)
    with tempfile.TemporaryDirectory() as folder:
        text = Path(folder, "second_half.txt")  # The interfaces were tuned on the first.
        text.write_bytes(b"".join(lines[len(lines) // 2 :]))
        arguments = arguments_by_benchmark(given.multi30k, given.shakespeare, text)
        for name in given.only:
            print(f"\n# {name}", flush=True)
            argv = [sys.executable, "-m", f"benchmarks.{name}", *arguments[name]]
            if subprocess.run(argv).returncode:
                failed.append(name)
    if failed:
        raise SystemExit(f"these failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
