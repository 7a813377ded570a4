"""Grokking (Power et al., 2022): a - b mod p is memorised long before it is understood.

A task of one's own, with options and no tokenizer. Watch `accuracy` in the log.
"""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np
import optax

import tformer


@dataclasses.dataclass(frozen=True)
class Options:
    modulus: int = dataclasses.field(default=53, metadata={"doc": "The p in a - b mod p."})
    seen: float = dataclasses.field(default=0.5, metadata={"doc": "Share of pairs to train on."})


@tformer.ignores(
    *("data.*", "tokenizer.*", "decode.*", "model.vocab_size", "train.eval_samples"),
    *("train.label_smoothing", "train.z_loss", "train.token_dropout", "train.mask_rate"),
    "train.split_rate",
)
def task(experiment: tformer.Experiment) -> tformer.Task:
    p, config, how = experiment.options.modulus, experiment.model, experiment.train
    dtype = how.precision.replace("auto", "float32")
    path: Any = {"implementation": how.implementation.replace("auto", "plain"), "remat": how.remat}
    config = dataclasses.replace(config, vocab_size=p + 1)  # The numbers, and "=".
    a, b = np.divmod(np.random.RandomState(0).permutation(p * p), p)
    table = {"tokens": np.stack([a, b, np.full_like(a, p)], 1), "answer": (a - b) % p}
    border = int(experiment.options.seen * p * p)
    train, valid = ({k: x[part] for k, x in table.items()} for part in np.s_[:border, border:])

    def batch(step: int) -> dict:
        random = np.random.RandomState([how.seed, step])
        rows = random.permutation(border)[: how.batch_tokens]
        return {name: array[rows] for name, array in train.items()}

    @jax.jit
    def loss(params: dict, batch: dict, keys: jax.Array | None) -> tuple:
        params = jax.tree.map(lambda x: x.astype(dtype), params)
        logits = tformer.apply_model(params, config, batch["tokens"], dropout_key=keys, **path)
        logits = logits[:, -1].astype("float32")
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["answer"])
        return losses.sum(), len(losses), {"accuracy": (logits.argmax(-1) == batch["answer"]).sum()}

    def evaluate(params: dict, split: str, final: bool) -> dict:
        total, count, sums = loss(params, valid, None)
        return {"loss": total / count, "accuracy": sums["accuracy"] / count}

    init = functools.partial(tformer.init_model, config=config)
    held_out = {"valid": f"{p * p - border} pairs mod {p}"}  # Only runs on the same ones compare.
    return tformer.Task(init, batch, loss, evaluate, fingerprints=held_out)


experiment = tformer.Experiment(
    task=task,
    options=Options(),
    model=tformer.ModelConfig(
        d_model=64, d_ff=256, num_heads=4, encoder_layers=0, decoder_layers=1, dropout=0.0
    ),
    optimizer=tformer.OptimizerConfig(
        name="adamw",
        learning_rate=0.002,
        schedule="constant",
        warmup_steps=10,
        weight_decay=1.0,
        clip_norm=1.0,
    ),
    train=tformer.TrainConfig(
        steps=6000, batch_tokens=512, label_smoothing=0.0, log_every=250, eval_every=250
    ),
)
