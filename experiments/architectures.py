"""`shakespeare` in five architectures, each with the steps that give it the same FLOPs.

The sweep `equal_flops` trains each with three seeds.
"""

import tformer

LOCAL, RECURRENT = {"window": 32}, {"mixer": "gated_delta"}
ARCHITECTURES: list[dict] = [
    {},
    # Two gated experts of 128 units do the work of the dense network's 384.
    {"model.feed_forward": "experts", "model.d_ff": 128, "train.steps": 597},
    {"model.pattern": [LOCAL, LOCAL, {}], "train.steps": 651},
    {"model.pattern": [RECURRENT, RECURRENT, {}], "train.steps": 576},
    {"model.mixer": "latent", "model.rotary_fraction": 0.5, "train.steps": 665},
]

latent = tformer.load_experiment("latent_attention").model.own_layers
# Without Canon layers, which would do part of what a window or a recurrence is there for.
PLAIN = {"model.block": "sequential", "optimizer.momentum": None, "train.steps": 600}
experiment = tformer.load_experiment("shakespeare", PLAIN | {"model.own_layers": latent})
sweeps = {
    "equal_flops": [each | {"train.seed": seed} for each in ARCHITECTURES for seed in (0, 1, 2)]
}
