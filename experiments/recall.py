"""Multi-query associative recall (Arora et al., 2023, "Zoology"), on generated data.

A row lists pairs of a key and a value, and then asks for each key's value in another order.
Attention can look any pair up. A recurrent mixer must hold them all in a state of fixed size.
"""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np
import optax

import tformer

KEYS = VALUES = 128


@dataclasses.dataclass(frozen=True)
class Options:
    pairs: int = dataclasses.field(
        default=16,
        metadata={"doc": "Key-value pairs in a row.", "bounds": {"at_least": 1, "at_most": KEYS}},
    )


def draw(seed: list[int], rows: int, pairs: int) -> dict:
    """Rows of k v k v…, and then of the same keys shuffled. `answers` are the values of those."""
    random = np.random.default_rng(seed)
    keys = random.random((rows, KEYS)).argsort(-1)[:, :pairs]
    values = KEYS + random.integers(VALUES, size=keys.shape)
    asked = np.arange(rows)[:, None], random.random(keys.shape).argsort(-1)
    listed = np.stack([keys, values], -1).reshape(rows, -1)
    return {"tokens": np.hstack([listed, keys[asked]]), "answers": values[asked]}


@tformer.ignores(
    *("data.*", "tokenizer.*", "decode.*", "model.vocab_size", "train.eval_samples"),
    *("train.label_smoothing", "train.z_loss", "train.token_dropout", "train.mask_rate"),
    "train.split_rate",
)
def task(experiment: tformer.Experiment) -> tformer.Task:
    pairs, how = experiment.options.pairs, experiment.train
    config = dataclasses.replace(experiment.model, vocab_size=KEYS + VALUES)
    dtype = how.precision.replace("auto", "float32")
    path: Any = {"implementation": how.implementation.replace("auto", "tuned"), "remat": how.remat}
    valid = draw([0], 4096 // pairs, pairs)

    def batch(step: int) -> dict:
        """Starts with few pairs. Among many, attention takes very long to find the trick."""
        count = min(pairs, 4 ** (1 + step // 200))
        return draw([1, how.seed, step], max(1, how.batch_tokens // (3 * count)), count)

    @jax.jit
    def loss(params: dict, batch: dict, keys: jax.Array | None) -> tuple:
        params = jax.tree.map(lambda x: x.astype(dtype), params)
        logits, aux = tformer.apply_model(
            params, config, batch["tokens"], dropout_key=keys, return_aux=True, **path
        )
        answers = batch["answers"]
        logits = logits[:, -answers.shape[1] :].astype("float32")
        total = optax.softmax_cross_entropy_with_integer_labels(logits, answers).sum()
        added = 0 if keys is None else answers.size * sum(aux.losses.values())
        return total + added, answers.size, {"accuracy": (logits.argmax(-1) == answers).sum()}

    def evaluate(params: dict, split: str, final: bool) -> dict:
        total, count, sums = loss(params, valid, None)
        return {"loss": total / count, "accuracy": sums["accuracy"] / count}

    return tformer.Task(
        functools.partial(tformer.init_model, config=config),
        batch,
        loss,
        evaluate,
        fingerprints={"valid": f"{pairs} pairs"},
    )


experiment = tformer.Experiment(
    task=task,
    options=Options(),
    model=tformer.ModelConfig(
        d_model=64,
        d_ff=64,
        num_heads=2,
        encoder_layers=0,
        decoder_layers=2,
        dropout=0.0,
        positions="rotary",
        rotary_base=1e6,  # Slow turns leave features that compare keys at any distance.
        norm="rms",
        norm_placement="pre",
        bias=False,
    ),
    optimizer=tformer.OptimizerConfig(
        name="muon",
        learning_rate=0.01,
        schedule="linear",
        warmup_steps=50,
        weight_decay=0.1,
        clip_norm=1.0,
    ),
    train=tformer.TrainConfig(steps=800, batch_tokens=1536, label_smoothing=0.0, eval_every=200),
)

SMALL_STATE = {
    "mixer": "gated_delta",
    "d_k": 16,
    "d_v": 16,
}  # 2 heads × 16 × 16 numbers in a block.
MIXERS = {"attention": [], "recurrent": [SMALL_STATE], "hybrid": [SMALL_STATE, {}]}
sweeps = {
    "mixers": tformer.grid_sweep(
        {"model.pattern": [*MIXERS.values()], "options.pairs": [8, 16, 32, 64]}
    )
}
