"""Fine-tuning: what a run takes from the model of `train.init_from`, and what LoRA trains of it."""

import dataclasses
import logging
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax.sharding import Mesh
from jaxtyping import Array

from tformer.config.experiment import Experiment, filled, flatten, has_role
from tformer.config.fields import Role
from tformer.config.model import SLOTS
from tformer.config.record import DEFAULTS, record_values
from tformer.data.labels import listed
from tformer.data.readers.locate import absolute
from tformer.data.tokenizer import Tokenizer
from tformer.errors import ConfigError, InputError
from tformer.layers.linear import Params, merge_lora
from tformer.models.lora import init_lora, init_row_adapters, with_lora
from tformer.models.parameters import added_parameters, by_path
from tformer.models.reading import is_unread
from tformer.runs.folder import RunFolder, saved_steps
from tformer.runs.loading import Checkpoint, open_checkpoint
from tformer.runs.naming import absolute_name
from tformer.tasks.task import Task

_log = logging.getLogger(__name__)


@struct.dataclass
class Base:
    """The weights that LoRA freezes, and the scale of its adapters.

    `merges` is set for a task of the user's own, which may read a kernel directly: it gets kernels
    with the adapters merged in.
    """

    params: Params
    scale: float = struct.field(pytree_node=False)
    merges: bool = struct.field(pytree_node=False)

    def adapted(self, adapters: Params) -> Params:
        """The whole model's parameters: the base with these adapters attached or merged in."""
        params = with_lora(self.params, adapters, self.scale)
        return merge_lora(params) if self.merges else params


def with_starting_model(experiment: Experiment, run: RunFolder | None = None) -> Experiment:
    """The experiment with the architecture of `train.init_from`, if that is set.

    What the user has chosen of the model stays, if the trained weights fit it. A `run` that has a
    checkpoint has recorded the architecture, and no longer needs the original.
    """
    if not (name := experiment.train.init_from):
        return experiment
    original = None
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
    if original:  # The options that its layers read are a part of it.
        taken += _options_of_layers(original, experiment)
    elif run:
        sources = run.record().get("sources", {}).items()
        taken += [x for x, y in sources if y == "starting model" and x.startswith("options.")]
    chosen = _chosen(experiment)
    taken = [x for x in taken if x.startswith("data.") or x not in chosen] + ["train.init_from"]
    found = filled(experiment, "starting model", {x: values[x] for x in taken})
    if original:
        added_parameters(original.model, found.model)
    return found


def _chosen(experiment: Experiment) -> set[str]:
    """The fields that the user set: by an override, to a layer of theirs, or in a repeated run."""
    origin = experiment.origin
    chosen = {*origin.overridden, *(f"model.{x}" for x in SLOTS if experiment.model.own_layer(x))}
    if origin.repeated and "train.init_from" not in chosen:
        sources = origin.repeated.record.get("sources", {}).items()
        chosen |= {name for name, x in sources if x in ("override", "file", "repeated run")}
    return chosen


def _options_of_layers(original: Experiment, experiment: Experiment) -> list[str]:
    """The options that differ between the two experiments, and that the original's layers read."""
    now, length = flatten(experiment), original.data.max_length
    return [
        name
        for name, value in flatten(original).items()
        if name.startswith("options.") and now.get(name, value) != value
        if not is_unread(original.model, name, now[name], length, trains=False)
    ]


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
    if added := added_parameters(original.experiment.model, experiment.model):
        lora = ". LoRA trains only adapters, on their kernels too" if train.lora_rank else ""
        _log.info("New parameters, which start from their init: %s%s", ", ".join(added), lora)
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


def will_have_head(experiment: Experiment, task: Task, run: RunFolder) -> bool:
    """For the record: False if `train.init_from` has no head for tokens, and may not get one.

    A classifier does not train that head, and a task that is not built on `text_task` need not.
    """
    if saved_steps(run):
        return run.record().get("has_head", True)
    trains_it = bool(task.rows_digest) and not experiment.model.labels
    return trains_it or not experiment.train.init_from or _starting_checkpoint(experiment).has_head


def with_given_params(own: Params, given: Params) -> Params:
    """A task's `own` parameters, with those of parts such as `encoder` taken from `given`."""
    shared = by_path({x: given[x] for x in given if isinstance(own, dict) and x in own})
    leaves = by_path(own)
    shapes = {path: jnp.shape(x) for path, x in leaves.items()}
    if not shared or any(shapes.get(path) != x.shape for path, x in shared.items()):
        raise ConfigError(
            f"the task's init must return {', '.join(given)} as init_model(key, experiment.model) "
            "does, for train.init_from to replace them"
        )
    return jax.tree.unflatten(jax.tree.structure(own), (leaves | shared).values())


def split_for_lora(
    key: Array, params: Params, experiment: Experiment, tokens: tuple[int, ...]
) -> tuple[Params, Base | None]:
    """The parameters to train, which are new adapters and any heads, and the frozen base.

    The embeddings of the `tokens` get adapters too. Without LoRA, returns all parameters and None.
    """
    if not (train := experiment.train).lora_rank:
        return params, None
    try:
        adapters = init_lora(key, params, train.lora_rank, train.lora_paths)
        with_lora(params, adapters)  # Refuses containers that cannot hold adapters.
    except InputError as error:
        raise ConfigError(f"train.lora_rank cannot be used: {error}") from None
    adapters |= {"embedding": init_row_adapters(params["embedding"], tokens)} if tokens else {}
    frozen = {"embedding", "encoder", "decoder", *adapters}
    base = {name: x for name, x in params.items() if name in frozen}
    heads = {name: x for name, x in params.items() if name not in frozen}
    base, heads = _cast(base, train.base_dtype), _cast(heads, "float32")
    return adapters | heads, Base(base, train.lora_scale, merges=bool(experiment.task))


def _cast(params: Params, dtype: str) -> Params:
    return jax.tree.map(
        lambda x: x.astype(dtype) if jnp.issubdtype(x.dtype, jnp.floating) else x, params
    )


def _starting_checkpoint(experiment: Experiment) -> Checkpoint:
    accepts = experiment.origin.accepts_code_change
    return open_checkpoint(experiment.train.init_from, None, experiment, accepts)
