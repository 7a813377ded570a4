"""The same training step in tformer and in PyTorch. Each imports only its own framework."""

import importlib.metadata
import itertools
import resource
import sys
import timeit
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tformer.config.experiment import Experiment
from tformer.config.loading import load_experiment
from tformer.config.model import ModelConfig
from tformer.config.sections import DataConfig, TrainConfig

Shape = tuple[int, int]

_TINY = load_experiment(
    "multi30k_published", {"model.vocab_size": 8000, "model.dropout": 0.1}
).model
_GPT2 = ModelConfig(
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
# Each model with the shapes of the batches that it is tried on.
SIZES: dict[str, tuple[ModelConfig, tuple[Shape, ...]]] = {
    "tiny": (_TINY, ((256, 16), (64, 64))),
    "base": (ModelConfig(vocab_size=8000), ((256, 16), (64, 64))),
    "gpt2": (_GPT2, ((16, 1024),)),
}

# steps(shape, count) returns when the updates are done; the other gives the most memory so far.
Trainer = tuple[Callable[[Shape, int], None], Callable[[], int]]
Contender = tuple[Callable[[ModelConfig, int, Any], Trainer], str]


def tformer(config: ModelConfig, length: int, implementation: Any) -> Trainer:
    """The step that `launch.py` runs, with its process settings and its choice of kernels."""
    import jax

    from tformer.cli.process import keep_freed_memory
    from tformer.devices.features import compute_dtype
    from tformer.models.transformer import init_model
    from tformer.objectives.loss import token_loss
    from tformer.training.feeding import Fed
    from tformer.training.kernel_choice import choose_implementation
    from tformer.training.optimizers import optimizer_for
    from tformer.training.step import compile_step, init_state

    keep_freed_memory()
    train, key = TrainConfig(implementation=implementation), jax.random.key(0)
    experiment = Experiment(model=config, data=DataConfig(max_length=length), train=train)
    path, _ = choose_implementation(experiment, jax.default_backend())
    loss, optimizer = (
        token_loss(config, 0.1, compute_dtype("auto"), path),
        optimizer_for(experiment),
    )
    step, numbers = compile_step(loss, optimizer, train), itertools.count(1)
    state = jax.jit(lambda: init_state(init_model(key, config), optimizer, train))()

    def steps(shape: Shape, count: int) -> None:
        nonlocal state
        source, target = jax.device_put(tuple(_random_ids(config, shape)))
        ones = jax.device_put(np.ones(shape, np.int32))
        batch = {"source": source, "tokens": jax.numpy.roll(target, 1, 1), "targets": target}
        batch |= {"source_segment_ids": ones, "segment_ids": ones, "weights": 1.0 * ones}
        for _ in range(count):
            state, _ = step(state, Fed(batch, shape[0]), key, next(numbers), 1e-4)
        jax.block_until_ready(state)

    return steps, peak_bytes


def pytorch(config: ModelConfig, length: int, setting: str) -> Trainer:
    """The peer, with label smoothing and fused Adam."""
    import torch

    from benchmarks.pytorch_model import DEVICE, Peer

    torch.backends.cuda.matmul.allow_tf32 = True
    model = Peer(config, length)
    adam = torch.optim.Adam(model.parameters(), 1e-4, (0.9, 0.98), 1e-9, fused=True)

    def plain_loss(source: torch.Tensor, target: torch.Tensor) -> Any:
        with torch.autocast(DEVICE, torch.bfloat16, enabled="bfloat16" in setting):
            return model(source, target.roll(1, 1), target, 0.1, False) / target.numel()

    loss = torch.compile(plain_loss, dynamic=False) if "compiled" in setting else plain_loss

    def steps(shape: Shape, count: int) -> None:
        source, target = torch.from_numpy(_random_ids(config, shape)).long().to(DEVICE)
        for _ in range(count):
            loss(source, target).backward()
            adam.step()
            adam.zero_grad()
        if DEVICE == "cuda":
            torch.cuda.synchronize()

    return steps, torch.cuda.max_memory_allocated if DEVICE == "cuda" else peak_resident


class Machine(NamedTuple):
    """`peak` is FLOP/s: an accelerator's in bfloat16 if known, else the fastest large matmul's."""

    description: str
    is_cpu: bool
    bfloat16: bool
    peak: float


def describe_machine() -> Machine:
    """The default device, as JAX sees it."""
    import jax

    from tformer.devices.features import compute_dtype, has_native_bfloat16, peak_flops
    from tformer.kernels.matmul import wide_dot

    def matmul_speed(dtype: str) -> float:
        matrix, dot = jax.random.normal(jax.random.key(0), (2048, 2048), dtype), jax.jit(wide_dot)
        times = timeit.repeat(lambda: dot(matrix, matrix).block_until_ready(), number=1, repeat=20)
        return 2 * 2048**3 / min(times)

    device, best = jax.local_devices()[0], compute_dtype("auto")
    speeds = {name: matmul_speed(name) for name in dict.fromkeys(["float32", best.name])}
    matmuls = " and ".join(f"{speed / 1e9:,.0f} in {name}" for name, speed in speeds.items())
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in ("jax", "torch"))
    description = f"{device.device_kind}: a large matmul's GFLOP/s are {matmuls}; {versions}"
    peak = peak_flops(best) or max(speeds.values())
    return Machine(description, device.platform == "cpu", has_native_bfloat16(), peak)


def _random_ids(config: ModelConfig, shape: Shape) -> np.ndarray:
    return np.random.default_rng(0).integers(
        config.vocab_size or 0, size=(2, *shape), dtype=np.int32
    )


def peak_bytes() -> int:
    """The most that JAX has held on the default device or, on a CPU, this process in all."""
    import jax

    return (jax.local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use") or peak_resident()


def peak_resident() -> int:
    """The most bytes of memory that this process has held."""
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
