"""The sections of an experiment that say how to train a model and decode with it."""

import dataclasses
import datetime
import math
import re
from collections.abc import Mapping
from typing import Any, Literal

from tformer.config.fields import FieldValues, Role, Section, Suggested, field, field_specs
from tformer.config.objectives import OBJECTIVE_SPECS
from tformer.config.ranking import Ranking
from tformer.errors import ConfigError

MOST_NEW_TOKENS = 65536
BUDGETS = ("tokens", "epochs", "branch_steps")  # Fields of `train` that replace `train.steps`.
# The name of a mixture's source or a validation set. It becomes part of metrics' and files' names.
SET_NAME = r"[\w-]{1,64}"
SPLIT_FIELDS = ("data.train", "data.valid", "data.test")
_WITH_BETAS = {"name": ("adam", "adamw", "muon", "lion")}


@dataclasses.dataclass(frozen=True, kw_only=True)
class DataConfig(Section):
    """Where the text is, and how it is read."""

    section = "data"

    dir: str = field(
        "",
        "The folder or URL that the names in data.train, data.valid and data.test are relative to.",
        Role.RESUMABLE | Role.LOCAL | Role.INCIDENTAL,
    )
    train: str = field(
        "",
        "The training text: a file, a folder, a glob or the prefix of line-aligned files "
        "('corpus/train' for train.en and train.de), several of those with commas between, or "
        "hf:NAME[@REVISION]:CONFIG:SPLIT. A .npy or .bin file holds token ids.",
        Role.RESUMABLE | Role.SPLITTING | Role.PER_SOURCE,
    )
    valid: str = field(
        "",
        "The validation text, or several sets as NAME=FILE,NAME=FILE. Empty: a part of data.train "
        "is held out.",
        Role.RESUMABLE | Role.SPLITTING | Role.PER_SOURCE,
    )
    test: str = field(
        "",
        "The test text, or several sets as in data.valid, scored once at the end. Empty: none.",
        Role.RESUMABLE | Role.SPLITTING | Role.PER_SOURCE,
    )
    source: str = field(
        "",
        "Where the source text or the prompt is: a column's name or number, or the extension of a "
        "line-aligned file. A+B joins the columns A and B, with an empty line between them.",
        Role.READING | Role.PER_SOURCE,
    )
    target: str = field(
        "",
        "Where the translation, the completion or the only text is: a column's name or number, or "
        "the extension of a line-aligned file.",
        Role.READING | Role.PER_SOURCE,
    )
    label: str = field(
        "",
        "The column of labels, to classify a text or a pair of source and target. Unset: the "
        "column named label.",
        Role.READING | Role.PER_SOURCE,
    )
    ignore: tuple[str, ...] = field(
        (),
        "Fields of the records or of their messages that make no difference to what is learned. "
        "tformer refuses an unknown field of a conversation or beside token ids, unless it is "
        "listed here. * stands for all unknown ones.",
        Role.READING | Role.INCIDENTAL | Role.TRAINING,
    )
    date: str = field(
        "",
        "The day that a chat template takes for today, as 2026-12-31, in training and whenever the "
        "run's model is used. A run fills in the day on which it starts.",
        Role.BOOKKEEPING,
    )
    mixture: tuple[FieldValues, ...] = field(
        (),
        "A mixture of data sources to train on, each as a name and the data.* fields in which it "
        'differs, as in [{"name": "code", "train": "code.jsonl", "target": "content"}, {"train": '
        '"books/"}].',
        Role.READING | Role.SPLITTING,
    )
    weights: tuple[float, ...] = field(
        (),
        "The mixture's weights: each source's share of the target tokens, as in 3,1. The sources "
        "are those of data.mixture, or else the names in data.train. Unset: by their sizes.",
        Role.TRACED,
        at_least=0,
    )
    context: int | None = field(
        None,
        "The context length: the most tokens that a trained decoder-only or encoder-only model "
        "reads at once. Unset: data.max_length, or the context of train.init_from if that is "
        "longer.",
        at_least=2,
    )
    prefix: str = field(
        "",
        "Text to put before each source that an encoder-decoder reads, such as T5's task prefix.",
        Role.PER_SOURCE,
    )
    bleu_tokenizer: Literal["auto", "13a", "intl", "zh", "char", "none"] = field(
        "auto",
        "The tokenizer with which sacreBLEU splits words. auto chooses by the references' script, "
        "and none splits at spaces.",
        Role.SCORING,
    )
    format: Literal[
        "auto",
        "text",
        "tsv",
        "csv",
        "json",
        "parquet",
        "xlsx",
        "tmx",
        "npy",
        "uint16",
        "uint32",
        "int64",
    ] = field(
        "auto",
        "The files' format. auto goes by their extensions. In csv, quotes enclose cells; in tsv, "
        "they are text.",
        Role.READING | Role.PER_SOURCE,
    )
    delimiter: str = field(
        "",
        "The character between a table's cells. Empty: the header or the format decides.",
        Role.READING | Role.PER_SOURCE,
    )
    encoding: str = field(
        "utf-8",
        "The text encoding of every file that has no byte-order mark.",
        Role.READING | Role.PER_SOURCE,
    )
    documents: Literal["files", "lines"] = field(
        "files",
        "What counts as one document in plain text: a whole file, or each line.",
        Role.READING | Role.PER_SOURCE,
    )
    across_documents: bool = field(
        False,
        "In training, let a token attend to the other documents of its row. That needs no mask, so "
        "it is faster on a GPU.",
    )
    verbatim: bool = field(
        False,
        "Give an encoder-decoder its text as it is: neither stripped nor normalised to Unicode's "
        "NFC. An imported model always reads its text verbatim.",
        Role.READING,
    )
    held_out: float | None = field(
        None,
        "The share of data.train that is held out for validation if data.valid is empty. Unset: "
        "5%, up to a cap.",
        Role.SPLITTING | Role.PER_SOURCE,
        above=0,
        below=1,
    )
    keep_overlap: bool = field(
        False,
        "Skip decontamination: train on pairs and documents that are in the validation or test "
        "text too.",
        Role.SPLITTING,
    )
    max_rows: int | None = field(
        None,
        "Train on only the first so many rows of the data. This does not change what is held out. "
        "Of running text it counts lines, and of an array, ids. Unset: all.",
        Role.SPLITTING | Role.PER_SOURCE,
        at_least=1,
        at_most=10**18,
    )
    max_length: int = field(
        Suggested(128),
        "The sequence length in training: target positions in a packed row. A longer pair is "
        "dropped, and a longer document is cut up.",
        at_least=2,
        at_most=2**20,
    )
    checksums: tuple[str, ...] = field(
        (), "NAME=SHA256 for each file to download from data.dir.", Role.RESUMABLE | Role.INCIDENTAL
    )
    commits: tuple[str, ...] = field(
        (),
        "NAME[@REVISION]=COMMIT pins each Hugging Face data set to a commit. A run fills this in "
        "when it first reads them.",
        Role.BOOKKEEPING | Role.READING,
    )
    reader_version: Literal[1, 2] = field(
        2,
        "The rules by which files are read and text is held out. Runs of 0.1.0 have 1, which "
        "guesses where 2 refuses, and holds out from the first data.max_rows rows.",
        Role.READING | Role.SPLITTING,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        try:
            "text".encode(self.encoding)
        except (LookupError, ValueError):
            raise ConfigError(
                f"data.encoding={self.encoding!r} is unknown: try utf-8, cp1252 or utf-16-le"
            ) from None
        try:
            datetime.date.fromisoformat(self.date or "2026-12-31")
        except ValueError:
            raise ConfigError(f"data.date must be like 2026-12-31, not {self.date!r}") from None
        if len(self.delimiter) > 1 or self.delimiter in ('"', "\n", "\r"):
            raise ConfigError(
                f"data.delimiter must be one character, as in ';' or $'\\t', not {self.delimiter!r}"
            )
        for entry in self.checksums:
            if not re.fullmatch(r".+=[0-9a-fA-F]{64}", entry):
                raise ConfigError(f"data.checksums must hold NAME=SHA256, not {entry!r}")
        for entry in self.commits:
            if not re.fullmatch(r".+=[0-9a-f]{40}", entry):
                raise ConfigError(f"data.commits must hold NAME=COMMIT, not {entry!r}")
        if self.weights and not any(self.weights):
            raise ConfigError("data.weights cannot all be 0")
        if self.mixture:
            self._check_mixture()

    @property
    def mixed(self) -> list["DataConfig"]:
        """A `DataConfig` for each source of `mixture`, or without a mixture just this one."""
        fields = ({key: x for key, x in each.items() if key != "name"} for each in self.mixture)
        return [dataclasses.replace(self, mixture=(), weights=(), **x) for x in fields] or [self]

    @property
    def prefixes(self) -> tuple[str, ...]:
        """The prefixes by which the sources of `mixture` are told apart, if they are."""
        found = tuple(dict.fromkeys(each.prefix for each in self.mixed))
        return found if len(found) > 1 else ()

    def source_like(
        self, prefix: str | None, source: str | None, target: str | None
    ) -> "DataConfig":
        """The config in `mixed` that has this prefix, or else these columns, or else the first."""
        return max(
            self.mixed, key=lambda x: (x.prefix == prefix, x.source == source, x.target == target)
        )

    def _check_mixture(self) -> None:
        specs = field_specs(DataConfig, self.section)
        allowed = ["name", *(key for key in specs if specs[key].roles & Role.PER_SOURCE)]
        for key in (key for each in self.mixture for key in each if key not in allowed):
            raise ConfigError(
                f"a source in data.mixture cannot set {key!r}: it may have its own "
                f"{', '.join(allowed)}. The weights are data.weights"
            )
        for name in (each["name"] for each in self.mixture if "name" in each):
            if not (isinstance(name, str) and re.fullmatch(SET_NAME, name)):
                raise ConfigError(
                    f"in data.mixture, a name has letters, digits, - and _, unlike {name!r}"
                )
        try:
            count = len(self.mixed)
        except ConfigError as error:
            raise ConfigError(f"in data.mixture, {error}") from None
        if self.weights and len(self.weights) != count:
            raise ConfigError(f"data.weights has {len(self.weights)} numbers for {count} sources")


@dataclasses.dataclass(frozen=True, kw_only=True)
class TokenizerConfig(Section):
    """The one tokenizer that all of the text shares."""

    section = "tokenizer"

    kind: Literal["bpe", "characters"] = field(
        "bpe",
        "The tokenizer to learn: byte-level BPE, or a token for each character with bytes for "
        "unseen ones.",
    )
    vocab_size: int = field(
        37000,
        "The largest vocabulary to learn, counting the 256 bytes and the special tokens.",
        at_least=260,
        below=2**24,
    )
    max_characters: int | None = field(
        50_000_000,
        "Learn the vocabulary from this many characters at the start of data.train. Unset: all.",
        at_least=1,
    )
    file: str = field(
        "",
        "A Hugging Face tokenizer to use, in place of learning one: a tokenizer.json, its folder, "
        "or a model's hub id.",
        Role.LOCAL,
    )
    lossy: bool = field(
        False, "Let the tokenizer drop the characters that it lacks, in place of refusing the text."
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class OptimizerConfig(Section):
    """How gradients become updates. The defaults are the paper's."""

    section = "optimizer"
    roles = Role.RECIPE

    name: Literal["adam", "adamw", "muon", "sgd", "lion", "adafactor"] = field(
        "adam",
        "The optimizer. Muon updates the blocks' matrices, and leaves the other parameters to "
        "NAdamW.",
    )
    learning_rate: float = field(
        7e-4,
        "The peak learning rate, which the schedule reaches at the end of warmup.",
        Role.TRACED,
        at_least=0,
    )
    rate_scales: tuple[str, ...] = field(
        (),
        "PATH=FACTOR multiplies the learning rate of the parameters under that path, as in "
        "embedding=10,*/feed_forward=0.5. The last pattern that matches counts.",
        Role.TRACED,
    )
    schedule: Literal["inverse_sqrt", "cosine", "linear", "wsd", "constant"] = field(
        "inverse_sqrt",
        "The learning-rate schedule after warmup. Cosine, linear and WSD (warmup-stable-decay) "
        "decay until the run ends.",
        Role.TRACED,
    )
    warmup_steps: int = field(
        4000,
        "Warmup steps, over which the learning rate rises linearly to its peak.",
        Role.TRACED,
        at_least=0,
    )
    decay_steps: int | None = field(
        None,
        "WSD's cooldown: the last steps, over which the learning rate falls linearly. Unset: a "
        "fifth of the run.",
        Role.TRACED,
        only_for={"schedule": ("wsd",)},
        at_least=1,
    )
    decay_floor: float = field(
        0.0,
        "The minimum learning rate that the schedule decays to, as a share of the peak.",
        Role.TRACED,
        only_for={"schedule": ("inverse_sqrt", "cosine", "linear", "wsd")},
        at_least=0,
        at_most=1,
    )
    weight_decay: float = field(
        0.0,
        "Decoupled weight decay of matrices and embeddings, for every optimizer but adam.",
        Role.TRACED,
        at_least=0,
    )
    momentum: float | None = field(
        None,
        "The momentum of Muon or SGD. Unset: 0.95 for Muon, and 0.9 for SGD.",
        only_for={"name": ("muon", "sgd")},
        at_least=0,
        below=1,
    )
    adam_parts: tuple[str, ...] = field(
        ("embedding", "pooler", "classifier"),
        "The top-level parts of the parameters whose matrices Muon leaves to NAdamW too.",
        only_for={"name": ("muon",)},
    )
    literal_names: bool = field(
        False,
        "Have Muon and weight decay know a parameter by the last key of its path, even if that is "
        "a list's index or NNX's value.",
    )
    beta1: float = field(
        0.9,
        "Adam's β1, the decay of its mean gradient, or Lion's β1.",
        only_for=_WITH_BETAS,
        at_least=0,
        below=1,
    )
    beta2: float = field(
        0.98,
        "Adam's β2, the decay of its mean squared gradient, or Lion's β2.",
        only_for=_WITH_BETAS,
        at_least=0,
        below=1,
    )
    epsilon: float = field(
        1e-9,
        "Adam's ε, which is added to the update's denominator.",
        only_for={"name": ("adam", "adamw", "muon")},
        above=0,
    )
    clip_norm: float = field(
        0.0, "Gradient clipping: the largest global norm of the gradient. 0: off.", at_least=0
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.name == "adam" and self.weight_decay:
            raise ConfigError(
                "optimizer.name=adam has no weight decay: use adamw, or optimizer.weight_decay=0"
            )
        entries = tuple(f"{path}={factor:.12g}" for path, factor in self.scales_by_pattern)
        object.__setattr__(self, "rate_scales", entries)

    @property
    def scales_by_pattern(self) -> list[tuple[str, float]]:
        """`rate_scales` as pairs of a pattern and a factor."""
        pairs = []
        for entry in self.rate_scales:
            parts = re.fullmatch(
                r"\s*([^=\s][^=]*?)\s*=\s*((?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?)\s*", entry
            )
            if not parts or float(parts[2]) == math.inf:
                raise ConfigError(
                    "optimizer.rate_scales must hold PATH=FACTOR with a factor of 0 or more, as in "
                    f"embedding=10, not {entry!r}"
                )
            pairs.append((parts[1], float(parts[2])))
        return pairs


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainConfig(Section):
    """The training loop: its length, its batches, its loss, and when it logs and saves."""

    section = "train"
    roles = Role.RECIPE

    objective: str | None = field(
        None,
        f"What the model learns: one of {', '.join(OBJECTIVE_SPECS)}. "
        "Unset: classification if there are labels, and else translation for an encoder-decoder, "
        "next_token for a decoder-only model and masked_lm (a masked language model) for an "
        "encoder-only one.",
    )
    steps: int = field(
        Suggested(100_000),
        "Training steps (optimizer updates) in all. Raise it to continue a run.",
        Role.BUDGET,
        at_least=1,
    )
    tokens: int | None = field(
        None,
        "A token budget, in place of train.steps: target positions in all, as train.batch_tokens "
        "counts them.",
        Role.BUDGET,
        at_least=1,
        at_most=10**18,
    )
    epochs: float | None = field(
        None,
        "The run's length as passes over the training data, in place of train.steps.",
        Role.BUDGET,
        above=0,
        at_most=10**9,
    )
    scaled_epochs: float | None = field(
        None,
        "Sizes the run to its corpus, if nothing else sets its length: this many epochs over a "
        "corpus of a million tokens, and 1/√n as many over one of n million.",
        Role.BUDGET,
        above=0,
        at_most=10**6,
    )
    batch_tokens: int = field(
        25_000,
        "The global batch size in tokens: target positions in a step, counting padding. It is "
        "rounded down to whole rows.",
        at_least=1,
        at_most=2**27,
    )
    micro_batches: int = field(
        1,
        "Gradient accumulation: split each step's batch into this many micro-batches, to save "
        "memory.",
        Role.TRAINING | Role.INCIDENTAL,
        at_least=1,
    )
    label_smoothing: float = field(
        0.1,
        "Label smoothing: the share of a target's probability that is spread over all tokens.",
        at_least=0,
        below=1,
    )
    z_loss: float = field(
        0.0,
        "Weight of PaLM's z-loss, log²(Σ exp(logit)), which keeps the logits small.",
        at_least=0,
    )
    token_dropout: float = field(
        0.0,
        "Token (word) dropout: the share of input tokens that training replaces with the padding "
        "token.",
        at_least=0,
        below=1,
    )
    split_rate: float = field(
        0.0,
        "Subword regularisation, like BPE-dropout: training reads this share of the tokens as two "
        "shorter ones, so its rows are that much longer.",
        at_least=0,
        below=1,
    )
    mask_rate: float = field(
        0.15,
        "The share of tokens that a masked language model (MLM) must predict in training.",
        above=0,
        below=1,
    )
    valid_mask_rate: float = field(
        0.15,
        "The share of tokens that validation masks at a time. Losses compare only at one rate.",
        above=0,
        below=1,
    )
    valid_loss: Literal["own", "cross_entropy"] = field(
        "own",
        "The validation loss of a text task whose loss you have replaced: that loss on the "
        "held-out text, or the model's cross-entropy.",
        Role.RECIPE,
    )
    average_decay: float = field(
        0.0,
        "Keep and evaluate an exponential moving average (EMA) of the weights, with this decay. "
        "0: off.",
        at_least=0,
        below=1,
    )
    init_from: str = field(
        "",
        "Fine-tune: start from the architecture, tokenizer and weights of a run, RUN@STEP, a "
        "Hugging Face folder or a hub id.",
        Role.LOCAL | Role.OF_WEIGHTS,
    )
    branch_from: str = field(
        "",
        "Branch from RUN@STEP: go on from that step in a new run, with its optimizer state and "
        "its position in the data.",
        Role.LOCAL | Role.TRACED,
    )
    branch_steps: int | None = field(
        None,
        "A branch's length, in place of train.steps: it ends this many steps after it began.",
        Role.BUDGET,
        at_least=1,
    )
    freeze: tuple[str, ...] = field(
        (),
        "Paths of the parameters to freeze, such as encoder, */feed_forward or the layers "
        "decoder/[0-3].",
    )
    lora_rank: int | None = field(
        None,
        "Freeze the model, and train LoRA adapters of this rank, along with any new head. Unset: "
        "no LoRA.",
        Role.OF_WEIGHTS,
        at_least=1,
        at_most=2**14,
    )
    lora_scale: float = field(
        2.0,
        "The factor on the LoRA adapters' output, which is alpha / rank in peft.",
        Role.OF_WEIGHTS,
        above=0,
    )
    lora_paths: tuple[str, ...] = field(
        (),
        "The matrices that LoRA adapts (its target modules), as in */query,*/value. Unset: all in "
        "the blocks.",
        Role.OF_WEIGHTS,
    )
    lora_chat_tokens: bool = field(
        True,
        "Under LoRA on conversations, also train the embeddings of the chat template's special "
        "tokens. A base model may never have learned the one that ends a reply.",
        Role.OF_WEIGHTS,
    )
    base_dtype: Literal["float32", "bfloat16"] = field(
        "float32", "The dtype in which LoRA keeps the frozen weights.", Role.OF_WEIGHTS
    )
    seed: int = field(
        0,
        "The random seed of the initial weights, the order of the batches and dropout.",
        Role.TRACED,
        at_least=0,
        below=2**31,
    )
    precision: Literal["auto", "float32", "bfloat16", "float16"] = field(
        "auto",
        "The dtype of activations. 16 bits are mixed precision: trained weights and optimizer "
        "state stay float32. auto takes bfloat16 where the device has it, and for a new model on "
        "an older GPU float16.",
        Role.ARITHMETIC,
    )
    implementation: Literal["auto", "plain", "tuned", "blockwise", "cudnn", "splash"] = field(
        "auto",
        "The kernels that training uses. blockwise, cudnn (GPU) and splash (TPU) are the tuned "
        "kernels with that kind of FlashAttention, and auto picks by device and sequence length.",
        Role.ARITHMETIC,
    )
    remat: bool = field(
        False,
        "Activation checkpointing (gradient checkpointing, rematerialisation): compute each block "
        "again in the backward pass, to save memory.",
        Role.RESUMABLE | Role.INCIDENTAL,
    )
    profile_after: int | None = field(
        None,
        "After this many steps of a launch, profile three steps into the run's tensorboard/ "
        "folder.",
        Role.BOOKKEEPING,
        at_least=1,
    )
    log_every: int = field(
        100, "Steps between rows of training metrics.", Role.BOOKKEEPING, at_least=1
    )
    diagnostics: bool = field(
        False,
        "Add per-layer diagnostics to the training metrics: each layer's gradient, update and "
        "activations, and attention's entropy and largest score.",
        Role.BOOKKEEPING,
    )
    eval_every: int = field(
        1000,
        "Steps between validations. A run that train.scaled_epochs sizes has at least eight.",
        Role.TRAINING | Role.TRACED | Role.INCIDENTAL,
        at_least=1,
    )
    eval_samples: int = field(
        64,
        "Lines that an encoder-decoder translates at each validation, for BLEU. 0: none, and no "
        "sample outputs in the log of any model.",
        Role.RESUMABLE | Role.INCIDENTAL,
        at_least=0,
    )
    select: str = field(
        "",
        "Chooses the best checkpoint, whose weights are scored and loaded: min:METRIC or "
        "max:METRIC of validation, or last. Empty: the lowest loss, or in a sweep the best "
        "--metric.",
        Role.SCORING,
    )
    checkpoint_every: int = field(1000, "Steps between checkpoints.", Role.BOOKKEEPING, at_least=1)
    checkpoint_minutes: float = field(
        10.0, "The longest time between checkpoints, in minutes.", Role.BOOKKEEPING, above=0
    )
    keep_checkpoints: int = field(
        2,
        "How many of the latest checkpoints to keep, beside the best one.",
        Role.BOOKKEEPING,
        at_least=1,
    )
    keep_every: int | None = field(
        None,
        "Save a checkpoint at each step that is a multiple of this, and never delete it.",
        Role.BOOKKEEPING,
        at_least=1,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(budgets := [name for name in BUDGETS if getattr(self, name)]) > 1:
            raise ConfigError(
                f"train.{budgets[0]} and train.{budgets[1]} both say how long the run is: clear "
                f"one, as with --train.{budgets[0]}="
            )
        if self.objective not in (None, *OBJECTIVE_SPECS):
            names = ", ".join(OBJECTIVE_SPECS)
            raise ConfigError(f"train.objective must be one of {names}, not {self.objective!r}")
        if self.select not in ("", "last"):
            object.__setattr__(self, "select", str(Ranking(self.select, "train.select")))

    def lengthened(self, length: int) -> int:
        """The positions that a row of `length` has in training, once its tokens are split."""
        return length + math.ceil(self.split_rate * length)

    @property
    def budget(self) -> str | None:
        """The name of the field from which `steps` is worked out, if any."""
        return budget_among({f"train.{name}": value for name, value in vars(self).items()})

    @property
    def counts_epochs(self) -> bool:
        """Whether only the data can tell how many steps the run has."""
        return self.budget in ("train.epochs", "train.scaled_epochs")

    @property
    def eval_interval(self) -> int:
        """`eval_every`, or less in a run sized to a small corpus, which overfits before its end."""
        is_sized = self.budget == "train.scaled_epochs"
        return min(self.eval_every, math.ceil(self.steps / 8)) if is_sized else self.eval_every


def budget_among(values: Mapping[str, Any]) -> str | None:
    """The dotted name of the field that sets the run's length in place of `train.steps`, if any.

    `scaled_epochs` counts only if no other budget is set and the user has not chosen `train.steps`.
    """
    names = [*BUDGETS, "scaled_epochs"] if isinstance(values["train.steps"], Suggested) else BUDGETS
    return next((f"train.{name}" for name in names if values[f"train.{name}"]), None)


@dataclasses.dataclass(frozen=True, kw_only=True)
class DecodeConfig(Section):
    """The search for a translation or a continuation. The defaults are the paper's."""

    section = "decode"
    roles = Role.SCORING

    beam_size: int = field(
        4,
        "Hypotheses that beam search keeps for each input. 1: greedy decoding.",
        at_least=1,
        at_most=1024,
    )
    length_penalty: float = field(
        0.6,
        "Beam search's length penalty: the α in the ((5 + length) / 6)^α that divides a "
        "hypothesis's log-probability.",
        at_least=0,
    )
    max_new_tokens: int | None = field(
        None,
        "The most tokens in an output. Unset: for a translation, by the corpus's ratio of target "
        "to source lengths, and 200 after a prompt.",
        at_least=1,
        at_most=MOST_NEW_TOKENS,
    )
    min_new_tokens: int | None = field(
        None,
        "The fewest tokens that an output must have before the end token (EOS) may come.",
        at_least=0,
        at_most=MOST_NEW_TOKENS,
    )
    no_repeat_ngram_size: int = field(
        0, "Forbid any n-gram of this many tokens to occur twice. 0: off.", at_least=0, at_most=1024
    )
    repetition_penalty: float = field(
        1.0,
        "Above 1, tokens that have already occurred, in the prompt too, become less likely. 1: "
        "off.",
        above=0,
    )
    temperature: float = field(
        0.0,
        "Above 0, sample each token from softmax(logits / temperature). 0: greedy decoding or "
        "beam search.",
        at_least=0,
    )
    top_k: int | None = field(
        None,
        "Top-k sampling: sample from only this many most probable tokens. Unset: all.",
        at_least=1,
    )
    top_p: float = field(
        1.0,
        "Nucleus (top-p) sampling: sample from the fewest tokens that together have this much "
        "probability. 1: all.",
        above=0,
        at_most=1,
    )
    seed: int = field(0, "The random seed for sampling.", at_least=0, below=2**31)
    stop: tuple[str, ...] = field(
        (),
        "Stop sequences: an output ends before the first of these strings. Write a JSON list, as "
        'in ["\\n", ", "], for commas and line breaks. Special tokens are not part of the text.',
    )
    num_outputs: int | None = field(
        None,
        "Give an n-best list of this length, or this many samples, each with its score.",
        at_least=1,
        at_most=1024,
    )
    max_source_tokens: int | None = field(
        None,
        "A source with more tokens than this is translated in pieces. Unset: the longest source "
        "in training, or an imported model's context length.",
        at_least=2,
    )
    batch_size: int = field(
        64,
        "The most inputs that are decoded at once. Past 8 beams it falls in proportion, which "
        "bounds the KV cache.",
        at_least=1,
    )

    def __post_init__(self) -> None:
        if isinstance(self.stop, str):
            object.__setattr__(self, "stop", (self.stop,))
        super().__post_init__()
        if "" in self.stop:
            raise ConfigError("decode.stop cannot hold an empty string")
        if (count := self.num_outputs or 1) > self.beam_size and not self.temperature:
            raise ConfigError(
                f"decode.num_outputs={count} is more than decode.beam_size={self.beam_size}: raise "
                "that for an n-best list, or set decode.temperature to draw samples"
            )

    @property
    def samples(self) -> int:
        """How often a line is decoded: once for each output if tokens are drawn."""
        return (self.num_outputs or 1) if self.temperature else 1

    @property
    def beams(self) -> int:
        """The hypotheses for a line: `beam_size`, or one if tokens are drawn."""
        return 1 if self.temperature else self.beam_size

    @property
    def lines_at_once(self) -> int:
        """`batch_size`, or so many fewer lines that a wide beam needs no more memory."""
        return max(1, self.batch_size * 8 // max(8, self.beams))


@dataclasses.dataclass(frozen=True, kw_only=True)
class MeshConfig(Section):
    """How the devices share the work. The three sizes multiply to the number of devices."""

    section = "mesh"
    roles = Role.RESUMABLE | Role.INCIDENTAL

    data: int | None = field(
        None,
        "Data parallelism: replicas of the model, each with a part of the batch. Unset: as many "
        "as the devices allow.",
        at_least=1,
    )
    fsdp: int = field(
        1,
        "Fully sharded data parallelism (FSDP): devices over which both the batch and the stored "
        "weights are sharded.",
        at_least=1,
    )
    tensor: int = field(
        1,
        "Tensor parallelism: devices over which each layer's heads and hidden units are sharded.",
        at_least=1,
    )
