"""A model of GPT-2 small's size, 124M parameters, on FineWeb: a recipe for one to eight GPUs.

    tformer --experiment=gpt2
    tformer --experiment=gpt2 --data.train='fineweb_train_*.bin' --data.valid=fineweb_val_000000.bin
    tformer --experiment=gpt2 --options.depth=20

The first reads FineWeb from the hub, and the second llm.c's shards of it. `options.depth` scales
the width, the batch and the tokens with the layers. The reference is llm.c's validation loss of
3.28 at this size. This recipe has not been trained to the end, nor have its settings been tuned.
"""

import dataclasses

from tformer import (
    ConfigError,
    DataConfig,
    DecodeConfig,
    Experiment,
    ModelConfig,
    OptimizerConfig,
    TokenizerConfig,
    TrainConfig,
    load_experiment,
)

LENGTH = 1024


@dataclasses.dataclass(frozen=True)
class Options:
    depth: int = 12

    def __post_init__(self) -> None:
        if self.depth < 1:
            raise ConfigError(f"options.depth must be at least 1, not {self.depth}")


def sizes(options: Options) -> dict:
    """Heads of 64 features, one for each layer, and 60 tokens for each weight of the blocks."""
    depth, width = options.depth, 64 * options.depth
    rows = 8 * max(1, round(64 * (depth / 12) ** 2))
    return {
        "model.decoder_layers": depth,
        "model.num_heads": depth,
        "model.d_model": width,
        "model.d_ff": 4 * width,
        "optimizer.learning_rate": 0.0036 * (12 / depth) ** 0.5,
        "train.tokens": 60 * 12 * depth * width**2,
        "train.batch_tokens": rows * LENGTH,
        # A micro-batch fits one H100, or from a depth of 28 on a few of them.
        "train.micro_batches": max(1, min(rows // 8, round(rows * depth**2 / (64 * 12**2)))),
    }


recipe = Experiment(
    model=ModelConfig(
        encoder_layers=0,
        dropout=0.0,
        activation="squared_relu",
        positions="rotary",
        qk_norm=True,
        norm="rms",
        norm_placement="pre",
        bias=False,
        zero_init_outputs=True,
    ),
    data=DataConfig(
        train="hf:HuggingFaceFW/fineweb:sample-10BT:train", max_length=LENGTH, across_documents=True
    ),
    tokenizer=TokenizerConfig(file="openai-community/gpt2"),
    optimizer=OptimizerConfig(
        name="muon", schedule="wsd", warmup_steps=100, beta2=0.95, weight_decay=0.1, clip_norm=1.0
    ),
    train=TrainConfig(label_smoothing=0.0, eval_every=500, checkpoint_every=1000),
    decode=DecodeConfig(beam_size=1, temperature=0.8, top_p=0.95),
    options=Options(),
    derive=sizes,
)
experiment = load_experiment(recipe, {"options.depth": Options.depth})
