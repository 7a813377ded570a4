"""Tiny Shakespeare in half a minute on two cores, with the text and the split of `shakespeare`.

Its tokens are subwords of two or three characters, so a step reads that much more text. To compare
it with a model of characters, take `bits_per_byte` times ln 2, which is the loss for a character.
"""

from tformer import load_experiment

experiment = load_experiment(
    "shakespeare",
    {
        "tokenizer.kind": "bpe",
        "tokenizer.vocab_size": 1024,
        "data.max_length": 64,
        "model.decoder_layers": 2,
        "model.zero_init_outputs": True,
        "optimizer.warmup_steps": 20,
        "train.steps": 500,
        "train.batch_tokens": 1024,
        "train.checkpoint_every": 500,
        "decode.max_new_tokens": 200,
    },
)
sweeps: dict = {}  # Those of `shakespeare` would be inherited.
