"""Where a command's results go, to stdout or `--output`, and how alternatives are printed."""

import contextlib
import json
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

from tformer.data.readers.files import COMPRESSIONS
from tformer.data.writing import write_atomically, writing
from tformer.errors import InputError

if TYPE_CHECKING:
    from tformer.inference.top_tokens import Candidate


def show(result: object) -> None:
    """Prints to stdout. If that fails, as on a full disk, the error names stdout."""
    with writing("stdout"):
        print(result)


def is_stream(name: str) -> bool:
    """Whether an output is stdout, a pipe or a device, and no ordinary file."""
    is_special = Path(name).exists() and not Path(name).is_file()
    return name == "-" or name.startswith(("/dev/std", "/dev/fd/")) or is_special


@contextlib.contextmanager
def open_output(name: str) -> Iterator[TextIO]:
    """Opens a UTF-8 output. "-" is stdout, and a file is replaced only once it is complete."""
    path = Path(name)
    if name == "-":
        sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]
        with writing("stdout"):
            yield sys.stdout
    elif not path.parent.is_dir():
        raise InputError(f"cannot write {path}: the folder {path.parent} does not exist")
    elif path.suffix in COMPRESSIONS:
        raise InputError(f"cannot write {path}: output is plain text, so pipe it to a compressor")
    elif is_stream(name):
        with writing(path), path.open("a", encoding="utf-8") as file:  # It is never replaced.
            yield file
    else:
        with write_atomically(path) as file:
            yield file


def candidate_table(candidates: Iterable["Candidate"]) -> str:
    """A table of probabilities and tokens. Quotes show a token's spaces and line breaks."""
    return "\n".join(
        f"{each.probability:.4f}\t{json.dumps(each.token, ensure_ascii=False)}"
        for each in candidates
    )


def json_line(alternatives: Iterable[Any]) -> str:
    """Dataclasses, such as outputs with their scores, as a JSON list on one line."""
    return json.dumps([*map(vars, alternatives)], ensure_ascii=False)
