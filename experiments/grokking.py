"""Grokking (Power et al., 2022): a - b mod p is memorised long before it is understood.

A task of one's own, with options and no tokenizer. Watch `accuracy` in the log.
"""

import dataclasses

import jax
import numpy as np
import optax

import tformer


@dataclasses.dataclass(frozen=True)
class Options:
    modulus: int = dataclasses.field(default=53, metadata={"doc": "The p in a - b mod p."})
    seen: float = dataclasses.field(default=0.5, metadata={"doc": "Share of pairs to train on."})


def task(experiment: tformer.Experiment) -> tformer.Task:
    p, config = experiment.options.modulus, experiment.model
    config = dataclasses.replace(config, vocab_size=p + 1)  # The numbers, and "=".
    a, b = np.divmod(np.random.RandomState(0).permutation(p * p), p)
    table = {"tokens": np.stack([a, b, np.full_like(a, p)], 1), "answer": (a - b) % p}
    border = int(experiment.options.seen * p * p)
    train, valid = ({k: x[part] for k, x in table.items()} for part in np.s_[:border, border:])

    def batch(step: int) -> dict:
        random = np.random.RandomState([experiment.train.seed, step])
        rows = random.permutation(border)[: experiment.train.batch_tokens]
        return {name: array[rows] for name, array in train.items()}

    @jax.jit
    def loss(params: dict, batch: dict, keys: jax.Array | None) -> tuple:
        logits = tformer.apply_model(params, config, batch["tokens"], dropout_key=keys)[:, -1]
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["answer"])
        return losses.sum(), len(losses), {"accuracy": (logits.argmax(-1) == batch["answer"]).sum()}

    def evaluate(params: dict, split: str, final: bool) -> dict:
        total, count, sums = loss(params, valid, None)
        return {"loss": total / count, "accuracy": sums["accuracy"] / count}

    return tformer.Task(lambda key: tformer.init_model(key, config), batch, loss, evaluate)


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
    train=tformer.TrainConfig(steps=6000, batch_tokens=512, log_every=250, eval_every=250),
)
