"""The three variants beside this file, which change different parts of a block, in one model."""

from pathlib import Path

import tformer

experts, local, skip = (
    tformer.load_experiment(Path(__file__).with_name(f"{name}.py"))
    for name in ("experts", "local_and_global", "embedding_skip")
)
windowed, whole = local.model.pattern
pattern = [{**windowed, "block": local.model.block}, whole]  # That block has Canon layers.
changes = {"model.feed_forward": "experts", "model.pattern": pattern}
changes["model.own_layers"] = skip.model.own_layers + experts.model.own_layers
experiment = tformer.load_experiment(skip, changes)
