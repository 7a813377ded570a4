"""Multi30k image captions, cased English to German, in minutes on two cores.

The data is by Elliott, Frank, Sima'an and Specia (2016), for non-commercial research and
education. It is downloaded unless --data.dir names a folder that holds `raw/`.
"""

from tformer import (
    DataConfig,
    DecodeConfig,
    Experiment,
    ModelConfig,
    OptimizerConfig,
    TokenizerConfig,
    TrainConfig,
)

COMMIT = "a3d2e0d26b56f3846f66a952536ffed4e401d05a"
SHA256 = {
    "test_2016_flickr.de.gz": "9204244e408ccb38d2a55cfcd344df15005fc42a07a6e55ca6c52b6ababb8cc8",
    "test_2016_flickr.en.gz": "611d361c6334bc7246101d48097c13cf5c4413c5befc793cc629934359d532d9",
    "train.de.gz": "726e39b2fa9eb9ffb6dc763fb35a179f80fae06ffc5d28b6ace5faa883de28a6",
    "train.en.gz": "d79cfa999dd4c51d2cb42499b6796d5a882c3a8a961923c25a898c90f8bbd56f",
    "val.de.gz": "f0cba2f995189cf5770f29a8a9a537a3ad3f51657ad873405082ff6863a5e75a",
    "val.en.gz": "14f7d25ddd868909a9213e361768460edcacdd6ab9d1e77b92560dc10c10dc28",
}

experiment = Experiment(
    model=ModelConfig(
        d_model=128,
        d_ff=512,
        num_heads=4,
        encoder_layers=4,
        decoder_layers=2,
        dropout=0.1,
        norm_placement="pre",
    ),
    data=DataConfig(
        dir=f"https://raw.githubusercontent.com/multi30k/dataset/{COMMIT}/data/task1",
        train="raw/train",
        valid="raw/val",
        test="raw/test_2016_flickr",
        source="en",
        target="de",
        max_length=48,
        checksums=tuple(f"raw/{name}={digest}" for name, digest in SHA256.items()),
    ),
    tokenizer=TokenizerConfig(vocab_size=5000),
    optimizer=OptimizerConfig(
        name="muon",
        learning_rate=0.012,
        schedule="linear",
        warmup_steps=100,
        weight_decay=0.1,
        clip_norm=1.0,
    ),
    train=TrainConfig(steps=1500, batch_tokens=3072, eval_every=375, checkpoint_every=375),
    decode=DecodeConfig(length_penalty=1.5),
)

# The paper's Table 3, scaled to this model.
sweeps = {
    "table3": [
        {},
        *({"model.num_heads": heads} for heads in (1, 2, 8, 16)),
        *({"model.d_k": d_k} for d_k in (8, 16)),
        *({"model.encoder_layers": n, "model.decoder_layers": n} for n in (1, 2, 6)),
        *({"model.d_model": d_model} for d_model in (64, 256)),
        *({"model.d_ff": d_ff} for d_ff in (256, 1024)),
        *({"model.dropout": rate} for rate in (0.0, 0.2)),
        *({"train.label_smoothing": share} for share in (0.0, 0.2)),
        {"model.positions": "learned"},
        {"model.d_model": 256, "model.d_ff": 1024, "model.num_heads": 8, "model.dropout": 0.3},
    ]
}
