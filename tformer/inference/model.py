"""A trained model with its tokenizer: text in, text out."""

import dataclasses
import logging
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from tformer.config.experiment import Experiment, override
from tformer.config.model import ModelConfig
from tformer.config.record import resolve
from tformer.config.sections import DecodeConfig
from tformer.data.tokenizer import Tokenizer
from tformer.errors import InputError
from tformer.explain.rendering import Page
from tformer.inference import explaining, guessing
from tformer.inference.generating import continue_prompts
from tformer.inference.scoring import encode_examples, score_ids
from tformer.inference.translating import translate_lines, warn_of_cuts
from tformer.layers.linear import Params
from tformer.models.tokens import within_positions

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Score:
    """Natural logarithms. If the model has a decoder, the last of `tokens` is the end token."""

    log_prob: float
    tokens: list[str]
    token_log_probs: list[float]


@dataclasses.dataclass(frozen=True, eq=False)
class Model:
    """What `load` and `train` return. Keywords named `decode` replace fields of `DecodeConfig`.

    `context` is the most tokens that a model with one stack reads at once, as in its training.
    A translator puts `prefix` before each source.
    Where a task or a folder has no tokenizer, `tokenizer` is None, and the methods are of no use.
    """

    params: Params = dataclasses.field(repr=False)
    config: ModelConfig
    tokenizer: Tokenizer = dataclasses.field(repr=False)
    _: dataclasses.KW_ONLY
    decode: DecodeConfig = DecodeConfig()
    context: int = 512
    prefix: str = ""
    results: dict[str, Any] = dataclasses.field(default_factory=dict, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "context", within_positions(self.config, self.context))

    def translate(self, lines: Iterable[str], **decode: Any) -> list[str]:
        """One line for each line, in order."""
        outputs, cuts = translate_lines(self._to("translate", **decode), _texts(lines, "lines"))
        warn_of_cuts(cuts)
        return outputs

    def generate(self, prompts: Iterable[str], **decode: Any) -> list[str]:
        """The continuation of each prompt, without the prompt."""
        model = self._to("generate", **decode)
        encoded = self.tokenizer.encode_batch(_texts(prompts, "prompts"))
        new: list[list[int]] = [[] for _ in encoded]
        for index, token in continue_prompts(model, encoded):
            new[index].append(token)
        return ["".join(pieces) for pieces in map(self.tokenizer.decode_stream, new, encoded)]

    def stream(self, prompt: str, **decode: Any) -> Iterator[str]:
        """`generate` for one prompt, piece by piece as the tokens are chosen."""
        model, ids = self._to("generate", **decode), self.tokenizer.encode(prompt)
        new = (token for _, token in continue_prompts(model, [ids]))
        return self.tokenizer.decode_stream(new, ids)

    def next_tokens(
        self, prompts: Iterable[str], *, top: int = 5
    ) -> list[list[guessing.Candidate]]:
        """The most probable tokens to follow each prompt, best first."""
        return guessing.next_tokens(self._to("generate"), _texts(prompts, "prompts"), top)

    def fill(self, texts: Iterable[str], *, top: int = 5) -> list[guessing.Fill]:
        """The most probable tokens for each [MASK] of each text."""
        return guessing.fill_gaps(self._to("fill"), _texts(texts, "texts"), top)

    def score(self, texts: Iterable[str], *, sources: Iterable[str] | None = None) -> list[Score]:
        """How probable each text is: alone, or as the translation or completion of its source.

        A model without a decoder scores each token given all the others.
        """
        columns, config = [_texts(texts, "texts")], self._to("score").config
        if sources is None and config.translates:
            raise InputError("a translator scores a text given its source: pass sources=")
        if sources is not None:
            if not config.decoder_layers:
                raise InputError("a model that fills gaps scores a text alone, with no source")
            columns.insert(0, _texts(sources, "sources"))
        if len(columns[0]) != len(columns[-1]):
            raise InputError(f"texts has {len(columns[1])} items, and sources {len(columns[0])}")
        found = score_ids(self, encode_examples(self, list(zip(*columns, strict=True))))
        return [
            Score(float(values.sum()), self.tokenizer.pieces(targets.tolist()), values.tolist())
            for targets, values, *_ in found
        ]

    def explain(
        self,
        text: str,
        *,
        target: str | None = None,
        compare: str | None = None,
        layers: Collection[int] | None = None,
        **decode: Any,
    ) -> Page:
        """The attention page, which a notebook shows inline, and `save` writes to a file.

        A translator follows `target`, or else its own output. `compare` is a second sentence, and
        `layers` narrows the page to the attention of those.
        """
        return explaining.explain(self._to("explain", **decode), text, target, compare, layers)

    def _to(self, action: str, **decode: Any) -> "Model":
        """This model with other `decode` settings, if it can do `action`."""
        if self.tokenizer is None:
            raise InputError(f"this model came with no tokenizer.json, so it cannot {action} text")
        able = "generate" if self.config.decoder_layers else "fill"
        able = "translate" if self.config.translates else able
        if action not in (able, "score", "explain"):
            raise InputError(
                f"a model with {self.config.encoder_layers} encoder and "
                f"{self.config.decoder_layers} decoder layers cannot {action}: use {able}"
            )
        overrides = {f"decode.{name}": value for name, value in decode.items()}
        settings = override(Experiment(decode=self.decode), overrides).decode
        warn_of_idle_settings(settings, overrides)
        return dataclasses.replace(self, decode=settings)


def model_of(experiment: Experiment, params: Params, tokenizer: Any) -> Model:
    """With the experiment's settings."""
    config, data = resolve(experiment, tokenizer and tokenizer.vocab_size).model, experiment.data
    context, decode = data.context or data.max_length, experiment.decode
    return Model(params, config, tokenizer, decode=decode, context=context, prefix=data.prefix)


def warn_of_idle_settings(decode: DecodeConfig, overrides: Collection[str]) -> None:
    """Of those that were asked for, and that the model's own temperature leaves without effect."""
    idle = ("beam_size", "length_penalty") if decode.temperature else ("top_k", "top_p", "seed")
    asked = [name for name in idle if f"decode.{name}" in overrides]
    if asked and "decode.temperature" not in overrides:
        cure = "to 0 for a search" if decode.temperature else "above 0 to draw tokens"
        _log.warning(
            "decode.%s does nothing at decode.temperature=%g: set that %s",
            *(asked[0], decode.temperature, cure),
        )


def _texts(texts: Iterable[str], name: str) -> list[str]:
    if isinstance(texts, str):
        raise InputError(f"{name} must be a list of strings, not one string")
    texts = list(texts)
    if wrong := [type(text).__name__ for text in texts if not isinstance(text, str)]:
        raise InputError(f"{name} must be a list of strings, but holds a {wrong[0]}")
    return texts
