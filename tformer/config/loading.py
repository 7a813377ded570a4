"""Finds an experiment by name, in a Python file, or in a run's folder."""

import dataclasses
import os
import re
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tformer.config.experiment import (
    Experiment,
    Repeated,
    flatten,
    override,
    with_origin,
    with_values,
)
from tformer.config.fields import FieldValues, Suggested
from tformer.config.record import Record, from_record, has_record, read_record
from tformer.config.sections import SPLIT_FIELDS
from tformer.config.sources import run_file
from tformer.errors import ConfigError

# The experiment files that are being run, the outermost first, with the files that each has read.
_running: list[tuple[Path, dict[str, str]]] = []


def built_in_experiments() -> dict[str, Path]:
    """The built-in experiments' files by name, from the installed package or the checkout."""
    package = Path(__file__).parents[1]
    folder = package / "experiments"
    folder = folder if folder.is_dir() else package.parent / "experiments"
    return {path.stem: path for path in sorted(folder.glob("[!_]*.py"))}


def load_experiment(
    experiment: str | Path | Experiment, overrides: Mapping[str, Any] | None = None
) -> Experiment:
    """Loads a built-in experiment, a Python file or a run's `config.json`, and applies overrides.

    `overrides` go by the flags' names. A Python file is run, and must define `experiment`. JSON is
    only read. The copy of a file in a run folder's `code/` gives its code with that run's values,
    and so repeats the run as `config.json` does.

    >>> tformer.load_experiment("numbers", {"train.steps": 100}).train.steps
    100
    """
    found = experiment if isinstance(experiment, Experiment) else _read(str(experiment))
    return override(found, overrides or {})


def named_sweep(experiment: Experiment, name: str) -> Any:
    """The experiment's sweep with that name."""
    if name not in experiment.sweeps:
        known = ", ".join(map(str, experiment.sweeps)) or "none"
        raise ConfigError(f"there is no sweep {name!r}: this experiment has {known}")
    return experiment.sweeps[name]


def repeated_folder(name: str) -> Path | None:
    """The run folder of which `name` is the `config.json` or a file in `code/`, or else None."""
    path = Path(name).resolve()
    if path.name == "config.json":
        return path.parent
    is_copy = path.suffix == ".py" and re.fullmatch(r"code(_\d+)?", path.parent.name)
    return path.parents[1] if is_copy and has_record(path.parents[1]) else None


def _read(name: str) -> Experiment:
    built_in = built_in_experiments()
    if name.startswith("gs://") and name.endswith(".json"):
        from etils import epath

        return _repeat(read_record(epath.Path(name)), name.rpartition("/")[0], None)
    if name in built_in:
        experiment = _run(built_in[name], is_built_in=True)
        lengths = {
            "data.max_length": Suggested(experiment.data.max_length),
            "train.steps": Suggested(experiment.train.steps),
        }
        experiment = with_values(experiment, lengths)
        return with_origin(experiment, overridden={}, recipe=flatten(experiment))
    path = _copy_of(Path(os.path.expanduser(name)))
    if path.suffix.lower() not in (".py", ".json"):
        raise ConfigError(
            f"there is no experiment {name!r}: give one of {', '.join(built_in)}, "
            "a Python file, or a run's config.json"
        )
    if not path.is_file():
        raise ConfigError(f"the experiment file {path} does not exist")
    if path.suffix.lower() == ".json":
        if _running:
            _running[-1][1][path.name] = path.read_text("utf-8", errors="replace")
        return _repeat(read_record(path), str(path.resolve().parent), None)
    experiment = _run(path, is_built_in=False)
    if not _running and (folder := repeated_folder(str(path))):
        return _repeat(read_record(folder / "config.json"), str(folder), experiment)
    if inherited_splits(experiment):
        return experiment
    # The splits that a file names belong together, until a flag replaces its data.train.
    others = {
        k: x
        for k, x in experiment.origin.overridden.items()
        if k not in (*SPLIT_FIELDS, "data.mixture")
    }
    return with_origin(experiment, overridden=others)


def inherited_splits(experiment: Experiment) -> list[str]:
    """Which of "valid" and "test" still have their text though the training text is overridden."""
    data, overridden = experiment.data, experiment.origin.overridden
    is_replaced = overridden.get("data.train", data.train) not in (data.train, "")
    if "data.mixture" in overridden and data.mixture and all("train" in x for x in data.mixture):
        is_replaced = is_replaced or bool(data.train)
    return [
        split
        for split in ("valid", "test")
        if is_replaced and getattr(data, split) and f"data.{split}" not in overridden
        if any(split not in source for source in data.mixture or [FieldValues({})])
    ]


def _repeat(record: Record, folder: str, code: Experiment | None) -> Experiment:
    """The experiment that repeats a recorded run, with the user's own functions from `code`."""
    return with_origin(from_record(record, code, again=True), repeated=Repeated(folder, record))


def _copy_of(path: Path) -> Path:
    """The file to load for `path`: while a run's `code/` is loaded, its copy there if any."""
    if _running and repeated_folder(str(outermost := _running[0][0])):
        return copy if (copy := outermost.parent / _name_of_copy(path)).is_file() else path
    return path


def _name_of_copy(path: Path) -> str:
    """A file's path in `code/`: in a subfolder, if a file that builds on it has the same name."""
    is_taken = any(file.name == path.name for file, _ in _running)
    return f"base_{len(_running)}/{path.name}" if is_taken else path.name


def _run(path: Path, is_built_in: bool) -> Experiment:
    """Runs an experiment file, and returns its experiment with the file's text in the origin."""
    is_copy = not _running and repeated_folder(str(path)) is not None
    _running.append((path.resolve(), files := dict[str, str]()))
    try:
        defined, read = run_file(path, imports_from=not is_built_in, first=is_copy)
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f", line {frame.lineno}" for frame in frames if frame.filename == str(path)]
        raise ConfigError(
            f"{path}{''.join(lines[-1:])}: {type(error).__name__}: {error}"
        ) from error
    finally:
        _running.pop()
    if not isinstance(experiment := defined.get("experiment"), Experiment):
        raise ConfigError(f"{path} must set `experiment = tformer.Experiment(...)`")
    if _running and not is_built_in:
        kept = files | read
        kept[_name_of_copy(path)] = kept.pop(path.name)
        _running[-1][1].update(kept)
    inherited = {} if is_built_in else experiment.sweeps  # `tformer list` shows only a file's own.
    experiment = dataclasses.replace(experiment, sweeps=defined.get("sweeps", inherited))
    return with_origin(experiment, file=path.resolve(), files=files | read, is_built_in=is_built_in)
