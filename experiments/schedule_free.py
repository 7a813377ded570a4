"""`shakespeare` with schedule-free AdamW (Defazio et al., 2024), whose rate never decays.

It takes its gradients at one point and keeps an average, which is what tformer scores and loads.
"""

import dataclasses
from typing import Any

import optax

import tformer


@tformer.ignores("optimizer.name", "optimizer.momentum", "optimizer.adam_parts")
def make_optimizer(experiment: tformer.Experiment, rate: Any) -> optax.GradientTransformation:
    how = experiment.optimizer
    return optax.contrib.schedule_free_adamw(
        rate, b1=how.beta1, b2=how.beta2, eps=how.epsilon, weight_decay=how.weight_decay
    )


changes = {"optimizer.schedule": "constant", "optimizer.learning_rate": 0.012}
base = tformer.load_experiment("shakespeare", changes)
experiment = dataclasses.replace(base, make_optimizer=make_optimizer)
