"""All that the training loop knows of what it trains."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from tformer.config.sources import blaming
from tformer.data.lengths import Lengths
from tformer.data.tokenizer import Tokenizer
from tformer.errors import ConfigError
from tformer.kernels import dropout
from tformer.kernels.implementation import full_precision
from tformer.kernels.mesh import from_host, replicated
from tformer.layers.linear import Params
from tformer.runs.folder import Metrics

Loss = Callable[..., tuple[Array, Array | float, dict[str, Array]]]

# The names in a `train` row that a task or a layer may not give to a metric of its own.
RESERVED = {"loss", "weight", "split", "step", "tokens", "tokens_per_second", "learning_rate"}
RESERVED |= {"gradient_norm", "parameter_norm"}


class OfTextLoss(float):
    """A figure that holds for `text_task`'s own loss, and not for one that replaces it.

    The mark travels with the number, through `dataclasses.replace` and a wrapped `evaluate`. A
    validation loss also knows the `arguments` that it is of.
    """

    arguments: tuple = ()


class TextParts(NamedTuple):
    """What `text_task` made, so that a task can tell which parts have been replaced.

    `evaluate(params, split, final, own_loss=, sampler=)` validates with any that are.
    """

    loss: Loss
    batch: Callable
    evaluate: Callable[..., Metrics]


def _no_text(*_: Any, **__: Any) -> tuple:
    raise ConfigError("only a task from text_task has hidden_states: use tformer.hidden_states")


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

    `frozen` is a tree of arrays that are not trained, such as a teacher's weights. If it is set,
    the loss gets it as the keyword `frozen`, sharded as parameters are.
    `generate(params, prompt_ids, key, decode_config)` returns the ids that follow a prompt, and
    takes the place of the built-in searches in `Model.generate`.

    A task from `text_task` has `hidden_states(params, batch, dropout_keys)`, for a loss of your
    own. It runs the model on a batch as `train.precision`, `implementation` and `remat` say. It
    returns the vector at each token, and the losses that layers added, to add to your summed loss.
    With `return_shared=True` it also returns a dict of what layers left by `call.write_shared`.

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
    frozen: Any = dataclasses.field(default=None, repr=False)
    generate: Callable[..., Any] | None = None
    hidden_states: Callable[..., tuple] = _no_text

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
    text: TextParts | None = None

    def __post_init__(self) -> None:
        if "valid" not in self.splits or isinstance(self.splits, str):
            raise ConfigError(f"a task's splits must be a tuple with 'valid', not {self.splits!r}")
        if self.has_replaced_loss and isinstance(self.flops_per_token, OfTextLoss):
            object.__setattr__(self, "flops_per_token", None)
        if self.has_text_evaluation:
            object.__setattr__(self, "evaluate", self.text_evaluation)

    @property
    def has_replaced_loss(self) -> bool:
        """Whether it comes from `text_task`, but has another loss."""
        return self.text is not None and self.loss is not self.text.loss

    @property
    def has_text_evaluation(self) -> bool:
        """Whether it comes from `text_task`, and its `evaluate` has not been replaced."""
        function = getattr(self.evaluate, "func", self.evaluate)
        return self.text is not None and function is self.text.evaluate

    @functools.cached_property
    def text_evaluation(self) -> Callable[[Params, str, bool], Metrics]:
        """The `evaluate` of `text_task`, for this task's own loss and sampler."""
        assert self.text
        own_loss = None
        if self.has_replaced_loss:
            sums = _compiled_validation(self.loss, self.before_split)
            own_loss = functools.partial(sums, self.frozen)
        return functools.partial(self.text.evaluate, own_loss=own_loss, sampler=self.generate)


def given_frozen(loss: Loss, frozen: Any) -> Loss:
    """The loss with its keyword `frozen`, which a task that has no such weights need not take."""
    return loss if frozen is None else functools.partial(loss, frozen=frozen)


def loss_sums(
    loss: Loss, params: Any, batch: dict[str, Array], keys: Array
) -> tuple[Array, dict[str, Array]]:
    """Calls a task's loss. Returns its total, and all of its sums with `loss` and `weight`."""
    with blaming("the task's loss"):
        found = loss(params, batch, keys)
    match found:
        case total, weight, dict(metrics) if not metrics.keys() & RESERVED:
            sums = metrics | {"loss": total, "weight": weight}
            if not any(jnp.ndim(value) for value in sums.values()):
                return total, {name: jnp.float32(value) for name, value in sums.items()}
    raise ConfigError(
        "a task's loss must return (the summed loss, its weight, a dict of summed metrics), "
        "all of them scalars, and neither it nor a layer may name a metric "
        f"{', '.join(sorted(RESERVED))}"
    )


def _compiled_validation(loss: Loss, before_split: Callable) -> Callable:
    """A loss's sums on a held-out batch, without dropout. A row's key goes by its number."""

    def sums(frozen: Any, params: Params, batch: dict[str, Array], first_row: int) -> Any:
        numbers = first_row + jnp.arange(len(batch["tokens"]))
        keys = jax.vmap(jax.random.fold_in, (None, 0))(jax.random.key(0), numbers)
        with dropout.is_off(True), full_precision():
            inputs = from_host((before_split(batch), keys))
            return replicated(loss_sums(given_frozen(loss, frozen), params, *inputs)[1])

    return jax.jit(sums)


def evaluate(task: Task, params: Params, split: str, *, final: bool) -> Metrics:
    """The task's metrics on a split, checked, as JSON. Only final ones may be text or None."""
    metrics = task.evaluate(params, split, final)
    scored = getattr(metrics.get("loss"), "arguments", ()) if isinstance(metrics, dict) else ()
    if scored and task.text and task.has_replaced_loss and task.batch is task.text.batch:
        # Its `evaluate` passes on that of a task which still had the built-in loss.
        own = task.text_evaluation(*scored)
        metrics = own | metrics | {"loss": own["loss"]}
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
