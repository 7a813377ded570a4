"""GPT-2 small's training step as a share of the device's peak, beside `torch.compile`.

Both take random tokens and Adam, on one device. Each has a process of its own, which imports only
its own framework and leaves the device to the next. A CPU gets a model that is cut down.
"""

import dataclasses
import importlib.util
import itertools
import os
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

from benchmarks.accelerator.timing import seconds_each
from benchmarks.contenders import Machine, describe_machine, peak_bytes, peak_resident
from benchmarks.turns import SPAWN, TUNED_MALLOC
from tformer.config.experiment import Experiment
from tformer.config.model import ModelConfig
from tformer.config.sections import DataConfig
from tformer.errors import one_line
from tformer.models.costs import flops_per_token

GPT2_SMALL = ModelConfig(
    vocab_size=50304,
    d_model=768,
    d_ff=3072,
    num_heads=12,
    encoder_layers=0,
    decoder_layers=12,
    dropout=0.0,
    activation="gelu",
    norm_placement="pre",
)


class Step(NamedTuple):
    """What a training step took, and how it was computed."""

    seconds: float
    peak_bytes: int
    setting: str


class Unavailable(Exception):
    """A contender cannot run here, which is no fault of tformer's."""


def tformer_step(config: ModelConfig, tokens: np.ndarray, machine: Machine) -> Step:
    """The step that `launch.py` runs, with its process settings and its choice of kernels."""
    import jax

    from tformer.devices.allocator import keep_freed_memory
    from tformer.devices.features import compute_dtype
    from tformer.models.transformer import init_model
    from tformer.tasks.kernel_choice import choose_implementation
    from tformer.tasks.loss import token_loss
    from tformer.training.feeding import DeviceBatch
    from tformer.training.optimizers import optimizer_for
    from tformer.training.step import Frozen, compile_step, init_state

    keep_freed_memory()
    experiment = Experiment(model=config, data=DataConfig(max_length=tokens.shape[1]))
    path, _ = choose_implementation(experiment)
    train, dtype, key = experiment.train, compute_dtype(experiment.train), jax.random.key(0)
    optimizer, numbers = optimizer_for(experiment), itertools.count(1)
    step = compile_step(token_loss(config, 0.0, dtype, path), optimizer, train)
    state = jax.jit(lambda: init_state(init_model(key, config), optimizer, train))()
    batch = {"tokens": np.roll(tokens, 1, 1), "targets": tokens}
    batch |= {"segment_ids": np.ones_like(tokens), "weights": np.ones(tokens.shape, np.float32)}
    fed = DeviceBatch(jax.device_put(batch), len(tokens))

    def repeat(count: int) -> None:
        nonlocal state
        for _ in range(count):
            state, _ = step(state, Frozen(), fed, key, next(numbers), 1e-4)
        jax.block_until_ready(state)

    return Step(seconds_each(repeat, 2), peak_bytes(), f"{dtype}, {path}")


def pytorch_step(config: ModelConfig, tokens: np.ndarray, machine: Machine) -> Step:
    """The peer under `torch.compile`, with fused Adam."""
    if not importlib.util.find_spec("torch"):
        raise Unavailable("PyTorch is not installed")
    import torch

    from benchmarks.pytorch_model import DEVICE, Peer

    if (DEVICE == "cpu") != machine.is_cpu:
        raise Unavailable(f"PyTorch {torch.__version__} would use {DEVICE}, not JAX's device")
    model, targets = Peer(config, tokens.shape[1]), torch.from_numpy(tokens).long().to(DEVICE)
    adam = torch.optim.Adam(model.parameters(), 1e-4, (0.9, 0.98), 1e-9, fused=True)

    @torch.compile(dynamic=False)
    def loss(targets: torch.Tensor) -> Any:
        with torch.autocast(DEVICE, torch.bfloat16, enabled=machine.bfloat16):
            return model(targets, targets.roll(1, 1), targets, 0.0, False) / targets.numel()

    def repeat(count: int) -> None:
        for _ in range(count):
            loss(targets).backward()
            adam.step()
            adam.zero_grad()
        if DEVICE == "cuda":
            torch.cuda.synchronize()

    seconds = seconds_each(repeat, 2)
    peak = torch.cuda.max_memory_allocated() if DEVICE == "cuda" else peak_resident()
    return Step(seconds, peak, "bfloat16" if machine.bfloat16 else "float32")


def _in_own_process(environment: dict[str, str], function: Callable, *arguments: Any) -> Any:
    with mock.patch.dict(os.environ, environment), ProcessPoolExecutor(1, SPAWN) as process:
        return process.submit(function, *arguments).result()


def main() -> int:
    """Prints the machine and a row for each contender."""
    machine = _in_own_process({}, describe_machine)
    config, rows, length = GPT2_SMALL, 16 if machine.bfloat16 else 4, 1024
    if machine.is_cpu:
        config, rows, length = (
            dataclasses.replace(config, decoder_layers=2, vocab_size=8192),
            4,
            256,
        )
    tokens = np.random.default_rng(0).integers(
        config.vocab_size or 0, size=(rows, length), dtype=np.int32
    )
    print(f"{machine.description}\nThe peak is taken as {machine.peak / 1e9:,.0f} GFLOP/s")
    print(
        f"{config.decoder_layers} layers, a vocabulary of {config.vocab_size:,}, {rows} × {length}"
    )
    print(f"{'':<15}{'tokens/s':>10}{'of peak':>9}{'peak MB':>9}")
    contenders = {"tformer": ({}, tformer_step), "torch.compile": (TUNED_MALLOC, pytorch_step)}
    status = 0
    for name, contender in contenders.items():
        print(f"{name:<15}", end="")
        try:
            step = _in_own_process(*contender, config, tokens, machine)
        except Unavailable as reason:
            print(f"Not measured: {reason}")
        except Exception as error:
            print(f"FAILED: {one_line(error)}")
            status = 1
        else:
            speed = tokens.size / step.seconds
            share = speed * (flops_per_token(config, length) or 0) / machine.peak
            print(f"{speed:>10,.0f}{share:>9.0%}{step.peak_bytes / 1e6:>9,.0f}  {step.setting}")
    return status


if __name__ == "__main__":
    sys.exit(main())
