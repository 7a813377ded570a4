"""A trained model with its tokenizer: text in, text out."""

import dataclasses
import logging
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from tformer.api.checks import check_parameters
from tformer.api.taps import checked_for_model
from tformer.config.experiment import Experiment, with_values
from tformer.config.model import ModelConfig
from tformer.config.objectives import ObjectiveSpec, objective_spec
from tformer.config.record import with_derived_fields
from tformer.config.sections import DecodeConfig
from tformer.data.batches import Encoded
from tformer.data.lengths import Lengths
from tformer.data.normalizing import normalized
from tformer.data.readers.conversations import checked_messages
from tformer.data.splits import normalizes
from tformer.data.tokenizer import Tokenizer
from tformer.errors import ConfigError, InputError
from tformer.explain.rendering import Page
from tformer.inference import classifying, embedding, explaining, generating, top_tokens
from tformer.inference.ensemble import Member
from tformer.inference.predicting import StepSettings
from tformer.inference.scoring import Score, score_texts
from tformer.inference.searching import Output
from tformer.inference.texts import check_length, checked_texts
from tformer.inference.translating import translate_lines, warn_of_cuts
from tformer.interop.generation import Rules
from tformer.interop.pooling import Pooling
from tformer.kernels.hardware import has_native_bfloat16, on_cpu, on_one_cpu
from tformer.layers.linear import Params
from tformer.layers.taps import Tap, no_tap
from tformer.models.decoder import for_decoding
from tformer.models.tokens import within_positions

