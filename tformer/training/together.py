"""Trains jobs that share their programs in lockstep, with one step under `vmap` for them all."""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from tformer.errors import one_line
from tformer.kernels.fused_attention import TRIALS
from tformer.kernels.implementation import compiler_options
from tformer.training.job import Job
from tformer.training.loop import Trainer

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
    """`loop` for several jobs at once. Returns those that did not fail.

    All that a job does alone runs under its `guard`, which swallows the error if it fails. A job
    with other programs than `vmapped` takes its own step, as all do if the step under `vmap` fails.
    """
    trainers: list[Trainer] = []
    succeeded, can_vmap = [job for job in jobs if job.is_trained], True
    with contextlib.ExitStack() as open_trainers:
        for job in jobs:
            if not job.is_trained:
                with guard(job):
                    trainers.append(open_trainers.enter_context(Trainer(job, should_stop)))

        while trainers:
            arguments: dict[Trainer, tuple] = {}
            for trainer in trainers:
                with guard(trainer.job), _closing_on_error(trainer):
                    arguments[trainer] = trainer.state, *trainer.next_inputs()

            outputs: dict[Trainer, Any] = {}
            sharing = [each for each in arguments if each.job.programs is vmapped.programs]
            if sharing and can_vmap:
                try:
                    results = vmapped([arguments[trainer] for trainer in sharing])
                    outputs = dict(zip(sharing, results, strict=True))
                except Exception as error:  # Separate steps will show which job is at fault.
                    _log.warning("Going on one by one, without vmap, after %s", one_line(error))
                    can_vmap = False

            trainers = []
            for trainer in arguments:
                with guard(trainer.job), _closing_on_error(trainer):
                    own_step = trainer.job.programs.step
                    trainer.state, metrics = outputs.get(trainer) or own_step(*arguments[trainer])
                    trainer.log(metrics)
                    is_best = trainer.evaluate_if_due()
                    trainer.save_if_due(is_best)
                    if trainer.is_done:
                        trainer.close()
                        succeeded.append(trainer.job)
                    else:
                        trainers.append(trainer)
    return succeeded


@contextlib.contextmanager
def _closing_on_error(trainer: Trainer) -> Iterator[None]:
    """Closes a job's logs as soon as it fails, while the others go on."""
    with contextlib.ExitStack() as on_error:
        on_error.push(trainer)
        yield
        on_error.pop_all()


def _each(step: Callable, arguments: list[tuple]) -> list[Any]:
    """Stacks the jobs' arguments, runs `step` under `vmap`, and takes its outputs apart again."""
    stacked = jax.tree.map(lambda *each: jnp.stack(each), *arguments)
    outputs = jax.vmap(step, axis_name=TRIALS)(*stacked)
    return [jax.tree.map(lambda x, at=at: x[at], outputs) for at in range(len(arguments))]
