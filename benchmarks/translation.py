"""Translation by tformer, `transformers` and CTranslate2, with the same weights and search.

    python -m benchmarks.translation MODEL SOURCES REFERENCES [--prefix TEXT] [--beam 4]

MODEL is a hub id, or a run folder that can be exported. All compute in float32, on batches of lines
sorted by length, with no length penalty, because each has its own formula. The time is the median
of the rounds after the first, which compiles; it includes tokenizing.
"""

import argparse
import dataclasses
import functools
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path

from benchmarks.turns import SPAWN, TUNED_MALLOC, Entrant, timed_rounds
from tformer.data.lengths import Lengths
from tformer.data.readers.files import read_lines

Translate = Callable[[list[str], int], list[str]]
_BATCH, _EXTRA_TOKENS = 64, 50


def ours(model: str, folder: str) -> Translate:
    """tformer's contender, with the others' limits on lengths."""
    from tformer import load

    loaded = dataclasses.replace(load(model), lengths=Lengths(extra=_EXTRA_TOKENS))
    return lambda lines, beam: loaded.translate(lines, beam_size=beam, length_penalty=0)


def transformers(model: str, folder: str) -> Translate:
    """The contender that calls `generate` of `transformers`."""
    from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder)
    loaded = AutoModelForSeq2SeqLM.from_pretrained(folder, dtype="float32").eval()

    def translate(lines: list[str], beam: int) -> list[str]:
        order, found = sorted(lines, key=lambda line: len(tokenizer.encode(line))), dict[str, str]()
        search = {"num_beams": beam} | ({"length_penalty": 0} if beam > 1 else {})
        for batch in (order[at : at + _BATCH] for at in range(0, len(order), _BATCH)):
            inputs = tokenizer(batch, padding=True, return_tensors="pt")
            limit = inputs["input_ids"].shape[1] + _EXTRA_TOKENS
            ids = loaded.generate(**inputs, **search, max_new_tokens=limit)
            found |= zip(batch, tokenizer.batch_decode(ids, skip_special_tokens=True), strict=True)
        return [found[line] for line in lines]

    return translate


def ctranslate2(model: str, folder: str) -> Translate:
    """CTranslate2's contender, with its threads inside each operation, as the others have."""
    import os

    import ctranslate2
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder)
    with tempfile.TemporaryDirectory() as converted:
        ctranslate2.converters.TransformersConverter(folder).convert(converted, force=True)
        loaded = ctranslate2.Translator(
            converted, compute_type="float32", intra_threads=os.cpu_count()
        )

    def translate(lines: list[str], beam: int) -> list[str]:
        sources = list(map(tokenizer.convert_ids_to_tokens, tokenizer(lines)["input_ids"]))
        limit = max(map(len, sources)) + _EXTRA_TOKENS
        results = loaded.translate_batch(
            sources,
            max_batch_size=_BATCH,
            beam_size=beam,
            length_penalty=0,
            max_decoding_length=limit,
        )
        ids: list = [tokenizer.convert_tokens_to_ids(each.hypotheses[0]) for each in results]
        return tokenizer.batch_decode(ids, skip_special_tokens=True)

    return translate


def folder_of(model: str, spare: str) -> str:
    """A folder of the model that `transformers` loads."""
    from tformer import export, load

    if not Path(model, "checkpoints").exists():
        return model
    export(load(model), spare)
    return spare


def main() -> None:
    """Prints a line for each contender."""
    import sacrebleu

    builders = {"tformer": ours, "transformers": transformers, "CTranslate2": ctranslate2}
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "sources", "references"):
        parser.add_argument(name)
    parser.add_argument("--prefix", default="")
    parser.add_argument("--beam", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=3, help="0 gives BLEU alone.")
    parser.add_argument("--only", nargs="+", choices=builders, default=list(builders))
    given = parser.parse_args()
    lines = [given.prefix + line for line in read_lines(given.sources, "utf-8")]
    references = list(read_lines(given.references, "utf-8"))

    with tempfile.TemporaryDirectory() as spare:
        with SPAWN.Pool(1) as pool:
            folder = pool.apply(folder_of, (given.model, spare))
        entrants: dict[str, Entrant] = {
            name: (
                functools.partial(build, given.model, folder),
                {} if build is ours else TUNED_MALLOC,
            )
            for name, build in builders.items()
            if name in given.only
        }
        outputs, seconds = timed_rounds(entrants, given.rounds + 1, lines, given.beam)

    print(f"{'':<14}  BLEU  same lines  first round  seconds  × {(first := next(iter(outputs)))}")
    medians = {
        name: statistics.median(found[1:] or [float("nan")]) for name, found in seconds.items()
    }
    for name, found in outputs.items():
        bleu = sacrebleu.corpus_bleu(found, [references], force=True).score
        same = statistics.mean(a == b for a, b in zip(found, outputs[first], strict=True))
        times = (
            f"{seconds[name][0]:>13.1f}{medians[name]:>9.1f}{medians[name] / medians[first]:>11.2f}"
        )
        print(f"{name:<14}{bleu:>6.2f}{same:>12.1%}{times}")


if __name__ == "__main__":
    main()
