"""A decoder-only language model for your own text: a recipe for a few megabytes.

    tformer --experiment=language_model --data.train=books/

With both --data.source and --data.target, the first column is a prompt, and only the second is
learned. The other small recipes build on this one's model and optimizer.
"""

from tformer import (
    DataConfig,
    DecodeConfig,
    Experiment,
    ModelConfig,
    OptimizerConfig,
    TokenizerConfig,
    TrainConfig,
)

experiment = Experiment(
    model=ModelConfig(
        d_model=128,
        d_ff=512,
        num_heads=4,
        encoder_layers=0,
        decoder_layers=4,
        dropout=0.1,
        activation="squared_relu",
        block="canon",
        positions="rotary",
        norm="rms",
        norm_placement="pre",
        bias=False,
    ),
    data=DataConfig(max_length=128),
    tokenizer=TokenizerConfig(vocab_size=2000),
    optimizer=OptimizerConfig(
        name="muon",
        learning_rate=0.012,
        schedule="linear",
        warmup_steps=100,
        momentum=0.85,
        weight_decay=0.1,
        clip_norm=1.0,
    ),
    train=TrainConfig(
        scaled_epochs=5,
        batch_tokens=4096,
        label_smoothing=0.0,
        eval_every=100,
        checkpoint_every=500,
    ),
    decode=DecodeConfig(beam_size=1, temperature=0.8, top_p=0.95),
)


def on_a_budget(flops: float, width: int) -> dict:
    """Two layers of that width, and the tokens that those FLOPs pay for in rows of 128."""
    parameters = 2 * 12 * width**2 + experiment.tokenizer.vocab_size * width
    attention = 2 * 12 * width * 128  # The FLOPs of QKᵀ and of the product with V, for a token.
    per_token = 6 * parameters + attention
    size = {"model.d_model": width, "model.d_ff": 4 * width}
    return size | {"train.tokens": round(flops / per_token)}


# Five sizes for each of four budgets. On fewer than 3.2 million tokens it repeats its text.
WIDTHS = 12, 16, 24, 32, 48, 64, 96, 128
PLAIN = {"model.block": "sequential", "optimizer.momentum": None}
SMALL = {"model.decoder_layers": 2, "model.num_heads": 2, "model.dropout": 0.0}
SHORT = {"train.batch_tokens": 1024, "optimizer.warmup_steps": 20, "train.eval_every": 10_000}
sweeps = {
    "scaling": [
        PLAIN | SMALL | SHORT | on_a_budget(2.5e11 * 2**level, width)
        for level in range(4)
        for width in WIDTHS[level : level + 5]
    ]
}
