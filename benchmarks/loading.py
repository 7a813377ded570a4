"""The time and the memory that loading a pretrained model or a run takes, each in a new process.

python -m benchmarks.loading [NAME …]
"""

import itertools
import multiprocessing
import sys
import time

from benchmarks.contenders import peak_resident

MODELS = [
    "google-t5/t5-small",
    "openai-community/gpt2",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "FacebookAI/roberta-base",
    "facebook/bart-large-cnn",
]


def measure(name: str, dtype: str) -> str:
    """Loads a model, and measures its peak memory above that of the imports and the download."""
    import jax

    from tformer import load
    from tformer.interop.fetching import find_pretrained

    folder = find_pretrained(name) or name
    jax.numpy.zeros(1).block_until_ready()
    before, start = peak_resident(), time.perf_counter()
    size = sum(4 * leaf.size for leaf in jax.tree.leaves(load(folder, dtype=dtype).params))
    ratio, seconds = (peak_resident() - before) / size, time.perf_counter() - start
    return f"{name:<40}{dtype:<9}{size / 1e6:>11,.0f}{ratio:>15.2f}{seconds:>9.1f}"


def main() -> None:
    """Prints a line for each model and dtype."""
    print(f"{'':<49} float32 MB  peak / weights  seconds")
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for case in itertools.product(sys.argv[1:] or MODELS, ("float32", "bfloat16")):
            print(pool.apply(measure, case), flush=True)


if __name__ == "__main__":
    main()
