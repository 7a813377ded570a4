"""From an experiment as it was given to the one that a run folder records.

The command, `tformer.train`, each trial of a sweep and `--print_config` all come through here.
"""

import datetime
import functools
from collections.abc import Collection
from typing import Any

import jax

from tformer.config.experiment import Experiment, flatten, ignored_fields, with_origin, with_values
from tformer.config.fields import FieldValues, field_specs
from tformer.config.loading import inherited_splits
from tformer.config.objectives import objective_spec
from tformer.config.record import Record, record_values, resolve
from tformer.config.schedules import check_length, with_budget
from tformer.config.sections import OptimizerConfig
from tformer.data.readers.hub import commits_of
from tformer.data.readers.locate import absolute
from tformer.devices.mesh import mesh_shape
from tformer.errors import ConfigError
from tformer.layers.linear import Params
from tformer.models.transformer import init_model
from tformer.runs.folder import RunFolder
from tformer.tasks.finetuning import with_starting_model
from tformer.tasks.labelling import with_labels
from tformer.tasks.task import Task
from tformer.tasks.text_task import check_trainable
from tformer.training.branching import as_branch, check_branch, settling_run
from tformer.training.parameter_groups import frozen_layers, rate_scales, trainable
from tformer.training.plan import abstract_state
from tformer.training.repeating import exactly_repeated


def prepared(experiment: Experiment, run: RunFolder) -> Experiment:
    """The experiment as `run` would train it. Raises if `check_launch` refuses it."""
    experiment = settled(experiment, run, exactly_repeated(experiment))
    check_launch(experiment, run)
    return experiment


def settled(experiment: Experiment, run: RunFolder, like: Record | None = None) -> Experiment:
    """The experiment with all that its run folder, parent or starting model decides filled in.

    That includes the architecture of `train.init_from`, a classifier's labels and absolute paths.
    What the experiment leaves open is taken from the run's record. A new run takes it from `like`:
    the record of the run that it repeats, or of another trial of its sweep.
    """
    experiment = as_branch(experiment, run)
    own, settling = experiment.tokenizer.file, settling_run(experiment, run)
    values: dict[str, Any] = {"data.dir": absolute(experiment.data.dir)}
    values["tokenizer.file"] = own and absolute(own)
    like = like if settling is run else settling.record()
    if run.config_file.exists() and run.has_begun():
        like = run.record()
        values["train.select"] = experiment.train.select or like["train"].get("select", "")
        values["model.labels"] = experiment.model.labels or like["model"].get("labels", ())
    theirs = record_values(like or {})
    values["data.date"] = (
        experiment.data.date or theirs.get("data.date") or str(datetime.date.today())
    )
    if like:
        if run.has_begun() or settling is not run:
            old = [x for x in like.get("sources", ()) if x not in experiment.origin.overridden]
            values |= {name: theirs[name] for name in old}
            experiment = with_origin(experiment, sources=like.get("sources", {}))
        commits = (*theirs.get("data.commits", ()), *experiment.data.commits)
        values["data.commits"] = tuple(dict.fromkeys(commits))
        # A later version's recipe may differ in ignored fields, which must not make it another run.
        for name in ignored_fields(experiment).keys() & theirs.keys():
            if name not in (*experiment.origin.overridden, *like.get("derived", ())):
                values.setdefault(name, theirs[name])
    experiment = with_labels(with_starting_model(with_values(experiment, values), settling))
    # Until the task is built, its row length and epoch size are taken from the previous launch.
    costs = (
        run.record().get("costs", {})
        if experiment.train.budget and run.config_file.exists()
        else {}
    )
    row_length = costs.get("row_length", 1) if experiment.task else experiment.data.max_length
    return with_budget(experiment, row_length, costs.get("rows_per_epoch"))


def with_task_steps(experiment: Experiment, task: Task) -> Experiment:
    """The experiment with the `train.steps` that its budget comes to on this task."""
    if (train := experiment.train).counts_epochs and not task.rows_per_epoch:
        raise ConfigError(f"{train.budget} needs a task with rows_per_epoch: use train.steps")
    experiment = with_budget(experiment, task.row_length, task.rows_per_epoch)
    check_length(experiment)
    return experiment


def pinned(experiment: Experiment) -> Experiment:
    """The experiment with a commit for each hub data set. The hub is asked for missing ones."""
    return with_values(experiment, {"data.commits": commits_of(experiment.data)})


