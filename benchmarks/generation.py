"""Greedy generation by tformer and by `transformers`, one prompt at a time, in float32.

    python -m benchmarks.generation [MODEL] [--tokens 64]

The speed is the median of the rounds after the first, which compiles.
"""

import argparse
import functools
import statistics
from collections.abc import Callable

from benchmarks.turns import TUNED_MALLOC, Entrant, timed_rounds

PROMPTS = ["The capital of France is", "Once upon a time, in a small village by the sea, there"]
Generate = Callable[[int], list[str]]


def ours(model: str) -> Generate:
    """tformer's contender, with the command line's process settings."""
    from tformer import load
    from tformer.devices.allocator import keep_freed_memory

    keep_freed_memory()
    loaded = load(model)
    return lambda count: [loaded.generate([each], max_new_tokens=count)[0] for each in PROMPTS]


def transformers(model: str) -> Generate:
    """The contender that calls `generate` of `transformers`, with its KV cache."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model)
    loaded = AutoModelForCausalLM.from_pretrained(model, dtype="float32").eval()

    def continuation(prompt: str, count: int) -> str:
        inputs = tokenizer(prompt, return_tensors="pt")
        how = {"do_sample": False, "max_new_tokens": count, "pad_token_id": tokenizer.eos_token_id}
        ids = loaded.generate(**inputs, **how)[0, inputs["input_ids"].shape[1] :]
        return str(tokenizer.decode(ids, skip_special_tokens=True))

    return lambda count: [continuation(prompt, count) for prompt in PROMPTS]


def main() -> None:
    """Prints a line for each contender."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="openai-community/gpt2")
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=5)
    given = parser.parse_args()
    entrants: dict[str, Entrant] = {
        "tformer": (functools.partial(ours, given.model), {}),
        "transformers": (functools.partial(transformers, given.model), TUNED_MALLOC),
    }
    outputs, seconds = timed_rounds(entrants, given.rounds + 1, given.tokens)
    medians = {name: statistics.median(found[1:]) for name, found in seconds.items()}
    print(f"{'':<14}same text  first round  seconds  × tformer")
    for name, median in medians.items():
        same, ratio = outputs[name] == outputs["tformer"], median / medians["tformer"]
        print(f"{name:<14}{same!s:>9}{seconds[name][0]:>13.1f}{median:>9.2f}{ratio:>11.2f}")


if __name__ == "__main__":
    main()
