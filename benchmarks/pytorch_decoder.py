"""The peer of the recipes' decoder-only model: RoPE, RMSNorm, squared ReLU, no biases, and Muon."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from benchmarks.pytorch_model import DEVICE
from tformer.config.model import ModelConfig


class Block(nn.Module):
    """A pre-norm block, with one matrix for Q, K and V."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        width, self.heads = config.d_model, config.num_heads
        self.attention_norm, self.network_norm = nn.RMSNorm(width), nn.RMSNorm(width)
        self.project = nn.Linear(width, 3 * width, bias=False)
        self.output = nn.Linear(width, width, bias=False)
        self.expand = nn.Linear(width, config.d_ff, bias=False)
        self.contract = nn.Linear(config.d_ff, width, bias=False)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """Causal self-attention, and then the feed-forward network."""

        def rotated(x: Tensor) -> Tensor:
            first, second = x.chunk(2, -1)
            return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)

        projected = self.project(self.attention_norm(x)).unflatten(-1, (3, self.heads, -1))
        query, key, value = projected.permute(2, 0, 3, 1, 4)
        context = nn.functional.scaled_dot_product_attention(
            rotated(query), rotated(key), value, is_causal=True
        )
        x = x + self.output(context.transpose(1, 2).flatten(2))
        return x + self.contract(self.expand(self.network_norm(x)).relu().square())


class Decoder(nn.Module):
    """The model, with tied embeddings, for rows of `length` tokens. It is called as `Peer` is."""

    def __init__(self, config: ModelConfig, length: int) -> None:
        super().__init__()
        width, d_k = config.d_model, config.key_width
        self.table = nn.Parameter(torch.randn(config.vocab_size or 0, width) * width**-0.5)
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.decoder_layers))
        self.final_norm = nn.RMSNorm(width)
        angles = torch.arange(length)[:, None] * 10000 ** (-torch.arange(0, d_k, 2) / d_k)
        self.cos, self.sin = nn.Buffer(angles.cos()), nn.Buffer(angles.sin())
        self.to(DEVICE)

    def forward(
        self, source: Tensor, tokens: Tensor, targets: Tensor, smoothing: float, padded: bool
    ) -> Tensor:
        """The summed loss. Running text has no source and no padding."""
        x = nn.functional.embedding(tokens, self.table) * self.table.shape[1] ** 0.5
        for block in self.blocks:
            x = block(x, self.cos, self.sin)
        logits = self.final_norm(x).flatten(0, 1) @ self.table.T
        return nn.functional.cross_entropy(
            logits, targets.flatten(), reduction="sum", label_smoothing=smoothing
        )


class Muon(torch.optim.Optimizer):
    """Muon in float32. `torch.optim.Muon` always iterates in bfloat16, which most CPUs emulate."""

    def __init__(self, matrices: Iterable[Tensor], decay: float, dtype: torch.dtype) -> None:
        super().__init__(matrices, {"lr": 0.0})
        self.decay, self.dtype = decay, dtype

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        """Nesterov momentum, five Newton-Schulz iterations, and an update as large as Adam's."""
        [group] = self.param_groups
        for matrix in group["params"]:
            momentum = self.state[matrix].setdefault("momentum", torch.zeros_like(matrix))
            x = matrix.grad.lerp(momentum.lerp_(matrix.grad, 0.05), 0.95).to(self.dtype)
            is_tall = len(x) > x.shape[1]
            x = (x.T if is_tall else x) / (x.norm() + 1e-7)
            for _ in range(5):
                gram = x @ x.T
                x = x.addmm(gram.addmm(gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
            matrix.mul_(1 - group["lr"] * self.decay)
            matrix.add_(x.T if is_tall else x, alpha=-group["lr"] * 0.2 * max(x.shape) ** 0.5)
