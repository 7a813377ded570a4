"""Tokenised, lower-cased Multi30k, scored as papers do, in under an hour on two cores.

It has the data of `multi30k_published`, and learns from those 29,000 pairs alone. The recipe is
`translation`, tuned for reading so few pairs over 30 times.
"""

from dataclasses import replace

from tformer import DecodeConfig, Experiment, TokenizerConfig, TrainConfig, load_experiment

base = load_experiment("translation")
experiment = Experiment(
    # Canon layers and a momentum below Muon's own (None, or 0.95) lose over this many epochs.
    model=replace(base.model, block="sequential"),
    data=replace(load_experiment("multi30k_published").data, max_length=48),
    tokenizer=TokenizerConfig(vocab_size=5000),
    optimizer=replace(base.optimizer, warmup_steps=150, momentum=None, weight_decay=0.15),
    train=TrainConfig(
        steps=4000,
        batch_tokens=4032,
        token_dropout=0.1,  # It regularises better here than more dropout does.
        split_rate=0.1,
        eval_every=400,
        eval_samples=0,
        checkpoint_every=400,
    ),
    decode=DecodeConfig(beam_size=5, length_penalty=1.5),  # BLEU falls steeply at higher ones.
)

BRIEF = {"train.steps": 500, "train.batch_tokens": 1536, "optimizer.warmup_steps": 50}
MOMENTUM = {"optimizer.momentum": 0.85}
TECHNIQUES: list[dict] = [{}, MOMENTUM, MOMENTUM | {"model.block": "canon"}]
sweeps = {
    "techniques": [
        BRIEF | each | {"train.eval_every": 500, "decode.beam_size": 1, "train.seed": seed}
        for each in TECHNIQUES
        for seed in (0, 1)
    ]
}
