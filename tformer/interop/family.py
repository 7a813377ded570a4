"""Describes a family of Hugging Face models by tables, which import and export both follow."""

import dataclasses
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tformer.config.model import ModelConfig
from tformer.errors import ConfigError

Values = dict[str, Any]
Flat = dict[str, np.ndarray]  # Parameters by their paths, or tensors by their names.

# tformer's name for each activation of Hugging Face. An export writes the first spelling of each.
ACTIVATIONS = {
    **{"relu": "relu", "gelu": "gelu", "gelu_python": "gelu", "silu": "silu", "swish": "silu"},
    **dict.fromkeys(("gelu_new", "gelu_pytorch_tanh", "gelu_fast"), "gelu_tanh"),
    "relu2": "squared_relu",
}
_MULTI_LABEL = "multi_label_classification"
# Keys that `transformers` reads in any family, and that would change the arithmetic.
_UNSET_IN_ALL = (
    *("attention_chunk_size", "kv_sharing_modes", "per_layer_config"),
    *("quantization_config", "transformers_weights"),
)


class Classifier(NamedTuple):
    """The names of a family's …ForSequenceClassification class and of its head's modules.

    `stem` is the start of the class's name, and `activation` is the pooler's. `wrapper` is the
    module that holds the rest of the model, if the family's other classes have none.
    """

    stem: str
    output: str = "score"
    pooler: str = ""
    activation: str = "none"
    wrapper: str = ""

    @property
    def architecture(self) -> str:
        """The name of the class in `transformers`."""
        return f"{self.stem}ForSequenceClassification"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Family:
    """How one `model_type` of `transformers` maps to tformer's config and parameters.

    Here a "key" is one of the family's `config.json`, and a "field" is one of `ModelConfig`.
    """

    model_type: str
    architecture: str
    tokenizer_class: str  # The default, for a folder that names no tokenizer class.
    overrules_tokenizer_class: bool = False  # Whether it also replaces a class that is named.
    traits: Values  # Fields that are the same in the whole family.
    keys: dict[str, tuple[str, Any]]  # Each key's field, and the key's default.
    # The key that each alias stands for. If a config has both, the alias wins.
    aliases: dict[str, str] = dataclasses.field(default_factory=dict)
    fixed: Values  # Keys that change the arithmetic, each with the one value that is supported.
    token_ids: Values  # The defaults of the keys that name special tokens.
    # What does not map one to one: further fields from all keys, and further keys from a config.
    read_rest: Callable[[Values], Values] = lambda keys: {}
    write_rest: Callable[[ModelConfig], Values] = lambda config: {}
    # The fields that may differ between the blocks, from all keys and a block's index.
    read_block: Callable[[Values, int], Values] | None = None

    # Hugging Face's name for each of tformer's parameters or modules. {} is a block's index, and a
    # second {} an expert's. A name such as "gated_expand" holds only for that kind of feed-forward.
    names: dict[str, str]
    prefix: str  # The start of the tensors' names, which a checkpoint of the base model lacks.
    # For a tensor's name, the names of its tied copies.
    copies: dict[str, tuple[str, ...]] = dataclasses.field(default_factory=dict)
    skipped: str  # A pattern for the tensors that play no part in the logits.
    # A pattern for the tensors of an encoder's head, which may be absent as a whole.
    head: str = ""
    with_head: str = ""  # A pattern for the `architectures` that must have that head.
    optional_rows: tuple[str, ...] = ()  # Vectors that are stored as [1, n], and zero if absent.
    classifier: Classifier | None = None
    # Where the queries, keys and values lie in a tensor that holds all three.
    fused: Callable[[ModelConfig], Sequence[np.ndarray]] | None = None
    transposed: bool = True  # Whether a block's matrices are [outputs, inputs].
    scale_offset: float = 0  # What a norm adds to its stored scale.
    # How many rows at the start of the table of learned positions are never read.
    unused_positions: Callable[[Values], int] = lambda keys: 0
    counts_unused: bool = False  # Whether `max_position_embeddings` includes those rows.
    sines_first: bool = False  # Whether all sines come before all cosines, not interleaved.

    # Only an export reads the rest.
    pad_id: int | None = None  # The family suits only a tokenizer that pads with this token.
    any_head_count: bool = False  # Whether `num_heads` need not divide `d_model`.
    pads_with_start: bool = False  # Whether converters take the padding token for the start token.
    # Rewrites the parameters as the family needs them, given the start token.
    adapt: Callable[[Flat, ModelConfig, int], tuple[Flat, ModelConfig]] | None = None
    computed: Callable[[ModelConfig], Flat] = lambda config: {}  # Tensors that are not learned.

    @property
    def stacks(self) -> tuple[bool, bool]:
        """Whether the family's models have an encoder, and whether they have a decoder."""
        return self.traits.get("encoder_layers") != 0, self.traits.get("decoder_layers") != 0

    def read(self, given: Mapping[str, Any]) -> ModelConfig:
        """The `ModelConfig` that the contents of a `config.json` describe."""
        keys = self.with_defaults(given)
        encodes, decodes = self.stacks
        implied = {"is_causal": None if encodes and decodes else decodes}
        implied["is_encoder_decoder"] = encodes and decodes
        for key, value in (dict.fromkeys(_UNSET_IN_ALL) | implied | self.fixed).items():
            if keys.get(key) not in (None, value):
                raise unsupported(key, keys[key], [value])
        fields, origins = dict[str, Any](), dict[str, str]()
        for key, (field, _) in self.keys.items():
            value = activation(key, keys[key]) if field == "activation" else keys[key]
            if fields.setdefault(field, value) != value:
                other = origins[field]
                raise ConfigError(f"{key}={value} is not supported beside {other}={keys[other]}")
            origins[field] = key
        fields = self.traits | fields | self.read_rest(keys) | self._read_labels(keys)
        if self.read_block:
            # Making a config validates the depth before it is looped over.
            depth = ModelConfig(decoder_layers=fields["decoder_layers"]).decoder_layers
            fields |= _as_pattern([self.read_block(keys, layer) for layer in range(depth)])
        config = ModelConfig(**fields)
        self._check_windows(keys, config)
        rows = config.max_positions - self.counts_unused * self.unused_positions(keys)
        return dataclasses.replace(config, max_positions=rows)

    def _read_labels(self, keys: Values) -> Values:
        if not (self.classifier and "ForSequenceClassification" in str(keys.get("architectures"))):
            return {}
        named = {int(number): str(x) for number, x in (keys.get("id2label") or {}).items()}
        if not 0 < (count := len(named) or keys.get("num_labels", 2)) <= 2**20:
            raise ConfigError(f"num_labels={count} is not supported")
        return {
            "labels": [named.get(number, f"LABEL_{number}") for number in range(count)],
            "pooler": self.classifier.activation,
            "multi_label": keys.get("problem_type") in (_MULTI_LABEL, "regression"),
        }

    def _write_labels(self, config: ModelConfig) -> Values:
        if not (self.classifier and config.labels):
            return {}
        return {
            "architectures": [self.classifier.architecture],
            "id2label": dict(enumerate(config.labels)),
            "label2id": {label: number for number, label in enumerate(config.labels)},
            **({"problem_type": _MULTI_LABEL} if config.multi_label else {}),
        }

    def _check_windows(self, keys: Values, config: ModelConfig) -> None:
        """Refuses a sliding window or `layer_types` that the config does not follow.

        The KV cache of `transformers` follows these keys even in a family that has no windows.
        """
        window = keys.get("sliding_window") or config.max_positions
        if not self.read_block and window < config.max_positions:
            raise unsupported("sliding_window", window, [None])
        for layer, kind in enumerate(keys.get("layer_types") or ()):
            if kind != (own := layer_type(config.block_config(layer))):
                raise unsupported("layer_types", kind, [own])

    def write(self, config: ModelConfig, token_ids: Values) -> Values:
        """The `config.json` nearest to `config`. Reading it back shows what it cannot express."""
        keys = {key: getattr(config, field) for key, (field, _) in self.keys.items()}
        for key, (field, _) in self.keys.items():
            if field == "activation":
                keys[key] = their_activation(config)
            elif field == "max_positions" and self.counts_unused:
                keys[key] += self.unused_positions(self.token_ids | token_ids)
        about = {"architectures": [self.architecture], "model_type": self.model_type}
        about |= self._write_labels(config)
        return about | keys | self.fixed | self.write_rest(config) | self.token_ids | token_ids

    def with_defaults(self, given: Mapping[str, Any]) -> Values:
        """The keys of a `config.json`, with the family's defaults added and aliases resolved."""
        defaults = {key: default for key, (_, default) in self.keys.items()} | self.token_ids
        overruled = {key: given[alias] for alias, key in self.aliases.items() if alias in given}
        return defaults | {**given} | overruled

    def name_of(self, path: str) -> str:
        """The Hugging Face name of the tensor that holds the parameter at `path`."""
        module, _, leaf = path.rpartition("/")
        ending = "bias" if leaf == "bias" else "weight"
        if self.classifier and module in ("classifier", "pooler"):
            head = self.classifier
            return f"{head.pooler if module == 'pooler' else head.output}.{ending}"
        return self.names.get(path) or f"{self.names[module]}.{ending}"

    def bare(self, name: str) -> str:
        """A tensor's name as all checkpoints share it: no `prefix`, and no "gamma" or "beta"."""
        name = re.sub(r"(?<=LayerNorm\.)beta$", "bias", name.removeprefix(self.prefix))
        return re.sub(r"(?<=LayerNorm\.)gamma$", "weight", name)


