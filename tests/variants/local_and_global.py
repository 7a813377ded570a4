"""Blocks with a window of three tokens alternate with blocks that see all of them."""

import tformer

experiment = tformer.load_experiment("shakespeare", {"model.pattern": [{"window": 3}, {}]})
