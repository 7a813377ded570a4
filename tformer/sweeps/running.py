"""A sweep from start to finish."""

import contextlib
import logging
import numbers
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from tformer.config.experiment import Experiment, with_origin
from tformer.config.loading import load_experiment, named_sweep
from tformer.config.ranking import ranking_for
from tformer.config.record import given_values
from tformer.data.locks import BusyError
from tformer.errors import ConfigError, RunError
from tformer.reports.comparison import ChoiceError, field_named, fits, is_named
from tformer.reports.planned import write_plan
from tformer.reports.reporting import Report, check_report_folder, listed, report
from tformer.runs.folder import RunFolder
from tformer.sweeps.spaces import Adaptive, Overrides, checked_sweep
from tformer.sweeps.trials import SweepFolder, Trial
from tformer.sweeps.worker import Worker
from tformer.tasks.selection import build_task
from tformer.tasks.text_task import check_metric
from tformer.training.launch import check_restart, tuned_process

Sweep = list[Overrides] | Adaptive

_log = logging.getLogger(__name__)


def sweep(
    experiment: Experiment | str | Path,
    workdir: str | Path,
    trials: Iterable[Mapping[str, Any]] | Adaptive | str,
    *,
    metric: str | None = None,
    baseline: str | Path | None = None,
    best_over: str | Sequence[str] = (),
    columns: str | Sequence[str] = (),
    together: int = 1,
    score_test: bool = False,
    retry: bool = False,
    accept_code_change: bool = False,
    restart: bool = False,
) -> Report:
    """Trains the missing trials of a sweep in this process, and returns its `report`.

    `trials` is a list of dicts of overrides, what `adaptive_sweep` returns, or the name of one of
    the experiment's sweeps. Its `on_metrics` finds the trial's name in `row["trial"]`. Trials train
    one by one, unless `together` lets up to that many step at once under `vmap`. The other keywords
    are the flags of the command.

    >>> experiment = tformer.load_experiment("grokking", {"train.steps": 10})
    >>> trials = tformer.grid_sweep({"optimizer.learning_rate": [0.001, 0.003]})
    >>> [row["rank"] for row in tformer.sweep(experiment, "sweeps/rates", trials).rows]
    [1, 2]
    """
    if not isinstance(together, numbers.Integral) or together < 1:
        raise ConfigError(f"together must be a whole number of at least 1, not {together!r}")
    experiment = with_origin(load_experiment(experiment), accepts_code_change=accept_code_change)
    chosen = checked_sweep(named_sweep(experiment, trials) if isinstance(trials, str) else trials)
    worker = Worker(together, score_test)
    table = {"baseline": baseline, "best_over": best_over, "columns": columns}
    with tuned_process():
        if restart:
            move_aside(experiment, workdir, chosen, worker, metric, table)
        return run_sweep(SweepFolder(experiment, workdir), chosen, worker, metric, retry, table)[0]


def move_aside(
    experiment: Experiment,
    workdir: str | Path,
    chosen: Sweep,
    worker: Worker,
    metric: str | None,
    table: Mapping[str, Any],
) -> None:
    """Moves an earlier sweep out of `workdir`, unless the new one would be refused."""
    check_restart(experiment, root := RunFolder(workdir))
    _check_test_split(empty := SweepFolder(experiment, root.aside().path), chosen, worker)
    if not isinstance(chosen, Adaptive):
        check_trials(trials := listed_trials(empty, chosen), metric)
        check_table(empty, trials, table)
    root.move_aside()


def run_sweep(
    folder: SweepFolder,
    chosen: Sweep,
    worker: Worker,
    metric: str | None,
    retry: bool,
    table: Mapping[str, Any],
) -> tuple[Report, list[Trial]]:
    """Runs what is missing of a sweep, and returns a report and the sweep's trials.

    The report covers all trials in the folder, including those of earlier sweeps. `table` has
    its further keywords.
    """
    check_report_folder(folder.root.path / "report")
    _check_test_split(folder, chosen, worker)
    folder.share_date_and_commits()
    worker.select = folder.select_by(metric)
    ranking = ranking_for(metric, [folder.experiment.train.select or worker.select])
    if isinstance(chosen, Adaptive):
        from tformer.sweeps.proposing import Proposer

        worker.together = 1  # Each trial is chosen from the results of those before it.
        proposer = Proposer(chosen, folder, ranking)
        _prepare(proposer.trials(), metric, retry)
        write_plan(folder.root.path, [], chosen.count)
        busy, trials = proposer.run(worker), proposer.trials()
        if not busy:  # It may have run out of values to try.
            write_plan(folder.root.path, [], len(trials))
    else:
        check_table(folder, trials := folder.trials(chosen), table)
        _prepare(trials, metric, retry)
        others = list(folder.other_seeds(trials))
        write_plan(folder.root.path, [trial.name for trial in trials], len(trials))
        _log.info("%d of %d trials are left to do", sum(map(worker.wants, trials)), len(trials))
        busy = worker.work([*trials, *others])
    if busy:
        _log.info("Other workers hold the last %d; the last to finish reports on all", len(busy))
    with folder.in_turn():
        # Neither the columns nor a search's trials were known in advance.
        asked = {name: table[name] for name in ("best_over", "baseline", "columns") if table[name]}
        while True:
            try:
                return report(str(folder.root.path), metric=metric, **asked), trials
            except ChoiceError as error:
                _log.warning("the report has no such %s, because %s", asked.popitem()[0], error)


