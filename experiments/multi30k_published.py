"""The published Transformer-Tiny on tokenised, lower-cased Multi30k, which takes hours.

The recipe is that of Wu, Kong, Bi, Li and Kao (2021), "Good for Misconceived Reasons", who
report 41.02 BLEU. A moving average of the weights stands in for their mean of the last ten epochs,
and the subwords are tformer's own. For a local copy, --data.dir names the folder that holds tok/.
"""

from tformer import (
    DataConfig,
    DecodeConfig,
    Experiment,
    ModelConfig,
    OptimizerConfig,
    TokenizerConfig,
    TrainConfig,
    load_experiment,
)

SHA256 = {
    "test_2016_flickr.{}.de": "c6a33d39d48f9f510de147651316cd9d918e09ad0219df734a2f16b6baccacc4",
    "test_2016_flickr.{}.en": "5b7f32627cf99eced828311b955dae9800bb52bc8b91cf8b6526829e605b29d2",
    "train.{}.de": "cb5a23529b65ec2061f1dc446192a9c37382b63cc75f81a0be59d34894b3a505",
    "train.{}.en": "08925f8e0572bcd5a006702fc5fe20e2d77c6917d4eebd576fc20de6693c2119",
    "val.{}.de": "97232bd273eceb7207f689527386a97e4be2616b18ada47576bdaf96c8ae1f00",
    "val.{}.en": "46573ce391ae227f1c72f873392436a20ef18e0a6d518098cfbd70b77c8572ec",
}
FORM = "lc.norm.tok"

experiment = Experiment(
    model=ModelConfig(
        d_model=128, d_ff=256, num_heads=4, encoder_layers=4, decoder_layers=4, dropout=0.3
    ),
    data=DataConfig(
        dir=load_experiment("multi30k").data.dir,
        train=f"tok/train.{FORM}",
        valid=f"tok/val.{FORM}",
        test=f"tok/test_2016_flickr.{FORM}",
        source="en",
        target="de",
        bleu_tokenizer="none",
        max_length=64,
        checksums=tuple(f"tok/{name.format(FORM)}={digest}" for name, digest in SHA256.items()),
    ),
    tokenizer=TokenizerConfig(vocab_size=8000),
    optimizer=OptimizerConfig(learning_rate=0.005, warmup_steps=2000, epsilon=1e-8),
    train=TrainConfig(
        steps=8000,
        batch_tokens=8192,
        average_decay=0.996,  # Ten epochs are some 500 steps.
        eval_every=250,
        checkpoint_every=250,
    ),
    decode=DecodeConfig(beam_size=5, length_penalty=1.0),
)
