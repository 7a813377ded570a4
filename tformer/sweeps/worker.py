"""Trains a sweep's remaining trials. A worker takes a trial by locking its folder."""

import collections
import contextlib
import dataclasses
import functools
import logging
import math
import traceback
from collections.abc import Callable, Iterator, Sequence

import jax

from tformer.config.experiment import Experiment
from tformer.config.ranking import Ranking
from tformer.data.locks import BusyError
from tformer.data.readers.files import warn_once
from tformer.devices.failures import explained_failures
from tformer.errors import RunError, TformerError, one_line
from tformer.runs.folder import Metrics, RunFolder
from tformer.runs.log import RunLog, recording_log
from tformer.runs.resuming import state_of
from tformer.runs.stages import write_setup
from tformer.sweeps.together import VmappedStep, loop_together
from tformer.sweeps.trials import Trial
from tformer.tasks.selection import build_task
from tformer.tasks.task import Task
from tformer.training.job import Job, Programs, make_job, make_programs
from tformer.training.launch import TO_SAVE_MEMORY, open_folder, report_results, score
from tformer.training.loop import train_alone
from tformer.training.resolve import pin_hub_commits, resolve
from tformer.training.signals import deferred_signals

_log = logging.getLogger(__name__)


class Pruned(Exception):
    """Raised by a trial's callback, to save it and stop it for good."""


@dataclasses.dataclass
class _Shared:
    """The latest compiled programs, the `key` of the trials they suit, and the vmapped step."""

    key: tuple
    programs: Programs
    vmapped: VmappedStep | None = None


@dataclasses.dataclass
class Worker:
    """Trains a sweep's trials: one by one, or up to `together` of them at a time under `vmap`.

    `on_hold` tells a supervisor which trials are running. `crashes` has, for each trial, how
    earlier processes died while they ran it. `select` becomes the `train.select` of a trial that
    has none, if its first validation has that metric.
    """

    together: int = 1
    score_test: bool = False
    on_hold: Callable[[list[str]], object] = lambda names: None
    crashes: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    select: str = ""
    _shared: _Shared | None = None

    def work(self, trials: Sequence[Trial]) -> list[Trial]:
        """Trains the trials that are left, and returns those that other workers hold.

        A held trial is tried again after the others, in case its worker has died.
        """
        left, before = list(filter(self.wants, trials)), 0
        sizes = collections.Counter(trial.step_signature for trial in trials)
        while len(left) != before:
            groups: dict[tuple, list[Trial]] = {}
            for trial in left:
                groups.setdefault(trial.step_signature, []).append(trial)
            before, left = len(left), []
            for signature, waiting in groups.items():
                while waiting:
                    left += self._round(waiting, self._width(sizes[signature]))
        return left

    def wants(self, trial: Trial) -> bool:
        """Whether the trial still needs training, or with `score_test` its test scores."""
        if (state := trial.state()) == "finished" and self.score_test:
            return state_of(trial.run, trial.experiment, ("test",)) != "finished"
        return state == "to do"

    def _width(self, count: int) -> int:
        """How many of `count` alike trials step at once: up to `together`, in even rounds.

        Finished trials count too, so that neither an interruption nor another worker changes a
        trial's arithmetic. After a crash it is 1, so that the next shows which trial causes it.
        """
        return 1 if self.crashes else math.ceil(count / math.ceil(count / self.together))

    def _round(self, waiting: list[Trial], width: int) -> list[Trial]:
        """Takes up to `width` trials out of `waiting` and trains them. Returns the locked ones."""
        jobs, busy, vmapped = list[Job](), [], None
        with recording_log() as log, contextlib.ExitStack() as held:
            held.callback(self.on_hold, [])
            while waiting and len(jobs) < (width if vmapped else 1):
                trial = waiting.pop(0)
                try:
                    held.enter_context(trial.run.locked())
                except BusyError as error:
                    if error.cure:
                        warn_once(f"trial {trial.name} is locked{error.cure}")
                    busy.append(trial)
                    continue
                if self.wants(trial):
                    self.on_hold([trial.name, *(job.run.path.name for job in jobs)])
                    with _failing_alone(trial.run):
                        if job := self._begin(trial, held, log):
                            vmapped = vmapped or self._vmapped(job, width)
                            label = f"[{trial.number}] " if vmapped else ""
                            jobs.append(dataclasses.replace(job, label=label))
            if jobs:
                with jax.set_mesh(jobs[0].mesh):
                    _run(jobs, vmapped)
        return busy

    def _begin(self, trial: Trial, held: contextlib.ExitStack, log: RunLog) -> Job | None:
        """Builds a locked trial's task and programs, and returns its job if it has work left."""
        run = trial.run  # Another worker may have begun it since the sweep was listed.
        experiment = pin_hub_commits(resolve(trial.given, run, trial.sibling))
        _log.info("Trial %d: %s", trial.number, trial.name)
        if not run.has_begun():
            write_setup(run, experiment, None)  # A report can then say what failed.
            log.keep_in(run, experiment.origin.launch["command"])
        if len(deaths := self.crashes.get(trial.name, [])) > 1:
            raise RunError(f"it ended its process twice: {deaths[-1]}")
        job = make_job(experiment, run, functools.partial(self._programs, trial))
        # Results that a harmless edit has made stale keep their test split.
        has_test = self.score_test or ("test" in run.results() and run.is_scored(job.last_step))
        splits = tuple(split for split in job.task.splits if has_test or split != "test")
        job = dataclasses.replace(job, task=dataclasses.replace(job.task, splits=splits))
        job = dataclasses.replace(job, experiment=self._watched(job.experiment, run))
        trial.findings.outdated.discard(trial.name)
        return open_folder(job, held, log)

    def _watched(self, experiment: Experiment, run: RunFolder) -> Experiment:
        """The experiment with a callback that adds the trial's name to each row of metrics.

        At the first validation, that callback also records the sweep's `select` as `train.select`.
        """
        undecided = not (
            experiment.train.select or self.select in ("", "min:loss") or run.was_validated()
        )

        def watch(row: Metrics) -> None:
            nonlocal undecided
            if undecided and row["split"] == "valid":
                undecided, record = False, run.record()
                if self.select == "last" or Ranking(self.select).name in row:
                    run.write_record(record | {"train": record["train"] | {"select": self.select}})
            if experiment.on_metrics:
                experiment.on_metrics(row | {"trial": run.path.name})

        return dataclasses.replace(experiment, on_metrics=watch)

    def _programs(
        self, trial: Trial, experiment: Experiment, task: Task, mesh: jax.sharding.Mesh
    ) -> Programs:
        """The trial's compiled programs, reused from the previous trial where they fit.

        The user's own code may have read any field, so it shares them only as the very same
        function.
        """
        own = (task.init, task.loss) if experiment.task else None
        key = trial.step_signature, own, experiment.make_optimizer and trial.name
        if self._shared and self._shared.key == key:
            return self._shared.programs
        if self._shared and self._shared.key[0] != key[0]:
            jax.clear_caches()  # Or a long sweep would keep every model's programs in memory.
        self._shared = _Shared(key, make_programs(experiment, task, mesh))
        return self._shared.programs

    def _vmapped(self, job: Job, width: int) -> VmappedStep | None:
        """The step for `width` trials like the one just begun, or None if it is to train alone."""
        if width == 1 or job.is_trained or not (shared := self._shared):
            return None
        if not shared.vmapped or shared.vmapped.width != width:
            if obstacle := _obstacle_to_vmap(job):
                warn_once(f"trials train one by one in spite of --together, because {obstacle}")
                return None
            shared.vmapped = VmappedStep(job, width)
        return shared.vmapped


