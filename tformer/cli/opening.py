"""Opens the model that a command's flags name, and keeps `--output` from replacing an input."""

import contextlib
import dataclasses
import os
import stat
import sys
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, TextIO

from tformer.cli.flags import Arguments
from tformer.cli.paths import resolve_data_paths
from tformer.cli.process import set_up_jax
from tformer.config.experiment import Experiment, has_role, override
from tformer.config.fields import Role
from tformer.config.sections import DataConfig
from tformer.errors import InputError

if TYPE_CHECKING:
    from tformer.inference.model import Model
    from tformer.runs.loading import Checkpoint


def open_model(arguments: Arguments) -> tuple["Model", "Checkpoint"]:
    """The model of `--checkpoint` and `--step` and its checkpoint, both with the overrides."""
    set_up_jax(arguments)
    options = arguments.options
    from tformer.inference.model import searching_as_asked
    from tformer.runs.loading import model_with, open_checkpoint
    from tformer.runs.reconfiguring import reconfigured

    code = arguments.experiment, options["accept_code_change"]
    opened = open_checkpoint(options["checkpoint"], options["step"], *code)
    names = (x for each in options.get("ensemble", ()) for x in _listed(each))
    others = {name: open_checkpoint(name, None, *code) for name in names}
    if "output" in options:
        _check_output(arguments, opened, others.values())
    ran = _as_one_source(opened.experiment, arguments.overrides)
    overrides = resolve_data_paths(arguments.overrides, ran.data, always=True)
    decode = searching_as_asked(ran.decode, overrides)
    changed = reconfigured(ran, overrides, arguments.experiment)
    experiment = dataclasses.replace(changed, decode=decode)
    model = model_with(opened, experiment, arguments.experiment, options.get("dtype"), others)
    return model, dataclasses.replace(opened, experiment=experiment)


def _listed(names: str) -> list[str]:
    """Splits `--ensemble` at commas, unless it names one folder: a trial's name may have commas."""
    is_one = os.path.exists(os.path.expanduser(names.rpartition("@")[0] or names))
    return [names] if is_one else [name for name in names.split(",") if name]


def _as_one_source(ran: Experiment, overrides: Mapping[str, Any]) -> Experiment:
    """The run's experiment, cut down to the mixture's source that per-source flags fit best."""
    if "data.mixture" in overrides or not any(has_role(x, Role.PER_SOURCE) for x in overrides):
        return ran
    chosen = ran.data.source_like(
        *(overrides.get(f"data.{x}") for x in ("prefix", "source", "target"))
    )
    return dataclasses.replace(ran, data=dataclasses.replace(chosen, weights=()))


def _check_output(
    arguments: Arguments, opened: "Checkpoint", others: Iterable["Checkpoint"]
) -> None:
    """Refuses an `--output` that the command also reads, under any name or through stdin."""
    options = arguments.options
    if not _identity(options["output"], sys.stdout):
        return
    read: dict[str, Iterable[Any]] = {x: [options.get(x)] for x in ("input", "sources")}
    read["experiment"] = [arguments.experiment and arguments.experiment.origin.file]
    read["flagfile"] = arguments.flagfiles()
    read["checkpoint"] = opened.files()
    read["ensemble"] = [file for each in others for file in each.files()]
    for flag, names in read.items():
        check_not_read(arguments, filter(None, names), flag)


def check_not_read(arguments: Arguments, files: Iterable[Any], flag: str = "input") -> None:
    """Refuses an `--output` that is one of `files`, which the command reads for `--flag`."""
    written = _identity(arguments.options["output"], sys.stdout)
    if written and written in (_identity(str(path), sys.stdin) for path in files):
        raise InputError(f"the output is also read as --{flag}: choose another --output")


def _identity(name: str, stream: TextIO) -> tuple[int, int] | None:
    """The device and inode of an ordinary file, or None for anything else. "-" means `stream`."""
    with contextlib.suppress(OSError, ValueError):
        status = os.fstat(stream.fileno()) if name == "-" else os.stat(name)
        return (status.st_dev, status.st_ino) if stat.S_ISREG(status.st_mode) else None
    return None


def input_encoding(arguments: Arguments) -> str:
    """The input's encoding: `--data.encoding` or UTF-8, whatever the training files had."""
    return typed_data(arguments).encoding


def typed_data(arguments: Arguments) -> DataConfig:
    """The defaults with the command line's `--data.*`, and nothing of the run's own values."""
    flags = {name: x for name, x in arguments.overrides.items() if name.startswith("data.")}
    return override(Experiment(), flags).data
