"""Nine ideas from recent papers against a plain Transformer on Shakespeare, at equal FLOPs.

Each idea is an experiment of its own, and this one holds the code of them all. The sweep
`equal_flops` trains each at four rates with three seeds. Distillation needs runs/shakespeare.
"""

import dataclasses
from typing import Any

import tformer

NAMES = "hyper_connections value_residual kv_sharing looped loss_free_experts gated_attention"
NAMES += " multi_token distillation schedule_free"
SOURCES = {name: tformer.load_experiment(name) for name in NAMES.split()}
FIELDS = [("idea", str, "baseline")]
BASES = tuple(type(each.options) for each in SOURCES.values() if each.options)
Options = dataclasses.make_dataclass("Options", FIELDS, bases=BASES, frozen=True)


def task(experiment: tformer.Experiment) -> tformer.Task:
    source = SOURCES.get(experiment.options.idea)
    return (source and source.task or tformer.text_task)(experiment)


def make_optimizer(experiment: tformer.Experiment, rate: Any) -> Any:
    source = SOURCES.get(experiment.options.idea)
    return (source and source.make_optimizer or tformer.built_in_optimizer)(experiment, rate)


# Without Canon layers, which the block of hyper-connections would replace.
PLAIN = {"model.block": "sequential", "train.steps": 300, "optimizer.warmup_steps": 20}
layers = [layer for each in SOURCES.values() for layer in each.model.own_layers]
base = tformer.load_experiment("shakespeare", PLAIN | {"model.own_layers": layers})
experiment = dataclasses.replace(base, task=task, make_optimizer=make_optimizer, options=Options())

EXPERTS = {"model.feed_forward": "loss_free", "model.d_ff": 80, "model.activation": "silu"}
IDEAS: dict[str, dict] = {
    "baseline": {},
    "hyper_connections": {"model.stack": "streams", "model.block": "hyper"},
    "value_residual": {"model.attention": "value_residual"},
    "kv_sharing": {"model.pattern": SOURCES["kv_sharing"].model.pattern, "train.steps": 316},
    "looped": {"model.stack": "looped", "train.steps": 155},
    "loss_free_experts": EXPERTS | {"train.steps": 307},
    "gated_attention": {"model.attention": "gated_attention", "train.steps": 278},
    "multi_token": {"train.steps": 210},
    "distillation": {"train.steps": 225},  # With the teacher's forward pass, but not its training.
    "adamw": {"optimizer.name": "adamw", "optimizer.momentum": None},
    "schedule_free": {"optimizer.name": "adamw", "optimizer.momentum": None}
    | {"optimizer.schedule": "constant"},
}
RATES = 0.002, 0.004, 0.008, 0.016, 0.032, 0.064
sweeps = {
    "equal_flops": [
        changes | {"options.idea": idea, "optimizer.learning_rate": rate, "train.seed": seed}
        for idea, changes in IDEAS.items()
        for rate in (RATES[:4] if "optimizer.name" in changes else RATES[2:])
        for seed in (0, 1, 2)
    ]
}