def run_one(
    folder: SweepFolder, chosen: Sweep, worker: Worker, metric: str | None, number: int, retry: bool
) -> dict[str, Any]:
    """Runs one trial and returns its results. Unlike a whole sweep, it fails if the trial does."""
    _check_test_split(folder, chosen, worker)
    worker.select = folder.select_by(metric)
    trials = listed_trials(folder, chosen)
    if number >= len(trials):
        raise ConfigError(f"--trial={number} is past the last trial: use 0 to {len(trials) - 1}")
    _prepare([trial := trials[number]], metric, retry)
    write_plan(folder.root.path, [each.name for each in trials], len(trials))
    if worker.work([trial]):
        raise RunError(f"another worker is running {trial.run.path}")
    if trial.state() != "finished":
        raise RunError(f"{trial.name} did not finish: {trial.run.stopped().get('cause')}")
    return trial.run.results()


def listed_trials(folder: SweepFolder, chosen: Sweep) -> list[Trial]:
    """The sweep's trials. Refuses an adaptive search, whose trials are not known in advance."""
    if isinstance(chosen, Adaptive):
        raise ConfigError("an adaptive search has no list of trials: start several workers instead")
    folder.share_date_and_commits()
    return folder.trials(chosen)


def check_trials(trials: list[Trial], metric: str | None) -> None:
    """Refuses a trial that training would refuse, and a metric that a built-in task lacks."""
    for trial in trials:
        trial.check()
        if metric and not trial.experiment.task:
            check_metric(trial.experiment, metric, "--metric", final=True)


def check_table(folder: SweepFolder, trials: list[Trial], table: Mapping[str, Any]) -> None:
    """Refuses, before any trial trains, a `best_over` or a `baseline` that the report would."""
    if not (table["baseline"] or table["best_over"]):
        return
    runs = {run.path: given_values(run.record()) for run in folder.existing()}
    runs |= {trial.run.path: trial.values for trial in trials}
    varied = {name for trial in trials for name in trial.varied} - {"train.seed"}
    varied -= {field_named(name, varied) for name in listed(table["best_over"])}
    baseline = str(table["baseline"] or "")
    if not baseline or any(is_named(baseline, path.name, path) for path in runs):
        return
    rows = {tuple(map(x.get, varied)) for x in runs.values() if fits(x, baseline)}
    if len(rows) != 1:
        raise ConfigError(
            f"--baseline={baseline} fits {len(rows)} rows: give a trial's name, such as "
            f"{trials[0].name}, or FIELD=VALUE,… of {', '.join(sorted(varied)) or 'any fields'}"
        )


def _check_test_split(folder: SweepFolder, chosen: Sweep, worker: Worker) -> None:
    """Refuses `score_test` where there is no test split. Of a user's task, one trial must tell."""
    listed = [{}] if isinstance(chosen, Adaptive) else chosen
    for overrides in listed[: 1 if folder.experiment.task else None] if worker.score_test else ():
        own = (trial := folder.trial(0, overrides)).experiment
        if not (
            "test" in build_task(own, trial.run).splits
            if own.task
            else any(x.test for x in own.data.mixed)
        ):
            raise ConfigError(
                "--score_test has no test text to score: name some with --data.test=FILE, or give "
                "your own task a split 'test'"
            )


def _prepare(trials: list[Trial], metric: str | None, retry: bool) -> None:
    """Checks the trials, and with `retry` clears the mark of those that failed."""
    check_trials(trials, metric)
    failed = [trial for trial in trials if trial.state() == "failed"]
    if failed and not retry:
        _log.warning("%d trials failed earlier, and run again only with --retry", len(failed))
    for trial in failed if retry else ():
        with contextlib.suppress(BusyError), trial.run.locked():
            trial.run.stopped_file.unlink(missing_ok=True)
