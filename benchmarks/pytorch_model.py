"""The peer: `torch.nn`'s Transformer doing the same work as tformer's plain blocks.

Its attention is `scaled_dot_product_attention`, which picks a fused kernel where there is one.
"""

from typing import Any

import torch
from torch import Tensor, nn

from tformer.config.model import ModelConfig

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
PADDING = -1


class Peer(nn.Module):
    """The model, with tied embeddings and sinusoids, for rows of up to `length` tokens."""

    def __init__(self, config: ModelConfig, length: int) -> None:
        super().__init__()
        self.config, width = config, config.d_model
        traits: dict[str, Any] = {
            "dim_feedforward": config.d_ff,
            "dropout": config.dropout,
            "activation": config.activation,
            "norm_first": config.norm_placement == "pre",
            "batch_first": True,
        }
        self.stacks: Any
        if config.is_encoder_decoder:
            depths = config.encoder_layers, config.decoder_layers
            self.stacks = nn.Transformer(width, config.num_heads, *depths, **traits)
            self.stacks.encoder.norm = self.stacks.decoder.norm = None  # The paper has none.
            self.stacks.encoder.use_nested_tensor = False
        else:
            layer = nn.TransformerEncoderLayer(width, config.num_heads, **traits)
            final_norm = nn.LayerNorm(width)
            self.stacks = nn.TransformerEncoder(layer, config.decoder_layers, final_norm, False)
        # The paper drops out only embeddings and the sub-layers' outputs.
        for module in self.modules():
            if isinstance(module, nn.MultiheadAttention):
                module.dropout = 0.0
            if isinstance(module, nn.TransformerEncoderLayer | nn.TransformerDecoderLayer):
                module.dropout.p = 0.0
        self.table = nn.Parameter(torch.randn(config.vocab_size or 0, width) * width**-0.5)
        angles = torch.arange(length)[:, None] * 10000 ** (-torch.arange(0, width, 2) / width)
        self.positions = nn.Buffer(torch.stack([angles.sin(), angles.cos()], -1).flatten(1))
        self.causal = nn.Buffer(nn.Transformer.generate_square_subsequent_mask(length))
        self.to(DEVICE)

    def embed(self, ids: Tensor) -> Tensor:
        """The embeddings and positions that a stack reads."""
        x = nn.functional.embedding(ids, self.table) * self.config.d_model**0.5
        x = x + self.positions[: ids.shape[1]]
        return nn.functional.dropout(x, self.config.dropout, self.training)

    def forward(
        self, source: Tensor, tokens: Tensor, targets: Tensor, smoothing: float, padded: bool
    ) -> Tensor:
        """The summed loss. Only if `padded` is time spent on looking for `PADDING`."""
        blank, length = source == PADDING if padded else None, tokens.shape[1]
        x, causal = self.embed(tokens.relu()), self.causal[:length, :length]
        if self.config.is_encoder_decoder:
            masks = {"src_key_padding_mask": blank, "memory_key_padding_mask": blank}
            x = self.stacks(self.embed(source.relu()), x, None, causal, tgt_is_causal=True, **masks)
        else:
            x = self.stacks(x, causal, is_causal=True)
        x, targets = x.flatten(0, 1), targets.flatten()
        if padded:
            x, targets = x[targets != PADDING], targets[targets != PADDING]
        logits = x @ self.table.T
        return nn.functional.cross_entropy(
            logits, targets, reduction="sum", label_smoothing=smoothing
        )
