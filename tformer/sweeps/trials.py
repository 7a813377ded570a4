"""From overrides to run folders under `trials/`, each checked before any trains."""

import contextlib
import dataclasses
import functools
import logging
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import filelock
import jax

from tformer.config.experiment import Experiment, flatten, override, spec_named, specs
from tformer.config.fields import as_text
from tformer.config.record import deciding, given_values
from tformer.data.cache import fingerprint
from tformer.devices.mesh import mesh_shape
from tformer.errors import ConfigError, RunError, TformerError
from tformer.runs import checkpoints
from tformer.runs.folder import RunFolder
from tformer.training.finetuning import check_overrides
from tformer.training.run import settled
from tformer.training.text import open_text

_LONGEST_NAME = 150
_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, eq=False)
class Trial:
    """`number` counts from 0, as `--trial` does."""

    number: int
    experiment: Experiment
    run: RunFolder

    @property
    def name(self) -> str:
        """That of its folder."""
        return self.run.path.name

    @functools.cached_property
    def values(self) -> dict[str, Any]:
        """Every field by its dotted name."""
        return flatten(self.experiment)

    def state(self) -> str:
        """Finished, failed, pruned or to do. A failure counts until the settings change."""
        if self.run.is_finished(self.experiment.train.steps):
            return "finished"
        stopped = self.run.stopped()
        if stopped.get("state") == "failed" and given_values(self.run.record()) != self.values:
            return "to do"
        return stopped.get("state", "to do")

    def check(self) -> None:
        """Refuses what training would, as far as that shows without reading all the data."""
        experiment, found = self.experiment, None
        try:
            mesh_shape(experiment.mesh, jax.device_count())
            if not experiment.task:
                found = {split: each.fingerprint for split, each in open_text(experiment).items()}
        except TformerError as error:
            raise type(error)(f"trial {self.name}: {error}") from None
        self.run.check_usable(experiment, found)
        if (saved := max(checkpoints.saved_steps(self.run), default=0)) > experiment.train.steps:
            raise RunError(f"{self.run.path} is at step {saved} already, past train.steps")
        if not saved:
            return
        before = deciding(given_values(self.run.record()))
        changed = [name for name, value in before.items() if self.values.get(name) != value]
        if "train.steps" in changed and experiment.optimizer.schedule in ("cosine", "linear"):
            raise RunError(
                f"trial {self.name} has decayed its rate over train.steps={before['train.steps']}, "
                "and would not compare with a new one: choose another --workdir"
            )
        if changed and self.state() == "finished":
            _log.warning("trial %s finished with another %s", self.name, ", ".join(changed))


class SweepFolder:
    """Making one touches nothing on the disk."""

    def __init__(self, experiment: Experiment, path: str | os.PathLike) -> None:
        self.experiment, self.root = experiment, RunFolder(path)
        self.path, self._specs = self.root.path / "trials", specs(experiment)
        if self.root.config_file.exists():
            raise RunError(f"{self.root.path} holds a single run: choose another --workdir")

    def in_turn(self) -> contextlib.AbstractContextManager:
        """Lets one worker in at a time, on a disk. Object storage has no lock."""
        path = self.root.path
        return (
            filelock.FileLock(path / ".turn")
            if isinstance(path, Path)
            else contextlib.nullcontext()
        )

    def existing(self) -> list[RunFolder]:
        """The trials that any sweep into this folder has set up."""
        runs = map(RunFolder, sorted(self.path.iterdir(), key=str) if self.path.exists() else [])
        return [run for run in runs if run.path.is_dir() and run.config_file.exists()]

    def trial(self, number: int, overrides: Mapping[str, Any]) -> Trial:
        """In the folder that is named for the overrides."""
        values = {name: spec_named(name, self._specs).clean(x) for name, x in overrides.items()}
        run = RunFolder(self.path / (name := _name(values)))
        try:
            experiment = settled(override(self.experiment, values), run)
            check_overrides(experiment, values)
        except ConfigError as error:
            raise ConfigError(f"trial {name}: {error}") from None
        return Trial(number, experiment, run)

    def trials(self, sweep: Iterable[Mapping[str, Any]]) -> list[Trial]:
        """Each config once. One that has a folder already keeps it, though more fields vary now."""
        unique: dict[frozenset, Trial] = {}
        for overrides in sweep:
            trial = self.trial(len(unique), overrides)
            unique.setdefault(frozenset(deciding(trial.values).items()), trial)
        names = {trial.name for trial in unique.values()}
        for run in self.existing():
            if run.path.name not in names:
                same = unique.get(values := frozenset(deciding(given_values(run.record())).items()))
                if same and not same.run.config_file.exists():
                    unique[values] = dataclasses.replace(same, run=run)
        return list(unique.values())


def _name(values: Mapping[str, Any]) -> str:
    """`field=value,…`. Where a file system or a shell would not keep that apart, a hash does."""
    texts = sorted((name, as_text(value)) for name, value in values.items())
    safe = [(name, re.sub(r"[^A-Za-z0-9._+-]", "_", text)) for name, text in texts]
    name = ",".join(map("=".join, safe)) or "base"
    if safe == texts and name.islower() and len(name.encode()) <= _LONGEST_NAME and name[-1] != ".":
        return name
    short = name.encode()[:_LONGEST_NAME].decode(errors="ignore")
    return f"{short}-{fingerprint(sorted(values.items()))[:8]}"
