"""Gap filling on your own sentences, one to a line or a row: a recipe for a few megabytes.

tformer --experiment=cloze --data.train=sentences.txt
"""

from tformer import (
    DataConfig,
    Experiment,
    ModelConfig,
    OptimizerConfig,
    TokenizerConfig,
    TrainConfig,
)

experiment = Experiment(
    model=ModelConfig(
        d_model=128,
        d_ff=384,
        num_heads=4,
        encoder_layers=4,
        decoder_layers=0,
        dropout=0.0,
        activation="squared_relu",
        block="canon",
        positions="rotary",
        norm="rms",
        norm_placement="pre",
        bias=False,
    ),
    data=DataConfig(documents="lines", max_length=64),
    tokenizer=TokenizerConfig(vocab_size=4000),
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
        mask_rate=0.2,
        eval_every=500,
        checkpoint_every=500,
    ),
)
