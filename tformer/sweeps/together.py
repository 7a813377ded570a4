"""Trains jobs that share their programs in lockstep, with one step under `vmap` for them all."""

import contextlib
import functools
import logging
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from tformer.errors import one_line
from tformer.kernels.fused_attention import TRIALS
from tformer.kernels.implementation import compiler_options
from tformer.training.job import Job
from tformer.training.loop import training

_log = logging.getLogger(__name__)


class VmappedStep:
    """A job's training step, compiled for `width` jobs at once that share its programs."""

    def __init__(self, job: Job, width: int) -> None:
        self.programs, self.width = job.programs, width
        each = functools.partial(_each, job.programs.step.function)
        options = compiler_options(job.experiment.train.implementation)
        self._step = jax.jit(each, compiler_options=options)

    def __call__(self, arguments: Sequence[tuple]) -> list[Any]:
        """The new state and the metrics of each job, given the arguments of each one's step.

        Fewer than `width` jobs are padded with the first. So one compilation serves to the end,
        and a job's arithmetic does not depend on how many others are still training.
        """
        padded = [*arguments, *[arguments[0]] * (self.width - len(arguments))]
        return self._step(padded)[: len(arguments)]


def loop_together(
    jobs: Sequence[Job],
    vmapped: VmappedStep,
    should_stop: Callable[[int], bool],
    guard: Callable[[Job], contextlib.AbstractContextManager],
) -> list[Job]:
    """Runs the loops of several jobs in lockstep. Returns the jobs that did not fail.

    All that a job does alone runs under its `guard`, which swallows the error if it fails. A job
    with other programs than `vmapped` takes its own step, as all do if the step under `vmap` fails.
    """
    loops = {job: training(job, should_stop) for job in jobs}
    succeeded, results, can_vmap = list[Job](), dict[Job, Any](), True
    with contextlib.ExitStack() as unfinished:
        for each in loops.values():
            unfinished.callback(each.close)
        while loops:
            arguments = dict[Job, tuple]()
            for job, each in loops.items():
                with guard(job):
                    try:
                        arguments[job] = each.send(results.get(job))
                    except StopIteration:
                        succeeded.append(job)
            loops, results = {job: loops[job] for job in arguments}, {}
            sharing = [job for job in loops if job.programs is vmapped.programs]
            if sharing and can_vmap:
                try:
                    stepped = vmapped([arguments[job] for job in sharing])
                    results = dict(zip(sharing, stepped, strict=True))
                except Exception as error:  # Separate steps will show which job is at fault.
                    _log.warning("Going on one by one, without vmap, after %s", one_line(error))
                    can_vmap = False
    return succeeded


def _each(step: Callable, arguments: list[tuple]) -> list[Any]:
    """Stacks the jobs' arguments, runs `step` under `vmap`, and takes its outputs apart again."""
    stacked = jax.tree.map(lambda *each: jnp.stack(each), *arguments)
    outputs = jax.vmap(step, axis_name=TRIALS)(*stacked)
    return [jax.tree.map(lambda x, at=at: x[at], outputs) for at in range(len(arguments))]
