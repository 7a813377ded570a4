"""All that the training loop knows of what it trains."""

import dataclasses
from collections.abc import Callable

from jaxtyping import Array

from tformer.data.packing import Batch
from tformer.layers.linear import Params
from tformer.runs.folder import Metrics

# loss(params, batch, one dropout key for each row) -> (the summed loss, the weight of that sum)
Loss = Callable[[Params, dict[str, Array], Array], tuple[Array, Array]]


@dataclasses.dataclass(frozen=True)
class Task:
    """Four functions.

    `init(key)` makes the parameters. `batch(step)` depends on the step alone, counted from 1; its
    arrays share a leading axis of rows, and a row of zeros must weigh nothing in `loss`.
    `evaluate(params, split, final)` returns metrics, with `loss` among them.
    """

    init: Callable[[Array], Params]
    batch: Callable[[int], Batch]
    loss: Loss
    evaluate: Callable[[Params, str, bool], Metrics]
