"""Refuses a resolved experiment that cannot train, or would not do what the user means."""

from collections.abc import Collection, Mapping

import jax

from tformer.config.experiment import Experiment, flatten, has_role, ignored_fields, own_parts
from tformer.config.fields import FieldValues, Role, field_specs
from tformer.config.loading import inherited_splits
from tformer.config.model import SLOTS
from tformer.config.record import record_values, require_code
from tformer.config.schedules import check_length
from tformer.config.sections import OptimizerConfig
from tformer.data.cache import fingerprint
from tformer.devices.mesh import mesh_shape
from tformer.devices.processes import by_first, in_any
from tformer.errors import ConfigError, RunError
from tformer.layers.linear import Params
from tformer.models.reading import is_unread
from tformer.runs.code import check_own_code
from tformer.runs.folder import RunFolder
from tformer.runs.probes import check_model_code
from tformer.runs.resuming import changes, data_changes, recorded_run
from tformer.tasks.selection import check_task, init_without_data, unread_by_task
from tformer.training.job import Job, abstract_state
from tformer.training.parameter_groups import frozen_layers, rate_scales, trainable


def check_config(experiment: Experiment, run: RunFolder, varied: Collection[str] = ()) -> None:
    """Refuses the experiment for any fault that shows without its data.

    A sweep names the fields that it has `varied`: another trial may read what this one does not.
    """
    mesh_shape(experiment.mesh, jax.device_count())
    check_branch(experiment, run)
    if not (train := experiment.train).counts_epochs:
        check_length(experiment)
    _check_overrides(experiment, run, varied)
    _check_splits(experiment)
    check_task(experiment)
    has_patterns = train.freeze or train.lora_rank or experiment.optimizer.rate_scales
    if has_patterns and (init := init_without_data(experiment)):
        check_patterns(experiment, abstract_state(experiment, init)[0].params)


def check_patterns(experiment: Experiment, params: Params) -> None:
    """Refuses a pattern in `train.freeze` or `optimizer.rate_scales` that fits no parameter."""
    try:
        frozen_layers(params, experiment.train.freeze, experiment.model)
        rate_scales(trainable(params, experiment.train.freeze), experiment.optimizer)
    except ConfigError as error:
        hint = " (LoRA trains only adapters and heads)" * bool(experiment.train.lora_rank)
        raise ConfigError(f"{error}{hint}") from None


def check_branch(
    experiment: Experiment, run: RunFolder, fingerprints: Mapping[str, str] | None = None
) -> None:
    """Refuses a new branch whose model, tokenizer or task differs from its parent's.

    With `fingerprints`, the data is compared too.
    """
    if experiment.train.branch_steps and not experiment.origin.branch:
        raise ConfigError("train.branch_steps needs a --train.branch_from=RUN@STEP")
    if (parent := recorded_run(experiment, run)) is run:
        return
    if parent.path == run.path:
        raise RunError(f"a branch of {run.path} is a new run: give it another --workdir")
    record = parent.record()
    # A built-in experiment may only be the default, where the user forgot to name the parent's.
    needed = [
        x for x in record.get("own_code", []) if experiment.origin.is_built_in or _is_fixed(x)
    ]
    require_code(record, experiment, needed)
    differences = [
        f"{name} was {was!r} and is {now!r}"
        for name, (was, now) in changes(record, experiment).items()
        if has_role(name, Role.OF_WEIGHTS)
        or not (has_role(name, Role.FREE_IN_BRANCH) or name.startswith("options."))
    ]
    parts = [*filter(_is_fixed, own_parts(experiment))]
    differences += [f"its {x} is new" for x in parts if x not in record.get("own_code", ())]
    differences += [] if fingerprints is None else data_changes(record, experiment, fingerprints)
    if differences:
        raise ConfigError(
            f"a branch has the model and the data of {parent.path} ({'; '.join(differences)}): "
            "undo that, or to take only its weights, use --train.init_from"
        )
    check_own_code(parent, record, experiment, parts)
    check_model_code(parent, record, experiment)


def check_processes_agree(job: Job) -> None:
    """Refuses processes whose settings or data differ, which would hang or train on nonsense.

    Only local settings, such as where the data lies, may differ.
    """
    experiment, task, run = job.experiment, job.task, job.run
    values = {
        name: repr(x) for name, x in flatten(experiment).items() if not has_role(name, Role.LOCAL)
    }
    values["--workdir"] = str(run.path)
    values["the data"] = repr(task.fingerprints)
    values["the tokenizer"] = fingerprint(task.tokenizer and task.tokenizer.files())
    first = by_first(lambda: values)
    differs = in_any(*(values.get(name) != value for name, value in first.items()))
    if any(differs):
        names = ", ".join(name for name, is_other in zip(first, differs, strict=True) if is_other)
        raise ConfigError(f"the processes differ in {names}: give all the same flags and files")


