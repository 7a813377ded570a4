"""`shakespeare` with twice the model, dropout and eight epochs, to pass nanoGPT's GPU recipe."""

from tformer import load_experiment

experiment = load_experiment(
    "shakespeare",
    {
        "model.d_model": 160,
        "model.d_ff": 480,
        "model.num_heads": 2,
        "model.decoder_layers": 4,
        "model.dropout": 0.1,
        "data.max_length": 256,
        "optimizer.learning_rate": 0.01,
        "optimizer.weight_decay": 0.2,
        "train.batch_tokens": 4096,
        "train.steps": 2000,
        "train.eval_every": 500,
        "train.checkpoint_every": 500,
    },
)
sweeps: dict = {}  # Those of `shakespeare` would be inherited.
