"""Turns a sweep's overrides into run folders under `trials/`, and checks each before any trains."""

import contextlib
import dataclasses
import functools
import logging
import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from tformer.config.experiment import (
    Experiment,
    flatten,
    has_role,
    override,
    spec_named,
    specs,
    with_values,
)
from tformer.config.fields import Role, as_text
from tformer.config.ranking import Ranking
from tformer.config.record import (
    Record,
    deciding,
    given_values,
    to_record,
    values_to_repeat,
)
from tformer.config.sections import budget_among
from tformer.data.cache import fingerprint
from tformer.data.locks import locked
from tformer.data.mixture import text_digests
from tformer.data.splits import splits_key
from tformer.errors import ConfigError, RunError, TformerError
from tformer.runs import resuming
from tformer.runs.code import edited_files, own_edits, recorded_code
from tformer.runs.folder import RunFolder, saved_steps
from tformer.runs.provenance import with_provenance
from tformer.runs.repeating import check_repeat
from tformer.runs.stages import has_other_rates
from tformer.tasks.selection import build_task
from tformer.tasks.text_task import fingerprints_of
from tformer.training.checks import check_branch, check_config
from tformer.training.job import make_job
from tformer.training.probing import check_code
from tformer.training.resolve import pin_hub_commits, resolve

_LONGEST_NAME = 150
_log = logging.getLogger(__name__)


@dataclasses.dataclass
class Findings:
    """What the checks of a sweep's trials have found, so that each is made once for all."""

    data: dict[tuple, Any] = dataclasses.field(default_factory=dict)  # Fingerprints, by splits.
    code: dict[tuple, bool] = dataclasses.field(default_factory=dict)  # Whether it is other code.
    outdated: set[str] = dataclasses.field(default_factory=set)  # Trials to score with that code.


@dataclasses.dataclass(frozen=True, eq=False)
class Trial:
    """One run of a sweep.

    `number` counts from 0, as `--trial` does, and `varied` names the fields that the sweep sets.
    `experiment` is `given` as it is resolved beside `sibling`, the record that gives all trials one
    date and the same hub commits.
    """

    number: int
    given: Experiment
    experiment: Experiment
    sibling: Record | None
    run: RunFolder
    varied: Collection[str]
    findings: Findings

    @property
    def name(self) -> str:
        """The name of the trial's folder."""
        return self.run.path.name

    @functools.cached_property
    def values(self) -> dict[str, Any]:
        """The value of every config field, by its dotted name."""
        return flatten(self.experiment)

    @property
    def step_signature(self) -> tuple:
        """The values in which trials must be alike to share a compiled step."""
        return tuple(x for x in self.values.items() if not has_role(x[0], Role.OUTSIDE_STEP))

    def state(self) -> str:
        """One of "finished", "failed", "pruned" and "to do".

        A failure counts until the settings or the code change.
        """
        state = resuming.state_of(self.run, self.experiment)
        is_outdated = state == "finished" and self.name in self.findings.outdated
        return "to do" if is_outdated or state == "unfinished" else state

    def check(self) -> None:
        """Refuses a trial that training would refuse, as far as that shows without tokenizing."""
        experiment, found = self.experiment, None
        try:
            check_config(experiment, self.run, self.varied)
            if not experiment.task:
                found, inputs = self._opened_data()
                check_repeat(experiment, found, inputs)
                check_branch(experiment, self.run, found)
            elif self._reuses_scores_on_data():
                found = build_task(experiment, self.run).fingerprints
        except TformerError as error:
            raise type(error)(f"trial {self.name}: {error}") from None
        resuming.check_usable(self.run, experiment, found)
        if (saved := saved_steps(self.run)) and has_other_rates(
            record := self.run.record(), saved[-1], experiment.train.steps
        ):
            raise RunError(
                f"trial {self.name} has decayed its rate over train.steps="
                f"{record['train']['steps']}, and would not compare with a new one: choose "
                "another --workdir"
            )
        if saved or self.run.results():
            self.check_code()

    def check_code(self) -> bool:
        """Whether the trial's code computes otherwise now. That is refused, unless it is allowed.

        Trials that share a step and were trained by the same source stand or fall together.
        """
        found = self.findings
        key = self.step_signature, edited_files(self.run.record(), self.experiment)
        if key not in found.code:
            job = functools.partial(make_job, self.experiment, self.run)
            found.code[key] = check_code(self.run, self.experiment, job)
        if found.code[key] and saved_steps(self.run):
            found.outdated.add(self.name)
        return found.code[key]

    def _opened_data(self) -> tuple[dict[str, str], dict[str, str]]:
        """Each split's fingerprint, and for a repeated run that of each split's whole text."""
        experiment, key, known = self.experiment, splits_key(self.experiment), self.findings.data
        if key not in known:
            whole = text_digests(experiment) if experiment.origin.repeated else {}
            known[key] = fingerprints_of(experiment), whole
        return known[key]

    def _reuses_scores_on_data(self) -> bool:
        """Whether the trial has results and recorded fingerprints of its data.

        No launch will then build its own task, so `check` must, to see whether the data has
        changed.
        """
        return bool(self.run.results() and self.run.record().get("fingerprints"))


