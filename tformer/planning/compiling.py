"""Compiles a run's real training step for GPUs that need not be here, and reads what it needs."""

import functools
import math
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from tformer.config.experiment import Experiment
from tformer.devices.absent import absent_mesh, compile_for_gpu
from tformer.devices.compiled import collective_bytes
from tformer.devices.gpus import Gpu
from tformer.devices.sharding import with_shardings
from tformer.kernels.hardware import Hardware, assumed
from tformer.kernels.mesh import ROWS
from tformer.models.packed import UNMASKED_ROWS, with_totals
from tformer.models.transformer import init_model
from tformer.planning.estimates import estimate, gigabytes, planned, planned_mesh
from tformer.tasks.objectives import objective_for
from tformer.tasks.task import Task
from tformer.tasks.text_task import text_loss
from tformer.training.feeding import DeviceBatch
from tformer.training.job import abstract_state
from tformer.training.optimizers import optimizer_for
from tformer.training.step import Frozen, compile_step

_JAXS_SHARE = 0.75  # Of a GPU's memory, unless the environment sets another.


class Compiled(NamedTuple):
    """A compiled step: what `tformer plan --device` prints of it, and XLA's program as text."""

    plan: dict[str, Any]
    text: str


def compile_for(experiment: Experiment, gpu: Gpu) -> Compiled:
    """Compiles the experiment's step for the mesh that it describes, made of such GPUs."""
    mesh = absent_mesh(gpu, planned_mesh(experiment))
    with assumed(Hardware("gpu", gpu.capability)):
        experiment, task = planned(experiment)
        found = estimate(experiment, task)
        with jax.set_mesh(None), jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            program, has_stand_in = compile_for_gpu(*abstract_step(experiment, task, mesh))
    sizes, text = program.memory_analysis(), program.as_text()
    held = sizes.argument_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    memory = {"state": held, "temporaries": sizes.temp_size_in_bytes}
    memory |= {"total": sum(memory.values()), "available": _memory_share() * gpu.gigabytes * 1e9}
    sent = collective_bytes(text)
    if task:
        found.pop("left_out")
    found["compiled"] = {
        "device": gpu.kind,
        "gigabytes_per_device": gigabytes(memory),
        "fits": memory["total"] <= memory["available"],
        "collective_gigabytes": gigabytes(sent | {"total": sum(sent.values())}),
    }
    if has_stand_in:
        found["compiled"]["stand_in"] = (
            "this JAX cannot compile cuDNN's attention without a GPU, so an operation with the "
            "same operands and results took its place"
        )
    return Compiled(found, text)


def abstract_step(
    experiment: Experiment, task: Task | None, mesh: Mesh
) -> tuple[Callable[[], Any], tuple]:
    """A function that makes a `planned` run's jitted step, and its arguments' sharded shapes."""
    config, train = experiment.model, experiment.train
    init = task.init if task else functools.partial(init_model, config=config)
    loss, before_split = (
        (task.loss, task.before_split) if task else (text_loss(experiment), with_totals)
    )
    state, base = abstract_state(experiment, init)
    weights = with_shardings((state, Frozen(task and task.frozen, base)), mesh)

    batch = task.batch(1) if task else _text_batch(experiment)
    rows, by_rows = jax.tree.leaves(batch)[0].shape[0], NamedSharding(mesh, PartitionSpec(ROWS))
    padded = rows + -rows % math.prod(mesh.shape[axis] for axis in ROWS)

    def on_devices(x: Any) -> jax.ShapeDtypeStruct:
        dtype = jax.dtypes.canonicalize_dtype(x.dtype)
        return jax.ShapeDtypeStruct((padded, *x.shape[1:]), dtype, sharding=by_rows)

    def jitted() -> Any:
        return compile_step(loss, optimizer_for(experiment), train, before_split, config).jitted

    fed, key = DeviceBatch(jax.tree.map(on_devices, batch), rows), jax.eval_shape(jax.random.key, 0)
    return jitted, (*weights, fed, key, 1, 0.0, 0.0)


def _text_batch(experiment: Experiment) -> dict[str, jax.ShapeDtypeStruct]:
    """The shapes of the built-in task's batches, for which no data need be read."""
    config, train = experiment.model, experiment.train
    rows = train.batch_tokens // experiment.data.max_length
    length = train.lengthened(experiment.data.max_length)
    masks = objective_for(config, train.objective).spec.masks_tokens
    read = ["tokens", "segment_ids", *["source", "source_segment_ids"] * config.is_encoder_decoder]
    scored = max(1, round(train.mask_rate * length)) if masks else length
    widths = dict.fromkeys(read, length) | dict.fromkeys(
        ["targets", "weights", *["places"] * masks], scored
    )
    widths |= {UNMASKED_ROWS: 1} if experiment.data.across_documents else {}
    return {
        name: jax.ShapeDtypeStruct((rows, width), jnp.float32 if name == "weights" else jnp.int32)
        for name, width in widths.items()
    }


def _memory_share() -> float:
    names = "XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"
    return float(next(filter(None, map(os.environ.get, names)), _JAXS_SHARE))
