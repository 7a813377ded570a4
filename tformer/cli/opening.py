"""The model and the files that several commands' flags name."""

import contextlib
import dataclasses
import os
import stat
import sys
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, TextIO

from tformer.cli.flags import Arguments
from tformer.cli.paths import typed_here
from tformer.cli.process import set_up_jax
from tformer.config.experiment import Experiment, has_role, override
from tformer.config.roles import Role
from tformer.errors import InputError

if TYPE_CHECKING:
    from tformer.pipelines.model import Model
    from tformer.runs.loading import Checkpoint


def open_model(arguments: Arguments) -> tuple["Model", "Checkpoint"]:
    """The model of `--checkpoint` and `--step`, and its origin, with the overrides in both."""
    set_up_jax(options := arguments.options)
    from tformer.pipelines.model import searching_as_asked
    from tformer.runs.loading import open_checkpoint

    opened = open_checkpoint(options["checkpoint"], options["step"], arguments.experiment)
    if "output" in options:
        _check_output(arguments, opened)
    ran = _as_one_source(opened.experiment, arguments.overrides)
    overrides = typed_here(arguments.overrides, ran.data, always=True)
    decode = searching_as_asked(ran.decode, overrides)
    experiment = dataclasses.replace(override(ran, overrides), decode=decode)
    return opened.model(experiment), dataclasses.replace(opened, experiment=experiment)


def _as_one_source(ran: Experiment, overrides: Mapping[str, Any]) -> Experiment:
    """Flags that name or read text go to the one source of a mixture that they fit best."""
    if "data.mixture" in overrides or not any(has_role(x, Role.PER_SOURCE) for x in overrides):
        return ran
    chosen = ran.data.source_like(
        *(overrides.get(f"data.{x}") for x in ("prefix", "source", "target"))
    )
    return dataclasses.replace(ran, data=dataclasses.replace(chosen, weights=()))


def _check_output(arguments: Arguments, opened: "Checkpoint") -> None:
    """Refuses an `--output` that the command also reads, under any name or through stdin."""
    options = arguments.options
    if not _identity(options["output"], sys.stdout):
        return
    read: dict[str, Iterable[Any]] = {x: [options.get(x)] for x in ("input", "sources")}
    read["experiment"] = [arguments.experiment and arguments.experiment.origin.file]
    read["flagfile"] = arguments.flagfiles()
    read["checkpoint"] = opened.files()
    for flag, names in read.items():
        check_not_read(arguments, filter(None, names), flag)


def check_not_read(arguments: Arguments, files: Iterable[Any], flag: str = "input") -> None:
    """Refuses an `--output` that is one of the files which that flag names."""
    written = _identity(arguments.options["output"], sys.stdout)
    if written and written in (_identity(str(path), sys.stdin) for path in files):
        raise InputError(f"the output is also read as --{flag}: choose another --output")


def _identity(name: str, stream: TextIO) -> tuple[int, int] | None:
    """The device and inode of an ordinary file. "-" is the stream."""
    with contextlib.suppress(OSError, ValueError):
        status = os.fstat(stream.fileno()) if name == "-" else os.stat(name)
        return (status.st_dev, status.st_ino) if stat.S_ISREG(status.st_mode) else None
    return None


def input_encoding(arguments: Arguments) -> str:
    """That of `--data.encoding`, or UTF-8: how the training files were saved says nothing here."""
    return override(Experiment(), arguments.overrides).data.encoding