def _as_pattern(blocks: list[Values]) -> Values:
    """The values that all blocks share, and the shortest pattern that gives them the others."""
    shared = {
        name: x for name, x in blocks[0].items() if all(each.get(name) == x for each in blocks)
    }
    own = [{name: x for name, x in each.items() if name not in shared} for each in blocks]
    period = next(n for n in range(1, len(own) + 1) if own[n:] == own[:-n])
    return shared | {"pattern": own[:period] if period > 1 else []}


def decoder_blocks(config: ModelConfig) -> list[ModelConfig]:
    """The config of each of the decoder's blocks."""
    return [*map(config.block_config, range(config.decoder_layers))]


def is_sliding(keys: Values, layer: int, *, by_default: bool) -> bool:
    """Whether `layer_types` gives a block a sliding window, or `by_default` without that key."""
    if (kinds := keys.get("layer_types")) is None:
        return by_default
    if len(kinds) != (depth := keys["num_hidden_layers"]):
        raise ConfigError(f"layer_types has {len(kinds)} entries, for num_hidden_layers={depth}")
    return kinds[layer] == "sliding_attention"


def write_windows(config: ModelConfig) -> Values:
    """`sliding_window` and `layer_types`, for a family with one window size for some blocks."""
    each = decoder_blocks(config)
    window = next((block.window for block in each if block.window), None)
    return {"sliding_window": window, "layer_types": [*map(layer_type, each)]}