def check_launch(experiment: Experiment, run: RunFolder, varied: Collection[str] = ()) -> None:
    """Refuses a settled experiment for any fault that shows without its data.

    A sweep names the fields that it has `varied`: another trial may read what this one does not.
    """
    mesh_shape(experiment.mesh, jax.device_count())
    check_branch(experiment, run)
    if not experiment.train.counts_epochs:
        check_length(experiment)
    if not experiment.origin.sources:
        _check_choices(experiment, run, varied)
    if not experiment.task:
        check_trainable(experiment)
        train = experiment.train
        if train.freeze or train.lora_rank or experiment.optimizer.rate_scales:
            init = functools.partial(init_model, config=resolve(experiment, 1).model)
            check_patterns(experiment, abstract_state(experiment, init).params)


def check_patterns(experiment: Experiment, params: Params) -> None:
    """Refuses a pattern in `train.freeze` or `optimizer.rate_scales` that fits no parameter."""
    try:
        frozen_layers(params, experiment.train.freeze, experiment.model)
        rate_scales(trainable(params, experiment.train.freeze), experiment.optimizer)
    except ConfigError as error:
        hint = " (LoRA trains only adapters and heads)" * bool(experiment.train.lora_rank)
        raise ConfigError(f"{error}{hint}") from None


def _check_choices(experiment: Experiment, run: RunFolder, varied: Collection[str]) -> None:
    """Refuses overrides that would not do what the user means by them."""
    values, overridden = flatten(experiment), experiment.origin.overridden
    for name, reason in _unread_fields(experiment, varied).items():
        is_unset = values[name] is None  # Clearing a recipe's value asks for nothing.
        if not is_unset and overridden.get(name, values[name]) != values[name]:
            raise ConfigError(f"{name} would do nothing, because {reason}: leave it as it is")
    if (budget := experiment.train.budget) and overridden.keys() & {budget, "train.steps"} == {
        "train.steps"
    }:
        raise ConfigError(
            f"train.steps would do nothing, because {budget} says how long the run is: change "
            f"that, or clear it with --{budget}="
        )
    if (splits := inherited_splits(experiment)) and not (
        run.has_begun() or experiment.origin.branch
    ):
        if experiment.data.valid == "numbers:valid":  # Most likely, --experiment was forgotten.
            raise ConfigError(
                "the experiment `numbers` would validate your --data.train on number words: "
                "add --experiment=translation, language_model or cloze"
            )
        theirs = " and ".join(f"data.{x} is still {values[f'data.{x}']}" for x in splits)
        raise ConfigError(
            f"data.train is yours, but {theirs}, from the experiment: name the text to score on, "
            f"or clear it with {' '.join(f'--data.{x}=' for x in splits)}"
        )


def _unread_fields(experiment: Experiment, varied: Collection[str]) -> dict[str, str]:
    """Each field that would have no effect on this experiment, with the reason."""
    parts = ignored_fields(experiment).items()
    unread = {name: f"the experiment's own {part} does not read it" for name, part in parts}
    objective = objective_spec(experiment.model, experiment.train.objective)
    if not experiment.task and not objective.masks_tokens:
        unread["train.mask_rate"] = "only a masked language model masks tokens"
    if not experiment.task and not objective.labelled:
        unread |= dict.fromkeys(["data.label", "model.pooler"], "only a classifier reads it")
    length = experiment.train.budget or "train.steps"
    if length not in ("train.scaled_epochs", *experiment.origin.overridden):
        unread["train.scaled_epochs"] = f"the experiment sets {length}"
    if not experiment.train.lora_rank and "train.lora_rank" not in varied:
        of_lora = [
            f"train.{x}" for x in "lora_scale lora_paths lora_chat_tokens base_dtype".split()
        ]
        unread |= dict.fromkeys(of_lora, "it is for LoRA, and train.lora_rank is unset")
    if (
        not experiment.task
        and all(x.valid for x in experiment.data.mixed)
        and experiment.data.held_out
    ):
        unread["data.held_out"] = "data.valid names the validation text"
    for key in set.intersection(*map(set, experiment.data.mixture or [FieldValues({})])) - {"name"}:
        unread[f"data.{key}"] = "each source in data.mixture has its own"
    return unread | _unread_by_optimizer(experiment, varied)


def _unread_by_optimizer(experiment: Experiment, varied: Collection[str]) -> dict[str, str]:
    """Each `optimizer.*` field that the chosen optimizer or schedule ignores, with the reason.

    An optimizer or a schedule of the user's own may read any field.
    """
    own = {"name": experiment.make_optimizer, "schedule": experiment.schedule}
    return {
        spec.name: f"optimizer.{key}={value} does not read it"
        for spec in field_specs(OptimizerConfig, "optimizer").values()
        for key, readers in (spec.only_for or {}).items()
        if (value := getattr(experiment.optimizer, key)) not in readers
        and not (own[key] or f"optimizer.{key}" in varied)
    }
