"""A run that is ready to train: its task, its compiled functions, and what is due at each step."""

import concurrent.futures
import contextlib
import dataclasses
import functools
import logging
from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from tformer.config.experiment import Experiment, flatten, has_role, own_parts
from tformer.config.fields import Role
from tformer.config.schedules import learning_rate
from tformer.config.sources import blaming
from tformer.data.cache import fingerprint
from tformer.devices.kept import CachedJit
from tformer.devices.mesh import make_mesh, without_idle_devices
from tformer.devices.sharding import shardings, with_shardings
from tformer.kernels.hardware import on_cpu
from tformer.layers.linear import Params
from tformer.models.parameters import count_parameters
from tformer.runs.folder import Metrics, RunFolder
from tformer.tasks.finetuning import Base, split_for_lora, with_given_params
from tformer.tasks.selection import build_task
from tformer.tasks.task import Task, evaluate
from tformer.training.diagnostics import diagnose
from tformer.training.feeding import DeviceBatch, Feeder
from tformer.training.optimizers import optimizer_for
from tformer.training.parameter_groups import rate_scales, trainable
from tformer.training.resolve import count_steps
from tformer.training.scored_weights import scored_weights
from tformer.training.step import Frozen, TrainState, compile_step, init_state

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, eq=False)
class Programs:
    """A run's compiled functions, and the shapes of its state and LoRA's base. Runs may share them.

    `init(key, given)` makes those two, already sharded, so no device ever holds all of them.
    `given` are parameters to start from, which replace the task's own by their paths and are
    donated. `step` is the training step. `diagnose` takes the same arguments, and changes nothing.
    `weights` gives those of a state that are scored.
    """

    shapes: TrainState
    base: Base | None
    init: CachedJit
    step: CachedJit
    diagnose: Callable
    weights: Callable[[TrainState], Params]

    @property
    def size(self) -> int:
        """How many parameters the model has."""
        return count_parameters((self.shapes.params, self.base))


class Inputs(NamedTuple):
    """The arguments of a step after the weights: all that may differ between two steps or runs."""

    batch: DeviceBatch
    dropout_key: jax.Array
    step: int
    learning_rate: float
    weight_decay: float
    rate_scales: np.ndarray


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
    start: int = 0
    label: str = ""
    until: int | None = None

    @property
    def last_step(self) -> int:
        """The step after which this launch stops."""
        return self.until or self.experiment.train.steps

    @property
    def is_trained(self) -> bool:
        """Whether it starts from the run's last step, so that only scoring is left."""
        return self.start == self.experiment.train.steps

    @functools.cached_property
    def keys(self) -> tuple[jax.Array, ...]:
        """Two random keys from the seed: one for the initial weights, and one for dropout."""
        return tuple(jax.random.split(jax.random.key(self.experiment.train.seed)))

    def inputs(self, step: int) -> Inputs:
        """The arguments of `programs.step` for this step, with its batch put on the devices."""
        rate, decay = learning_rate(self.experiment, step), self.experiment.optimizer.weight_decay
        return Inputs(self.feed(step), self.keys[1], step, rate, decay, self._rate_scales)

    def is_due(self, chore: Literal["log", "validate", "save", "keep", "poll"], step: int) -> bool:
        """Whether the loop must do that after this step. To "keep" a step is to never delete it.

        To "poll" is to look at the clock and for failures. The processes of a cluster must agree on
        what they find, so they poll only at steps that make them wait anyway.
        """
        train = self.experiment.train
        if chore == "keep":
            return bool(train.keep_every and step % train.keep_every == 0)
        if chore == "save":
            is_regular = step % train.checkpoint_every == 0 or step == self.last_step
            return is_regular or self.is_due("keep", step)
        if chore == "poll":
            waits = self.is_due("log", step) or self.is_due("validate", step)
            return waits or jax.process_count() == 1
        every = train.log_every if chore == "log" else train.eval_interval
        return step % every == 0 or step == train.steps

    def diagnose(self, state: TrainState, frozen: Frozen, inputs: Inputs) -> Metrics:
        """The diagnostics that the experiment asks for, of the step that `state` takes next."""
        by_layer = self.experiment.train.diagnostics
        if not (by_layer or self.experiment.measure):
            return {}
        return self.programs.diagnose(state, frozen, *inputs, by_layer=by_layer)

    def validate(self, state: TrainState, frozen: Frozen) -> Metrics:
        """The task's metrics on the validation split."""
        return evaluate(self.task, frozen.whole(self.programs.weights(state)), "valid", final=False)

    @contextlib.contextmanager
    def loading_step(self) -> Iterator[None]:
        """Compiles or loads the built-in step on a thread, while the block makes a state."""

        def load() -> None:
            with jax.set_mesh(self.mesh):
                shapes = self.programs.shapes, Frozen(base=self.programs.base)
                self.programs.step.load(
                    *with_shardings(shapes, self.mesh), *self.inputs(self.start + 1)
                )

        with concurrent.futures.ThreadPoolExecutor(1) as thread:
            if not own_parts(self.experiment) and jax.device_count() == 1:  # Else no trace is kept.
                thread.submit(load)  # If it fails, so will the first step, which reports it.
            yield

    @functools.cached_property
    def feed(self) -> "functools._lru_cache_wrapper[DeviceBatch]":
        """Gives a step's batch. If a step comes twice in a row, the task is asked only once."""
        return functools.lru_cache(1)(Feeder(self.task.batch, self.mesh, self.start + 1))

    @functools.cached_property
    def _rate_scales(self) -> np.ndarray:
        free = trainable(self.programs.shapes.params, self.experiment.train.freeze)
        return rate_scales(free, self.experiment.optimizer)


