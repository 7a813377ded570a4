"""How many steps a run has, and the learning rate of each (section 5.3 of the paper)."""

import math

from tformer.config.experiment import Experiment, filled
from tformer.config.fields import Suggested
from tformer.config.sections import OptimizerConfig
from tformer.errors import ConfigError

_LEAST_SIZED_STEPS = 200  # However small the corpus is, a run needs time after its warm-up.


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


def rows_after(experiment: Experiment, step: int, row_length: int) -> int:
    """How many rows were trained on up to this step. A branch counts its parent's too."""
    origin = experiment.origin
    batches = [
        *(origin.branch.batches if origin.branch else ()),
        (step - origin.start, experiment.train.batch_tokens),
    ]
    return sum(count * (size // row_length) for count, size in batches)


def with_budget(experiment: Experiment, row_length: int, rows_per_epoch: int | None) -> Experiment:
    """The experiment with the fewest `train.steps` that use up its budget, if it has one.

    A budget in epochs has no effect until `rows_per_epoch` is known.
    """
    train, start = experiment.train, experiment.origin.start

    def steps_for(rows: float) -> int:
        """The first step by which that many rows have been trained on."""
        left = math.ceil(round(rows, 6)) - rows_after(experiment, start, row_length)
        return max(1, start - (-left // max(1, train.batch_tokens // row_length)))

    if train.branch_steps:
        steps = start + train.branch_steps
    elif train.tokens:
        steps = steps_for(-(-train.tokens // row_length))
    elif train.epochs and rows_per_epoch:
        steps = steps_for(train.epochs * rows_per_epoch)
    elif train.budget == "train.scaled_epochs" and train.scaled_epochs and rows_per_epoch:
        epochs = train.scaled_epochs / math.sqrt(rows_per_epoch * row_length / 1e6)
        steps = Suggested(max(_LEAST_SIZED_STEPS, steps_for(epochs * rows_per_epoch)))
    else:
        return experiment
    return filled(experiment, "budget", {"train.steps": steps})


def check_length(experiment: Experiment) -> None:
    """Refuses a run that ends before its branch point, or is too short for its WSD decay."""
    train, optimizer, start = experiment.train, experiment.optimizer, experiment.origin.start
    if train.steps <= start:
        raise ConfigError(
            f"the branch begins after step {start}, and {train.budget or 'train.steps'} ends it at "
            f"step {train.steps}: raise that, or set --train.branch_steps"
        )
    if optimizer.schedule != "wsd" or experiment.schedule:
        return
    if (decay := optimizer.decay_steps) and optimizer.warmup_steps + decay > train.steps:
        raise ConfigError(
            f"optimizer.warmup_steps={optimizer.warmup_steps} and optimizer.decay_steps={decay} "
            f"do not fit in the run's {train.steps} steps: shorten one of them"
        )
    if (branch := experiment.origin.branch) and (
        stable := stable_until(decay, train.steps)
    ) < start:
        schedule, *theirs = (
            branch.values[x] for x in ("optimizer.schedule", "optimizer.decay_steps", "train.steps")
        )
        if schedule != "wsd" or stable_until(*theirs) != stable:
            raise ConfigError(
                f"the decay would begin after step {stable}, before the branch does, so the rate "
                f"would jump: set --optimizer.decay_steps={train.steps - start} or fewer"
            )
