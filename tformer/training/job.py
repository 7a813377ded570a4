"""A run that is ready to train, and its compiled functions, which several runs may share."""

import dataclasses
from collections.abc import Callable

import jax
from jax.sharding import Mesh

from tformer.config.experiment import Experiment
from tformer.devices.sharding import shardings
from tformer.layers.linear import Params
from tformer.runs.folder import RunFolder
from tformer.training.finetuning import replacing
from tformer.training.optimizers import optimizer_for
from tformer.training.step import TrainState, compile_step, init_state
from tformer.training.task import Task


@dataclasses.dataclass(frozen=True, eq=False)
class Programs:
    """`init(key, given)` makes a state of these `shapes`, and no device ever holds all of it.

    `given` are parameters to start from, by their first name, in place of the task's own.
    """

    shapes: TrainState
    init: Callable[..., TrainState]
    step: Callable


@dataclasses.dataclass(frozen=True, eq=False)
class Job:
    """It goes on after step `start`. `label` opens its lines in a log that others share.

    With `until` it saves and stops after that step, though its schedule is for `train.steps`.
    """

    experiment: Experiment
    task: Task
    programs: Programs
    run: RunFolder
    mesh: Mesh
    start: int
    label: str = ""
    until: int | None = None

    @property
    def is_trained(self) -> bool:
        """Whether it starts from the run's last step, so that only scoring is left."""
        return self.start == self.experiment.train.steps


def make_programs(experiment: Experiment, task: Task, mesh: Mesh) -> Programs:
    """Each is compiled when it is first called."""
    optimizer = optimizer_for(experiment)

    def init(key: jax.Array, given: Params | None = None) -> TrainState:
        params = task.init(key) if given is None else replacing(task.init(key), given)
        return init_state(params, optimizer, experiment.train)

    shapes = jax.eval_shape(init, jax.random.key(0))
    step = compile_step(task.loss, optimizer, experiment.train, task.before_split)
    hasty = {"xla_backend_optimization_level": 1}  # It runs once, and compiles in half the time.
    start = jax.jit(init, out_shardings=shardings(shapes, mesh), compiler_options=hasty)
    return Programs(shapes, start, step)
