"""`shakespeare`, taught by a trained model as well as by the text (Hinton et al., 2015)."""

import dataclasses
from typing import Any

import jax
import optax

import tformer


@dataclasses.dataclass(frozen=True)
class Options:
    teacher: str = "runs/shakespeare"
    temperature: float = 2.0
    teachers_share: float = 0.5


def task(experiment: tformer.Experiment) -> tformer.Task:
    options, config = experiment.options, experiment.model
    teacher = tformer.load(options.teacher, mesh=experiment.mesh)
    same_tokens = tformer.load_experiment(experiment, {"tokenizer.file": options.teacher})
    text, t, share = tformer.text_task(same_tokens), options.temperature, options.teachers_share

    def loss(params: dict, batch: dict, keys: Any, frozen: dict) -> tuple:
        ids, weights = batch["segment_ids"], batch["weights"]
        hidden, added = text.hidden_states(params, batch, keys)
        theirs = tformer.apply_model(frozen, teacher.config, batch["tokens"], segment_ids=ids)
        own = jax.nn.log_softmax(tformer.logits(params, config, hidden) / t)
        soft = t**2 * (weights * optax.kl_divergence(own, jax.nn.softmax(theirs / t))).sum()
        hard = tformer.cross_entropy(params, config, hidden, batch["targets"], weights)
        return (1 - share) * hard + share * soft + added, weights.sum(), {}

    return dataclasses.replace(text, loss=loss, frozen=teacher.params)


base = tformer.load_experiment("shakespeare")
experiment = dataclasses.replace(base, task=task, options=Options())