def first_state(
    experiment: Experiment,
    init: Callable,
    key: jax.Array,
    given: Params | None = None,
    lora_tokens: tuple[int, ...] = (),
) -> tuple[TrainState, Base | None]:
    """The state before the first step and LoRA's base, from `init` and the `given` parameters."""
    params = init(key) if given is None else with_given_params(init(key), given)
    params, base = split_for_lora(jax.random.fold_in(key, 1), params, experiment, lora_tokens)
    return init_state(params, optimizer_for(experiment), experiment.train), base


def abstract_state(experiment: Experiment, init: Callable) -> tuple[TrainState, Base | None]:
    """The shapes of `first_state`."""
    return jax.eval_shape(lambda: first_state(experiment, init, jax.random.key(0)))


def make_programs(experiment: Experiment, task: Task, mesh: Mesh) -> Programs:
    """The programs that train this task on this mesh. Each is compiled at its first call."""
    optimizer, description = optimizer_for(experiment), _description(experiment, task)
    init = functools.partial(first_state, experiment, task.init, lora_tokens=task.lora_tokens)
    with jax.set_mesh(mesh):
        shapes, base = jax.eval_shape(init, jax.random.key(0))
        weights = scored_weights(experiment, shapes)
    step = compile_step(
        task.loss, optimizer, experiment.train, task.before_split, experiment.model, description
    )
    # `init` runs once or twice, and with less optimization it compiles in half the time.
    level = 0 if jax.config.values["jax_disable_most_optimizations"] else 1
    fast_compile = {"xla_backend_optimization_level": level}
    options = {"out_shardings": shardings((shapes, base), mesh), "compiler_options": fast_compile}
    start = CachedJit(init, lambda *_: description, donate_argnums=1, **options)
    diagnosis = functools.partial(diagnose, experiment, task, optimizer)
    by_layer_or_not = jax.jit(diagnosis, static_argnames="by_layer")
    return Programs(shapes, base, start, step, by_layer_or_not, weights)


def make_job(
    experiment: Experiment, run: RunFolder, programs_for: Callable[..., Programs] = make_programs
) -> Job:
    """Builds a resolved experiment's task, which reads its data, and the programs to train it."""
    task = build_task(experiment, run)
    mesh = _mesh_for(experiment, task)
    experiment = count_steps(experiment, task)
    if task.frozen is not None:
        with blaming("putting the task's frozen arrays on the devices"):
            placed = jax.device_put(task.frozen, shardings(task.frozen, mesh))
        task = dataclasses.replace(task, frozen=placed)
    return Job(experiment, task, programs_for(experiment, task, mesh), run, mesh)


def _mesh_for(experiment: Experiment, task: Task) -> Mesh:
    """The run's mesh. Unless `mesh.data` is set, one host's accelerators all get rows or no work.

    The batch is not enlarged for them, because a run's results must not depend on its devices.
    """
    mesh = make_mesh(experiment.mesh)
    if mesh.size == 1 or on_cpu() or task.text is None or task.batch is not task.text.batch:
        return mesh
    rows, shards = len(task.batch(1)["tokens"]), mesh.size // experiment.mesh.tensor
    if (busy := without_idle_devices(mesh, rows)).size < mesh.size:
        _log.warning(
            "a batch has %d rows, which keep only %d of the %d devices busy: "
            "--train.batch_tokens=%d would use them all",
            *(rows, busy.size, mesh.size, (rows + -rows % shards) * task.row_length),
        )
    return mesh if experiment.mesh.data or jax.process_count() > 1 else busy


def _description(experiment: Experiment, task: Task) -> str | None:
    """A fingerprint of what a run's traces depend on, or None if they run the user's code."""
    if own_parts(experiment).keys() - {"schedule"}:
        return None
    values = [x for x in flatten(experiment).items() if not has_role(x[0], Role.OUTSIDE_STEP)]
    tokenizer = task.tokenizer and task.tokenizer.files()
    return fingerprint(repr(values), tokenizer, task.lora_tokens)
