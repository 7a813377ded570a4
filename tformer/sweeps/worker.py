"""Takes the trials that are left, one or a team at a time. A folder's lock says whose it is."""

import contextlib
import dataclasses
import logging
import traceback
from collections.abc import Callable, Iterator, Sequence

import jax

from tformer.config.experiment import Experiment
from tformer.config.ranking import Ranking
from tformer.data.files import note_once
from tformer.data.locks import BusyError
from tformer.devices.failures import explained_failures
from tformer.devices.mesh import make_mesh
from tformer.errors import RunError, TformerError, one_line
from tformer.runs.folder import Metrics, RunFolder
from tformer.runs.log import RunLog, recording_log
from tformer.runs.stages import write_setup
from tformer.sweeps.trials import Trial
from tformer.training.job import TRACED_FIELDS, Job, Programs, make_programs
from tformer.training.run import TO_SAVE_MEMORY, announce, build_task, claim, score
from tformer.training.settling import pinned, settled
from tformer.training.task import Task
from tformer.training.together import Team, fit_together, form_team

_log = logging.getLogger(__name__)


class Pruned(Exception):
    """Raised by a trial's callback, to save it and stop it for good."""


@dataclasses.dataclass
class _Shared:
    """The latest programs, whom they suit, and their team once that has been decided."""

    key: tuple
    programs: Programs
    is_reusable: bool
    has_decided: bool = False
    team: Team | None = None


@dataclasses.dataclass
class Worker:
    """`together` is the size of a team, or None to measure.

    A supervisor is told by `on_hold` which trials are in hand. In `crashes` it gives back how the
    process died, each time that it held a trial. `select` becomes the `train.select` of a trial
    that has none, if its first validation has that metric.
    """

    together: int | None = None
    score_test: bool = False
    on_hold: Callable[[list[str]], object] = lambda names: None
    crashes: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    select: str = ""
    _shared: _Shared | None = None

    def work(self, trials: Sequence[Trial]) -> list[Trial]:
        """Returns those that other workers hold. They are tried again, in case one has died."""
        left, before = list(filter(self.wants, trials)), 0
        while len(left) != before:
            groups: dict[tuple, list[Trial]] = {}
            for trial in left:
                groups.setdefault(_signature(trial), []).append(trial)
            before, left = len(left), []
            for waiting in groups.values():
                while waiting:
                    left += self._round(waiting)
        return left

    def wants(self, trial: Trial) -> bool:
        """Whether anything is left to do for it."""
        state, experiment = trial.state(), trial.experiment
        if state == "finished" and self.score_test and (experiment.task or experiment.data.test):
            return not trial.run.is_scored(experiment.train.steps, ("test",))
        return state == "to do"

    def _round(self, waiting: list[Trial]) -> list[Trial]:
        """Takes a team's worth out of `waiting` and trains it. Returns those that were locked."""
        jobs, busy, team = list[Job](), [], None
        mesh = make_mesh(waiting[0].experiment.mesh)
        with recording_log() as log, contextlib.ExitStack() as held:
            held.callback(self.on_hold, [])
            while waiting and len(jobs) < (team.size if team else 1):
                trial = waiting.pop(0)
                try:
                    held.enter_context(trial.run.locked())
                except BusyError as error:
                    if error.cure:
                        note_once(f"trial {trial.name} is locked{error.cure}")
                    busy.append(trial)
                    continue
                if self.wants(trial):
                    self.on_hold([trial.name, *(job.run.path.name for job in jobs)])
                    with _failing_alone(trial.run):
                        if job := self._begin(trial, mesh, held, log):
                            team = team or self._team(job, len(waiting))
                            label = f"[{trial.number}] " if team else ""
                            jobs.append(dataclasses.replace(job, label=label))
            with jax.set_mesh(mesh):
                for job in fit_together(jobs, team, lambda job: _failing_alone(job.run)):
                    with _failing_alone(job.run):
                        score(job)
                        announce(job)
        return busy

    def _begin(
        self, trial: Trial, mesh: jax.sharding.Mesh, held: contextlib.ExitStack, log: RunLog
    ) -> Job | None:
        run = trial.run  # Another worker may have begun it since the sweep was listed.
        experiment = pinned(settled(trial.experiment, run))
        _log.info("Trial %d: %s", trial.number, trial.name)
        if not run.has_begun():
            write_setup(run, experiment, None)  # A report can then say what failed.
            log.keep_in(run, experiment.origin.launch["command"])
        if len(deaths := self.crashes.get(trial.name, [])) > 1:
            raise RunError(f"it ended its process twice: {deaths[-1]}")
        task = build_task(experiment, run)
        if not self.score_test:
            splits = tuple(split for split in task.splits if split != "test")
            task = dataclasses.replace(task, splits=splits)
        programs = self._programs(trial, task, mesh)
        if (start := claim(run, experiment, task, programs, held, log)) is None:
            return None
        return Job(self._watched(experiment, run), task, programs, run, mesh, start)

    def _watched(self, experiment: Experiment, run: RunFolder) -> Experiment:
        """Its callback gets the trial's name, once the sweep has had its say in `train.select`."""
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

    def _programs(self, trial: Trial, task: Task, mesh: jax.sharding.Mesh) -> Programs:
        """Code of one's own may have read any field, unless it is the very same function again."""
        experiment = trial.experiment
        own = (task.init, task.loss) if experiment.task else None
        key = _signature(trial), own, experiment.make_optimizer and trial.name
        if self._shared and self._shared.key == key:
            self._shared.is_reusable = True
            return self._shared.programs
        if self._shared and self._shared.key[0] != key[0]:
            jax.clear_caches()  # Or a long sweep would keep every model's programs in memory.
        with jax.set_mesh(mesh):
            programs = make_programs(experiment, task, mesh)
        self._shared = _Shared(key, programs, not (own or experiment.make_optimizer))
        return programs

    def _team(self, job: Job, waiting: int) -> Team | None:
        """After a crash there is none, so that the next one shows which trial causes it."""
        shared = self._shared
        if not shared or not shared.is_reusable or self.crashes:
            return None
        if not shared.has_decided and waiting and job.start < job.experiment.train.steps:
            shared.has_decided = True
            with jax.set_mesh(job.mesh):
                shared.team = form_team(job, waiting, self.together)
        return shared.team


def _signature(trial: Trial) -> tuple:
    return tuple(item for item in trial.values.items() if item[0] not in TRACED_FIELDS)


@contextlib.contextmanager
def _failing_alone(run: RunFolder) -> Iterator[None]:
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
