"""An experiment from start to finish: data, the run folder, the loop, the results."""

import dataclasses
import logging
from pathlib import Path

import jax

from tformer.config.experiment import Experiment
from tformer.data.corpus import open_split
from tformer.data.locate import with_absolute_dir
from tformer.data.tokenizer import Tokenizer, tokenizer_for
from tformer.errors import RunError
from tformer.runs import checkpoints
from tformer.runs.folder import Metrics, RunFolder
from tformer.training.loop import fit
from tformer.training.task import Task
from tformer.training.translation import check_translation, translation_task

_log = logging.getLogger(__name__)


def run_experiment(experiment: Experiment, workdir: str | Path) -> dict[str, Metrics]:
    """Trains or resumes, and returns the results. Bad input is refused before the folder exists."""
    check_translation(experiment)
    data, run = with_absolute_dir(experiment.data), RunFolder(workdir)
    experiment = dataclasses.replace(experiment, data=data)
    splits = ["train", "valid", "test"] if data.test else ["train", "valid"]
    corpora = {split: open_split(data, split) for split in splits}
    fingerprints = {split: corpus.fingerprint for split, corpus in corpora.items()}
    run.check_usable(experiment, fingerprints)
    if run.has_begun():
        tokenizer = Tokenizer(run.tokenizer_file)
    else:
        tokenizer = tokenizer_for(corpora["train"], experiment.tokenizer)
    task = translation_task(experiment, corpora, tokenizer)

    with run.locked():
        run.check_usable(experiment, fingerprints)  # Another launch may have come and gone.
        start, steps = max(checkpoints.saved_steps(run), default=0), experiment.train.steps
        if run.results() and not start:
            raise RunError(f"{run.path} has results but no checkpoint: choose another --workdir")
        if start > steps:
            raise RunError(f"{run.path} is at step {start} already, past train.steps={steps}")
        if {run.results().get(split, {}).get("trained_steps") for split in splits[1:]} == {steps}:
            _log.warning(
                "%s is finished, and these are its earlier results. Raise --train.steps to train "
                "on, or use `evaluate` to try another search",
                run.path,
            )
            return run.results()
        run.write_setup(experiment, tokenizer, fingerprints)
        if start < steps:
            fit(experiment, task, run, start)
        run.write_results(_score_best(task, run, splits[1:], steps))
    _log.info("The run is in %s", run.path)
    return run.results()


def _score_best(task: Task, run: RunFolder, splits: list[str], steps: int) -> dict[str, Metrics]:
    step = checkpoints.choose_step(run, "best")
    _log.info("Scoring the weights of step %d", step)
    shapes = jax.eval_shape(task.init, jax.random.key(0))
    params = checkpoints.restore(run, step, {"params": shapes})["params"]
    origin = {"step": step, "trained_steps": steps}
    return {split: task.evaluate(params, split, True) | origin for split in splits}
