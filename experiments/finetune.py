"""Goes on from a pretrained model or an earlier run, on your own data.

    tformer --experiment=finetune --train.init_from=openai-community/gpt2 --data.train=books/

The model decides the objective: translation, next-token prediction or masked LM.
With --data.label it learns to classify, and with --train.lora_rank only LoRA adapters are trained.
"""

from tformer import DataConfig, DecodeConfig, Experiment, ModelConfig, OptimizerConfig, TrainConfig

experiment = Experiment(
    # The rest of the model comes from train.init_from. Most of today's language models were
    # pretrained without dropout, and it upsets them.
    model=ModelConfig(dropout=0.0),
    data=DataConfig(max_length=128),
    optimizer=OptimizerConfig(
        name="adamw",
        learning_rate=2e-4,
        schedule="linear",
        warmup_steps=10,
        weight_decay=0.01,
        epsilon=1e-8,
        clip_norm=1.0,
    ),
    train=TrainConfig(
        steps=500,
        batch_tokens=1024,
        label_smoothing=0.0,
        log_every=10,
        eval_every=250,
        eval_samples=8,
        checkpoint_every=250,
        keep_checkpoints=1,
    ),
    decode=DecodeConfig(beam_size=1),
)
