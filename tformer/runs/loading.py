"""From a run folder, a Hugging Face folder or a hub id to a `Model`."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.typing import DTypeLike

from tformer.config.experiment import (
    Experiment,
    with_origin,
    with_values,
)
from tformer.config.fields import from_json
from tformer.config.loading import load_experiment
from tformer.config.record import from_record, require_code
from tformer.config.sections import MeshConfig
from tformer.data.cache import file_fingerprint, fingerprint
from tformer.data.lengths import Lengths
from tformer.data.tokenizer import Tokenizer
from tformer.devices.mesh import make_mesh
from tformer.errors import ConfigError, RunError, TformerError
from tformer.inference.ensemble import with_others
from tformer.inference.generating import Sampler
from tformer.inference.model import Model, model_of
from tformer.interop.fetching import find_pretrained, model_files
from tformer.interop.generation import Rules
from tformer.interop.importing import Pretrained
from tformer.interop.pooling import Pooling, read_pooling
from tformer.layers.linear import LowRank, Params, merge_lora
from tformer.models.lora import with_lora
from tformer.models.parameters import abstract_parameters
from tformer.runs.checkpoints import BASE, choose_step, in_saved_containers, notes, restore
from tformer.runs.code import check_own_code
from tformer.runs.folder import RunFolder, StoragePath
from tformer.runs.naming import refuse_mistyped, split_step
from tformer.runs.probes import check_model_code
from tformer.runs.provenance import with_code
from tformer.runs.reconfiguring import changes_of_model, reconfigured


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """A run or a Hugging Face model that has been opened, but whose weights are not yet read.

    `read(mesh, dtype)` loads the weights, as they were trained if `dtype` is None. `digest()`
    changes whenever the weights do, and `files()` are those that make up the model. A Hugging Face
    model has no `run`.
    """

    experiment: Experiment
    tokenizer: Tokenizer | None
    lengths: Lengths
    read: Callable[[Mesh, jnp.dtype | None], Params]
    digest: Callable[[], str]
    files: Callable[[], Sequence[StoragePath]]
    run: RunFolder | None = None
    rules: Rules = Rules()
    model_type: str = ""
    pooling: Pooling = Pooling()
    has_head: bool = True
    has_sampler: bool = False

    def model(self, experiment: Experiment, dtype: DTypeLike | None = None) -> Model:
        """Reads the weights into a `Model` with the mesh and the settings of `experiment`."""
        params = self.read(make_mesh(experiment.mesh), _checked_dtype(dtype))
        if self.tokenizer:
            self.tokenizer.chat_date = experiment.data.date
        model = model_of(experiment, params, self.tokenizer, self.lengths)
        model = dataclasses.replace(
            model,
            prefixes=self.experiment.data.prefixes,
            pooling=self.pooling,
            has_head=self.has_head,
            keeps_dtype=model.keeps_dtype or dtype is not None,
            sampler=_own_sampler(self.run, experiment) if self.run and self.has_sampler else None,
        )
        if not self.run:
            return dataclasses.replace(model, rules=self.rules, model_type=self.model_type)
        is_as_scored = self.run.scored_step() and not changes_of_model(experiment)
        results = self.run.results() if is_as_scored else {}
        return dataclasses.replace(model, results=results)


def load(
    checkpoint: str | Path,
    *,
    step: int | str | None = None,
    experiment: str | Path | Experiment | None = None,
    overrides: Mapping[str, Any] | None = None,
    mesh: MeshConfig | None = None,
    dtype: DTypeLike | None = None,
    ensemble: Sequence[str | Path] = (),
    accept_code_change: bool = False,
) -> Model:
    """Opens a run folder, a Hugging Face folder or a hub id, and changes nothing in it.

    A run's weights are those that `results.json` was scored with or, before that exists, the best
    so far. `step` picks others: "best", "latest" or a number, and so does "RUN@STEP". The
    parameters are spread over `mesh`: by default, a copy on each device. `dtype="bfloat16"` halves
    their memory, and the model then computes in that. An accelerator does so by default too, from
    float32 weights, unless you pass `dtype="float32"`. With further checkpoints as its `ensemble`,
    the model predicts the mean of all their probabilities.

    A run that used layers of its own needs the `experiment` that has them; all values still come
    from the folder. If the model's code was edited since, yours or tformer's, and computes
    otherwise, the run is refused unless you `accept_code_change`.

    `overrides` run the same weights under other values, by the flags' names. They may set any
    `model.*` or `options.*` that keeps the parameters' shapes, `data.context`, and `decode.*`.

    >>> model = tformer.load("runs/numbers")
    >>> model.config.is_encoder_decoder
    True
    """
    for name in overrides or {}:
        if not name.startswith(("model.", "options.", "decode.", "data.context")):
            raise ConfigError(f"{name} would do nothing to a model that is already trained")
    code = None if experiment is None else load_experiment(experiment)
    opened, mesh = open_checkpoint(checkpoint, step, code, accept_code_change), mesh or MeshConfig()
    names = [ensemble] if isinstance(ensemble, str | Path) else ensemble
    others = {
        os.fspath(name): open_checkpoint(name, None, code, accept_code_change) for name in names
    }
    changed = dataclasses.replace(reconfigured(opened.experiment, overrides or {}, code), mesh=mesh)
    return model_with(opened, changed, code, dtype, others)


def model_with(
    first: Checkpoint,
    experiment: Experiment,
    code: Experiment | None,
    dtype: DTypeLike | None,
    others: Mapping[str, Checkpoint],
) -> Model:
    """The model of `first` under a changed `experiment`, in an ensemble with any `others`."""

    def alike(other: Checkpoint) -> Experiment:
        is_renamed = other.experiment.model.labels == first.experiment.model.labels
        changes = {"model.labels": experiment.model.labels} if is_renamed else {}
        changes |= changes_of_model(experiment)
        return dataclasses.replace(
            reconfigured(other.experiment, changes, code), mesh=experiment.mesh
        )

    models = ((name, each.model(alike(each), dtype)) for name, each in others.items())
    return with_others(first.model(experiment, dtype), models)


def _own_task(run: RunFolder, ran: Experiment) -> Any:
    """Builds the task of the user's own that the run had. That may need its training data."""
    require_code(run.record(), ran if ran.task else None, ["task"])
    assert ran.task
    kept = {"tokenizer.file": str(run.tokenizer_file)} if run.tokenizer_file.exists() else {}
    return ran.task(with_values(ran, kept))


