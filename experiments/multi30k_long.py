"""`multi30k_tokenized` with twice the steps, and more dropout in place of split tokens."""

from tformer import load_experiment

experiment = load_experiment(
    "multi30k_tokenized",
    {
        "model.dropout": 0.2,
        "optimizer.weight_decay": 0.12,
        "train.steps": 8000,
        "train.split_rate": 0.0,
        "train.eval_every": 800,
        "train.checkpoint_every": 800,
    },
)
sweeps: dict = {}  # Those of `multi30k_tokenized` would be inherited.
