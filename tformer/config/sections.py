"""The sections of an experiment that say how to train a model and decode with it."""

import dataclasses
import math
import re
from collections.abc import Mapping
from typing import Any, Literal

from tformer.config.fields import Overrides, Section, Suggested, field, field_specs
from tformer.config.objectives import OBJECTIVE_SPECS
from tformer.config.ranking import Ranking
from tformer.config.roles import Role
from tformer.errors import ConfigError

MOST_NEW_TOKENS = 65536
BUDGETS = ("tokens", "epochs", "branch_steps")  # Of `train`: each takes the place of its `steps`.
SET_NAME = (
    r"[\w-]{1,64}"  # Of a source or a validation set. It is part of metrics' and files' names.
)
SPLIT_FIELDS = ("data.train", "data.valid", "data.test")
_WITH_BETAS = {"name": ("adam", "adamw", "muon", "lion")}


@dataclasses.dataclass(frozen=True, kw_only=True)
class DataConfig(Section):
    """Where the text is."""

    section = "data"

    dir: str = field(
        "",
        "The folder or URL from which relative names start.",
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
        "The test text, or several sets, scored once at the end. Empty: none.",
        Role.RESUMABLE | Role.SPLITTING | Role.PER_SOURCE,
    )
    source: str = field(
        "",
        "What is translated, or the prompt: a column's name or number, or a file's extension.",
        Role.READING | Role.PER_SOURCE,
    )
    target: str = field(
        "",
        "The same for the translation, the completion, or the only text.",
        Role.READING | Role.PER_SOURCE,
    )
    label: str = field(
        "",
        "The column of labels, to classify a text or a pair of source and target. Unset: label.",
        Role.READING | Role.PER_SOURCE,
    )
    mixture: tuple[Overrides, ...] = field(
        (),
        "Sources to train on, each as a name and the data.* fields in which it differs, as in "
        '[{"name": "code", "train": "code.jsonl", "target": "content"}, {"train": "books/"}].',
        Role.READING | Role.SPLITTING,
    )
    weights: tuple[float, ...] = field(
        (),
        "Each source's share of the target tokens, as in 3,1: for data.mixture, or else for the "
        "names in data.train. Unset: by their sizes.",
        Role.TRACED,
        at_least=0,
    )
    context: int | None = field(
        None,
        "Most tokens that a trained model with one stack reads at once. Unset: max_length, or that "
        "of train.init_from if it is more.",
        at_least=2,
    )
    prefix: str = field(
        "",
        "Put before each source that an encoder-decoder reads, such as T5's task.",
        Role.PER_SOURCE,
    )
    bleu_tokenizer: Literal["auto", "13a", "intl", "zh", "char", "none"] = field(
        "auto",
        "How sacreBLEU splits words. auto: by the references' script. none: at spaces.",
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
        "Overrules the files' extensions. In csv, quotes enclose cells; in tsv, they are text.",
        Role.READING | Role.PER_SOURCE,
    )
    delimiter: str = field(
        "",
        "Between a table's cells. Empty: the header or the format decides.",
        Role.READING | Role.PER_SOURCE,
    )
    encoding: str = field(
        "utf-8",
        "The encoding of every file that has no byte-order mark.",
        Role.READING | Role.PER_SOURCE,
    )
    documents: Literal["files", "lines"] = field(
        "files",
        "Whether plain text runs on through each file, or each line stands alone.",
        Role.READING | Role.PER_SOURCE,
    )
    verbatim: bool = field(
        False,
        "Give an encoder-decoder its text as it is: not stripped, and not in Unicode's NFC. An "
        "imported model always reads so.",
        Role.READING,
    )
    held_out: float | None = field(
        None,
        "The share held out if data.valid is empty. Unset: 5%, up to a cap.",
        Role.SPLITTING | Role.PER_SOURCE,
        above=0,
        below=1,
    )
    keep_overlap: bool = field(
        False,
        "Train on pairs and documents that are in the validation or test text too.",
        Role.SPLITTING,
    )
    max_rows: int | None = field(
        None,
        "Train on this many first rows. It does not change what is held out.",
        Role.SPLITTING | Role.PER_SOURCE,
        at_least=1,
        at_most=10**18,
    )
    max_length: int = field(
        Suggested(128),
        "Target positions in a packed row. Training drops a longer pair, and cuts documents up.",
        at_least=2,
        at_most=2**20,
    )
    checksums: tuple[str, ...] = field(
        (), "NAME=SHA256 for each file to download from data.dir.", Role.RESUMABLE | Role.INCIDENTAL
    )
    commits: tuple[str, ...] = field(
        (),
        "NAME[@REVISION]=COMMIT for each hub data set. A run fills it in at its first read.",
        Role.BOOKKEEPING | Role.READING,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        try:
            "text".encode(self.encoding)
        except (LookupError, ValueError):
            raise ConfigError(
                f"data.encoding={self.encoding!r} is unknown: try utf-8, cp1252 or utf-16-le"
            ) from None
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
        """The section as each source of `mixture` has it. Without one, just this."""
        fields = ({key: x for key, x in each.items() if key != "name"} for each in self.mixture)
        return [dataclasses.replace(self, mixture=(), weights=(), **x) for x in fields] or [self]

    @property
    def prefixes(self) -> tuple[str, ...]:
        """Those by which the sources of `mixture` are told apart, if they are."""
        found = tuple(dict.fromkeys(each.prefix for each in self.mixed))
        return found if len(found) > 1 else ()

    def source_like(
        self, prefix: str | None, source: str | None, target: str | None
    ) -> "DataConfig":
        """The one of `mixed` that has this prefix, or else these columns, or else the first."""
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
        "bpe", "Byte-level subwords, or a token for each character and bytes for unseen ones."
    )
    vocab_size: int = field(
        37000,
        "Most tokens to learn, counting 256 bytes and the special tokens.",
        at_least=260,
        below=2**24,
    )
    max_characters: int | None = field(
        50_000_000, "Learn from this much of the start of data.train. Unset: all.", at_least=1
    )
    file: str = field("", "A tokenizer.json to use, in place of learning one.", Role.LOCAL)


