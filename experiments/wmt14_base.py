"""The paper's base model and recipe on WMT14 English-German. Published: 27.3 tokenised BLEU.

The paper trained for 12 hours on eight GPUs. sacreBLEU, which is reported here, reads lower.
"""

from tformer import DataConfig, Experiment, TokenizerConfig, TrainConfig

experiment = Experiment(
    data=DataConfig(
        train="hf:wmt/wmt14:de-en:train",
        valid="hf:wmt/wmt14:de-en:validation",
        test="hf:wmt/wmt14:de-en:test",
        source="en",
        target="de",
        max_length=250,
    ),
    # The corpus is ordered by origin, so its start is no fair sample of the words.
    tokenizer=TokenizerConfig(vocab_size=37000, max_characters=None),
    # The paper averages its last five checkpoints, which span some 6,000 steps.
    train=TrainConfig(steps=100_000, batch_tokens=25_000, micro_batches=4, average_decay=0.9997),
)

# The paper's rate is 1 / √(d_model · warm-up steps) at its peak. It made this table without
# averaging, which is --train.average_decay=0.
sweeps = {
    "table3": [
        {},
        *({"model.num_heads": heads} for heads in (1, 4, 16, 32)),
        *({"model.d_k": d_k} for d_k in (16, 32)),
        *({"model.encoder_layers": n, "model.decoder_layers": n} for n in (2, 4, 8)),
        {"model.d_model": 256, "optimizer.learning_rate": 9.9e-4},
        {"model.d_model": 1024, "optimizer.learning_rate": 4.94e-4},
        *({"model.d_ff": d_ff} for d_ff in (1024, 4096)),
        *({"model.dropout": rate} for rate in (0.0, 0.2)),
        *({"train.label_smoothing": share} for share in (0.0, 0.2)),
        {"model.positions": "learned"},
        {
            **{"model.d_model": 1024, "model.d_ff": 4096, "model.num_heads": 16},
            **{"model.dropout": 0.3, "optimizer.learning_rate": 4.94e-4, "train.steps": 300_000},
        },
    ]
}
