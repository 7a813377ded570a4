"""LoRA on SmolLM2-135M: the time of a step beside `peft`'s, and a launch's peak memory.

python -m benchmarks.lora [--text FILE]

All train with AdamW on the batches of the `finetune` recipe, and adapt every matrix in the blocks.
"""

import argparse
import functools
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.turns import TUNED_MALLOC, Entrant, timed_rounds
from tformer.config.experiment import Experiment
from tformer.config.loading import load_experiment

MODEL, RANK = "HuggingFaceTB/SmolLM2-135M-Instruct", 16
LORA = {"train.lora_rank": RANK}
LAUNCHES: dict[str, dict[str, Any]] = {
    "full fine-tuning": {},
    "LoRA": LORA,
    "LoRA, bfloat16 base": LORA | {"train.base_dtype": "bfloat16"},
}


def _experiment(overrides: dict[str, Any]) -> Experiment:
    return load_experiment("finetune", {"train.init_from": MODEL} | overrides)


def tformer(overrides: dict[str, Any]) -> Callable[[], None]:
    """The step of a launch, with its process settings."""
    import jax

    from tformer.devices.allocator import keep_freed_memory
    from tformer.devices.mesh import make_mesh
    from tformer.tasks.finetuning import starting_params, with_starting_model
    from tformer.tasks.text_task import text_task
    from tformer.training.feeding import Feeder
    from tformer.training.job import make_programs
    from tformer.training.step import Frozen

    keep_freed_memory()
    experiment, key = with_starting_model(_experiment(overrides)), jax.random.key(0)
    task, mesh = text_task(experiment), make_mesh(experiment.mesh)
    programs, feed = make_programs(experiment, task, mesh), Feeder(task.batch, mesh, 1)
    state, base = programs.init(key, starting_params(experiment, mesh))
    frozen, numbers = Frozen(base=base), itertools.count(1)

    def step() -> None:
        nonlocal state
        with jax.set_mesh(mesh):
            state, _ = programs.step(
                state, frozen, feed(number := next(numbers)), key, number, 1e-4
            )
        jax.block_until_ready(state)

    step()
    return step


def peft(dtype: str) -> Callable[[], None]:
    """`transformers` with `peft` and fused AdamW, on random tokens of the same shape."""
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    settings = LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear")
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype), settings)
    trained = [each for each in model.train().parameters() if each.requires_grad]
    adam, recipe = torch.optim.AdamW(trained, 1e-4, fused=True), _experiment({})
    shape = recipe.train.batch_tokens // recipe.data.max_length, recipe.data.max_length
    ids = torch.from_numpy(np.random.default_rng(0).integers(40_000, size=shape))

    def step() -> None:
        with torch.autocast("cpu", torch.bfloat16, enabled=dtype == "bfloat16"):
            loss = model(ids, labels=ids, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        adam.step()
        adam.zero_grad()

    step()
    return step


def peak_of_launch(overrides: dict[str, Any]) -> float:
    """The most MB that a whole launch holds: loading, three steps, validation and a checkpoint."""
    values = overrides | {"train.init_from": MODEL, "train.steps": 3, "optimizer.warmup_steps": 0}
    with tempfile.TemporaryDirectory() as folder:
        argv = [sys.executable, "launch.py", "--experiment=finetune", f"--workdir={folder}/run"]
        argv += [f"--{name}={value}" for name, value in values.items()]
        environment = os.environ | {"XDG_CACHE_HOME": folder, "HF_HOME": _hub_cache()}
        quiet: Any = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        _, status, usage = os.wait4(subprocess.Popen(argv, env=environment, **quiet).pid, 0)
    if status:
        raise SystemExit(f"this failed: {' '.join(argv)}")
    return usage.ru_maxrss / 1e3


def _hub_cache() -> str:
    from huggingface_hub import constants

    return constants.HF_HOME


def main() -> None:
    """Prints the peaks, then the median of seven steps in each precision that is native here."""
    from tformer.kernels.hardware import has_native_bfloat16

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", default="docs/*.md", help="what to train on")
    data = {"data.train": parser.parse_args().text, "data.format": "text"}
    peaks = {name: peak_of_launch(data | own) for name, own in LAUNCHES.items()}
    for name, peak in peaks.items():
        print(f"{name:<22}{peak:>8,.0f} MB{peak / peaks['full fine-tuning']:>7.2f}", flush=True)
    for dtype in ["float32", "bfloat16"][: 1 + has_native_bfloat16()]:
        own = data | LORA | {"train.precision": dtype, "train.base_dtype": dtype}
        entrants: dict[str, Entrant] = {
            "tformer": (functools.partial(tformer, own), {}),
            "peft": (functools.partial(peft, dtype), TUNED_MALLOC),
        }
        ours, theirs = map(statistics.median, timed_rounds(entrants, 7)[1].values())
        print(f"{dtype}: {ours:.2f} s a step, and peft {theirs:.2f} s: {theirs / ours:.2f}×")


if __name__ == "__main__":
    main()