@dataclasses.dataclass(frozen=True, kw_only=True)
class OptimizerConfig(Section):
    """How gradients become updates. The defaults are the paper's."""

    section = "optimizer"
    roles = Role.RECIPE

    name: Literal["adam", "adamw", "muon", "sgd", "lion", "adafactor"] = field(
        "adam", "Muon updates the blocks' matrices, and leaves the rest to NAdamW."
    )
    learning_rate: float = field(7e-4, "The schedule's peak.", Role.TRACED, at_least=0)
    rate_scales: tuple[str, ...] = field(
        (),
        "PATH=FACTOR multiplies the rate of some parameters, as in embedding=10,"
        "*/feed_forward=0.5. The last that fits counts.",
        Role.TRACED,
    )
    schedule: Literal["inverse_sqrt", "cosine", "linear", "wsd", "constant"] = field(
        "inverse_sqrt",
        "The decay after warm-up. Cosine, linear and wsd (warmup, stable, decay) end with the run.",
        Role.TRACED,
    )
    warmup_steps: int = field(4000, "Steps of linear rise to the peak.", Role.TRACED, at_least=0)
    decay_steps: int | None = field(
        None,
        "The last steps, over which wsd falls linearly. Unset: a fifth of the run.",
        Role.TRACED,
        only_for={"schedule": ("wsd",)},
        at_least=1,
    )
    decay_floor: float = field(
        0.0,
        "The share of the peak that the rate decays to.",
        Role.TRACED,
        only_for={"schedule": ("inverse_sqrt", "cosine", "linear", "wsd")},
        at_least=0,
        at_most=1,
    )
    weight_decay: float = field(
        0.0,
        "Decoupled decay of matrices and embeddings, for all but adam.",
        Role.TRACED,
        at_least=0,
    )
    momentum: float | None = field(
        None,
        "That of Muon or SGD. Unset: 0.95 and 0.9.",
        only_for={"name": ("muon", "sgd")},
        at_least=0,
        below=1,
    )
    beta1: float = field(
        0.9,
        "Adam's decay of the mean gradient, or Lion's β1.",
        only_for=_WITH_BETAS,
        at_least=0,
        below=1,
    )
    beta2: float = field(
        0.98,
        "Adam's decay of the mean squared gradient, or Lion's β2.",
        only_for=_WITH_BETAS,
        at_least=0,
        below=1,
    )
    epsilon: float = field(
        1e-9, "Added to Adam's denominator.", only_for={"name": ("adam", "adamw", "muon")}, above=0
    )
    clip_norm: float = field(0.0, "Largest global norm of the gradient. 0: no limit.", at_least=0)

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
    """The training loop."""

    section = "train"
    roles = Role.RECIPE

    objective: str | None = field(
        None,
        f"What the model learns: one of {', '.join(OBJECTIVE_SPECS)}. "
        "Unset: classification with labels, and else by its stacks.",
    )
    steps: int = field(
        Suggested(100_000), "Updates in all. Raise it to continue a run.", Role.BUDGET, at_least=1
    )
    tokens: int | None = field(
        None,
        "In place of train.steps: target positions in all, as train.batch_tokens counts them.",
        Role.BUDGET,
        at_least=1,
        at_most=10**18,
    )
    epochs: float | None = field(
        None,
        "In place of train.steps: passes over the training data.",
        Role.BUDGET,
        above=0,
        at_most=10**9,
    )
    scaled_epochs: float | None = field(
        None,
        "Sizes the run to its corpus, if nothing else sets its length: this many epochs of a "
        "million tokens, and 1/√n as many of n million.",
        Role.BUDGET,
        above=0,
        at_most=10**6,
    )
    batch_tokens: int = field(
        25_000,
        "Target positions in a step, with padding; rounded down to whole rows.",
        at_least=1,
        at_most=2**27,
    )
    micro_batches: int = field(
        1,
        "Accumulate a step's gradient over this many parts, to save memory.",
        Role.TRAINING | Role.INCIDENTAL,
        at_least=1,
    )
    label_smoothing: float = field(
        0.1, "Share of a target's probability spread over all tokens.", at_least=0, below=1
    )
    z_loss: float = field(
        0.0, "Weight of log²(Σ exp(logit)) in the loss, which keeps the logits small.", at_least=0
    )
    token_dropout: float = field(
        0.0, "Share of the tokens read that are hidden from the model.", at_least=0, below=1
    )
    r_drop: float = field(
        0.0,
        "R-Drop: the weight of the KL divergence between two passes with different dropout.",
        at_least=0,
    )
    mask_rate: float = field(
        0.15, "Share of the tokens that a model without a decoder must fill in.", above=0, below=1
    )
    average_decay: float = field(
        0.0,
        "Evaluate and keep a moving average of the weights with this decay. 0: off.",
        at_least=0,
        below=1,
    )
    init_from: str = field(
        "",
        "A run, RUN@STEP, a Hugging Face folder or a hub id: its model, tokenizer and weights.",
        Role.LOCAL | Role.OF_WEIGHTS,
    )
    branch_from: str = field(
        "",
        "RUN@STEP: go on from that step in a new run, with its optimizer state and its place in "
        "the data.",
        Role.LOCAL | Role.TRACED,
    )
    branch_steps: int | None = field(
        None,
        "In place of train.steps: end a branch this many steps after it began.",
        Role.BUDGET,
        at_least=1,
    )
    freeze: tuple[str, ...] = field(
        (),
        "Paths of parameters that stay as they are, such as encoder, */feed_forward or the layers "
        "decoder/[0-3].",
    )
    lora_rank: int | None = field(
        None,
        "Freeze the model, and train LoRA adapters of this rank, with any new head.",
        Role.OF_WEIGHTS,
        at_least=1,
        at_most=2**14,
    )
    lora_scale: float = field(
        2.0, "Multiplies the adapters' output: α / rank in peft.", Role.OF_WEIGHTS, above=0
    )
    lora_paths: tuple[str, ...] = field(
        (),
        "The matrices that LoRA adapts, as in */query,*/value. Unset: all in the blocks.",
        Role.OF_WEIGHTS,
    )
    base_dtype: Literal["float32", "bfloat16"] = field(
        "float32", "The dtype in which LoRA keeps the frozen weights.", Role.OF_WEIGHTS
    )
    seed: int = field(
        0, "Seeds the weights, the batches and dropout.", Role.TRACED, at_least=0, below=2**31
    )
    precision: Literal["auto", "float32", "bfloat16"] = field(
        "auto",
        "The dtype of activations. auto: bfloat16 where the processor has it.",
        Role.ARITHMETIC,
    )
    implementation: Literal["auto", "plain", "tuned", "blockwise", "cudnn", "splash"] = field(
        "auto",
        "The kernels. The last three are tuned, with that attention; auto picks by device.",
        Role.ARITHMETIC,
    )
    remat: bool = field(
        False,
        "Compute each block again in the backward pass, to save memory.",
        Role.RESUMABLE | Role.INCIDENTAL,
    )
    profile_after: int | None = field(
        None,
        "After this many steps of a launch, trace three into tensorboard/.",
        Role.BOOKKEEPING,
        at_least=1,
    )
    log_every: int = field(
        100, "Steps between rows of training metrics.", Role.BOOKKEEPING, at_least=1
    )
    diagnostics: bool = field(
        False,
        "Add to those rows each layer's gradient, update and activations, and attention's entropy "
        "and largest score.",
        Role.BOOKKEEPING,
    )
    eval_every: int = field(
        1000,
        "Steps between validations.",
        Role.TRAINING | Role.TRACED | Role.INCIDENTAL,
        at_least=1,
    )
    eval_samples: int = field(
        64,
        "Lines translated at each validation, for BLEU. 0: no examples in the log.",
        Role.RESUMABLE | Role.INCIDENTAL,
        at_least=0,
    )
    select: str = field(
        "",
        "The step whose weights are scored and loaded: min:METRIC or max:METRIC of validation, or "
        "last. Empty: the lowest loss, or in a sweep the best --metric.",
        Role.SCORING,
    )
    checkpoint_every: int = field(1000, "Steps between checkpoints.", Role.BOOKKEEPING, at_least=1)
    checkpoint_minutes: float = field(
        10.0, "Longest time between checkpoints.", Role.BOOKKEEPING, above=0
    )
    keep_checkpoints: int = field(
        2, "Latest checkpoints to keep, beside the best.", Role.BOOKKEEPING, at_least=1
    )
    keep_every: int | None = field(
        None,
        "Save each step that is a multiple of this, and keep it for good.",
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

    @property
    def budget(self) -> str | None:
        """The name of the field from which `steps` is worked out, if any."""
        return budget_among({f"train.{name}": value for name, value in vars(self).items()})

    @property
    def passes(self) -> int:
        """How often a step runs the model on each row: twice under R-Drop."""
        return 2 if self.r_drop else 1

    @property
    def counts_epochs(self) -> bool:
        """Whether only the data can tell how many steps the run has."""
        return self.budget in ("train.epochs", "train.scaled_epochs")


def budget_among(values: Mapping[str, Any]) -> str | None:
    """`TrainConfig.budget` of values by dotted name. `scaled_epochs` yields to any other length."""
    names = [*BUDGETS, "scaled_epochs"] if isinstance(values["train.steps"], Suggested) else BUDGETS
    return next((f"train.{name}" for name in names if values[f"train.{name}"]), None)


def masked_share(mask_rate: float, format_1: bool) -> float:
    """The share of tokens that validation masks: the same at any rate, so that runs compare."""
    return mask_rate if format_1 else TrainConfig.mask_rate


@dataclasses.dataclass(frozen=True, kw_only=True)
class DecodeConfig(Section):
    """The search for a translation or a continuation. The defaults are the paper's."""

    section = "decode"
    roles = Role.SCORING

    beam_size: int = field(4, "Hypotheses kept for a line. 1: greedy.", at_least=1, at_most=1024)
    length_penalty: float = field(
        0.6, "The α in the ((5 + length) / 6)^α that divides a log-probability.", at_least=0
    )
    max_new_tokens: int | None = field(
        None,
        "Most tokens in an output. Unset: by the corpus's ratio of lengths, or 200 after a prompt.",
        at_least=1,
        at_most=MOST_NEW_TOKENS,
    )
    min_new_tokens: int | None = field(
        None, "No end token comes before this many others.", at_least=0, at_most=MOST_NEW_TOKENS
    )
    no_repeat_ngram_size: int = field(
        0, "No n-gram of this many tokens occurs twice. 0: off.", at_least=0, at_most=1024
    )
    repetition_penalty: float = field(
        1.0, "Above 1, tokens that have occurred, in a prompt too, become less likely.", above=0
    )
    temperature: float = field(
        0.0, "Above 0: no search, but draws from softmax(logits / temperature).", at_least=0
    )
    top_k: int | None = field(None, "Draw from this many most probable tokens.", at_least=1)
    top_p: float = field(
        1.0, "Draw from the fewest tokens that have this much probability.", above=0, at_most=1
    )
    seed: int = field(0, "Seeds the draws.", at_least=0, below=2**31)
    stop: tuple[str, ...] = field(
        (),
        'An output ends before the first of these strings. Write a JSON list, as in ["\\n", ", "], '
        "for commas and line breaks.",
    )
    num_outputs: int | None = field(
        None,
        "Give an n-best list of this length, or this many samples, each with its score.",
        at_least=1,
        at_most=1024,
    )
    max_source_tokens: int | None = field(
        None,
        "A longer source is translated in pieces. Unset: the longest in training, or an import's "
        "context.",
        at_least=2,
    )
    batch_size: int = field(
        64, "Most lines decoded at once; fewer in proportion past 8 beams.", at_least=1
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
    """How the devices share the work. The three sizes multiply to their count."""

    section = "mesh"
    roles = Role.RESUMABLE | Role.INCIDENTAL

    data: int | None = field(
        None, "Copies of the model, each with part of the batch. Unset: all that fit.", at_least=1
    )
    fsdp: int = field(1, "Devices that split both the batch and the stored weights.", at_least=1)
    tensor: int = field(1, "Devices that split each layer's heads and hidden units.", at_least=1)
