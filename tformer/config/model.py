"""The architecture."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Literal

from tformer.config.fields import Overrides, Section, code_field, field, field_specs
from tformer.errors import ConfigError

# The fields that name a `Layer`, and the names of the built-in ones, which are in `layers/`.
SLOTS = {
    "block": ("sequential",),
    "mixer": ("attention",),
    "attention": ("softmax",),
    "feed_forward": ("dense", "gated"),
    "norm": ("layer", "rms"),
    "positions": ("sinusoidal", "learned", "rotary", "relative", "none"),
}


@dataclasses.dataclass(frozen=True)
class Layer:
    """A variant for one slot of the model. `init(key, config)` returns a dict of parameters.

    | Slot               | `apply(params, config, …, call)` takes | and returns                |
    |--------------------|----------------------------------------|----------------------------|
    | block              | `x, sublayers`                         | an array like `x`          |
    | mixer              | `x`                                    | an array like `x`          |
    | attention          | `query, key, value`, with all heads    | [..., heads, queries, d_v] |
    | feed_forward, norm | `x`                                    | an array like `x`          |
    | positions          | `positions, key_positions`             | `Positions`                |

    `cost(config, workload)` returns what one token needs: the FLOPs of the forward pass's matmuls,
    and the bytes that are kept for the backward pass. Either may be None. A figure that a layer
    does not declare is left out for the whole model.
    """

    name: str
    init: Callable[..., dict[str, Any]]
    apply: Callable[..., Any]
    cost: Callable[..., tuple[float | None, float | None]] | None = None


def _slot(name: str, doc: str, *, per_block: bool = False) -> Any:
    choices = f"One of {', '.join(SLOTS[name])}, or a layer of your own."
    return field(SLOTS[name][0], f"{doc} {choices}", per_block=per_block)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelConfig(Section):
    """A Transformer's sizes and traits. The defaults are the paper's base model.

    `own_layers` lists further layers that the slots may name, and one with a built-in layer's name
    takes its place. A run stores only the names.
    """

    section = "model"

    vocab_size: int | None = field(
        None,
        "Tokens in the vocabulary. An experiment takes it from its tokenizer.",
        at_least=1,
        at_most=2**30,
    )
    d_model: int = field(512, "Width of the vectors between layers.", at_least=1, at_most=2**20)
    d_ff: int = field(
        2048, "Width inside the feed-forward network.", at_least=1, at_most=2**24, per_block=True
    )
    num_heads: int = field(8, "Attention heads.", at_least=1, at_most=2**14, per_block=True)
    num_kv_heads: int | None = field(
        None,
        "Key-value heads, for grouped-query attention (GQA). Unset: num_heads.",
        at_least=1,
        per_block=True,
    )
    d_k: int | None = field(
        None,
        "Width of a head's queries and keys. Unset: d_model / num_heads.",
        at_least=1,
        at_most=2**20,
        per_block=True,
    )
    d_v: int | None = field(
        None,
        "Width of a head's values. Unset: d_model / num_heads.",
        at_least=1,
        at_most=2**20,
        per_block=True,
    )
    encoder_layers: int = field(
        6, "Blocks in the encoder. 0: a decoder-only model.", at_least=0, at_most=2**12
    )
    decoder_layers: int = field(
        6, "Blocks in the decoder. 0: a masked language model.", at_least=0, at_most=2**12
    )
    dropout: float = field(
        0.1, "Dropout on the embeddings and on each sub-layer's output.", at_least=0, below=1
    )
    pattern: tuple[Overrides, ...] = field(
        (), 'Overrides that repeat through the blocks of a stack, as in [{"window": 32}, {}].'
    )
    block: str = _slot("block", "How a block joins its sub-layers.", per_block=True)
    mixer: str = _slot("mixer", "The sub-layer in self-attention's place.", per_block=True)
    attention: str = _slot("attention", "How the heads weigh their values.", per_block=True)
    attention_dropout: float = field(0.0, "Dropout on the attention weights.", at_least=0, below=1)
    attention_scale: float | None = field(
        None, "Multiplies the scores. Unset: 1/√d_k.", above=0, per_block=True
    )
    qk_norm: bool = field(False, "Apply RMSNorm to each head's queries and keys.", per_block=True)
    window: int | None = field(
        None,
        "Self-attention sees only tokens fewer than this many places away.",
        at_least=1,
        at_most=2**31 - 1,
        per_block=True,
    )
    feed_forward: str = _slot("feed_forward", "Gated with silu is SwiGLU.", per_block=True)
    activation: Literal["relu", "gelu", "gelu_tanh", "silu", "squared_relu"] = field(
        "relu", "The feed-forward network's non-linearity.", per_block=True
    )
    positions: str = _slot("positions", "How a token learns where it stands.")
    max_positions: int = field(
        512, "Rows in a table of learned positions.", at_least=2, at_most=2**31 - 1
    )
    rotary_base: float = field(10000.0, "The base of RoPE's frequencies.", above=1, per_block=True)
    rotary_stretch: float = field(1.0, "Slows RoPE down by this factor.", above=0, per_block=True)
    rotary_ramp: tuple[float, ...] = field(
        (),
        "Two wavelengths between which that stretch sets in, as in Llama 3.",
        above=0,
        per_block=True,
    )
    relative_buckets: int = field(
        32, "Distances that relative positions tell apart.", at_least=4, at_most=2**20
    )
    relative_distance: int = field(
        128, "Relative positions are alike from here on.", at_least=3, at_most=2**24
    )
    norm: str = _slot("norm", "The normalisation around each sub-layer.")
    norm_placement: Literal["post", "pre"] = field(
        "post", "Normalise after each residual sum, or before each sub-layer and after the stack."
    )
    norm_epsilon: float = field(1e-5, "Added under the norm's square root.", above=0)
    bias: bool = field(True, "Give linear maps and layer norms a bias.")
    embedding_scale: float | None = field(None, "Multiplies embeddings. Unset: √d_model.", above=0)
    embedding_norm: bool = field(False, "Normalise the sum of embeddings and positions.")
    output_transform: bool = field(
        False, "Put a linear map, the activation and a norm before the last linear layer."
    )
    logit_scale: float = field(1.0, "Multiplies the input of the last linear layer.", above=0)
    logit_bias: bool = field(False, "Give the last linear layer a bias.")
    tie_embeddings: bool = field(True, "Use the table of embeddings as the last linear layer.")
    mup_base_width: int | None = field(
        None, "Turns µP on: a learning rate tuned at this d_model holds at any other.", at_least=1
    )
    own_layers: Sequence[Layer] = code_field(())

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_layers()
        if self.encoder_layers == self.decoder_layers == 0:
            raise ConfigError("model.encoder_layers and model.decoder_layers cannot both be 0")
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
            raise ConfigError(f"rotary positions need an even model.d_k, not {self.key_width}")
        if (ramp := self.rotary_ramp) and not (len(ramp) == 2 and ramp[0] < ramp[1]):
            raise ConfigError(f"model.rotary_ramp must be two rising numbers, not {ramp}")
        if self.relative_distance <= self.relative_buckets // 2:
            raise ConfigError("model.relative_distance must be over half of model.relative_buckets")
        if self.pattern:
            self._check_pattern()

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
        allowed = [name for name, spec in specs.items() if spec.per_block]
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
        each = (dataclasses.replace(self, pattern=(), **overrides) for overrides in self.pattern)
        return tuple(each) or (self,)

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
