"""A masked language model for your own sentences, one to a line or a row, up to a few megabytes.

tformer --experiment=cloze --data.train=sentences.txt
"""

from dataclasses import replace

from tformer import DataConfig, Experiment, TokenizerConfig, load_experiment

base = load_experiment("language_model")
experiment = Experiment(
    model=replace(base.model, d_ff=384, encoder_layers=4, decoder_layers=0, dropout=0.0),
    data=DataConfig(documents="lines", max_length=64),
    tokenizer=TokenizerConfig(vocab_size=4000),
    optimizer=base.optimizer,
    train=replace(base.train, mask_rate=0.2, eval_every=500),
)
