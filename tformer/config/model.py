"""The architecture."""

import dataclasses
from typing import Literal

from tformer.config.fields import Section, field
from tformer.errors import ConfigError


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelConfig(Section):
    """A Transformer's sizes and traits. The defaults are the paper's base model."""

    section = "model"

    vocab_size: int | None = field(
        None, "Tokens in the vocabulary. An experiment takes it from its tokenizer.", at_least=1
    )
    d_model: int = field(512, "Width of the vectors between layers.", at_least=1)
    d_ff: int = field(2048, "Width inside the feed-forward network.", at_least=1)
    num_heads: int = field(8, "Attention heads.", at_least=1)
    d_k: int | None = field(
        None, "Width of a head's queries and keys. Unset: d_model / num_heads.", at_least=1
    )
    d_v: int | None = field(
        None, "Width of a head's values. Unset: d_model / num_heads.", at_least=1
    )
    encoder_layers: int = field(6, "Blocks in the encoder.", at_least=0)
    decoder_layers: int = field(6, "Blocks in the decoder.", at_least=0)
    dropout: float = field(
        0.1, "Dropout on the embeddings and on each sub-layer's output.", at_least=0, below=1
    )
    attention_dropout: float = field(0.0, "Dropout on the attention weights.", at_least=0, below=1)
    positions: Literal["sinusoidal", "learned"] = field(
        "sinusoidal", "The vectors that tell a token where it stands."
    )
    max_positions: int = field(512, "Rows in a table of learned positions.", at_least=2)
    norm_placement: Literal["post", "pre"] = field(
        "post", "Normalise after each residual sum, or before each sub-layer and after the stack."
    )
    norm_epsilon: float = field(1e-5, "Added to the variance in layer normalisation.", above=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.encoder_layers == self.decoder_layers == 0:
            raise ConfigError("model.encoder_layers and model.decoder_layers cannot both be 0")
        if None in (self.d_k, self.d_v) and self.d_model % self.num_heads:
            raise ConfigError(
                f"model.num_heads={self.num_heads} does not divide model.d_model={self.d_model}: "
                "change one of them, or set model.d_k and model.d_v"
            )

    @property
    def key_width(self) -> int:
        """`d_k`, or its default."""
        return self.d_k or self.d_model // self.num_heads

    @property
    def value_width(self) -> int:
        """`d_v`, or its default."""
        return self.d_v or self.d_model // self.num_heads
