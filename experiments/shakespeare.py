"""Tiny Shakespeare, character by character, with the last 10% for validation.

The text was compiled by Andrej Karpathy (2015). It is downloaded unless --data.dir names a folder
that holds `input.txt`.
"""

from dataclasses import replace

from tformer import (
    DataConfig,
    DecodeConfig,
    Experiment,
    TokenizerConfig,
    TrainConfig,
    load_experiment,
)

COMMIT = "6f9487a6fe5b420b7ca9afb0d7c078e37c1d1b4e"

base = load_experiment("language_model")
experiment = Experiment(
    model=replace(base.model, d_ff=384, decoder_layers=3, dropout=0.0),
    data=DataConfig(
        dir=f"https://raw.githubusercontent.com/karpathy/char-rnn/{COMMIT}/data/tinyshakespeare",
        train="input.txt",
        held_out=0.1,
        max_length=128,
        checksums=("input.txt=86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed",),
    ),
    tokenizer=TokenizerConfig(kind="characters"),
    optimizer=replace(base.optimizer, warmup_steps=50),
    train=TrainConfig(steps=700, batch_tokens=2048, label_smoothing=0.0, checkpoint_every=250),
    decode=DecodeConfig(beam_size=1, temperature=0.8, max_new_tokens=500),
)

PLAIN = {"model.block": "sequential", "optimizer.momentum": None}
TECHNIQUES: list[dict] = [PLAIN, {"model.block": "sequential"}, {}]
sweeps = {
    "techniques": [
        each | {"train.steps": 600, "train.seed": seed} for each in TECHNIQUES for seed in (0, 1)
    ],
    # With --model.mup_base_width=32, the best learning rate hardly moves with the width.
    "width": [
        PLAIN | {"model.d_model": width, "model.d_ff": 3 * width, "optimizer.learning_rate": rate}
        for width in (32, 96, 256)
        for rate in (0.004, 0.008, 0.016, 0.032, 0.064, 0.128)
    ],
}
