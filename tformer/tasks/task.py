"""All that the training loop knows of what it trains."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Array

from tformer.data.lengths import Lengths
from tformer.data.tokenizer import Tokenizer
from tformer.errors import ConfigError
from tformer.layers.linear import Params
from tformer.runs.folder import Metrics

Loss = Callable[[Params, dict[str, Array], Array], tuple[Array, Array | float, dict[str, Array]]]


@dataclasses.dataclass(frozen=True)
class Task:
    """All that the training loop knows of a model and its data, in four functions.

    - `init(key)` makes the parameters.
    - `batch(step)` gives a dict of arrays that share a first axis of rows. Steps count from 1. If
      it depends on nothing but the step, a resumed run repeats an unbroken one exactly. If it
      takes a keyword `rows`, a slice, each process of a cluster asks only for its own.
    - `loss(params, batch, dropout_keys)` has a key for each row. It returns the summed loss, the
      weight of that sum, such as the count of tokens, and a dict of other sums. Training divides
      by the weight, after adding up any micro-batches.
      A `before_split(batch)` first adds to the whole batch what its micro-batches must know.
    - `evaluate(params, split, final)` returns a dict of numbers; those on "valid" choose the
      best checkpoint. `final` is True once for each of `splits`, at the end. Lists of
      strings, such as translations, may then be among them, and the run folder keeps those.

    A `tokenizer` is saved with the run. A resume is refused if `fingerprints`, which may name the
    data of each split in any way, have changed. With `flops_per_token`, the FLOPs of a step for
    each unit of the loss's weight, the log shows the share of the device's peak.

    For `train.tokens`, a step counts as `train.batch_tokens`. `train.epochs` needs
    `rows_per_epoch`, and takes a step to have `train.batch_tokens` rows.
    """

    init: Callable[[Array], Params]
    batch: Callable[..., Mapping[str, Any]]
    loss: Loss
    evaluate: Callable[[Params, str, bool], Metrics]
    _: dataclasses.KW_ONLY
    before_split: Callable[[dict[str, Array]], dict[str, Array]] = lambda batch: batch
    splits: tuple[str, ...] = ("valid",)
    tokenizer: Tokenizer | None = None
    fingerprints: dict[str, str] = dataclasses.field(default_factory=dict)
    flops_per_token: float | None = None
    rows_per_epoch: int | None = None

    # Only `text_task` sets the rest. A batch has whole rows of `row_length` tokens. `progress` adds
    # to the `train` rows, and `activations` to the diagnostics. An encoder-decoder keeps to the
    # `lengths`, and `rows_digest` is a hash of the training rows. LoRA trains the embeddings of
    # the `lora_tokens`. `review` gets a trained run's rows of metrics and its label in the log.
    row_length: int = 1
    progress: Callable[[int], dict[str, float]] = lambda step: {}
    activations: Callable[[Params, dict[str, Array]], dict[str, Array]] = lambda params, batch: {}
    review: Callable[[Sequence[Metrics], str], None] = lambda rows, label: None
    lengths: Lengths = Lengths()
    rows_digest: str = ""
    lora_tokens: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        if "valid" not in self.splits or isinstance(self.splits, str):
            raise ConfigError(f"a task's splits must be a tuple with 'valid', not {self.splits!r}")


def evaluate(task: Task, params: Params, split: str, *, final: bool) -> Metrics:
    """The task's metrics on a split, checked, as JSON. Only final ones may be text or None."""
    metrics = task.evaluate(params, split, final)
    if not isinstance(metrics, dict) or "loss" not in metrics:
        raise ConfigError("a task's evaluate must return a dict with a 'loss'")
    for name, value in metrics.items():
        is_text = isinstance(value, str | list) and all(isinstance(x, str) for x in value)
        is_number = hasattr(value, "__float__") and np.ndim(value) == 0
        if name in ("split", "step") or not (is_number or (final and (is_text or value is None))):
            raise ConfigError(
                f"a task's evaluate must return single numbers, under other names than 'split' and "
                f"'step', and {name!r} is a {type(value).__name__}"
            )
    return {
        name: x if type(x) is int or isinstance(x, str | list | None) else float(x)
        for name, x in metrics.items()
    }