def layer_type(block: ModelConfig) -> str:
    """A block's entry in the `layer_types` of a Hugging Face config."""
    return "sliding_attention" if block.window else "full_attention"


def activation(key: str, name: Any) -> str:
    """tformer's name for an activation that a Hugging Face config names."""
    if name not in list(ACTIVATIONS):
        raise unsupported(key, name, list(ACTIVATIONS))
    return ACTIVATIONS[name]


def their_activation(config: ModelConfig) -> str:
    """The name that a Hugging Face config gives the model's activation."""
    return next(name for name, ours in ACTIVATIONS.items() if ours == config.activation)


def unsupported(key: str, value: Any, known: list) -> ConfigError:
    """The error for a config value that changes the arithmetic in a way that tformer lacks."""
    return ConfigError(f"{key}={value!r} is not supported, only {', '.join(map(repr, known))}")


def blocks(stack: str, theirs: str, **sublayers: dict[str, str]) -> dict[str, str]:
    """The entries of `Family.names` for a stack's blocks, which Hugging Face lists as `theirs`.

    Each keyword is a sub-layer, with the names of its modules, "norm" and "output_norm" among them.
    """
    return {
        re.sub(
            "/(output_norm|norm)$", r"_\1", f"{stack}/blocks/{sublayer}/{part}"
        ): f"{theirs}.{{}}.{name}"
        for sublayer, parts in sublayers.items()
        for part, name in parts.items()
    }


def attention(pattern: str, parts: str, norm: str) -> dict[str, str]:
    """The Hugging Face names of an attention's modules, as a sub-layer for `blocks`.

    `parts` are the four words that make `pattern` name the query, key, value and output.
    """
    names = zip(("query", "key", "value", "output"), parts.split(), strict=True)
    return {ours: pattern.format(theirs) for ours, theirs in names} | {"norm": norm}
