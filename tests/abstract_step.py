"""A training step for a model that is too large to make, or for hardware that is not here."""

import functools

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from tformer import init_model
from tformer.devices.features import compute_dtype
from tformer.devices.sharding import with_shardings
from tformer.kernels.mesh import ROWS
from tformer.planning import abstract_state, with_vocab_size
from tformer.tasks.kernel_choice import choose_implementation
from tformer.tasks.loss import token_loss
from tformer.training.feeding import DeviceBatch
from tformer.training.optimizers import optimizer_for
from tformer.training.step import Frozen, compile_step


def abstract_step(experiment, mesh, platform):
    """The text task's step, and the shapes and shardings of its arguments, to lower or compile."""
    experiment = with_vocab_size(experiment)
    config, train, length = experiment.model, experiment.train, experiment.data.max_length
    path, _ = choose_implementation(experiment, platform)
    loss = token_loss(
        config, train.label_smoothing, compute_dtype(train.precision), path, train.remat
    )
    rows = train.batch_tokens // length
    padded = rows + -rows % (mesh.shape["data"] * mesh.shape["fsdp"])

    def array(width, dtype=jnp.int32):
        return jax.ShapeDtypeStruct(
            (padded, width), dtype, sharding=NamedSharding(mesh, PartitionSpec(ROWS))
        )

    scored = length if config.decoder_layers else max(1, round(train.mask_rate * length))
    names = ["tokens", "segment_ids", *["source", "source_segment_ids"] * config.is_encoder_decoder]
    batch = dict.fromkeys(names, array(length))
    batch |= {"targets": array(scored), "weights": array(scored, jnp.float32)}
    batch |= {} if config.decoder_layers else {"places": array(scored)}
    state, base = with_shardings(
        abstract_state(experiment, functools.partial(init_model, config=config)), mesh
    )
    key = jax.eval_shape(jax.random.key, 0)
    step = compile_step(loss, optimizer_for(experiment), train).jitted
    return step, (state, Frozen(base=base), DeviceBatch(batch, rows), key, 1, 0.0)
