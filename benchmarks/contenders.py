"""The same training step in tformer and in PyTorch. Each imports only its own framework."""

import importlib.metadata
import itertools
import resource
import sys
import time
from collections.abc import Callable

import numpy as np

from tformer.config.experiment import Experiment
from tformer.config.model import ModelConfig
from tformer.config.sections import TrainConfig

VOCABULARY = 8000
SIZES = {
    "tiny": ModelConfig(
        vocab_size=VOCABULARY,
        d_model=128,
        d_ff=256,
        num_heads=4,
        encoder_layers=4,
        decoder_layers=4,
    ),
    "base": ModelConfig(vocab_size=VOCABULARY),
}

Shape = tuple[int, int]
# steps(shape, count) returns when the updates are done; peak_bytes() is the most memory so far.
Trainer = tuple[Callable[[Shape, int], None], Callable[[], int]]
Contender = tuple[Callable[[ModelConfig, str], Trainer], str]


def tformer(config: ModelConfig, implementation: str) -> Trainer:
    """The step that `launch.py` runs, with its process settings and its choice of precision."""
    import jax

    from tformer.cli.process import keep_freed_memory
    from tformer.models.transformer import init_model
    from tformer.training.device import compute_dtype
    from tformer.training.optimizers import optimizer_for
    from tformer.training.step import compile_step, init_state
    from tformer.training.text import token_loss

    keep_freed_memory()
    optimizer, key = optimizer_for(Experiment()), jax.random.key(0)
    train = TrainConfig(implementation=implementation)  # type: ignore[arg-type]
    loss = token_loss(config, 0.1, compute_dtype("auto"), train.implementation)
    step, numbers = compile_step(loss, optimizer, train), itertools.count(1)
    state = jax.jit(lambda: init_state(init_model(key, config), optimizer, train))()

    def steps(shape: Shape, count: int) -> None:
        nonlocal state
        source, target = jax.device_put(tuple(_random_ids(shape)))
        ones = jax.device_put(np.ones(shape, np.int32))
        batch = {"source": source, "tokens": jax.numpy.roll(target, 1, 1), "targets": target}
        batch |= {"source_segment_ids": ones, "segment_ids": ones, "weights": 1.0 * ones}
        for _ in range(count):
            state, _ = step(state, batch, key, next(numbers), 1e-4)
        jax.block_until_ready(state)

    device = jax.local_devices()[0]
    return steps, lambda: (device.memory_stats() or {}).get("peak_bytes_in_use") or peak_resident()


def pytorch(config: ModelConfig, precision: str) -> Trainer:
    """`torch.nn.Transformer` doing the same work: tied embeddings, label smoothing, fused Adam."""
    import torch
    from torch import nn

    device, width = "cuda" if torch.cuda.is_available() else "cpu", config.d_model
    torch.backends.cuda.matmul.allow_tf32 = True
    model = nn.Transformer(
        width,
        config.num_heads,
        config.encoder_layers,
        config.decoder_layers,
        config.d_ff,
        config.dropout,
        batch_first=True,
        device=device,
    )
    # The paper has no final norms, and drops out only embeddings and the sub-layers' outputs.
    model.encoder.norm = model.decoder.norm = None
    for module in list(model.modules()):
        if isinstance(module, nn.MultiheadAttention):
            module.dropout = 0.0
        if isinstance(module, nn.TransformerEncoderLayer | nn.TransformerDecoderLayer):
            module.dropout.p = 0.0
    table = nn.Parameter(torch.randn(VOCABULARY, width, device=device) * width**-0.5)
    positions = torch.randn(64, width, device=device)
    adam = torch.optim.Adam([table, *model.parameters()], 1e-4, (0.9, 0.98), 1e-9, fused=True)

    def embed(ids: torch.Tensor) -> torch.Tensor:
        x = nn.functional.embedding(ids, table) * width**0.5 + positions[: ids.shape[1]]
        return nn.functional.dropout(x, config.dropout)

    def steps(shape: Shape, count: int) -> None:
        source, target = torch.from_numpy(_random_ids(shape)).long().to(device)
        causal = nn.Transformer.generate_square_subsequent_mask(shape[1], torch.device(device))
        for _ in range(count):
            with torch.autocast(device, torch.bfloat16, enabled=precision == "bfloat16"):
                x = model(embed(source), embed(target.roll(1, 1)), None, causal, tgt_is_causal=True)
                loss = nn.functional.cross_entropy(
                    x.flatten(0, 1) @ table.T, target.flatten(), label_smoothing=0.1
                )
            loss.backward()
            adam.step()
            adam.zero_grad()
        if device == "cuda":
            torch.cuda.synchronize()

    return steps, torch.cuda.max_memory_allocated if device == "cuda" else peak_resident


def describe_machine() -> tuple[str, bool]:
    """A line with the device, its large float32 matmul and the versions; and if it has bfloat16."""
    import jax

    from tformer.training.device import has_native_bfloat16

    matrix, times = jax.random.normal(jax.random.key(0), (2048, 2048)), []
    for _ in range(10):
        start = time.perf_counter()
        (matrix @ matrix).block_until_ready()
        times.append(time.perf_counter() - start)
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in ("jax", "torch"))
    bfloat16 = has_native_bfloat16()
    return (
        f"{jax.local_devices()[0].device_kind}: {2 * 2048**3 / min(times) / 1e9:,.0f} GFLOP/s on "
        f"a float32 matmul, {'with' if bfloat16 else 'no'} native bfloat16; {versions}"
    ), bfloat16


def _random_ids(shape: Shape) -> np.ndarray:
    return np.random.default_rng(0).integers(VOCABULARY, size=(2, *shape), dtype=np.int32)


def peak_resident() -> int:
    """The most bytes of memory that this process has held."""
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
