"""`multi30k_tokenized` with R-Drop, and with the more steps that R-Drop makes worth taking."""

from tformer import load_experiment

experiment = load_experiment(
    "multi30k_tokenized",
    {
        "optimizer.weight_decay": 0.1,
        "train.r_drop": 1.5,
        "train.steps": 4200,
        "train.eval_every": 300,
        "train.checkpoint_every": 300,
    },
)
sweeps: dict = {}