# For each objective, the method of `Model` that uses what it teaches.
_METHODS = {
    "translation": "translate",
    "next_token": "generate",
    "masked_lm": "fill",
    "classification": "classify",
}
_COSTLY_PARAMETERS = 10**7  # From about here, padding costs a CPU more than compiling does.
_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, eq=False)
class Model:
    """A trained model with its tokenizer, as `load` and `train` return it: text in, text out.

    It has its `params`, `config`, `tokenizer` and `results`, and `context`, the most tokens that a
    model with one stack reads at once. `Model(params, config, tokenizer)` makes one from weights
    that your own loop trained. That reads text as it is, unless `normalizes=True` has each text
    stripped and put in Unicode's NFC, as tformer does for an encoder-decoder that it trains.

    Keywords named `decode` replace fields of `DecodeConfig`, such as `stop=["."]`. With
    `num_outputs`, each text that a method returns becomes a list of outputs with a `text` and a
    `score`. A `tap` may replace any intermediate while the model runs, as in `apply_model`. Where a
    task or a folder has no tokenizer, `tokenizer` is None, and the methods are of no use.
    """

    params: Params = dataclasses.field(repr=False)
    config: ModelConfig
    tokenizer: Tokenizer = dataclasses.field(repr=False)
    _: dataclasses.KW_ONLY
    decode: DecodeConfig = DecodeConfig()
    context: int = 512
    prefix: str = ""  # The text that is put before each source.
    prefixes: tuple[str, ...] = ()  # One for each direction of translation that it learned.
    lengths: Lengths = Lengths()
    normalizes: bool = False
    has_head: bool = True  # False for an encoder that came without its head for masked tokens.
    tap: Tap = dataclasses.field(default=no_tap, repr=False)
    others: tuple[Member, ...] = dataclasses.field(default=(), repr=False)  # Of its ensemble.
    # With these it reads given texts as a training step does.
    step_settings: StepSettings | None = dataclasses.field(default=None, repr=False)
    keeps_dtype: bool = False  # Whether it computes in its weights' dtype on an accelerator too.
    # Validation sets this, to run a task's own loss on the examples that it scores.
    on_scored: Callable[[Sequence[Encoded]], None] = dataclasses.field(
        default=lambda examples: None, repr=False
    )
    sampler: generating.Sampler | None = dataclasses.field(
        default=None, repr=False
    )  # A task's own.
    model_type: str = ""  # This, `rules` and `pooling` come from a Hugging Face folder.
    rules: Rules = dataclasses.field(default=Rules(), repr=False)
    pooling: Pooling = dataclasses.field(default=Pooling(), repr=False)
    results: dict[str, Any] = dataclasses.field(default_factory=dict, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "context", self.within_positions(self.context))
        if self.prefixes and self.prefix not in self.prefixes:
            known = ", ".join(map(repr, self.prefixes))
            raise ConfigError(f"this model knows the prefixes {known}, and not {self.prefix!r}")

    @property
    def objective(self) -> ObjectiveSpec:
        """The objective of the model's labels or stacks, which decides what it does with text."""
        return objective_spec(self.config)

    @property
    def members(self) -> list[Member]:
        """This model, and the `others` of its ensemble."""
        return [Member(self.params, self.config), *self.others]

    @property
    def running_members(self) -> list[Member]:
        """The members with their weights as compiled code reads them fastest."""
        dtype = self.fast_dtype
        return [Member(for_decoding(x.params, x.config, dtype), x.config) for x in self.members]

    @property
    def is_costly(self) -> bool:
        """Whether to spare it padding at the price of compiling more shapes.

        That pays for a large model on a CPU. Validation and taps keep to one shape.
        """
        is_free = self.step_settings is None and self.tap is no_tap
        is_large = sum(x.size for x in jax.tree.leaves(self.members)) >= _COSTLY_PARAMETERS
        return is_free and is_large and on_one_cpu()

    @property
    def fast_dtype(self) -> str | None:
        """The dtype that it computes in, or None for that of its weights.

        A user's own layers keep theirs, for they may never have been tried in another.
        """
        has_own = any(member.config.own_slots for member in self.members)
        is_fast = not (self.keeps_dtype or has_own or on_cpu()) and has_native_bfloat16()
        return "bfloat16" if is_fast else None

    def within_positions(self, length: int) -> int:
        """`length`, or fewer if a member's table of positions is shorter."""
        return min(within_positions(member.config, length) for member in self.members)

    def as_read(self, text: str) -> str:
        """The text as the tokenizer is given it."""
        return normalized(text) if self.normalizes else text

    def require_head(self, action: str) -> None:
        """Refuses to turn vectors into tokens with a head that was never trained."""
        if not (self.has_head or self.config.labels):
            raise InputError(
                f"cannot {action}: this encoder came without its head for masked tokens, so its "
                "predictions would be noise. Train one with --experiment=finetune --train.init_from"
            )

    def translate(
        self,
        lines: Iterable[str],
        *,
        prefix: str | None = None,
        tap: Tap | None = None,
        **decode: Any,
    ) -> list[Any]:
        """Translates each line with an encoder-decoder, and returns a line for each.

        `lines` may be an open file. `prefix` chooses among the directions that the model learned.

        >>> model = tformer.load("runs/numbers")
        >>> [dutch] = model.translate(["seventy-three"], beam_size=1)
        """
        model, lines = self._ready_to("translate", tap, **decode), checked_texts(lines, "lines")
        model = model if prefix is None else dataclasses.replace(model, prefix=prefix)
        found = translate_lines(model, [re.sub(r"\r?\n\Z", "", line) for line in lines])
        warn_of_cuts(found)
        return model._as_asked(found.outputs)

    def generate(
        self, prompts: Iterable[str], *, tap: Tap | None = None, **decode: Any
    ) -> list[Any]:
        """Continues each prompt with a decoder-only model, and returns only the new text.

        >>> model = tformer.load("openai-community/gpt2")
        >>> [text] = model.generate(["Once upon"], temperature=0.8, max_new_tokens=8)
        """
        model = self._ready_to("generate", tap, **decode)
        return model._as_asked(generating.generate(model, self._prompts(prompts)))

    def stream(self, prompt: str, *, tap: Tap | None = None, **decode: Any) -> Iterator[str]:
        """Continues one prompt, and yields the text piece by piece as its tokens are chosen.

        >>> model = tformer.load("openai-community/gpt2")
        >>> pieces = list(model.stream("Once upon", max_new_tokens=8))
        """
        return generating.stream(
            self._ready_to("generate", tap, **decode), *self._prompts([prompt])
        )

    def chat(
        self,
        messages: Sequence[Mapping[str, str]],
        *,
        stream: bool = False,
        tap: Tap | None = None,
        **decode: Any,
    ) -> Any:
        """The assistant's reply to a list of {"role", "content"}, by the model's chat template.

        With `stream`, it is an iterator over the reply's pieces.

        >>> model = tformer.load("HuggingFaceTB/SmolLM2-135M-Instruct")
        >>> reply = model.chat([{"role": "user", "content": "Hi"}], max_new_tokens=8)
        """
        model, checked = self._ready_to("generate", tap, **decode), checked_messages(messages)
        check_length("".join(message["content"] for message in checked), "the conversation")
        replying, prompt = generating.for_reply(model, checked)
        if stream:
            return generating.stream(replying, prompt)
        return model._as_asked(generating.generate(replying, [prompt]))[0]

    def classify(
        self, texts: Iterable[str | Sequence[str]], *, top: int | None = None
    ) -> list[list[classifying.Label]]:
        """For each text or pair of texts, all labels or the `top` ones, most probable first.

        Each has its `label`, its `probability` and its `logit`.

        >>> model = tformer.load("distilbert/distilbert-base-uncased-finetuned-sst-2-english")
        >>> model.classify(["A wonderful film."])[0][0].label
        'POSITIVE'
        """
        return classifying.classify(self._ready_to("classify"), texts, top)

    def embed(
        self, texts: Iterable[str], *, pooling: str | None = None, normalize: bool | None = None
    ) -> np.ndarray:
        """A vector for each text, as an array of [texts, d_model].

        A sentence-transformers folder says how to pool. Any other model takes the mean of its
        encoder's vectors, or else its last token's vector. `pooling` chooses "mean", "cls",
        "lasttoken", "max", "weightedmean" or "mean_sqrt_len_tokens", and `normalize` scales each
        vector to length one.

        >>> model = tformer.load("runs/numbers")
        >>> model.embed(["one", "two"]).shape == (2, model.config.d_model)
        True
        """
        how = self.pooling
        how = dataclasses.replace(how, modes=(pooling,), obstacle="") if pooling else how
        how = how if normalize is None else dataclasses.replace(how, normalize=normalize)
        return embedding.embed(self._ready_to("embed"), how, checked_texts(texts, "texts"))

    def next_tokens(
        self, prompts: Iterable[str], *, top: int = 5
    ) -> list[list[top_tokens.Candidate]]:
        """The `top` most probable tokens after each prompt, each a `token` and a `probability`.

        >>> model = tformer.load("openai-community/gpt2")
        >>> [[first, second]] = model.next_tokens(["Once upon"], top=2)
        >>> first.probability >= second.probability
        True
        """
        model = dataclasses.replace(self, sampler=None)._ready_to("generate")
        return top_tokens.next_tokens(model, checked_texts(prompts, "prompts"), top)

    def fill(self, texts: Iterable[str], *, top: int = 5) -> list[top_tokens.Fill]:
        """Fills in each [MASK] of each text with a masked language model.

        A result has the filled `text`, and as `gaps` the `top` candidates for each masked token.

        >>> model = tformer.load("distilbert/distilbert-base-uncased")
        >>> model.fill(["Paris is the [MASK] of France."])[0].gaps[0][0].token.strip()
        'capital'
        """
        return top_tokens.fill_masks(self._ready_to("fill"), checked_texts(texts, "texts"), top)

    def score(
        self,
        texts: Iterable[str],
        *,
        sources: Iterable[str] | None = None,
        end: bool = False,
        tap: Tap | None = None,
    ) -> list[Score]:
        """The `log_prob` of each text, with its `tokens` and their `token_log_probs`, in nats.

        With `sources`, a text is scored as the translation or the completion of its source. A
        language model scores the text's own tokens, and with `end` the end token too. A translation
        always includes its end. A masked language model scores each token given all the others.

        >>> model = tformer.load("runs/numbers")
        >>> [score] = model.score(["drieënzeventig"], sources=["seventy-three"])
        >>> score.log_prob < 0
        True
        """
        return score_texts(self._ready_to("score", tap), texts, sources, end)

    def explain(
        self,
        text: str,
        *,
        target: str | None = None,
        compare: str | None = None,
        layers: Collection[int] | None = None,
        **decode: Any,
    ) -> Page:
        """The attention page for a text. A notebook shows it inline, and `save` writes its `html`.

        An encoder-decoder follows `target`, or else its own output. `compare` is a second sentence,
        and `layers` narrows the page to the attention of those.

        >>> model = tformer.load("runs/numbers")
        >>> model.explain("seventy-three").save("page.html")
        """
        return explaining.explain(
            self._ready_to("explain", **decode), text, target, compare, layers
        )

    def _prompts(self, texts: Iterable[str]) -> list[generating.Prompt]:
        encoded = self.tokenizer.encode_batch(checked_texts(texts, "prompts"))
        return [generating.Prompt.of(self.tokenizer, ids) for ids in encoded]

    def _as_asked(self, outputs: list[list[Output]]) -> list[Any]:
        """Each input's best text, or under `decode.num_outputs` its list of outputs."""
        return outputs if self.decode.num_outputs else [each[0].text for each in outputs]

    def require_one(self, action: str) -> None:
        """Refuses an ensemble, for what only a single model can do."""
        if self.others:
            raise InputError(f"an ensemble cannot {action}: load one of its models")

    def _ready_to(self, action: str, tap: Tap | None = None, /, **decode: Any) -> "Model":
        """This model with a tap and other `decode` settings. Refuses an `action` it cannot do."""
        if self.tokenizer is None:
            raise InputError(f"this model came with no tokenizer.json, so it cannot {action} text")
        able, reads_only = _METHODS[self.objective.name], action in ("explain", "embed")
        can_score = action == "score" and not self.objective.labelled
        can_sample = action == "generate" and self.sampler is not None
        if can_sample and (tap is not None or self.others):
            raise InputError("a task's own generate takes neither a tap nor an ensemble")
        if not (action == able or reads_only or can_score or can_sample):
            layers = self.config.encoder_layers, self.config.decoder_layers
            kind = "a model with {} encoder and {} decoder layers".format(*layers)
            kind = "a model without labels" if action == "classify" else kind
            raise InputError(
                f"{'a classifier' if self.config.labels else kind} cannot {action}: use {able}"
            )
        if not isinstance(self.params, dict) or "embedding" not in self.params:
            raise InputError(f"these parameters are not those of init_model, so cannot {action}")
        if not reads_only:
            self.require_head(action)
        if tap is not None or reads_only:
            self.require_one(action if tap is None else "take a tap")
        overrides = {f"decode.{name}": value for name, value in decode.items()}
        check_parameters(self.params, self.config)
        tap = checked_for_model(self.tap if tap is None else tap, self.params, self.config)
        return dataclasses.replace(self, decode=searching_as_asked(self.decode, overrides), tap=tap)


