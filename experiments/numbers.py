"""English number words to Dutch, 0 to 999,999. Generated, so it needs no download.

Dutch puts the units first: "seventy-three" is "drieënzeventig", three-and-seventy.
"""

from tformer import (
    DataConfig,
    Experiment,
    ModelConfig,
    OptimizerConfig,
    TokenizerConfig,
    TrainConfig,
    grid_sweep,
)

experiment = Experiment(
    model=ModelConfig(
        d_model=64,
        d_ff=128,
        num_heads=4,
        encoder_layers=2,
        decoder_layers=2,
        dropout=0.0,
        norm_placement="pre",
    ),
    data=DataConfig(
        train="numbers:train",
        valid="numbers:valid",
        test="numbers:test",
        source="en",
        target="nl",
        max_length=32,
    ),
    tokenizer=TokenizerConfig(vocab_size=400),
    optimizer=OptimizerConfig(
        name="muon", learning_rate=0.01, schedule="linear", warmup_steps=50, clip_norm=1.0
    ),
    train=TrainConfig(
        steps=500, batch_tokens=640, log_every=50, eval_every=250, checkpoint_every=250
    ),
)

sweeps = {
    "learning_rate": grid_sweep(
        {"optimizer.learning_rate": [0.001, 0.003, 0.01, 0.03], "train.seed": [0, 1]}
    )
}
