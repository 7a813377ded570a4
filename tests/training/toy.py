"""A task that takes no time, with a stack's shapes, noise from its keys, and batches by step."""

import jax
import jax.numpy as jnp

import tformer
from tests.helpers import normal


def init(key):
    block = {"feed_forward": {"kernel": normal(1, 2, 4, 4), "bias": normal(2, 2, 4)}}
    params = {"embedding": {"tokens": normal(0, 3, 4)}, "decoder": {"blocks": block}}
    return jax.tree.map(jnp.asarray, params)


def loss(params, batch, keys):
    x = batch["x"] @ params["embedding"]["tokens"]
    if keys is not None:
        x += 0.1 * jax.vmap(lambda key: jax.random.normal(key, (4,)))(keys)
    layers = params["decoder"]["blocks"]["feed_forward"]
    for kernel, bias in zip(layers["kernel"], layers["bias"], strict=True):
        x = jnp.tanh(x @ kernel + bias[None])
    return ((x - 0.5) ** 2).sum(), len(x), {}


def task(experiment):
    return tformer.Task(
        init,
        lambda step: {"x": normal(step, experiment.train.batch_tokens, 3)},
        loss,
        lambda params, split, final: {"loss": loss(params, {"x": normal(0, 8, 3)}, None)[0]},
    )


def toy(overrides=None, **code):
    experiment = tformer.Experiment(
        task=task,
        optimizer=tformer.OptimizerConfig(learning_rate=0.05, warmup_steps=2, schedule="constant"),
        train=tformer.TrainConfig(steps=20, batch_tokens=8, log_every=1),
        **code,
    )
    return tformer.load_experiment(experiment, overrides)