class SweepFolder:
    """A sweep's folder and the trials in it. Creating this object writes nothing to the disk."""

    def __init__(self, experiment: Experiment, path: str | os.PathLike) -> None:
        self.experiment, self.root = with_provenance(experiment), RunFolder(path)
        self.path, self._specs = self.root.path / "trials", specs(experiment)
        if self.root.config_file.exists():
            raise RunError(f"{self.root.path} holds a single run: choose another --workdir")
        self._first = next((run.record() for run in self.existing()), None)
        self._findings = Findings()

    def share_date_and_commits(self) -> None:
        """Gives all trials the first one's hub commits and date, or else the current ones."""
        self._first = to_record(pin_hub_commits(resolve(self.experiment, self.root, self._first)))

    def select_by(self, metric: str | None) -> str:
        """The `train.select` for trials that have none: by the metric, or as in the earlier ones.

        Earlier trials that were scored at another step are then scored anew, if they have kept it.
        """
        if not (earlier := next(filter(RunFolder.was_validated, self.existing()), None)):
            return str(Ranking(metric or "loss"))
        record = earlier.record()
        theirs = record["train"].get("select") or "min:loss"
        logged = next(row for row in earlier.metrics() if row["split"] == "valid")
        if not metric or "select" not in record["train"] or Ranking(metric).name not in logged:
            return theirs
        if (select := str(Ranking(metric))) != theirs and not self.experiment.train.select:
            self.experiment = with_values(self.experiment, {"train.select": select})
        return select

    def in_turn(self) -> contextlib.AbstractContextManager:
        """A lock that lets one worker in at a time. On object storage it does nothing."""
        path = self.root.path
        return locked(path / ".turn") if isinstance(path, Path) else contextlib.nullcontext()

    def existing(self) -> list[RunFolder]:
        """The trials that any sweep into this folder has set up."""
        runs = map(RunFolder, sorted(self.path.iterdir(), key=str) if self.path.exists() else [])
        return [run for run in runs if run.path.is_dir() and run.config_file.exists()]

    def trial(self, number: int, overrides: Mapping[str, Any]) -> Trial:
        """The trial with these overrides, in the folder that is named after them."""
        values = {name: spec_named(name, self._specs).clean(x) for name, x in overrides.items()}
        run = RunFolder(self.path / (name := _name(values)))
        try:
            given = override(self.experiment, values)
            experiment = resolve(given, run, self._first)
        except ConfigError as error:
            raise ConfigError(f"trial {name}: {error}") from None
        return Trial(number, given, experiment, self._first, run, values.keys(), self._findings)

    def trials(self, sweep: Sequence[Mapping[str, Any]]) -> list[Trial]:
        """The sweep's trials, one for each distinct config.

        A config that has a folder already keeps it, even if more fields vary now than its name
        shows.
        """
        unique: dict[frozenset, Trial] = {}
        for overrides in sweep:
            trial = self.trial(len(unique), overrides)
            unique.setdefault(_identity(trial.values, overrides), trial)
        if len(unique) < (count := len(sweep)):
            _log.info(
                "%d of the sweep's %d trials would train as another does",
                count - len(unique),
                count,
            )
        names = {trial.name for trial in unique.values()}
        for run in self.existing():
            if run.path.name not in names:
                same = unique.get(identity := _identity(values_to_repeat(run.record()), {}))
                if same and not same.run.config_file.exists():
                    unique[identity] = self.adopting(same, run)
        return list(unique.values())

    def other_seeds(self, trials: Sequence[Trial]) -> Iterator[Trial]:
        """The folder's other finished seeds of these trials whose record of code is out of date.

        A report goes by that record. So scoring them again lets them share a row with the new seeds
        exactly if their code computes the same.
        """

        def row(values: dict[str, Any]) -> frozenset:
            incidental = (name for name in values if has_role(name, Role.INCIDENTAL))
            return _identity(values | dict.fromkeys(["train.seed", *incidental]), {})

        rows, names = {row(trial.values): trial for trial in trials}, {x.name for x in trials}
        for run in self.existing():
            if run.path.name in names or resuming.state_of(run) != "finished":
                continue
            twin = rows.get(row(values := given_values(record := run.record())))
            if not twin or own_edits(run, recorded_code(record), twin.experiment):
                continue
            given = override(twin.given, {"train.seed": values["train.seed"]})
            other = self.adopting(dataclasses.replace(twin, given=given), run)
            if edited_files(record, twin.experiment):
                with contextlib.suppress(TformerError):  # Its record sets it apart, and rightly so.
                    other.check()
                    yield from () if other.check_code() else [other]
            elif other.check_code():
                yield other

    def adopting(self, trial: Trial, run: RunFolder) -> Trial:
        """The trial in `run`, its earlier folder of another name, with what that recorded."""
        experiment = resolve(trial.given, run, self._first)
        return dataclasses.replace(trial, experiment=experiment, run=run)


def _identity(values: dict[str, Any], varied: Mapping[str, Any]) -> frozenset:
    """A key that is equal for trials that would train alike.

    `train.select` counts only if it is varied, as a trial may have got it from the sweep's metric.
    """
    values = deciding(values) | {"train.select": varied.get("train.select")}
    return frozenset((values | ({"train.steps": None} if budget_among(values) else {})).items())


def _name(values: Mapping[str, Any]) -> str:
    """A trial's folder name, `field=value,…`.

    A hash is appended where a file system or a shell would not keep such names apart.
    """
    texts = sorted((name, as_text(value)) for name, value in values.items())
    safe = [(name, re.sub(r"[^A-Za-z0-9._+-]", "_", text)) for name, text in texts]
    name = ",".join(map("=".join, safe)) or "base"
    if safe == texts and name.islower() and len(name.encode()) <= _LONGEST_NAME and name[-1] != ".":
        return name
    short = name.encode()[:_LONGEST_NAME].decode(errors="ignore")
    return f"{short}-{fingerprint(sorted(values.items()))[:8]}"