def _obstacle_to_vmap(job: Job) -> str | None:
    """Why trials like this one cannot step together, or None if they can."""
    if job.mesh.size > 1:
        return "each uses several devices"
    if job.experiment.make_optimizer:
        return "the experiment makes its own optimizer"
    if job.experiment.task:
        again = build_task(job.experiment, job.run)
        if (again.init, again.loss) != (job.task.init, job.task.loss):
            return "the task's init or loss is a new function each time"
    return None


def _run(jobs: list[Job], vmapped: VmappedStep | None) -> None:
    """Trains and scores the jobs. A signal saves them all, and then ends the sweep."""
    trained = []
    with deferred_signals(0) as should_stop:
        if vmapped:
            trained = loop_together(jobs, vmapped, should_stop, lambda job: _failing_alone(job.run))
        else:
            with _failing_alone(jobs[0].run):
                train_alone(jobs[0], should_stop)
                trained = jobs
    for job in trained:
        with _failing_alone(job.run):
            score(job)
            report_results(job)


@contextlib.contextmanager
def _failing_alone(run: RunFolder) -> Iterator[None]:
    """Records an error inside it as this trial's failure or pruning, so that the sweep goes on."""
    try:
        with explained_failures(TO_SAVE_MEMORY):
            yield
    except Pruned as error:
        _log.info("%s is pruned: %s", run.path.name, error)
        run.write_stopped("pruned", str(error))
    except (Exception, SystemExit) as error:
        details = "" if isinstance(error, TformerError) else f"\n{traceback.format_exc()}"
        _log.warning("%s failed: %s%s", run.path.name, one_line(error), details)
        run.write_stopped("failed", one_line(error))
