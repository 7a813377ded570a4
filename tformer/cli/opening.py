"""The model and the files that several commands' flags name."""

import contextlib
import dataclasses
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

from tformer.cli.flags import Arguments
from tformer.cli.process import set_up_jax
from tformer.config.experiment import Experiment, override
from tformer.data.files import COMPRESSIONS, write_atomically
from tformer.errors import InputError

if TYPE_CHECKING:
    from tformer.inference.model import Model
    from tformer.runs.loading import Checkpoint


def open_model(arguments: Arguments) -> tuple["Model", "Checkpoint"]:
    """The model of `--checkpoint` and `--step`, and its origin, with the overrides in both."""
    set_up_jax(options := arguments.options)
    from tformer.inference.model import warn_of_idle_settings
    from tformer.runs.loading import open_checkpoint

    opened = open_checkpoint(options["checkpoint"], options["step"], arguments.experiment)
    experiment = override(opened.experiment, arguments.overrides)
    warn_of_idle_settings(experiment.decode, arguments.overrides)
    return opened.model(experiment), dataclasses.replace(opened, experiment=experiment)


def input_encoding(arguments: Arguments) -> str:
    """That of `--data.encoding`, or UTF-8: how the training files were saved says nothing here."""
    return override(Experiment(), arguments.overrides).data.encoding


@contextlib.contextmanager
def open_output(name: str) -> Iterator[TextIO]:
    """UTF-8 output. "-" is stdout; a file is replaced only when all of it has been written."""
    path = Path(name)
    if name == "-":
        sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]
        yield sys.stdout
    elif not path.parent.is_dir():
        raise InputError(f"cannot write {path}: the folder {path.parent} does not exist")
    elif path.suffix in COMPRESSIONS:
        raise InputError(f"cannot write {path}: output is plain text, so pipe it to a compressor")
    elif name.startswith(("/dev/std", "/dev/fd/")) or (path.exists() and not path.is_file()):
        with path.open("a", encoding="utf-8") as file:  # A stream or a device is never replaced.
            yield file
    else:
        with write_atomically(path) as file:
            yield file
