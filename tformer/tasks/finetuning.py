"""What `train.init_from` brings to a run: the architecture, the tokenizer and the first weights."""

import dataclasses
import logging
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from tformer.config.experiment import Experiment, flatten, has_role, with_values
from tformer.config.record import DEFAULTS, record_values
from tformer.config.roles import Role
from tformer.data.labels import listed
from tformer.data.readers.locate import absolute
from tformer.data.tokenizer import Tokenizer
from tformer.errors import ConfigError
from tformer.layers.linear import Params
from tformer.runs.folder import RunFolder, saved_steps
from tformer.runs.loading import Checkpoint, open_checkpoint
from tformer.runs.naming import absolute_name

_log = logging.getLogger(__name__)


def with_starting_model(experiment: Experiment, run: RunFolder | None = None) -> Experiment:
    """The experiment with the architecture of `train.init_from`, if that is set.

    A `run` that has a checkpoint has recorded the architecture, and no longer needs the original.
    """
    if not (name := experiment.train.init_from):
        return experiment
    resumes = run and run.config_file.exists() and saved_steps(run)
    values = DEFAULTS | record_values(run.record()) if run and resumes else {}
    if values.get("train.init_from") not in (name, absolute(name)):
        if experiment.tokenizer.file:
            raise ConfigError("train.init_from brings its own tokenizer: clear --tokenizer.file")
        values = flatten(original := _starting_checkpoint(experiment).experiment)
        values["data.prefix"] = original.data.source_like(
            None, experiment.data.source, experiment.data.target
        ).prefix
        context = values["data.context"] or values["data.max_length"]
        values["data.context"] = max(context, experiment.data.max_length)
        values["train.init_from"] = absolute_name(name)
    taken = [x for x in values if x.startswith("model.") and not has_role(x, Role.RECIPE)]
    taken += [f"data.{x}" for x in ("context", "prefix") if not getattr(experiment.data, x)]
    if values["data.verbatim"]:
        taken.append("data.verbatim")
    if experiment.model.labels:
        taken.remove("model.labels")
    values = {name: values[name] for name in [*taken, "train.init_from"]}
    _check_overrides(experiment, values)
    return with_values(experiment, values)


def _check_overrides(experiment: Experiment, taken: Mapping[str, Any]) -> None:
    """Refuses a user's override of the architecture or tokenizer that `train.init_from` fixes.

    The experiment's own values, which the user did not ask for, are replaced silently.
    """
    given = flatten(experiment)
    for name in given.keys() & experiment.origin.overridden.keys():
        is_replaced = name.startswith("model.") and taken.get(name, given[name]) != given[name]
        if is_replaced or (name.startswith("tokenizer.") and given[name]):
            raise ConfigError(f"{name} comes from train.init_from, and cannot be set beside it")


def starting_tokenizer(experiment: Experiment) -> Tokenizer | None:
    """The tokenizer of `train.init_from`. None if it has none, or the run has its own copy."""
    if not experiment.train.init_from or experiment.tokenizer.file:
        return None
    tokenizer = _starting_checkpoint(experiment).tokenizer
    if tokenizer and not experiment.tokenizer.lossy:
        tokenizer.refuse_lost_text()
    return tokenizer


def starting_params(experiment: Experiment, mesh: Mesh) -> Params | None:
    """The weights of `train.init_from` on the mesh, or None if that is unset.

    A classifier's head is kept only if the number of labels stays the same.
    """
    if not (train := experiment.train).init_from:
        return None
    original, labels = _starting_checkpoint(experiment), experiment.model.labels
    params = original.read(mesh, jnp.dtype(train.base_dtype) if train.lora_rank else None)
    had = original.experiment.model.labels
    if labels:
        kept = f"is the original's, for {listed(had)}"
        _log.info("The classifier's head %s", kept if len(had) == len(labels) else "is new")
    if had and len(had) != len(labels):
        unfit = ["classifier"] if labels else ["classifier", "pooler"]
        params = {name: x for name, x in params.items() if name not in unfit}
    return params


def starting_digest(experiment: Experiment) -> str | None:
    """The fingerprint of the weights of `train.init_from`, or None if that is unset."""
    return _starting_checkpoint(experiment).digest() if experiment.train.init_from else None


def starting_pooling(experiment: Experiment, run: RunFolder) -> dict[str, Any]:
    """For the record, how `train.init_from` pools embeddings. A run that has saved knows that."""
    if saved_steps(run):
        return run.record().get("pooling", {})
    name = experiment.train.init_from
    return dataclasses.asdict(_starting_checkpoint(experiment).pooling) if name else {}


def will_have_head(experiment: Experiment, run: RunFolder) -> bool:
    """For the record: False if `train.init_from` has no head for tokens, and may not get one.

    A classifier does not train that head, and a task of the user's own need not.
    """
    if saved_steps(run):
        return run.record().get("has_head", True)
    trains_it = not (experiment.task or experiment.model.labels)
    return trains_it or not experiment.train.init_from or _starting_checkpoint(experiment).has_head


def with_given_params(own: Params, given: Params) -> Params:
    """A task's `own` parameters, with top-level parts such as `encoder` taken from `given`."""
    shared = {name: given[name] for name in given if isinstance(own, dict) and name in own}
    if not shared or jax.tree.map(jnp.shape, own | shared) != jax.tree.map(jnp.shape, own):
        raise ConfigError(
            f"the task's init must return {', '.join(given)} as init_model(key, experiment.model) "
            "does, for train.init_from to replace them"
        )
    return own | shared


def _starting_checkpoint(experiment: Experiment) -> Checkpoint:
    return open_checkpoint(experiment.train.init_from, None, experiment)
