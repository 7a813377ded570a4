"""The paper's big model and recipe on WMT14 English-German. Published: 28.4 tokenised BLEU.

The paper trained for 3.5 days on eight GPUs. sacreBLEU, which is reported here, reads lower.
"""

from tformer import load_experiment

experiment = load_experiment(
    "wmt14_base",
    {
        "model.d_model": 1024,
        "model.d_ff": 4096,
        "model.num_heads": 16,
        "model.dropout": 0.3,
        "optimizer.learning_rate": (1024 * 4000) ** -0.5,
        "train.steps": 300_000,
        "train.micro_batches": 10,
        "train.average_decay": 0.99982,  # Twenty checkpoints span some 11,000 steps.
    },
)

sweeps: dict = {}  # Those of the base model do not carry over.
