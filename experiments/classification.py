"""A small BERT that learns to label your own texts, from random weights.

tformer --experiment=classification --data.train=reviews.csv --data.target=text --data.label=label

With few examples, `finetune` on a pretrained encoder does better.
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
        encoder_layers=2,
        decoder_layers=0,
        activation="gelu",
        positions="learned",
        embedding_norm=True,
        token_types=2,
    ),
    data=DataConfig(max_length=128),
    tokenizer=TokenizerConfig(vocab_size=4000),
    optimizer=OptimizerConfig(
        name="adamw",
        learning_rate=0.001,
        schedule="linear",
        warmup_steps=50,
        weight_decay=0.1,
        clip_norm=1.0,
    ),
    train=TrainConfig(
        objective="classification",
        steps=600,
        batch_tokens=2048,
        label_smoothing=0.0,
        token_dropout=0.1,
        eval_every=100,
        checkpoint_every=300,
    ),
)
