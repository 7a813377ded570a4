"""`multi30k_tokenized` with two and a half times the steps, to pass the published 41.0 BLEU."""

import dataclasses

from tformer import load_experiment

short = load_experiment("multi30k_tokenized")

experiment = dataclasses.replace(
    short,
    model=dataclasses.replace(short.model, dropout=0.2),
    optimizer=dataclasses.replace(short.optimizer, weight_decay=0.12),
    train=dataclasses.replace(short.train, steps=8000, eval_every=800, checkpoint_every=800),
)
