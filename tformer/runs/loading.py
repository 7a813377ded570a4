"""From a run folder, a Hugging Face folder or a hub id to a `Model`."""

import dataclasses
import functools
import os
from collections.abc import Callable
from pathlib import Path

import jax
from jax.sharding import Mesh

from tformer.config.experiment import Experiment
from tformer.config.loading import load_experiment
from tformer.config.record import from_record
from tformer.config.sections import MeshConfig
from tformer.data.tokenizer import Tokenizer
from tformer.devices.mesh import make_mesh
from tformer.errors import ConfigError, RunError
from tformer.inference.model import Model, model_of
from tformer.interop.fetching import find_pretrained
from tformer.interop.importing import Pretrained
from tformer.layers.linear import Params
from tformer.models.transformer import init_model
from tformer.runs.checkpoints import choose_step, restore
from tformer.runs.folder import RunFolder


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """All but the weights, which `read` brings onto a mesh. An import has no `run`."""

    experiment: Experiment
    tokenizer: Tokenizer | None
    read: Callable[[Mesh], Params]
    run: RunFolder | None = None

    def model(self, experiment: Experiment) -> Model:
        """With the mesh and the other settings of a changed `experiment`."""
        results = self.run.results() if self.run else {}
        model = model_of(experiment, self.read(make_mesh(experiment.mesh)), self.tokenizer)
        return dataclasses.replace(model, results=results)


def load(
    checkpoint: str | Path,
    *,
    step: int | str | None = None,
    experiment: str | Path | Experiment | None = None,
    mesh: MeshConfig | None = None,
) -> Model:
    """Opens a run folder, a Hugging Face folder or a hub id, and changes nothing in it.

    A run's weights are those that `results.json` was scored with or, before that exists, the best
    so far. `step` picks others: "best", "latest" or a number. A run that used its own layer or task
    needs the `experiment` that has them; all values still come from the folder. The parameters
    are spread over `mesh`: by default, a copy on each device.
    """
    code = None if experiment is None else load_experiment(experiment)
    opened = open_checkpoint(checkpoint, step, code)
    return opened.model(dataclasses.replace(opened.experiment, mesh=mesh or MeshConfig()))


def open_checkpoint(
    name: str | os.PathLike, step: int | str | None, code: Experiment | None
) -> Checkpoint:
    """Reads no weights. The mesh on which a run trained says nothing about this machine."""
    if folder := find_pretrained(os.fspath(name)):
        if step is not None:
            raise ConfigError(f"{name} is a Hugging Face model, which has no steps to choose from")
        found = Pretrained(folder)
        return Checkpoint(found.experiment, found.tokenizer, found.read)
    run = RunFolder(name)
    ran = dataclasses.replace(from_record(run.record(), code), mesh=MeshConfig())
    tokenizer = (
        None if ran.task and not run.tokenizer_file.exists() else Tokenizer(run.tokenizer_file)
    )
    if tokenizer and tokenizer.vocab_size != (size := ran.model.vocab_size):
        raise RunError(f"{run.tokenizer_file} does not have the model's {size} tokens")
    read = functools.partial(_read, run, choose_step(run, step), ran)
    return Checkpoint(ran, tokenizer, read, run)


def _read(run: RunFolder, step: int, ran: Experiment, mesh: Mesh) -> Params:
    # Asking a task for its shapes might need its training data.
    shapes = None if ran.task else jax.eval_shape(lambda: init_model(jax.random.key(0), ran.model))
    return restore(run, step, {"params": shapes}, mesh)["params"]