def _is_fixed(part: str) -> bool:
    """Whether a branch must keep this part of the user's code as its parent had it."""
    return part not in ("optimizer", "eval_params", "schedule")


def _check_overrides(experiment: Experiment, run: RunFolder, varied: Collection[str]) -> None:
    """Refuses an override that would do nothing: its value was replaced, or nothing reads it."""
    origin, values = experiment.origin, flatten(experiment)
    unread = _unread_fields(experiment, varied)
    recorded = record_values(run.record()) if origin.has_begun else {}
    for name, before in origin.overridden.items():
        source, value = origin.sources.get(name), values.get(name)
        # Clearing a recipe's value asks for nothing, and a run goes on with what it began with.
        is_new = source == "override" and value not in (before, None, recorded.get(name))
        if name in unread and (is_new or source == "budget"):
            raise ConfigError(f"{name} would do nothing, because {unread[name]}")
        is_for_layers = is_new and _is_for_layers_alone(experiment, name, varied)
        length = experiment.data.max_length
        if is_for_layers and is_unread(experiment.model, name, before, length, trains=True):
            raise ConfigError(
                f"{name} would do nothing, because no layer of the model reads it: leave it out"
            )


def _is_for_layers_alone(experiment: Experiment, name: str, varied: Collection[str]) -> bool:
    """Whether only the layers of this model can read the field.

    The user's other functions may read any, and so may the layers of a sweep's other trials.
    """
    own = own_parts(experiment).keys()
    readers = {"task"} if name.startswith("model.") else {"task", "optimizer", "schedule"}
    if experiment.derive and name.startswith("options."):
        return False
    choosing = {"model.pattern", *(f"model.{slot}" for slot in SLOTS)} - {name}
    return name.startswith(("model.", "options.")) and not (own & readers or choosing & {*varied})


def _check_splits(experiment: Experiment) -> None:
    """Refuses a new run that would score the user's training text on a recipe's held-out text."""
    data, origin = experiment.data, experiment.origin
    if not (splits := inherited_splits(experiment)) or origin.has_begun or origin.branch:
        return
    if data.valid == "numbers:valid":  # Most likely, --experiment was forgotten.
        raise ConfigError(
            "the experiment `numbers` would validate your --data.train on number words: "
            "add --experiment=translation, language_model or cloze"
        )
    theirs = " and ".join(f"data.{x} is still {getattr(data, x)}" for x in splits)
    raise ConfigError(
        f"data.train is yours, but {theirs}, from the experiment: name the text to score on, "
        f"or clear it with {' '.join(f'--data.{x}=' for x in splits)}"
    )


def _unread_fields(experiment: Experiment, varied: Collection[str]) -> dict[str, str]:
    """Each field that would have no effect on this experiment, with the reason and the cure."""
    train, overridden = experiment.train, experiment.origin.overridden
    parts = ignored_fields(experiment).items()
    unread = {name: f"the experiment's own {part} does not read it" for name, part in parts}
    unread |= unread_by_task(experiment) | _unread_by_optimizer(experiment, varied)
    if (length := train.budget or "train.steps") not in ("train.scaled_epochs", *overridden):
        unread["train.scaled_epochs"] = f"the experiment sets {length}"
    if not train.lora_rank and "train.lora_rank" not in varied:
        for key in ("lora_scale", "lora_paths", "lora_chat_tokens", "base_dtype"):
            unread[f"train.{key}"] = "it is for LoRA, and train.lora_rank is unset"
    if train.init_from:
        for key in ("kind", "vocab_size", "max_characters"):
            unread[f"tokenizer.{key}"] = "the tokenizer comes from train.init_from"
    for key in set.intersection(*map(set, experiment.data.mixture or [FieldValues({})])) - {"name"}:
        unread[f"data.{key}"] = "each source in data.mixture has its own"
    unread = {name: f"{reason}: leave it as it is" for name, reason in unread.items()}
    if train.budget and train.budget not in overridden:
        cure = f"change that, or clear it with --{train.budget}="
        unread["train.steps"] = f"{train.budget} says how long the run is: {cure}"
    return unread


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
