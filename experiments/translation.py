"""An encoder-decoder for your own pairs of sentences. The recipe was tuned on 70,000 of them.

tformer --experiment=translation --data.train=pairs.csv --data.source=en --data.target=nl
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

base = load_experiment("language_model")
experiment = Experiment(
    # In equal time, a shallow decoder and wide feed-forward networks learn more than 4 + 4 layers.
    model=replace(base.model, encoder_layers=4, decoder_layers=2, activation="relu"),
    data=DataConfig(max_length=96),
    tokenizer=TokenizerConfig(vocab_size=4000),
    optimizer=base.optimizer,
    train=TrainConfig(
        scaled_epochs=5.5,
        batch_tokens=2016,
        eval_every=250,
        select="last",  # On a small corpus, BLEU rises long after the loss was at its lowest.
        checkpoint_every=250,
    ),
    decode=DecodeConfig(length_penalty=1.0),
)
