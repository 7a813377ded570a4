"""An experiment that compiles at once: it fits a line's slope. `fault` makes a trial go wrong."""

import dataclasses
import os
import signal
import sys
import time

import jax
import numpy as np

import tformer


@dataclasses.dataclass(frozen=True)
class Options:
    fault: str = ""
    note: str = ""
    pause: float = 0.0


def init(key):
    return {"slope": jax.random.normal(key, ())}


def loss(params, batch, keys):
    errors = (params["slope"] - 3) * batch["x"]
    return (errors**2).sum(), len(errors), {}


def task(experiment):
    options = experiment.options

    def batch(step):
        time.sleep(options.pause)
        if step == 3 and options.fault == "raise":
            raise KeyError("no such row")
        if step == 3 and options.fault == "exit":
            sys.exit()
        if step == 3 and options.fault == "memory":
            raise MemoryError("8 TB")
        if step == 3 and options.fault == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        return {"x": np.random.RandomState([experiment.train.seed, step]).randn(8)}

    def evaluate(params, split, final):
        # As the loss falls, `nearness` rises and then falls again.
        metrics = {"loss": (params["slope"] - 3) ** 2, "nearness": -abs(params["slope"] - 2)}
        return metrics | {"at_the_end": params["slope"]} if final else metrics

    return tformer.Task(init, batch, loss, evaluate, splits=("valid", "test"))


experiment = tformer.Experiment(
    task=task,
    options=Options(),
    optimizer=tformer.OptimizerConfig(learning_rate=0.1, warmup_steps=0, schedule="constant"),
    train=tformer.TrainConfig(steps=6, log_every=1),
)
sweeps = {
    "square": tformer.grid_sweep({"optimizer.learning_rate": [0.1, 0.3], "train.seed": [0, 1]})
}
