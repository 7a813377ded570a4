"""Compiles training steps for the H100, which need not be here, and prints what they would cost.

Kernels, bytes and memory are the compiler's counts. Times are the estimates of `roofline.py`. This
needs what `tformer plan --device=h100` does, and about five minutes.
"""

from typing import Any, NamedTuple

import jax

import tformer
from benchmarks.roofline import works
from tformer.devices.gpus import GPUS
from tformer.planning.compiling import compile_for

TOKENS = 16384  # For each device.
DENSE = {"model.vocab_size": 50304, "model.dropout": 0.0, "model.block": "sequential"}


def _decoder(layers: int, width: int, heads: int, length: int) -> tformer.Experiment:
    sizes = {"decoder_layers": layers, "d_model": width, "d_ff": 4 * width, "num_heads": heads}
    changes = {f"model.{name}": size for name, size in sizes.items()} | {"data.max_length": length}
    return tformer.load_experiment("language_model", DENSE | changes)


MODELS = {
    "124M parameters, rows of 1,024": _decoder(12, 768, 12, 1024),
    "1B parameters, rows of 4,096": _decoder(18, 2048, 16, 4096),
    "wmt14_big": tformer.load_experiment("wmt14_big", {"train.micro_batches": 1}),
}


class Step(NamedTuple):
    """A step's estimated time, its counts with sizes in GB, and `plan`'s quick estimate."""

    milliseconds: float
    kernels: int
    traffic: float
    collectives: float
    memory: float
    quick_memory: float


def step_of(experiment: tformer.Experiment, changes: dict[str, Any]) -> Step:
    """Compiles the experiment's step with these changes, and the same tokens on each device."""
    devices = changes.get("mesh.data", 1) * changes.get("mesh.fsdp", 1)
    changed = tformer.load_experiment(
        experiment, changes | {"train.batch_tokens": TOKENS * devices}
    )
    plan, text = compile_for(changed, GPUS["h100"])
    found, counts = [*works(text)], plan["compiled"]
    return Step(
        1e3 * sum(work.seconds for work in found),
        sum(work.kernels for work in found),
        sum(work.traffic for work in found) / 1e9,
        counts["collective_gigabytes"]["total"],
        counts["gigabytes_per_device"]["total"],
        plan["gigabytes_per_device"]["total"],
    )


def block_ratios(experiment: tformer.Experiment) -> dict[str, float]:
    """The time of a block with another mixer, or experts at equal FLOPs, over a dense one's."""

    def with_layers(count: int, changes: dict[str, Any]) -> float:
        stacks = ["decoder", *["encoder"] * experiment.model.is_encoder_decoder]
        depths = {f"model.{stack}_layers": count for stack in stacks}
        return step_of(experiment, changes | depths).milliseconds

    two = with_layers(2, {})
    two_blocks = with_layers(4, {}) - two
    experts = {"model.feed_forward": "experts", "model.d_ff": experiment.model.d_ff // 3 // 8 * 8}
    others: dict[str, Any] = {
        "Gated DeltaNet": {"model.mixer": "gated_delta"},
        "2 of 8 experts": experts,
    }
    return {name: 1 + (with_layers(2, x) - two) / two_blocks for name, x in others.items()}


def main() -> None:
    """Prints a table for each model."""
    jax.config.update("jax_platforms", "cpu")
    meshes = {"one H100": {}, "eight, FSDP": {"mesh.fsdp": 8}, "eight, data": {"mesh.data": 8}}
    headings = "ms", "of one", "kernels", "traffic", "sent", "memory", "quick"
    print(f"jax {jax.__version__}. ms is estimated, and the rest is counted, with sizes in GB.")
    for title, experiment in MODELS.items():
        print(f"\n{title:<32}" + "".join(f"{each:>9}" for each in headings))
        steps = {name: step_of(experiment, mesh) for name, mesh in meshes.items()}
        for name, (time, kernels, *sizes) in steps.items():
            times = f"{time:>9.1f}{time / steps['one H100'].milliseconds:>8.2f}×"
            print(f"{name:<32}{times}{kernels:>9,}" + "".join(f"{x:>9.2f}" for x in sizes))
        for name, ratio in block_ratios(experiment).items():
            print(f"A block with {name}: {ratio:.2f}× the time of a dense one")


if __name__ == "__main__":
    main()