def model_of(experiment: Experiment, params: Params, tokenizer: Any, lengths: Lengths) -> Model:
    """The `Model` of these parameters, with the experiment's settings."""
    config, data = (
        with_derived_fields(experiment, tokenizer and tokenizer.vocab_size).model,
        experiment.data,
    )
    return Model(
        params,
        config,
        tokenizer,
        decode=experiment.decode,
        context=data.context or data.max_length,
        prefix=data.mixed[0].prefix,
        lengths=lengths,
        normalizes=normalizes(experiment),
        keeps_dtype=experiment.train.precision == "float32",
    )


def searching_as_asked(decode: DecodeConfig, overrides: Mapping[str, Any]) -> DecodeConfig:
    """The settings with the `decode.*` overrides applied. One that would do nothing is refused.

    A beam size asks for a search, even of a model that draws its tokens by default.
    """
    asked = {name: value for name, value in overrides.items() if name.startswith("decode.")}
    implied = {"decode.temperature": 0} if "decode.beam_size" in asked else {}
    decode = with_values(Experiment(decode=decode), implied | asked).decode
    if decode.temperature:
        idle = {"beam_size": decode.beam_size > 1, "length_penalty": True}
        cure = "set that to 0 for a search"
    else:
        # A temperature of 0 that the user set may stand beside top_k and top_p, as when it is one
        # of several temperatures to try.
        is_default = "decode.temperature" not in asked
        idle = {
            "top_k": is_default and (decode.top_k or 1) > 1,
            "top_p": is_default and decode.top_p < 1,
        }
        cure = "set that above 0 to draw tokens"
    if names := [name for name in idle if idle[name] and f"decode.{name}" in asked]:
        raise ConfigError(
            f"decode.{names[0]} does nothing at decode.temperature={decode.temperature:g}: {cure}"
        )
    if "decode.seed" in asked and not decode.temperature and "decode.temperature" not in asked:
        _log.warning("nothing is drawn at decode.temperature=0, so every seed gives the same text")
    return decode
