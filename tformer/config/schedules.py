"""Learning-rate schedules (section 5.3 of the paper), computed on the host."""

import math

from tformer.config.experiment import Experiment
from tformer.config.sections import OptimizerConfig
from tformer.errors import ConfigError


def learning_rate(experiment: Experiment, step: int) -> float:
    """The learning rate at a step, by the experiment's own schedule or else the built-in one."""
    if not experiment.schedule:
        return learning_rate_at(experiment.optimizer, step, experiment.train.steps)
    rate = experiment.schedule(experiment, step)
    if getattr(rate, "shape", ()) or not hasattr(rate, "__float__") or not 0 <= rate < math.inf:
        raise ConfigError(
            f"an experiment's schedule must return a rate of 0 or more, and at step {step} it "
            f"returned {rate!r}"
        )
    return float(rate)


def learning_rate_at(config: OptimizerConfig, step: int, steps: int) -> float:
    """The built-in schedule's learning rate at `step`, counted from 1, in a run of `steps`."""
    warmup, floor = config.warmup_steps, config.decay_floor
    if step <= warmup:
        return config.learning_rate * step / warmup
    if config.schedule == "constant":
        return config.learning_rate
    if config.schedule == "inverse_sqrt":
        return config.learning_rate * max(floor, math.sqrt(max(warmup, 1) / step))
    start = (
        max(warmup, stable_until(config.decay_steps, steps)) if config.schedule == "wsd" else warmup
    )
    # Progress stays below 1 at the last step, so that no update is wasted on a rate of zero.
    progress = max(0, step - start) / (steps + 1 - start)
    left = (1 + math.cos(math.pi * progress)) / 2 if config.schedule == "cosine" else 1 - progress
    return config.learning_rate * (1 if not progress else floor + (1 - floor) * left)


def stable_until(decay_steps: int | None, steps: int) -> int:
    """The last step at which WSD is still at its peak, in a run of that many `steps`."""
    return steps - (decay_steps or math.ceil(steps / 5))
