"""Trains jobs that share their programs in lockstep, with one step under `vmap` for them all."""

import contextlib
import functools
import logging
import math
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from tformer.errors import one_line
from tformer.kernels.implementation import compiler_options
from tformer.training.feeding import Feeder
from tformer.training.job import Job
from tformer.training.loop import Loop, loop
from tformer.training.signals import deferred_signals

_MOST_ON_CPU, _MOST_ON_ACCELERATOR = 4, 16
_LEAST_GAIN = 1.15  # Less is within the noise of the measurement.
_LONGEST_STEP = 0.2  # Seconds. A longer one keeps its device busy by itself.
_WORTH_TRYING = 5  # Training must take this many times as long as the further compilation,
_COMPILATION = 6.0  # which takes these seconds at least, even if the first came from the cache.
_log = logging.getLogger(__name__)


class Team:
    """One step for up to `size` jobs. With fewer than `least`, single steps are faster."""

    def __init__(self, job: Job, size: int) -> None:
        self.programs, self.size, self.least = job.programs, size, 2
        each = functools.partial(_each, job.programs.step.__wrapped__)  # type: ignore[attr-defined]
        options = compiler_options(job.experiment.train.implementation)
        self._step = jax.jit(each, compiler_options=options)

    def __call__(self, arguments: Sequence[tuple]) -> list[Any]:
        """Empty places repeat the first job, so that one compilation serves to the end."""
        filled = [*arguments, *[arguments[0]] * (self.size - len(arguments))]
        return self._step(filled)[: len(arguments)]


def form_team(job: Job, waiting: int, size: int | None) -> Team | None:
    """A team for this job and `waiting` others: of `size`, or else if that measures faster."""
    if size == 1 or not waiting or job.mesh.size > 1:
        return None
    most = size or (_MOST_ON_CPU if jax.default_backend() == "cpu" else _MOST_ON_ACCELERATOR)
    team = Team(job, math.ceil((waiting + 1) / math.ceil((waiting + 1) / most)))  # Even rounds.
    if size:
        return team
    key, fed = jax.random.key(0), Feeder(job.task.batch, job.mesh, 1)(1)
    state, rest = job.programs.init(key), (fed, key, 1, 0.0, 0.0)

    def alone() -> Any:
        nonlocal state
        state, _ = job.programs.step(state, *rest)
        return state

    compilation, single = _seconds(alone), _seconds(alone)
    training = single * (waiting + 1) * (job.experiment.train.steps - job.start)
    if single > _LONGEST_STEP or training < _WORTH_TRYING * max(compilation, _COMPILATION):
        return None
    try:
        rounds = [(_seconds(alone), _seconds(lambda: team([(state, *rest)]))) for _ in range(8)]
    except Exception as error:  # They may not fit in memory, or the loss may refuse `vmap`.
        _log.info("Trials train one by one, because together they fail: %s", one_line(error))
        return None
    single, joint = map(statistics.median, zip(*rounds, strict=True))
    team.least, gain = max(2, math.ceil(joint / single)), team.size * single / joint
    _log.info("Under vmap, %d trials step %.2f times as fast as one by one", team.size, gain)
    return team if gain >= _LEAST_GAIN else None


def fit_together(
    jobs: Sequence[Job],
    team: Team | None,
    guard: Callable[[Job], contextlib.AbstractContextManager],
) -> list[Job]:
    """Returns the jobs that reached their last step. `guard` swallows the errors of the others."""
    going: dict[Job, tuple] = {}
    done = []

    def resume(job: Job, steps: Loop, outputs: Any) -> None:
        arguments = going.pop(job, None)
        with guard(job), contextlib.ExitStack() as unless_going:
            unless_going.callback(steps.close)
            try:
                going[job] = steps.send(outputs or (arguments and job.programs.step(*arguments)))
                unless_going.pop_all()
            except StopIteration:
                done.append(job)

    with deferred_signals(0) as should_stop, contextlib.ExitStack() as running:
        loops = {
            job: running.enter_context(contextlib.closing(loop(job, should_stop))) for job in jobs
        }
        for job in jobs:
            resume(job, loops[job], None)
        while going:
            outputs = {}
            members = [job for job in going if team and job.programs is team.programs]
            if team and len(members) >= team.least:
                try:
                    outputs = dict(zip(members, team([going[job] for job in members]), strict=True))
                except Exception as error:  # One by one, it will show whose fault that was.
                    _log.info("Going on one by one, after %s", one_line(error))
                    team = None
            for job in list(going):
                resume(job, loops[job], outputs.get(job))
    return done


def _each(step: Callable, arguments: list[tuple]) -> list[Any]:
    outputs = jax.vmap(step)(*jax.tree.map(lambda *each: jnp.stack(each), *arguments))
    return [jax.tree.map(lambda x, at=at: x[at], outputs) for at in range(len(arguments))]


def _seconds(function: Callable[[], Any]) -> float:
    start = time.perf_counter()
    jax.block_until_ready(function())
    return time.perf_counter() - start
