"""Reads generated pictures of digits: patches of 4 × 4 pixels go into a stack, as in ViT.

A task of one's own with no tokens at all, and an optimizer of one's own.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import tformer

# The two ends of each of a digit's seven possible strokes, and the strokes that each digit has.
STROKES = np.array([0, 1, 1 + 1j, 1 + 2j, 2j, 1j])[[[0, 1, 2, 3, 4, 5, 5], [1, 2, 3, 4, 5, 0, 2]]]
DIGITS = np.unpackbits(np.frombuffer(b"\x3f\x06\x5b\x4f\x66\x6d\x7d\x07\x7f\x6f", "u1")[:, None], 1)


def draw(seed: list[int], count: int) -> dict:
    """Noisy 16 × 16 pictures, each digit turned, scaled and moved at random."""
    random = np.random.RandomState(seed)
    digit, (turn, size, x, y) = random.randint(10, size=count), random.uniform(-1, 1, (4, count, 1))
    points = (
        (np.linspace(STROKES[0], STROKES[1], 7).ravel() - 0.5 - 1j)
        * (4.5 + size)
        * np.exp(0.4j * turn)
    )
    points += 7.5 + 7.5j + 2 * (x + 1j * y)
    across, down = (
        np.exp(-((z[..., None] - np.arange(16)) ** 2)) for z in (points.real, points.imag)
    )
    ink = (down * np.tile(DIGITS[digit, :0:-1], 7)[..., None]).swapaxes(1, 2) @ across
    return {"image": np.float32(np.tanh(ink) + 0.2 * random.randn(*ink.shape)), "digit": digit}


@tformer.ignores(
    *("data.*", "tokenizer.*", "decode.*", "model.vocab_size", "model.decoder_layers"),
    *("model.*embedding*", "model.logit_*", "model.output_transform"),
    *(
        "train.label_smoothing",
        "train.z_loss",
        "train.token_dropout",
        "train.split_rate",
        "train.mask_rate",
        "train.eval_samples",
    ),
)
def task(experiment: tformer.Experiment) -> tformer.Task:
    config, train = experiment.model, experiment.train
    dtype = train.precision.replace("auto", "float32")
    path: Any = {
        "implementation": train.implementation.replace("auto", "plain"),
        "remat": train.remat,
    }

    def init(key: jax.Array) -> dict:
        keys, glorot = jax.random.split(key), jax.nn.initializers.glorot_uniform()
        stack = tformer.init_stack(keys[0], config, config.encoder_layers)
        patch, classes = glorot(keys[1], (16, config.d_model)), jnp.zeros((config.d_model, 10))
        return {"patch": patch, "stack": stack, "classes": classes}

    @jax.jit
    def loss(params: dict, batch: dict, keys: jax.Array | None) -> tuple:
        patches = batch["image"].reshape(-1, 4, 4, 4, 4).swapaxes(2, 3).reshape(-1, 16, 16)
        places = tformer.sinusoidal_positions(jnp.arange(16)[None], config.d_model)
        if config.positions == "learned":
            places = params["stack"]["positions"]["table"][None, :16]
        places *= config.positions != "none"
        x = (patches @ params["patch"] + places).astype(dtype)
        x = tformer.stack(params["stack"], config, x, dropout_key=keys, **path)
        logits = x.mean(1) @ params["classes"]
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["digit"])
        return losses.sum(), len(losses), {"accuracy": (logits.argmax(-1) == batch["digit"]).sum()}

    def evaluate(params: dict, split: str, final: bool) -> dict:
        total, count, sums = loss(params, draw([0, 0, split == "test"], 1000), None)
        return {"loss": total / count, "accuracy": sums["accuracy"] / count}

    def batch(step: int) -> dict:
        return draw([train.seed, step], train.batch_tokens)

    return tformer.Task(init, batch, loss, evaluate, splits=("valid", "test"))


@tformer.ignores(
    "optimizer.name",
    "optimizer.weight_decay",
    "optimizer.beta?",
    "optimizer.epsilon",
    "optimizer.momentum",
)
def lion(experiment: tformer.Experiment, learning_rate: float) -> optax.GradientTransformation:
    return optax.lion(learning_rate)


experiment = tformer.Experiment(
    task=task,
    make_optimizer=lion,
    model=tformer.ModelConfig(
        d_model=64, d_ff=128, encoder_layers=3, decoder_layers=0, dropout=0.0, norm_placement="pre"
    ),
    optimizer=tformer.OptimizerConfig(learning_rate=0.001, schedule="cosine", warmup_steps=100),
    train=tformer.TrainConfig(
        steps=2000, batch_tokens=64, label_smoothing=0.0, log_every=250, eval_every=500
    ),
)
