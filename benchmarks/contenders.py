"""The same training step in tformer and in PyTorch. Each imports only its own framework."""

import importlib.metadata
import itertools
import resource
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tformer.config.experiment import Experiment
from tformer.config.model import ModelConfig
from tformer.config.sections import DataConfig, TrainConfig

Shape = tuple[int, int]

_TINY = ModelConfig(
    vocab_size=8000, d_model=128, d_ff=256, num_heads=4, encoder_layers=4, decoder_layers=4
)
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
    from tformer.training.feeding import Fed
    from tformer.training.optimizers import optimizer_for
    from tformer.training.paths import choose_implementation
    from tformer.training.step import compile_step, init_state
    from tformer.training.text import token_loss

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
    """`torch.nn`'s Transformer doing the same work: tied embeddings, label smoothing, fused Adam.

    Its attention is `scaled_dot_product_attention`, which picks a fused kernel where there is one.
    """
    import torch
    from torch import nn

    device, width = "cuda" if torch.cuda.is_available() else "cpu", config.d_model
    torch.backends.cuda.matmul.allow_tf32 = True
    traits: dict[str, Any] = {
        "dim_feedforward": config.d_ff,
        "dropout": config.dropout,
        "activation": config.activation,
        "norm_first": config.norm_placement == "pre",
        "batch_first": True,
    }
    model: Any
    if config.translates:
        depths = config.encoder_layers, config.decoder_layers
        model = nn.Transformer(width, config.num_heads, *depths, **traits)
        model.encoder.norm = model.decoder.norm = None  # The paper has no final norms.
    else:
        layer = nn.TransformerEncoderLayer(width, config.num_heads, **traits)
        model = nn.TransformerEncoder(layer, config.decoder_layers, nn.LayerNorm(width), False)
    # The paper drops out only embeddings and the sub-layers' outputs.
    for module in list(model.to(device).modules()):
        if isinstance(module, nn.MultiheadAttention):
            module.dropout = 0.0
        if isinstance(module, nn.TransformerEncoderLayer | nn.TransformerDecoderLayer):
            module.dropout.p = 0.0
    table = nn.Parameter(torch.randn(config.vocab_size or 0, width, device=device) * width**-0.5)
    positions = torch.randn(length, width, device=device)
    adam = torch.optim.Adam([table, *model.parameters()], 1e-4, (0.9, 0.98), 1e-9, fused=True)

    def embed(ids: torch.Tensor) -> torch.Tensor:
        x = nn.functional.embedding(ids, table) * width**0.5 + positions[: ids.shape[1]]
        return nn.functional.dropout(x, config.dropout)

    def plain_loss(source: torch.Tensor, target: torch.Tensor, causal: torch.Tensor) -> Any:
        with torch.autocast(device, torch.bfloat16, enabled="bfloat16" in setting):
            x = embed(target.roll(1, 1))
            if config.translates:
                x = model(embed(source), x, None, causal, tgt_is_causal=True)
            else:
                x = model(x, causal, is_causal=True)
            logits = x.flatten(0, 1) @ table.T
            return nn.functional.cross_entropy(logits, target.flatten(), label_smoothing=0.1)

    loss = torch.compile(plain_loss, dynamic=False) if "compiled" in setting else plain_loss

    def steps(shape: Shape, count: int) -> None:
        source, target = torch.from_numpy(_random_ids(config, shape)).long().to(device)
        causal = nn.Transformer.generate_square_subsequent_mask(shape[1], torch.device(device))
        for _ in range(count):
            loss(source, target, causal).backward()
            adam.step()
            adam.zero_grad()
        if device == "cuda":
            torch.cuda.synchronize()

    return steps, torch.cuda.max_memory_allocated if device == "cuda" else peak_resident


class Machine(NamedTuple):
    """`peak` is FLOP/s: an accelerator's in bfloat16 if known, else a large float32 matmul's."""

    description: str
    is_cpu: bool
    bfloat16: bool
    peak: float


def describe_machine() -> Machine:
    """The default device, as JAX sees it."""
    import jax

    from tformer.devices.features import has_native_bfloat16, peak_flops

    matrix, times = jax.random.normal(jax.random.key(0), (2048, 2048)), []
    for _ in range(10):
        start = time.perf_counter()
        (matrix @ matrix).block_until_ready()
        times.append(time.perf_counter() - start)
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in ("jax", "torch"))
    device, bfloat16, speed = (
        jax.local_devices()[0],
        has_native_bfloat16(),
        2 * 2048**3 / min(times),
    )
    description = (
        f"{device.device_kind}: {speed / 1e9:,.0f} GFLOP/s on a float32 matmul, "
        f"{'with' if bfloat16 else 'no'} native bfloat16; {versions}"
    )
    peak = peak_flops(jax.numpy.dtype("bfloat16")) or speed
    return Machine(description, device.platform == "cpu", bfloat16, peak)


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
