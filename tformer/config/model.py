"""The architecture."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

from tformer.config.fields import Section, code_field, field
from tformer.errors import ConfigError

# The fields that name a `Layer`, and the names of the built-in ones, which are in `layers/`.
SLOTS = {
    "attention": ("softmax",),
    "feed_forward": ("dense", "gated"),
    "norm": ("layer", "rms"),
    "positions": ("sinusoidal", "learned", "rotary", "relative", "none"),
}


@dataclasses.dataclass(frozen=True)
class Layer:
    """A variant for one slot of the model. `init(key, config)` returns a dict of parameters.

    | Slot         | `apply(params, config, …, call)` takes | and returns                    |
    |--------------|----------------------------------------|--------------------------------|
    | attention    | `query, key, value`, with all heads    | [..., heads, queries, d_v]     |
    | feed_forward | `x`                                    | an array like `x`              |
    | norm         | `x`                                    | an array like `x`              |
    | positions    | `positions, key_positions`             | `Positions`                    |
    """

    name: str
    init: Callable[..., dict[str, Any]]
    apply: Callable[..., Any]


def _slot(name: str, doc: str) -> Any:
    return field(SLOTS[name][0], f"{doc} One of {', '.join(SLOTS[name])}, or a layer of your own.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelConfig(Section):
    """A Transformer's sizes and traits. The defaults are the paper's base model.

    `own_layers` lists further layers that the four slots may name. A run stores only the names.
    """

    section = "model"

    vocab_size: int | None = field(
        None,
        "Tokens in the vocabulary. An experiment takes it from its tokenizer.",
        at_least=1,
        at_most=2**30,
    )
    d_model: int = field(512, "Width of the vectors between layers.", at_least=1, at_most=2**20)
    d_ff: int = field(2048, "Width inside the feed-forward network.", at_least=1, at_most=2**24)
    num_heads: int = field(8, "Attention heads.", at_least=1, at_most=2**14)
    num_kv_heads: int | None = field(
        None, "Heads of keys and values, each shared by a group. Unset: num_heads.", at_least=1
    )
    d_k: int | None = field(
        None,
        "Width of a head's queries and keys. Unset: d_model / num_heads.",
        at_least=1,
        at_most=2**20,
    )
    d_v: int | None = field(
        None, "Width of a head's values. Unset: d_model / num_heads.", at_least=1, at_most=2**20
    )
    encoder_layers: int = field(
        6, "Blocks in the encoder. 0: a language model.", at_least=0, at_most=2**12
    )
    decoder_layers: int = field(
        6, "Blocks in the decoder. 0: a model that fills gaps.", at_least=0, at_most=2**12
    )
    dropout: float = field(
        0.1, "Dropout on the embeddings and on each sub-layer's output.", at_least=0, below=1
    )
    attention: str = _slot("attention", "How the heads weigh their values.")
    attention_dropout: float = field(0.0, "Dropout on the attention weights.", at_least=0, below=1)
    attention_scale: float | None = field(None, "Multiplies the scores. Unset: 1/√d_k.", above=0)
    qk_norm: bool = field(False, "Apply RMSNorm to each head's queries and keys.")
    window: int | None = field(
        None,
        "Self-attention sees only tokens fewer than this many places away.",
        at_least=1,
        at_most=2**31 - 1,
    )
    feed_forward: str = _slot("feed_forward", "Gated with silu is SwiGLU.")
    activation: Literal["relu", "gelu", "gelu_tanh", "silu", "squared_relu"] = field(
        "relu", "The feed-forward network's non-linearity."
    )
    positions: str = _slot("positions", "How a token learns where it stands.")
    max_positions: int = field(
        512, "Rows in a table of learned positions.", at_least=2, at_most=2**31 - 1
    )
    rotary_base: float = field(10000.0, "Sets the slowest turn of rotary positions.", above=1)
    rotary_stretch: float = field(1.0, "Slows rotary positions down by this factor.", above=0)
    rotary_ramp: tuple[float, ...] = field(
        (), "Two wavelengths between which that stretch sets in, as in Llama 3.", above=0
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

    def _check_layers(self) -> None:
        own = self.own_layers
        if not isinstance(own, list | tuple) or not all(isinstance(each, Layer) for each in own):
            raise ConfigError("model.own_layers must be a list of tformer.Layer")
        object.__setattr__(self, "own_layers", tuple(own))
        names = [layer.name for layer in own]
        for slot, built_in in SLOTS.items():
            known = [*built_in, *names]
            if taken := [name for name in known if known.count(name) > 1]:
                raise ConfigError(f"two layers are named {taken[0]!r}: rename your own")
            if (name := getattr(self, slot)) not in known:
                raise ConfigError(f"model.{slot} must be one of {', '.join(known)}, not {name!r}")

    def layer(self, slot: str, built_in: Mapping[str, Layer]) -> Layer:
        """The layer that the field `slot` names."""
        return {**built_in, **{each.name: each for each in self.own_layers}}[getattr(self, slot)]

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
    def query_scale(self) -> float:
        """The scores' factor beside 1/√d_k. µP's 8/d_k in all is the paper's at d_k = 64."""
        if self.attention_scale:
            return self.attention_scale * self.key_width**0.5
        return 8 / self.key_width**0.5 if self.mup_base_width else 1.0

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
