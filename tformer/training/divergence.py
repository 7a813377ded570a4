"""Finds the layer in which a run diverged.

By the time that the host sees a NaN, the state before it is gone. But a step depends only on the
seed and its number, so the steps since the last checkpoint can be taken again.
"""

import contextlib
import logging
from collections.abc import Callable

import jax

from tformer.errors import RunError
from tformer.runs.folder import saved_steps
from tformer.training.diagnostics import first_broken
from tformer.training.job import Job, StepInputs
from tformer.training.starting import state_after

_log = logging.getLogger(__name__)


class DivergedError(RunError):
    """A metric of `split` is not finite at `step`. `symptoms` names the metrics and values."""

    def __init__(self, job: Job, split: str, step: int, symptoms: str) -> None:
        self.split, self.step, self.symptoms, saved = split, step, symptoms, saved_steps(job.run)
        kept = f"the checkpoint of step {saved[-1]} is kept" if saved else "nothing was saved yet"
        super().__init__(
            f"training diverged at step {step} ({symptoms}); {kept}. Try a lower "
            "--optimizer.learning_rate in a new --workdir, or --jax_debug_nans to find why"
        )


def with_layer(error: DivergedError, job: Job, should_stop: Callable[[int], bool]) -> DivergedError:
    """Replays the steps since the last checkpoint, to name the first non-finite layer.

    Returns a new error that names it, or `error` itself if it cannot be found.
    """
    start = max(saved_steps(job.run), default=job.experiment.origin.start)
    _log.info(
        "%sStep %d is not finite. Finding the layer, from step %d on", job.label, error.step, start
    )
    with contextlib.suppress(Exception):  # Whatever goes wrong here must not hide the divergence.
        (state, _), inputs = state_after(job, start), StepInputs(job)
        for step in range(start + 1, error.step):
            if jax.process_count() == 1 and should_stop(step):
                return error
            state, _ = job.programs.step(state, *inputs(step))
        found = jax.device_get(job.programs.diagnose(state, *inputs(error.step), by_layer=True))
        quantity, _, layer = (first_broken(found) or "").partition("/")
        if layer:
            first = f"the first layer that is not finite is {layer}, in its {quantity}"
            return DivergedError(job, error.split, error.step, f"{error.symptoms}; {first}")
    return error
