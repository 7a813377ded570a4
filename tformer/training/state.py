"""The state that training starts from: new, resumed, or a parent's. And what a checkpoint holds."""

import dataclasses
import functools
import logging
from typing import Any

import jax
import jax.numpy as jnp

from tformer.config.experiment import flatten
from tformer.config.fields import as_text
from tformer.devices.sharding import shardings
from tformer.errors import RunError
from tformer.layers.linear import Params
from tformer.models.parameters import by_path
from tformer.runs import checkpoints
from tformer.runs.folder import RunFolder
from tformer.tasks.finetuning import Base, starting_params
from tformer.training.job import Job
from tformer.training.optimizers import for_new_betas, optimizer_for
from tformer.training.step import Frozen, TrainState, init_state

_log = logging.getLogger(__name__)


def checkpoint_items(job: Job, state: TrainState, frozen: Frozen, tokens: int) -> dict[str, Any]:
    """A checkpoint's items: `params` to use the model, and `training` for what a resume adds.

    Under LoRA there is also the base, which all checkpoints of the run share.
    """
    weights = job.programs.weights(state)
    raw = {} if weights is state.params else {"params": state.params}
    return {
        "params": weights,
        "training": {"optimizer": state.optimizer, "tokens": tokens, **raw},
        **({checkpoints.BASE: frozen.base.params} if frozen.base else {}),
    }


def state_after(job: Job, step: int) -> tuple[TrainState, Frozen, int]:
    """The state after the run's start or a saved step, the frozen weights, and the tokens."""
    experiment, branch = job.experiment, job.experiment.origin.branch
    with job.loading_step():
        if not step:
            state, base = job.programs.init(job.keys[0], starting_params(experiment, job.mesh))
            return state, Frozen(job.task.frozen, base), 0
        run = RunFolder(branch.parent) if branch and step == branch.step else job.run
        state, tokens = _saved_state(job, run, step)
        return state, Frozen(job.task.frozen, _saved_base(job, run)), tokens


def saved_weights(job: Job, step: int, base: Base | None = None) -> Params:
    """The parameters to evaluate at a saved step. LoRA's `base` is loaded unless it is given."""
    wanted = {"params": job.programs.shapes.params}
    params = checkpoints.restore(job.run, step, wanted, job.mesh)["params"]
    return Frozen(base=base or _saved_base(job, job.run)).whole(params)


def _saved_base(job: Job, run: RunFolder) -> Base | None:
    """The frozen LoRA base that is saved in `run`, or None if the job does not train LoRA."""
    if not (base := job.programs.base):
        return None
    items = checkpoints.restore(run, checkpoints.BASE, {"params": base.params}, job.mesh)
    return dataclasses.replace(base, params=items["params"])


def log_start(job: Job) -> None:
    """Logs the model's size, the devices, and the step from which training starts."""
    mesh, branch = job.mesh, job.experiment.origin.branch
    layout = " × ".join(f"{name} {count}" for name, count in mesh.shape.items())
    devices, size = f"{mesh.size} × {mesh.devices.flat[0].device_kind}", job.programs.size
    _log.info("%sTraining %s parameters on %s (%s)", job.label, f"{size:,}", devices, layout)
    if job.programs.base:
        trained = sum(x.size for x in jax.tree.leaves(job.programs.shapes.params))
        _log.info("%sLoRA trains %s of them", job.label, f"{trained:,}")
        if not (job.experiment.train.init_from or job.programs.base.merges):
            _log.warning("without train.init_from, the weights that LoRA freezes are random")
    if budget := job.experiment.train.budget:
        _log.info("%sBy %s, the run ends at step %d", job.label, budget, job.experiment.train.steps)
    if branch and job.start == branch.step:
        changed = [
            f"{name}={as_text(now)} (was {as_text(was) or 'unset'})"
            for name, now in flatten(job.experiment).items()
            if (was := branch.values.get(name, now)) != now and name != "train.branch_from"
        ]
        settings = ", ".join(changed) or "its settings"
        _log.info(
            "%sBranching from step %d of %s, with %s", job.label, job.start, branch.parent, settings
        )
    elif job.start:
        _log.info("%sResuming from step %d", job.label, job.start)


def _saved_state(job: Job, run: RunFolder, step: int) -> tuple[TrainState, int]:
    """The state and the count of tokens in a checkpoint of the job's own run, or of its parent.

    Arrays are matched by path, for a parent may have had another optimizer, or no EMA.
    """
    experiment, shapes = job.experiment, job.programs.shapes
    items = checkpoints.restore(run, step, {"params": shapes.params, "training": None}, job.mesh)
    weights, saved = items["params"], items["training"]

    params = weights
    if "params" in saved:  # The `weights` are an average, or what `eval_params` made.
        params = checkpoints.restructured(saved["params"], shapes.params)
    average = None if shapes.average is None else weights
    average = jax.tree.map(jnp.copy, average) if average is params else average
    own, theirs = (
        {path: jnp.shape(x) for path, x in by_path(state).items()}
        for state in (shapes.optimizer, saved["optimizer"])
    )
    branch = experiment.origin.branch
    was = branch.values if branch and run is not job.run else flatten(experiment)
    is_same = was["optimizer.name"] == experiment.optimizer.name
    if own == theirs or (is_same and own.items() <= theirs.items()):  # More may be frozen now.
        optimizer = checkpoints.restructured(saved["optimizer"], shapes.optimizer)
        betas = [was[f"optimizer.beta{n}"] for n in (1, 2)]
        optimizer = for_new_betas(optimizer, betas, experiment.optimizer)
    elif run is job.run:
        raise RunError(
            f"the optimizer's state in step {step} of {run.path} does not fit this optimizer: "
            f"to start it anew, branch with --train.branch_from={run.path}@{step}"
        )
    else:
        _log.warning(
            "%sthe parent's optimizer state does not fit this optimizer, which starts anew",
            job.label,
        )
        init = functools.partial(
            init_state, optimizer=optimizer_for(experiment), train=experiment.train
        )
        optimizer = jax.jit(init, out_shardings=shardings(shapes, job.mesh))(params).optimizer
    return TrainState(params, optimizer, average), int(saved["tokens"])