def _own_sampler(run: RunFolder, ran: Experiment) -> Sampler:
    """The `generate` of the run's own task, which is built only once it is needed."""

    @functools.cache
    def built() -> Sampler:
        check_own_code(run, run.record(), ran, ["task"])
        if not (sampler := _own_task(run, ran).generate):
            raise ConfigError(f"the task of {run.path} had a generate, which this one lacks")
        return sampler

    return lambda *arguments: built()(*arguments)


def _checked_dtype(dtype: DTypeLike | None) -> jnp.dtype | None:
    with contextlib.suppress(TypeError):
        if dtype is None or jnp.dtype(dtype) in (jnp.float32, jnp.bfloat16):
            return None if dtype is None else jnp.dtype(dtype)
    raise ConfigError(f"dtype must be float32 or bfloat16, not {dtype!r}")


def open_checkpoint(
    name: str | os.PathLike,
    step: int | str | None,
    code: Experiment | None,
    accept_code_change: bool,
) -> Checkpoint:
    """Opens a run, a Hugging Face folder or a hub id, without reading its weights.

    `code` is the experiment with the user's own layers or task, if the run needs those. The mesh on
    which a run trained is dropped, since it says nothing about this machine.
    """
    name, named_step = split_step(os.fspath(name))
    if named_step and step is not None and str(step) != named_step:
        raise ConfigError(f"{name}@{named_step} names a step already: leave --step={step} out")
    step = named_step or step
    refuse_mistyped(name)
    if folder := find_pretrained(name):
        if step is not None:
            raise ConfigError(f"{name} is a Hugging Face model, which has no steps to choose from")
        return _imported(folder)
    run = RunFolder(name)
    ran = dataclasses.replace(from_record(record := run.record(), code), mesh=MeshConfig())
    used = record.get("own_code", ())
    ran = with_origin(with_code(ran), accepts_code_change=accept_code_change)
    check_own_code(run, record, ran, [part for part in used if part.startswith("layer ")])
    check_model_code(run, record, ran)
    may_lack_one = "task" in used or not record.get("has_tokenizer", True)
    tokenizer = (
        None
        if may_lack_one and not run.tokenizer_file.exists()
        else Tokenizer(run.tokenizer_file, lossy=ran.tokenizer.lossy)
    )
    if tokenizer and tokenizer.vocab_size != (size := ran.model.vocab_size):
        raise RunError(f"{run.tokenizer_file} does not have the model's {size} tokens")
    chosen = choose_step(run, step)
    reader = _read_merged if ran.train.lora_rank else _read_of_task if "task" in used else _read

    def read(mesh: Mesh, dtype: jnp.dtype | None) -> Params:
        """Reads the weights, choosing anew if a run still in training has deleted the step."""
        nonlocal chosen
        while True:
            try:
                return reader(run, chosen, ran, mesh, dtype)
            except RunError:
                failed, chosen = chosen, choose_step(run, step)
                if chosen == failed:
                    raise

    return Checkpoint(
        ran,
        tokenizer,
        Lengths(**record.get("lengths", {})),
        read,
        lambda: fingerprint(chosen, notes(run, chosen).get("digests")),
        run.own_files,
        run,
        pooling=Pooling(**{name: from_json(x) for name, x in record.get("pooling", {}).items()}),
        has_head=record.get("has_head", True),
        has_sampler=record.get("has_sampler", False),
    )


