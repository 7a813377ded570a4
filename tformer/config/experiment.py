"""An experiment: the model, and the sections that say how to train it and decode with it."""

import dataclasses
import difflib
import re
from collections.abc import Mapping
from typing import Any, Literal

from tformer.config.fields import FieldSpec, Section, field, field_specs
from tformer.config.model import ModelConfig
from tformer.errors import ConfigError


@dataclasses.dataclass(frozen=True, kw_only=True)
class DataConfig(Section):
    """Where the text is."""

    section = "data"

    dir: str = field("", "The folder or URL from which relative names start.")
    train: str = field("", "The training pairs: 'corpus/train' for train.en and train.de.")
    valid: str = field("", "The validation pairs. Empty: a small part of data.train is held out.")
    test: str = field("", "The test pairs, scored once at the end. Empty: none.")
    source: str = field("", "The source language, which is its files' extension.")
    target: str = field("", "The target language, which is its files' extension.")
    encoding: str = field("utf-8", "The encoding of files that have no byte-order mark.")
    max_length: int = field(
        128,
        "Target positions in a packed row. Training drops a pair with a longer side.",
        at_least=2,
        below=4097,
    )
    checksums: tuple[str, ...] = field((), "NAME=SHA256 for each file to download from data.dir.")

    def __post_init__(self) -> None:
        super().__post_init__()
        try:
            "text".encode(self.encoding)
        except (LookupError, ValueError):
            raise ConfigError(
                f"data.encoding={self.encoding!r} is unknown: try utf-8, cp1252 or utf-16-le"
            ) from None
        for entry in self.checksums:
            if not re.fullmatch(r".+=[0-9a-fA-F]{64}", entry):
                raise ConfigError(f"data.checksums must hold NAME=SHA256, not {entry!r}")


@dataclasses.dataclass(frozen=True, kw_only=True)
class TokenizerConfig(Section):
    """The byte-level BPE that both languages share."""

    section = "tokenizer"

    vocab_size: int = field(
        37000,
        "Tokens to learn, counting 256 bytes and 3 special tokens.",
        at_least=259,
        below=2**24,
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class OptimizerConfig(Section):
    """How gradients become updates. The defaults are the paper's."""

    section = "optimizer"

    name: Literal["adam", "adamw", "muon"] = field(
        "adam", "Muon updates the blocks' matrices, and leaves the rest to AdamW."
    )
    learning_rate: float = field(7e-4, "The schedule's peak.", at_least=0)
    schedule: Literal["inverse_sqrt", "cosine", "linear"] = field(
        "inverse_sqrt", "The decay after warm-up. Cosine and linear reach zero after train.steps."
    )
    warmup_steps: int = field(4000, "Steps of linear rise to the peak.", at_least=0)
    weight_decay: float = field(
        0.0, "Decoupled decay of matrices and embeddings, for adamw and muon.", at_least=0
    )
    beta1: float = field(0.9, "Decay of Adam's mean gradient.", at_least=0, below=1)
    beta2: float = field(0.98, "Decay of Adam's mean squared gradient.", at_least=0, below=1)
    epsilon: float = field(1e-9, "Added to Adam's denominator.", above=0)
    clip_norm: float = field(0.0, "Largest global norm of the gradient. 0: no limit.", at_least=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.name == "adam" and self.weight_decay:
            raise ConfigError(
                "optimizer.name=adam has no weight decay: use adamw, or optimizer.weight_decay=0"
            )


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainConfig(Section):
    """The training loop."""

    section = "train"

    steps: int = field(100_000, "Updates in all. Raise it to continue a run.", at_least=1)
    batch_tokens: int = field(
        25_000, "Target positions in a step, with padding; rounded down to whole rows.", at_least=1
    )
    micro_batches: int = field(
        1, "Accumulate a step's gradient over this many parts, to save memory.", at_least=1
    )
    label_smoothing: float = field(
        0.1, "Share of a target's probability spread over all tokens.", at_least=0, below=1
    )
    average_decay: float = field(
        0.0,
        "Evaluate and keep a moving average of the weights with this decay. 0: off.",
        at_least=0,
        below=1,
    )
    seed: int = field(0, "Seeds the weights, the batches and dropout.", at_least=0, below=2**31)
    precision: Literal["auto", "float32", "bfloat16"] = field(
        "auto", "The dtype of activations. auto: bfloat16 where the processor has it."
    )
    implementation: Literal["tuned", "plain"] = field(
        "tuned", "The fast kernels, or their plain twins."
    )
    log_every: int = field(100, "Steps between rows of training metrics.", at_least=1)
    eval_every: int = field(1000, "Steps between validations.", at_least=1)
    eval_samples: int = field(
        64, "Lines translated at each validation, for BLEU and examples in the log.", at_least=0
    )
    checkpoint_every: int = field(1000, "Steps between checkpoints.", at_least=1)
    checkpoint_minutes: float = field(10.0, "Longest time between checkpoints.", above=0)
    keep_checkpoints: int = field(2, "Latest checkpoints to keep, beside the best.", at_least=1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class DecodeConfig(Section):
    """The search for a translation. The defaults are the paper's."""

    section = "decode"

    beam_size: int = field(4, "Hypotheses kept for a line. 1: greedy.", at_least=1, below=1025)
    length_penalty: float = field(
        0.6, "The α in the ((5 + length) / 6)^α that divides a log-probability.", at_least=0
    )
    max_new_tokens: int | None = field(
        None, "Most tokens in an output. Unset: the source's plus 50.", at_least=1, below=65537
    )
    max_source_tokens: int = field(256, "A longer source is cut, with a warning.", at_least=2)
    batch_size: int = field(64, "Lines translated at once.", at_least=1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Experiment:
    """All that decides a run. Each field of each section is a flag, `--section.field`."""

    model: ModelConfig = ModelConfig()
    data: DataConfig = DataConfig()
    tokenizer: TokenizerConfig = TokenizerConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    train: TrainConfig = TrainConfig()
    decode: DecodeConfig = DecodeConfig()

    def __post_init__(self) -> None:
        for name, section in SECTIONS.items():
            if not isinstance(getattr(self, name), section):
                raise ConfigError(f"an experiment's {name} must be a {section.__name__}")


SECTIONS: dict[str, Any] = {each.name: each.type for each in dataclasses.fields(Experiment)}
FIELDS: dict[str, FieldSpec] = {
    spec.name: spec for section in SECTIONS.values() for spec in field_specs(section).values()
}


def flatten(experiment: Experiment) -> dict[str, Any]:
    """Every value by its dotted name."""
    sections = dataclasses.asdict(experiment).items()
    return {f"{name}.{key}": value for name, values in sections for key, value in values.items()}


def override(experiment: Experiment, overrides: Mapping[str, Any]) -> Experiment:
    """A copy with values replaced by dotted name. They are checked together, in no order."""
    changes: dict[str, dict[str, Any]] = {name: {} for name in SECTIONS}
    for name, value in overrides.items():
        if name not in FIELDS:
            nearest = difflib.get_close_matches(name, FIELDS, n=1, cutoff=0)[0]
            raise ConfigError(f"there is no field {name!r}; did you mean {nearest}?")
        section, key = name.split(".")
        changes[section][key] = value
    return Experiment(
        **{
            name: dataclasses.replace(getattr(experiment, name), **changes[name])
            for name in changes
        }
    )
