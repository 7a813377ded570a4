"""`ModelConfig`, the model's architecture, and `Layer`, a variant for one of its slots."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

from tformer.config.fields import (
    FieldValues,
    Role,
    Section,
    as_text,
    code_field,
    field,
    field_specs,
)
from tformer.config.options import frozen_copy
from tformer.errors import ConfigError

# The fields that name a `Layer`, and the names of the built-in ones, which are in `layers/`.
SLOTS = {
    "stack": ("sequential",),
    "block": ("sequential", "parallel", "canon"),
    "mixer": ("attention", "gated_delta"),
    "attention": ("softmax",),
    "feed_forward": ("dense", "gated", "experts"),
    "norm": ("layer", "rms"),
    "positions": ("sinusoidal", "learned", "rotary", "relative", "alibi", "none"),
}
_EXPERTS = {"feed_forward": ("experts",)}


@dataclasses.dataclass(frozen=True)
class Layer:
    """A layer of your own, for one slot of the model. `init(key, config)` makes its parameters.

    | Slot               | `apply(params, config, …, call)` takes | and returns                |
    |--------------------|----------------------------------------|----------------------------|
    | stack              | `x, blocks`                            | an array like `x`          |
    | block              | `x, sublayers`                         | arrays like `x`            |
    | mixer              | `x`                                    | an array like `x`          |
    | attention          | `query, key, value`, with all heads    | [..., heads, queries, d_v] |
    | feed_forward, norm | `x`                                    | an array like `x`          |
    | positions          | `positions, key_positions`             | `Positions`                |

    `cost(config, workload)` returns what one token needs: the FLOPs of the forward pass's matmuls,
    and the bytes that are kept for the backward pass. Either may be None. A figure that a layer
    does not declare is left out for the whole model. `inactive(config)` counts the parameters of a
    feed-forward network or a mixer that one token does not use, as with experts.

    Parameters under the key `buffers` are not trained by gradients. After each training step,
    `update(params, config, statistics)` returns their new values. `statistics` has the mean of
    each value that `apply` gave to `call.add_statistic`.

    >>> tanh = tformer.Layer("tanh", lambda key, config: {}, lambda _, config, x, call: jnp.tanh(x))
    >>> config = tformer.ModelConfig(own_layers=[tanh], norm="tanh")
    """

    name: str
    init: Callable[..., dict[str, Any]]
    apply: Callable[..., Any]
    cost: Callable[..., tuple[float | None, float | None]] | None = None
    inactive: Callable[..., int] = lambda config: 0
    _: dataclasses.KW_ONLY
    update: Callable[..., Any] | None = None


def _slot(name: str, doc: str, **roles: Any) -> Any:
    """Declares a field that names a layer. Its default is the slot's first built-in one."""
    choices = f"One of {', '.join(SLOTS[name])}, or a layer of your own."
    return field(SLOTS[name][0], f"{doc} {choices}", **roles)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelConfig(Section):
    """A Transformer's sizes and traits. The defaults are the paper's base model.

    `own_layers` lists further layers that the slots may name, and one with a built-in layer's name
    takes its place. A run stores only the names. `options` are hyperparameters for those layers: a
    dataclass or a dict, of which the config holds a frozen copy. An experiment puts its own here.
    """

    section = "model"

    vocab_size: int | None = field(
        None,
        "Tokens in the vocabulary. An experiment takes it from its tokenizer.",
        at_least=1,
        at_most=2**30,
        heading="Size and blocks",
    )
    d_model: int = field(
        512,
        "The model's width (hidden size): that of the embeddings and the residual stream.",
        at_least=1,
        at_most=2**20,
    )
    encoder_layers: int = field(
        6,
        "Blocks in the encoder. With a decoder too, the model is an encoder-decoder. 0: a "
        "decoder-only language model.",
        at_least=0,
        at_most=2**12,
    )
    decoder_layers: int = field(
        6,
        "Blocks in the decoder. 0: an encoder-only model, such as a masked language model.",
        at_least=0,
        at_most=2**12,
    )
    stack: str = _slot("stack", "How the encoder or the decoder joins its blocks.")
    block: str = _slot(
        "block",
        "How a block joins its sub-layers: in turn, side by side as in GPT-NeoX, or each after a "
        "short convolution (Canon layers).",
        roles=Role.PER_BLOCK,
    )
    pattern: tuple[FieldValues, ...] = field(
        (),
        "Per-block overrides of model fields, as a JSON list that repeats through each stack. "
        '[{"window": 32}, {}] alternates local and global attention.',
    )
    dropout: float = field(
        0.1,
        "The dropout rate on the embeddings and on each sub-layer's output.",
        Role.RECIPE,
        at_least=0,
        below=1,
    )
    bias: bool = field(True, "Give linear maps and layer norms a bias.")
    zero_init_outputs: bool = field(
        False, "Initialise the last linear map of each sub-layer to zero."
    )
    mup_base_width: int | None = field(
        None,
        "Turns on µP (muP), so that a learning rate tuned at this d_model holds at any other. "
        "Unset: off.",
        at_least=1,
    )

    mixer: str = _slot(
        "mixer",
        "The sub-layer that mixes tokens: self-attention, or Gated DeltaNet, a linear attention "
        "with a state of fixed size.",
        roles=Role.PER_BLOCK,
        heading="Attention",
    )
    num_heads: int = field(
        8, "Attention heads in each block.", at_least=1, at_most=2**14, roles=Role.PER_BLOCK
    )
    num_kv_heads: int | None = field(
        None,
        "Key-value heads. Fewer than num_heads is grouped-query attention (GQA), which shrinks "
        "the KV cache, and 1 is multi-query attention (MQA). Unset: num_heads.",
        at_least=1,
        roles=Role.PER_BLOCK,
    )
    d_k: int | None = field(
        None,
        "Width of a head's queries and keys (head dimension). Unset: d_model / num_heads.",
        at_least=1,
        at_most=2**20,
        roles=Role.PER_BLOCK,
    )
    d_v: int | None = field(
        None,
        "Width of a head's values. Unset: d_model / num_heads.",
        at_least=1,
        at_most=2**20,
        roles=Role.PER_BLOCK,
    )
    attention: str = _slot(
        "attention",
        "The function that turns the heads' queries, keys and values into their outputs.",
        roles=Role.PER_BLOCK,
    )
    attention_dropout: float = field(
        0.0, "The dropout rate on the attention weights.", Role.RECIPE, at_least=0, below=1
    )
    attention_scale: float | None = field(
        None,
        "The factor on the attention scores QKᵀ. Unset: 1/√d_k, or 8/d_k under µP.",
        above=0,
        roles=Role.PER_BLOCK,
    )
    attention_bias: Literal["none", "qkv", "qkvo"] | None = field(
        None,
        "Which of attention's projections Q, K, V and O have a bias. Unset: all or none, as "
        "model.bias says.",
    )
    qk_norm: bool = field(
        False, "QK-norm: apply RMSNorm to each head's queries and keys.", roles=Role.PER_BLOCK
    )
    window: int | None = field(
        None,
        "Sliding-window (local) attention: a token attends only to those fewer than this many "
        "positions away, which also bounds the KV cache. Unset: global attention.",
        at_least=1,
        at_most=2**31 - 1,
        roles=Role.PER_BLOCK,
        only_for={"mixer": ("attention",)},
    )

    feed_forward: str = _slot(
        "feed_forward",
        "The feed-forward network (MLP). gated is SwiGLU with model.activation=silu and GEGLU "
        "with gelu, and experts is a mixture of experts (MoE) of gated networks.",
        roles=Role.PER_BLOCK,
        heading="Feed-forward network and experts",
    )
    d_ff: int = field(
        2048,
        "Hidden width of the feed-forward network, or of each expert.",
        at_least=1,
        at_most=2**24,
        roles=Role.PER_BLOCK,
    )
    activation: Literal["relu", "gelu", "gelu_tanh", "silu", "squared_relu"] = field(
        "relu", "The feed-forward network's activation function.", roles=Role.PER_BLOCK
    )
    num_experts: int | None = field(
        None,
        "Experts in each MoE block. Unset: 8.",
        at_least=1,
        at_most=2**14,
        roles=Role.PER_BLOCK,
        only_for=_EXPERTS,
    )
    active_experts: int | None = field(
        None,
        "Experts that each token uses: the k of MoE's top-k routing. Unset: 2.",
        at_least=1,
        roles=Role.PER_BLOCK,
        only_for=_EXPERTS,
    )
    normalize_routing: bool = field(
        False,
        "Scale the router's weights of a token's active experts to sum to one, as in Mixtral.",
        only_for=_EXPERTS,
    )
    balance_loss: float = field(
        0.01,
        "Weight of each MoE block's auxiliary load-balancing loss.",
        at_least=0,
        only_for=_EXPERTS,
    )

    positions: str = _slot(
        "positions",
        "The positional encoding. rotary is RoPE, relative is T5's relative position bias, and "
        "alibi is ALiBi.",
        heading="Positions",
    )
    max_positions: int = field(
        512,
        "Rows in the table of learned positions, and so the longest sequence that they can encode.",
        at_least=2,
        at_most=2**31 - 1,
    )
    rotary_base: float = field(
        10000.0, "The base (theta) of RoPE's frequencies.", above=1, roles=Role.PER_BLOCK
    )
    rotary_fraction: float = field(
        1.0,
        "The share of each head's features that RoPE rotates. Below 1: partial RoPE.",
        above=0,
        at_most=1,
        roles=Role.PER_BLOCK,
        only_for={"positions": ("rotary",), "mixer": ("attention",)},
    )
    rotary_stretch: float = field(
        1.0,
        "RoPE scaling for a longer context: divides its frequencies by this factor.",
        above=0,
        roles=Role.PER_BLOCK,
    )
    rotary_ramp: tuple[float, ...] = field(
        (),
        "Two wavelengths between which model.rotary_stretch sets in, as in Llama 3's RoPE "
        "scaling: shorter ones stay as they are. Unset: all are stretched.",
        above=0,
        roles=Role.PER_BLOCK,
    )
    relative_buckets: int = field(
        32,
        "Buckets into which T5's relative position bias sorts the distances between tokens.",
        at_least=4,
        at_most=2**20,
    )
    relative_distance: int = field(
        128,
        "The distance from which on T5's relative position bias uses its last bucket.",
        at_least=3,
        at_most=2**24,
    )

    norm: str = _slot(
        "norm", "The normalisation around each sub-layer: LayerNorm or RMSNorm.", heading="Norms"
    )
    norm_placement: Literal["post", "pre", "sandwich"] = field(
        "post",
        "Post-norm normalises after each residual sum, and pre-norm before each sub-layer and "
        "after the stack. Sandwich is pre-norm that also normalises each sub-layer's output.",
    )
    norm_epsilon: float = field(
        1e-5, "The ε that LayerNorm and RMSNorm add under the square root.", above=0
    )

    embedding_scale: float | None = field(
        None,
        "The factor on the input embeddings. Unset: √d_model, or under µP that of the base width.",
        above=0,
        heading="Embeddings and logits",
    )
    token_types: int = field(
        0,
        "Token types (segments) with an embedding each, by which BERT tells the two texts of a "
        "pair apart. 0: none.",
        at_least=0,
        at_most=2**14,
    )
    embedding_norm: bool = field(
        False, "Normalise the sum of token and position embeddings, as BERT does."
    )
    output_transform: bool = field(
        False,
        "Put a linear map, the activation and a norm before the output layer, as in BERT's masked "
        "language model head.",
    )
    logit_scale: float = field(
        1.0,
        "The factor on the input of the output layer (LM head), which scales the logits.",
        above=0,
    )
    logit_bias: bool = field(False, "Give the output layer (LM head) a bias.")
    logit_cap: float | None = field(
        None,
        "Soft-cap the logits at this value, as cap · tanh(logit / cap). Unset: no cap.",
        above=0,
    )
    tie_embeddings: bool = field(
        True, "Weight tying: use the embedding table as the output layer (LM head) too."
    )

    labels: tuple[str, ...] = field(
        (),
        "A classifier's labels, in the order of its logits. Training takes them from the data.",
        heading="Classification",
    )
    pooler: Literal["none", "tanh", "relu"] | None = field(
        None,
        "The activation of the hidden layer in a classifier's head; none leaves that layer out. "
        "Unset: tanh with an encoder, and none without.",
    )
    multi_label: bool = field(
        False,
        "Multi-label classification: give each label a sigmoid, in place of one softmax. Only an "
        "imported model has this.",
    )

    own_layers: Sequence[Layer] = code_field(())
    options: Any = code_field(None)

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "options", frozen_copy(self.options))
        self._check_layers()
        if self.encoder_layers == self.decoder_layers == 0:
            raise ConfigError("model.encoder_layers and model.decoder_layers cannot both be 0")
        if self.token_types and self.decoder_layers:
            raise ConfigError("model.token_types is for a model without a decoder")
        if None in (self.d_k, self.d_v) and self.d_model % self.num_heads:
            raise ConfigError(
                f"model.num_heads={self.num_heads} does not divide model.d_model={self.d_model}: "
                "change one of them, or set model.d_k and model.d_v"
            )
        if self.num_heads % self.key_value_heads:
            raise ConfigError(
                f"model.num_kv_heads={self.num_kv_heads} does not divide "
                f"model.num_heads={self.num_heads}"
            )
        if self.positions == "rotary" and self.key_width % 2:
            raise ConfigError(f"RoPE needs an even model.d_k, not {self.key_width}")
        if (ramp := self.rotary_ramp) and not (len(ramp) == 2 and ramp[0] < ramp[1]):
            raise ConfigError(f"model.rotary_ramp must be two rising numbers, not {ramp}")
        if self.relative_distance <= self.relative_buckets // 2:
            raise ConfigError("model.relative_distance must be over half of model.relative_buckets")
        if self.positions == "rotary" and not self.rotary_width:
            raise ConfigError(
                f"model.rotary_fraction={self.rotary_fraction} turns none of a head's "
                f"{self.key_width} features"
            )
        if self.zero_init_outputs and self.norm_placement == "sandwich":
            raise ConfigError(
                "model.zero_init_outputs cannot go with model.norm_placement=sandwich, whose "
                "second norm would blow the first small outputs up to full size"
            )
        if self.pattern:
            self._check_pattern()
        elif self.experts_per_token > self.expert_count:
            raise ConfigError(
                f"model.active_experts={self.active_experts} is more than the "
                f"{self.expert_count} of model.num_experts"
            )
        self._check_fields_are_read()

    def _check_fields_are_read(self) -> None:
        """Refuses a value that no block's layers would read, such as `num_experts` without MoE."""
        for name, layers in _only_for().items():
            inheriting = [each for each in self.pattern or [FieldValues({})] if name not in each]
            given = [(each[name], [each]) for each in self.pattern if name in each]
            given += [(getattr(self, name), inheriting)] if inheriting else []
            for value, blocks in given:
                is_read = any(name not in self._unread(each) for each in blocks)
                if value != (default := getattr(ModelConfig, name)) and not is_read:
                    readers = " with ".join(f"model.{k}={x}" for k, (x,) in layers.items())
                    cure = f"--model.{name}={'' if default is None else as_text(default)}"
                    raise ConfigError(
                        f"model.{name}={value} would be ignored: it is for {readers}. "
                        f"Choose that, or pass {cure}"
                    )

    def _unread(self, changes: Mapping[str, Any]) -> dict[str, Any]:
        """The fields that no layer reads after these changes, with their defaults.

        A layer of the user's own may read any field. Only tracing it can tell: `models/reading.py`.
        """
        own = [layer.name for layer in self.own_layers]
        return {
            name: getattr(ModelConfig, name)
            for name, layers in _only_for().items()
            for slot, readers in layers.items()
            if changes.get(slot, getattr(self, slot)) not in (*readers, *own)
        }

    def with_layers(self, **changes: Any) -> "ModelConfig":
        """A copy with these changes, and without the settings of the layers that they replace."""
        pattern = [
            {name: x for name, x in each.items() if name not in self._unread(changes | each)}
            for each in changes.get("pattern", self.pattern)
        ]
        unread = [self._unread(changes | each) for each in pattern or [{}]]
        by_none = {name: x for name, x in unread[0].items() if all(name in y for y in unread)}
        changes |= by_none | {"pattern": pattern}
        return dataclasses.replace(self, **changes)

    def _check_layers(self) -> None:
        own = self.own_layers
        if not isinstance(own, list | tuple) or not all(isinstance(each, Layer) for each in own):
            raise ConfigError("model.own_layers must be a list of tformer.Layer")
        object.__setattr__(self, "own_layers", tuple(own))
        names = [layer.name for layer in own]
        if taken := [name for name in names if names.count(name) > 1]:
            raise ConfigError(f"two of model.own_layers are named {taken[0]!r}: rename one")
        for slot, built_in in SLOTS.items():
            if (name := getattr(self, slot)) not in (known := [*built_in, *names]):
                raise ConfigError(f"model.{slot} must be one of {', '.join(known)}, not {name!r}")

    def _check_pattern(self) -> None:
        specs = field_specs(ModelConfig, self.section)
        allowed = [name for name, spec in specs.items() if spec.roles & Role.PER_BLOCK]
        for name in (name for overrides in self.pattern for name in overrides):
            if name not in allowed:
                raise ConfigError(
                    f"model.pattern cannot override {name!r}: a block may have its own "
                    f"{', '.join(allowed)}"
                )
        try:
            heads = {each.num_heads for each in self.block_configs}
        except ConfigError as error:
            raise ConfigError(f"in model.pattern, {error}") from None
        if self.positions == "relative" and heads != {self.num_heads}:
            raise ConfigError(
                "model.pattern cannot override 'num_heads' with relative positions, whose table "
                "of heads all blocks share"
            )

    @property
    def block_configs(self) -> tuple["ModelConfig", ...]:
        """The config that each block of one period of `pattern` sees. Without one, this config."""
        return tuple(map(self.block_config, range(len(self.pattern) or 1)))

    def block_config(self, layer: int) -> "ModelConfig":
        """The config that the block with this index sees."""
        if not self.pattern:
            return self
        return self.with_layers(pattern=(), **self.pattern[layer % len(self.pattern)])

    def own_layer(self, slot: str) -> Layer | None:
        """The layer that the field `slot` names, if that is one of the user's own."""
        return next((each for each in self.own_layers if each.name == getattr(self, slot)), None)

    @property
    def own_slots(self) -> dict[str, set[str]]:
        """For each slot that a layer of the user's own fills in some block, those layers' names."""
        names = {
            slot: {layer.name for each in self.block_configs if (layer := each.own_layer(slot))}
            for slot in SLOTS
        }
        return {slot: found for slot, found in names.items() if found}

    @property
    def is_encoder_decoder(self) -> bool:
        """Whether there is both an encoder and a decoder."""
        return self.encoder_layers > 0 and self.decoder_layers > 0

    @property
    def base_width(self) -> int:
        """`mup_base_width`, or without µP the model's own."""
        return self.mup_base_width or self.d_model

    @property
    def widening(self) -> float:
        """How many times wider than its base the model is; 1 without µP."""
        return self.d_model / self.base_width

    @property
    def input_scale(self) -> float:
        """`embedding_scale`, or its default, which under µP stays that of the base width."""
        return self.embedding_scale or self.base_width**0.5

    @property
    def score_scale(self) -> float:
        """`attention_scale`, or the paper's 1/√d_k. µP's 8/d_k equals that at d_k = 64."""
        default = 8 / self.key_width if self.mup_base_width else self.key_width**-0.5
        return self.attention_scale or default

    @property
    def output_scale(self) -> float:
        """`logit_scale`. Under µP, logits do not grow with the width."""
        return self.logit_scale / self.widening

    @property
    def key_width(self) -> int:
        """`d_k`, or its default."""
        return self.d_k or self.d_model // self.num_heads

    @property
    def value_width(self) -> int:
        """`d_v`, or its default."""
        return self.d_v or self.d_model // self.num_heads

    @property
    def key_value_heads(self) -> int:
        """`num_kv_heads`, or its default."""
        return self.num_kv_heads or self.num_heads

    @property
    def rotary_width(self) -> int:
        """How many of a head's features RoPE turns."""
        return int(self.key_width * self.rotary_fraction)

    @property
    def biased_projections(self) -> str:
        """`attention_bias`, or its default, as the initials of the projections."""
        return (self.attention_bias or "qkvo" * self.bias).removeprefix("none")

    @property
    def pooler_activation(self) -> str:
        """`pooler`, or its default."""
        return self.pooler or ("tanh" if self.encoder_layers else "none")

    @property
    def expert_count(self) -> int:
        """`num_experts`, or its default."""
        return self.num_experts or 8

    @property
    def experts_per_token(self) -> int:
        """`active_experts`, or its default."""
        return self.active_experts or min(2, self.expert_count)


@functools.cache
def _only_for() -> dict[str, Mapping[str, tuple[str, ...]]]:
    """The fields that only some built-in layers read, each with those layers' names by slot."""
    specs = field_specs(ModelConfig, ModelConfig.section)
    return {name: spec.only_for for name, spec in specs.items() if spec.only_for}
