"""A run that is ready to train, and its compiled functions, which several runs may share."""

import concurrent.futures
import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from tformer.config.experiment import Experiment, flatten, has_role
from tformer.config.roles import Role
from tformer.config.schedules import learning_rate
from tformer.data.cache import fingerprint
from tformer.devices.kept import CachedJit
from tformer.devices.sharding import shardings, with_shardings
from tformer.layers.linear import Params
from tformer.runs.folder import RunFolder
from tformer.tasks.finetuning import with_given_params
from tformer.tasks.task import Task
from tformer.training.adapting import split_for_lora
from tformer.training.diagnostics import diagnose
from tformer.training.feeding import DeviceBatch, Feeder
from tformer.training.optimizers import optimizer_for
from tformer.training.parameter_groups import rate_scales, trainable
from tformer.training.step import TrainState, compile_step, init_state


@dataclasses.dataclass(frozen=True, eq=False)
class Programs:
    """A run's compiled functions, and the `shapes` of its training state.

    `init(key, given)` makes the first state, already sharded, so no device ever holds all of it.
    `given` are parameters to start from, which replace the task's own by top-level name and are
    donated. `step` is the training step. `diagnose` takes the same arguments, and changes nothing.
    """

    shapes: TrainState
    init: CachedJit
    step: CachedJit
    diagnose: Callable


@dataclasses.dataclass(frozen=True, eq=False)
class Job:
    """A run that is ready to train on from step `start`.

    `label` prefixes its lines in a log that other jobs share. With `until` it saves and stops after
    that step, though its schedule is for `train.steps`.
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

    @property
    def keys(self) -> jax.Array:
        """Two random keys from the seed: one for the initial weights, and one for dropout."""
        return jax.random.split(jax.random.key(self.experiment.train.seed))


class StepInputs:
    """Called with a step, gives the arguments of `Programs.step` that follow the state."""

    def __init__(self, job: Job) -> None:
        self._experiment, self._key = job.experiment, job.keys[1]
        self._feed = Feeder(job.task.batch, job.mesh, job.start + 1)
        free = trainable(job.programs.shapes.params, job.experiment.train.freeze)
        self._scales = rate_scales(free, job.experiment.optimizer)

    def __call__(self, step: int) -> "Inputs":
        rate, decay = learning_rate(self._experiment, step), self._experiment.optimizer.weight_decay
        return Inputs(self._feed(step), self._key, step, rate, decay, self._scales)


class Inputs(NamedTuple):
    """All that may differ between two steps, or between two runs that share their programs."""

    batch: DeviceBatch
    dropout_key: jax.Array
    step: int
    learning_rate: float
    weight_decay: float
    rate_scales: np.ndarray


def first_state(
    experiment: Experiment,
    init: Callable,
    key: jax.Array,
    given: Params | None = None,
    lora_tokens: tuple[int, ...] = (),
) -> TrainState:
    """The state before the first step, with the parameters of `init` and those that are `given`."""
    params = init(key) if given is None else with_given_params(init(key), given)
    params, base = split_for_lora(jax.random.fold_in(key, 1), params, experiment, lora_tokens)
    return init_state(params, optimizer_for(experiment), experiment.train, base)


def make_programs(experiment: Experiment, task: Task, mesh: Mesh) -> Programs:
    """The programs that train this task on this mesh. Each is compiled at its first call."""
    optimizer = optimizer_for(experiment)
    init = functools.partial(first_state, experiment, task.init, lora_tokens=task.lora_tokens)
    shapes = jax.eval_shape(init, jax.random.key(0))
    description, train = _description(experiment, task), experiment.train
    step = compile_step(
        task.loss, optimizer, train, task.before_split, experiment.model, description
    )
    # `init` runs only once, and with less optimization it compiles in half the time.
    level = 0 if jax.config.values["jax_disable_most_optimizations"] else 1
    fast_compile = {"xla_backend_optimization_level": level}
    options = {"out_shardings": shardings(shapes, mesh), "compiler_options": fast_compile}
    start = CachedJit(init, lambda *_: description, donate_argnums=1, **options)
    diagnosis = functools.partial(diagnose, experiment, task, optimizer)
    return Programs(shapes, start, step, jax.jit(diagnosis, static_argnames="by_layer"))


def _description(experiment: Experiment, task: Task) -> str | None:
    """A fingerprint of what a run's traces depend on, or None if they run the user's code."""
    if experiment.task or experiment.make_optimizer or experiment.model.own_slots:
        return None
    values = [x for x in flatten(experiment).items() if not has_role(x[0], Role.OUTSIDE_STEP)]
    tokenizer = task.tokenizer and task.tokenizer.files()
    return fingerprint(repr(values), tokenizer, task.lora_tokens)


@contextlib.contextmanager
def loading_step(job: Job, inputs: StepInputs) -> Iterator[None]:
    """Compiles or loads the built-in step on a thread, while the caller makes the state."""

    def load() -> None:
        with jax.set_mesh(job.mesh):
            job.programs.step.load(
                with_shardings(job.programs.shapes, job.mesh), *inputs(job.start + 1)
            )

    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        # `load` also fetches a batch. A user's task may not expect that extra call, and on several
        # devices it would be wasted, since no trace is kept there.
        if not job.experiment.task and jax.device_count() == 1:
            thread.submit(load)  # If it fails, so will the first step, which reports it.
        yield
