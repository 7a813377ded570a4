"""Finds an experiment by name, in a Python file, or in a run's `config.json`."""

import dataclasses
import runpy
import sys
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tformer.config.experiment import Experiment, override
from tformer.config.record import from_record, read_record
from tformer.errors import ConfigError


def built_in_experiments() -> dict[str, Path]:
    """The files by name. They lie inside an installed package, and beside it in a checkout."""
    package = Path(__file__).parents[1]
    folder = package / "experiments"
    folder = folder if folder.is_dir() else package.parent / "experiments"
    return {path.stem: path for path in sorted(folder.glob("[!_]*.py"))}


def load_experiment(
    experiment: str | Path | Experiment, overrides: Mapping[str, Any] | None = None
) -> Experiment:
    """A built-in experiment, a Python file's or a `config.json`'s, with values replaced.

    `overrides` go by the flags' names, as in {"train.steps": 100}. A Python file is run, and must
    define `experiment`. JSON is only read.
    """
    found = experiment if isinstance(experiment, Experiment) else _read(str(experiment))
    return override(found, overrides or {})


def named_sweep(experiment: Experiment, name: str) -> Any:
    """One of the experiment's `sweeps`."""
    if name not in experiment.sweeps:
        known = ", ".join(map(str, experiment.sweeps)) or "none"
        raise ConfigError(f"there is no sweep {name!r}: this experiment has {known}")
    return experiment.sweeps[name]


def _read(name: str) -> Experiment:
    built_in = built_in_experiments()
    if name.startswith("gs://") and name.endswith(".json"):
        from etils import epath

        return from_record(read_record(epath.Path(name)), again=True)
    path = built_in.get(name, Path(name))
    if path.suffix.lower() not in (".py", ".json"):
        raise ConfigError(
            f"there is no experiment {name!r}: give one of {', '.join(built_in)}, "
            "a Python file, or a run's config.json"
        )
    if not path.is_file():
        raise ConfigError(f"the experiment file {path} does not exist")
    if path.suffix.lower() == ".json":
        return from_record(read_record(path), again=True)
    if name not in built_in and (folder := str(path.parent.resolve())) not in sys.path:
        sys.path.append(folder)  # Like a script, it may import the modules beside it.
    try:
        defined = runpy.run_path(str(path))
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f", line {frame.lineno}" for frame in frames if frame.filename == str(path)]
        raise ConfigError(
            f"{path}{''.join(lines[-1:])}: {type(error).__name__}: {error}"
        ) from error
    if not isinstance(experiment := defined.get("experiment"), Experiment):
        raise ConfigError(f"{path} must set `experiment = tformer.Experiment(...)`")
    return dataclasses.replace(experiment, sweeps=defined.get("sweeps", experiment.sweeps))
