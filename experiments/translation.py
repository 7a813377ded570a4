"""Translation of your own pairs: a recipe for up to some hundred thousand sentences.

tformer --experiment=translation --data.train=pairs.csv --data.source=en --data.target=nl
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
        encoder_layers=4,
        decoder_layers=2,
        dropout=0.1,
        block="canon",
        positions="rotary",
        norm="rms",
        norm_placement="pre",
        bias=False,
    ),
    data=DataConfig(max_length=96),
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
    train=TrainConfig(scaled_epochs=5.5, batch_tokens=2016, eval_every=250, checkpoint_every=250),
    decode=DecodeConfig(length_penalty=1.0),
)
