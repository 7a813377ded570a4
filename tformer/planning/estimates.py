"""Estimates an experiment's parameters, FLOPs and memory, with no data and no devices."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import jax
from jax.sharding import AbstractMesh

from tformer.config.experiment import Experiment, with_values
from tformer.config.objectives import objective_spec
from tformer.config.record import with_derived_fields
from tformer.data.tokenizer import Tokenizer
from tformer.devices.features import compute_dtype
from tformer.devices.mesh import abstract_mesh
from tformer.devices.sharding import bytes_per_device
from tformer.errors import ConfigError
from tformer.kernels.hardware import Hardware, assumed, on_cpu
from tformer.kernels.implementation import Implementation
from tformer.kernels.vocabulary_loss import ACCELERATOR_ROWS
from tformer.layers.slots import Workload
from tformer.models.costs import activation_bytes, flops_per_token, inactive_parameters
from tformer.models.parameters import count_parameters
from tformer.models.scanning import gains_by_scanning, scan_keeps_less
from tformer.models.transformer import init_model
from tformer.tasks.finetuning import with_starting_model
from tformer.tasks.kernel_choice import choose_implementation
from tformer.tasks.selection import task_of
from tformer.tasks.task import Task
from tformer.tasks.text_data import with_tokenizer_file
from tformer.tasks.text_task import check_sections, has_flops
from tformer.training.job import abstract_state
from tformer.training.step import TrainState

_CHARACTER_TOKENS = 512  # Bytes, special tokens and an alphabet.


def plan(experiment: Experiment, platform: str | None = None) -> dict[str, Any]:
    """What `tformer plan` prints, for this machine or for another platform."""
    with assumed(None if platform in (None, jax.default_backend()) else Hardware(platform or "")):
        return estimate(*planned(experiment))


def planned(experiment: Experiment) -> tuple[Experiment, Task | None]:
    """The experiment with the model that it would train, and any task of the user's own."""
    if experiment.train.branch_from:
        raise ConfigError("a branch has its parent's model: plan that run's config.json")
    experiment = with_starting_model(with_tokenizer_file(experiment))
    task = task_of(experiment) if experiment.task else None
    if task and task.tokenizer:
        return with_derived_fields(experiment, task.tokenizer.vocab_size), task
    objective = objective_spec(experiment.model, experiment.train.objective)
    if objective.labelled and not (task or experiment.model.labels):  # Only the data can tell.
        experiment = with_values(experiment, {"model.labels": ["no", "yes"]})
    return experiment if task else with_vocab_size(experiment), task


def planned_mesh(experiment: Experiment) -> tuple[int, int, int]:
    """The sizes of the mesh's axes. An unset `mesh.data` is this machine's, or 1."""
    mesh = experiment.mesh
    return (
        mesh.data or max(1, jax.device_count() // (mesh.fsdp * mesh.tensor)),
        mesh.fsdp,
        mesh.tensor,
    )


def gigabytes(sizes: Mapping[str, float]) -> dict[str, float]:
    """Bytes as GB, to print."""
    return {name: round(size / 1e9, 4) for name, size in sizes.items()}


def estimate(experiment: Experiment, task: Task | None) -> dict[str, Any]:
    """The figures of a `planned` run. Of a user's task, only weights and FLOPs can be known."""
    mesh = abstract_mesh(planned_mesh(experiment))
    init = task.init if task else functools.partial(init_model, config=experiment.model)
    state, base = abstract_state(experiment, init)
    memory = {"weights": bytes_per_device((state.params, base), mesh)}
    memory["optimizer"] = bytes_per_device((state.optimizer, state.average), mesh)
    if task and task.frozen is not None:
        memory["frozen"] = bytes_per_device(task.frozen, mesh)
    size = count_parameters((state.params, base))
    active = size - inactive_parameters(experiment.model)
    found: dict[str, Any] = {"parameters": size, "active_parameters": active}
    if task and task.flops_per_token:
        found["flops_per_token"] = task.flops_per_token
    found |= {"devices": mesh.size, "mesh": dict(mesh.shape)}
    if not experiment.task:
        config, train = experiment.model, experiment.train
        path, reason = choose_implementation(experiment)
        memory |= _step_memory(experiment, state, mesh, path)
        memory |= {"total": sum(memory.values())} if "activations" in memory else {}
        found |= {
            "vocab_size": config.vocab_size,
            "precision": compute_dtype(train).name,
            "implementation": f"{path}; {reason}" if reason else path,
        }
        scored = 1 if config.decoder_layers else train.mask_rate
        flops = flops_per_token(config, train.lengthened(experiment.data.max_length), scored)
        if flops and has_flops(experiment):
            found["flops_per_token"] = flops
        if not flops or "total" not in memory:
            found["left_out"] = "the figures that a layer of your own does not declare as its cost="
    else:
        found["left_out"] = "a step's memory, and any FLOPs that your task does not declare"
    return found | {"gigabytes_per_device": gigabytes(memory)}


def _step_memory(
    experiment: Experiment, state: TrainState, mesh: AbstractMesh, path: Implementation
) -> dict[str, int]:
    """The bytes that a device needs during a step, beside the state."""
    config, train, length = experiment.model, experiment.train, experiment.data.max_length
    data, fsdp, tensor = mesh.axis_sizes
    rows = math.ceil(train.batch_tokens // length / train.micro_batches / (data * fsdp))
    length = train.lengthened(length)
    tokens = rows * length
    width = compute_dtype(train).itemsize
    gradients = bytes_per_device(state.params, mesh) * (2 if train.micro_batches > 1 else 1)
    gradients += bytes_per_device(state, mesh) if path == "plain" else 0  # Nothing is donated.
    kept = activation_bytes(config, Workload(length, length, width, tensor, path), train.remat)
    if kept is None:
        return {"gradients": gradients}
    depth = max(config.encoder_layers, config.decoder_layers)
    is_scanned = gains_by_scanning(depth, train.remat, fsdp)
    # Where the tuned path's blocks are unrolled, XLA recomputes a quarter of the activations, and
    # more on a GPU. With bfloat16 a CPU keeps others in float32, which cancels its saving.
    if path != "plain" and not is_scanned:
        on_gpu = 0.45 if path == "blockwise" else 0.65
        kept *= (0.75 if width == 4 else 1) if on_cpu() else on_gpu
    if is_scanned and scan_keeps_less(path, train.remat, fsdp * tensor):
        kept *= 0.45
    # The tuned loss holds the output embedding and its gradient; the plain one, all logits thrice.
    loss = 4 * (config.vocab_size or 0) * (3 * tokens if path == "plain" else 2 * config.d_model)
    if path != "plain" and not on_cpu():  # A chunk's logits and odds, and one mask for all layers.
        loss += (config.vocab_size or 0) * min(tokens, ACCELERATOR_ROWS) * (4 + width)
        loss += tokens * length * width * (path == "cudnn" and not experiment.data.across_documents)
    return {"gradients": gradients, "activations": round(tokens * kept + loss)}


def with_vocab_size(experiment: Experiment) -> Experiment:
    """The experiment with the vocabulary size that its tokenizer has, or would on enough text."""
    check_sections(experiment)
    tokenizer, is_masked_lm = experiment.tokenizer, not experiment.model.decoder_layers
    size = min(tokenizer.vocab_size, _CHARACTER_TOKENS if tokenizer.kind == "characters" else 2**31)
    size = Tokenizer(tokenizer.file, mask=is_masked_lm).vocab_size if tokenizer.file else size
    return with_derived_fields(experiment, experiment.model.vocab_size or size)
