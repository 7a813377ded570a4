"""A trained model with its tokenizer: text in, text out."""

import dataclasses
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jax

from tformer.config.experiment import DecodeConfig, Experiment, override
from tformer.config.model import ModelConfig
from tformer.config.record import from_record
from tformer.data.tokenizer import Tokenizer
from tformer.errors import InputError, RunError
from tformer.layers.linear import Params
from tformer.models.transformer import init_model
from tformer.runs.checkpoints import choose_step, restore
from tformer.runs.folder import RunFolder
from tformer.runs.scoring import encode_pairs, most_tokens, token_log_probs
from tformer.runs.translating import translate_lines, warn_of_cuts


@dataclasses.dataclass(frozen=True)
class Score:
    """Natural logarithms. The last of `tokens` is the end token, which counts in the sum."""

    log_prob: float
    tokens: list[str]
    token_log_probs: list[float]


@dataclasses.dataclass(frozen=True, eq=False)
class Model:
    """What `load` returns."""

    params: Params = dataclasses.field(repr=False)
    config: ModelConfig
    tokenizer: Tokenizer = dataclasses.field(repr=False)
    decode: DecodeConfig = DecodeConfig()

    def translate(self, lines: Iterable[str], **decode: Any) -> list[str]:
        """One line for each line, in order. Keywords replace fields of the run's `DecodeConfig`."""
        overrides = {f"decode.{name}": value for name, value in decode.items()}
        settings = override(Experiment(decode=self.decode), overrides).decode
        lines = _texts(lines, "lines")
        outputs, cuts = translate_lines(self.params, self.config, self.tokenizer, settings, lines)
        warn_of_cuts(cuts)
        return outputs

    def score(self, texts: Iterable[str], *, sources: Iterable[str] | None = None) -> list[Score]:
        """How probable each text is as the translation of its source."""
        if sources is None:
            raise InputError("a translator scores a text given its source: pass sources=")
        texts, sources = _texts(texts, "texts"), _texts(sources, "sources")
        if len(texts) != len(sources):
            raise InputError(f"texts has {len(texts)} items, and sources has {len(sources)}")
        pairs = encode_pairs(self.tokenizer, list(zip(sources, texts, strict=True)))
        for number, pair in enumerate(pairs, 1):
            if (length := max(map(len, pair))) > (most := most_tokens(self.config)):
                raise InputError(f"line {number} has {length} tokens; at most {most} can be scored")
        found = token_log_probs(self.params, self.config, self.tokenizer.start_id, pairs)
        return [
            Score(float(values.sum()), self.tokenizer.pieces(target), values.tolist())
            for (_, target), values in zip(pairs, found, strict=True)
        ]


def load(checkpoint: str | Path, *, step: int | str | None = None) -> Model:
    """Opens a run folder, and changes nothing in it.

    The weights are those that `results.json` was scored with or, before that exists, the best so
    far. `step` picks others: "best", "latest" or a number.
    """
    run = RunFolder(checkpoint)
    experiment = from_record(run.record())
    step, config = choose_step(run, step), experiment.model
    tokenizer = Tokenizer(run.tokenizer_file)
    if tokenizer.vocab_size != config.vocab_size:
        raise RunError(f"{run.tokenizer_file} does not have the model's {config.vocab_size} tokens")
    shapes = jax.eval_shape(lambda: init_model(jax.random.key(0), config))
    params = restore(run, step, {"params": shapes})["params"]
    return Model(params, config, tokenizer, experiment.decode)


def _texts(texts: Iterable[str], name: str) -> list[str]:
    if isinstance(texts, str):
        raise InputError(f"{name} must be a list of strings, not one string")
    texts = list(texts)
    if wrong := [type(text).__name__ for text in texts if not isinstance(text, str)]:
        raise InputError(f"{name} must be a list of strings, but holds a {wrong[0]}")
    return texts
