"""From a run folder to a `Model`."""

from pathlib import Path

import jax

from tformer.config.experiment import Experiment
from tformer.config.loading import load_experiment
from tformer.config.record import from_record
from tformer.config.sections import MeshConfig
from tformer.data.tokenizer import Tokenizer
from tformer.devices.mesh import make_mesh
from tformer.errors import RunError
from tformer.models.transformer import init_model
from tformer.runs.checkpoints import choose_step, restore
from tformer.runs.folder import RunFolder
from tformer.runs.model import Model


def load(
    checkpoint: str | Path,
    *,
    step: int | str | None = None,
    experiment: str | Path | Experiment | None = None,
    mesh: MeshConfig | None = None,
) -> Model:
    """Opens a run folder, and changes nothing in it.

    The weights are those that `results.json` was scored with or, before that exists, the best so
    far. `step` picks others: "best", "latest" or a number. A run that used its own layer or task
    needs the `experiment` that has them; all values still come from the folder. The parameters
    are spread over `mesh`: by default, a copy on each device.
    """
    run = RunFolder(checkpoint)
    ran = from_record(run.record(), None if experiment is None else load_experiment(experiment))
    step, config = choose_step(run, step), ran.model
    tokenizer = (
        None if ran.task and not run.tokenizer_file.exists() else Tokenizer(run.tokenizer_file)
    )
    if tokenizer and tokenizer.vocab_size != config.vocab_size:
        raise RunError(f"{run.tokenizer_file} does not have the model's {config.vocab_size} tokens")
    # Asking a task for its shapes might need its training data.
    shapes = None if ran.task else jax.eval_shape(lambda: init_model(jax.random.key(0), config))
    return Model(
        restore(run, step, {"params": shapes}, make_mesh(mesh or MeshConfig()))["params"],
        config,
        tokenizer,  # type: ignore[arg-type]
        decode=ran.decode,
        context=ran.data.max_length,
        results=run.results(),
    )
