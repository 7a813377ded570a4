"""The paper's base model and recipe on WMT14 English-German. Published: 27.3 tokenised BLEU.

The paper trained for 12 hours on eight GPUs. sacreBLEU, which is reported here, reads lower.
"""

from tformer import DataConfig, Experiment, TokenizerConfig, TrainConfig

experiment = Experiment(
    data=DataConfig(
        train="hf:wmt/wmt14:de-en:train",
        valid="hf:wmt/wmt14:de-en:validation",
        test="hf:wmt/wmt14:de-en:test",
        source="en",
        target="de",
        max_length=250,
    ),
    # The corpus is ordered by origin, so its start is no fair sample of the words.
    tokenizer=TokenizerConfig(vocab_size=37000, max_characters=None),
    # The paper averages its last five checkpoints, which span some 6,000 steps.
    train=TrainConfig(steps=100_000, batch_tokens=25_000, micro_batches=4, average_decay=0.9997),
)
