"""Chooses between the user's task and the built-in one, and says what is known before it is built.

Training asks its questions here, and so never needs to know which task it has.
"""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator

from tformer.config.experiment import Experiment, with_values
from tformer.config.objectives import objective_spec
from tformer.config.record import with_derived_fields
from tformer.errors import ConfigError
from tformer.models.transformer import init_model
from tformer.runs.folder import RunFolder
from tformer.runs.resuming import recorded_run, repeated_tokenizer
from tformer.tasks.task import Task
from tformer.tasks.text_task import check_trainable, text_task


def build_task(experiment: Experiment, run: RunFolder) -> Task:
    """Builds the experiment's task.

    A resumed run, a branch or a repeat gets its saved tokenizer as `tokenizer.file`.
    """
    run = recorded_run(experiment, run)
    has_own = run.has_begun() and run.tokenizer_file.exists()
    if kept := str(run.tokenizer_file) if has_own else repeated_tokenizer(experiment):
        experiment = with_values(experiment, {"tokenizer.file": kept})
    return task_of(experiment)


def task_of(experiment: Experiment) -> Task:
    """The built-in task, or the experiment's own.

    Only that can tell the size of its vocabulary. So one that has a tokenizer is built a second
    time, from an experiment with that `model.vocab_size`.
    """
    if not experiment.task:
        return text_task(experiment)
    if not isinstance(task := experiment.task(experiment), Task):
        raise ConfigError(f"an experiment's task must return a tformer.Task, not {task!r}")
    if task.tokenizer and not experiment.model.vocab_size:
        sized = with_values(experiment, {"model.vocab_size": task.tokenizer.vocab_size})
        del task  # Its frozen weights may be large.
        with _without_log():  # It would only repeat itself.
            task = experiment.task(sized)
    _check_loss_can_be_validated(task, experiment)
    return task


@contextlib.contextmanager
def _without_log() -> Iterator[None]:
    before = logging.root.manager.disable
    logging.disable(max(before, logging.WARNING))
    try:
        yield
    finally:
        logging.disable(before)


def _check_loss_can_be_validated(task: Task, experiment: Experiment) -> None:
    """Refuses a user's loss that was written for other batches than those of held-out text."""
    is_validated = task.has_replaced_loss and experiment.train.valid_loss == "own"
    if (
        task.text
        and task.has_text_evaluation
        and is_validated
        and task.batch is not task.text.batch
    ):
        own, built_in = (sorted(each.batch(1)) for each in (task, task.text))
        if own != built_in:
            raise ConfigError(
                f"the task's batches have {', '.join(own)}, so its loss cannot be validated on "
                f"held-out text, which has {', '.join(built_in)}: make what differs inside the "
                "loss, give the task an evaluate, or pass --train.valid_loss=cross_entropy"
            )


def row_length_of(experiment: Experiment) -> int | None:
    """The task's `row_length`, or None if only building it can tell."""
    return None if experiment.task else experiment.data.max_length


def init_without_data(experiment: Experiment) -> Callable | None:
    """An `init` whose parameters have the task's paths, or None if only building it can tell."""
    if experiment.task:
        return None
    return functools.partial(init_model, config=with_derived_fields(experiment, 1).model)


def check_task(experiment: Experiment) -> None:
    """Refuses an experiment whose task could not be built on this machine, whatever its data."""
    if not experiment.task:
        check_trainable(experiment)


def unread_by_task(experiment: Experiment) -> dict[str, str]:
    """Each field that the built-in task would not read, with the reason. A user's may read any."""
    if experiment.task:
        return {}
    objective, unread = objective_spec(experiment.model, experiment.train.objective), {}
    unread["train.valid_loss"] = "the experiment has no loss of its own"
    if not objective.masks_tokens:
        for name in ("train.mask_rate", "train.valid_mask_rate"):
            unread[name] = "only a masked language model masks tokens"
    if not objective.labelled:
        unread |= dict.fromkeys(["data.label", "model.pooler"], "only a classifier reads it")
    if all(source.valid for source in experiment.data.mixed):
        unread["data.held_out"] = "data.valid names the validation text"
    return unread