def _imported(folder: Path) -> Checkpoint:
    found, files = Pretrained(folder), functools.partial(model_files, folder)

    def digest() -> str:
        return fingerprint([file_fingerprint(x) for x in files() if x.suffix == ".safetensors"])

    return Checkpoint(
        found.experiment,
        found.tokenizer,
        found.lengths,
        found.read,
        digest,
        files,
        rules=found.rules,
        model_type=found.model_type,
        pooling=read_pooling(folder),
        has_head=found.has_head,
    )


def _read(
    run: RunFolder, step: int, ran: Experiment, mesh: Mesh, dtype: jnp.dtype | None
) -> Params:
    return restore(run, step, {"params": abstract_parameters(ran.model)}, mesh, dtype)["params"]


def _read_merged(
    run: RunFolder, step: int, ran: Experiment, mesh: Mesh, dtype: jnp.dtype | None
) -> Params:
    """A LoRA run's base with a step's adapters merged in, one kernel at a time."""

    def read(item: int | str, dtype: jnp.dtype | None) -> Params:
        params = restore(run, item, {"params": None}, mesh, dtype)["params"]
        return in_saved_containers(params, notes(run, item))

    dtype = dtype or jnp.dtype(jnp.float32)
    params = with_lora(read(BASE, dtype), read(step, None), ran.train.lora_scale)
    _merge_in_place(params, dtype)
    return params


def _merge_in_place(params: Params, dtype: jnp.dtype) -> None:
    """Merges each adapter into its kernel, and casts float32 arrays to `dtype`."""
    if isinstance(params.get("lora"), LowRank):
        adapted = {"kernel": params["kernel"], "lora": params.pop("lora")}
        params |= _merged(adapted, dtype)
    for name, part in params.items():
        if isinstance(part, dict):
            _merge_in_place(part, dtype)
        elif getattr(part, "dtype", None) == jnp.float32:
            params[name] = part.astype(dtype)


@functools.partial(jax.jit, static_argnums=1)
def _merged(adapted: Params, dtype: jnp.dtype) -> Params:
    return jax.tree.map(lambda x: x.astype(dtype), merge_lora(adapted))


def _read_of_task(
    run: RunFolder, step: int, ran: Experiment, mesh: Mesh, dtype: jnp.dtype | None
) -> Params:
    """The parameters of a run with the user's own task.

    Building a task may need its training data, so it is built only where the checkpoint cannot
    describe the parameters' containers, as when they are of the user's own classes.
    """
    noted, shapes, has_tokenizer = notes(run, step), None, run.tokenizer_file.exists()

    def shapes_of_task() -> Params:
        return jax.eval_shape(_own_task(run, ran).init, jax.random.key(0))

    if noted and not noted["tree"]:
        shapes = shapes_of_task()
    elif not noted and not has_tokenizer:  # Without notes, it must open without its data too.
        with contextlib.suppress(TformerError, OSError):
            shapes = shapes_of_task()
    params = restore(run, step, {"params": shapes}, mesh, dtype)["params"]
    return in_saved_containers(params, noted)
