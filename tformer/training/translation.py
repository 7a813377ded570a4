"""The task of the paper: predict each target token from the source and the tokens before it."""

import functools
import logging

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array

from tformer.config.experiment import Experiment
from tformer.config.model import ModelConfig
from tformer.config.record import resolve
from tformer.data.corpus import Corpus, Pair
from tformer.data.token_cache import PackedCorpus
from tformer.data.tokenizer import Tokenizer
from tformer.errors import ConfigError
from tformer.kernels.implementation import Implementation
from tformer.kernels.vocabulary_loss import vocabulary_loss
from tformer.layers.linear import Params
from tformer.models.teacher_forcing import teacher_forced
from tformer.models.tokens import within_positions
from tformer.models.transformer import init_model
from tformer.runs.folder import Metrics
from tformer.runs.model import Model
from tformer.runs.translating import translate_lines
from tformer.training.device import compute_dtype
from tformer.training.evaluation import evaluate_pairs, mean_loss, translation_scores
from tformer.training.task import Loss, Task

_SHOWN_SAMPLES = 3
_log = logging.getLogger(__name__)


def translation_loss(
    config: ModelConfig,
    start_id: int,
    label_smoothing: float,
    dtype: DTypeLike,
    implementation: Implementation,
) -> Loss:
    """Cross-entropy summed over target tokens. Segment ids say what is padding, token ids never."""

    def loss(params: Params, batch: dict[str, Array], dropout_key: Array) -> tuple[Array, Array]:
        x = teacher_forced(params, config, batch, start_id, dtype, implementation, dropout_key)
        weights = (batch["target_segment_ids"] != 0).astype(jnp.float32)
        table = params["embedding"]["tokens"]
        total = vocabulary_loss(x, table, batch["target"], weights, label_smoothing, implementation)
        return total, weights.sum()

    return loss


def check_translation(experiment: Experiment) -> None:
    """Refuses sections that are each valid but cannot train a translator together."""
    model, train, length = experiment.model, experiment.train, experiment.data.max_length
    if not (model.encoder_layers and model.decoder_layers):
        raise ConfigError(
            "a translator needs model.encoder_layers and model.decoder_layers above 0"
        )
    if within_positions(model, length) < length:
        raise ConfigError(
            f"data.max_length={length} is more than model.max_positions={model.max_positions}"
        )
    if train.batch_tokens < length * train.micro_batches:
        raise ConfigError(
            f"train.batch_tokens={train.batch_tokens} must hold a row of data.max_length={length} "
            f"for each of train.micro_batches={train.micro_batches}"
        )


def translation_task(
    experiment: Experiment, corpora: dict[str, Corpus], tokenizer: Tokenizer
) -> Task:
    """Reads every split, so that a fault in any of them shows before training starts."""
    if experiment.model.vocab_size not in (None, tokenizer.vocab_size):
        raise ConfigError(
            f"model.vocab_size={experiment.model.vocab_size}, but the tokenizer has "
            f"{tokenizer.vocab_size} tokens: leave it unset, and use --tokenizer.vocab_size"
        )
    config = resolve(experiment, tokenizer.vocab_size).model
    data, train = experiment.data, experiment.train
    held_out = {split: list(corpora[split].pairs()) for split in corpora if split != "train"}
    packed = PackedCorpus(corpora["train"], tokenizer, data.max_length)
    rows, dtype = train.batch_tokens // data.max_length, compute_dtype(train.precision)
    _log.info("Data: %s; %.1f epochs", packed.describe(), train.steps * rows / len(packed))
    _log.info("Computing in %s on the %s path", dtype.name, train.implementation)

    def evaluate(params: Params, split: str, final: bool) -> Metrics:
        model, pairs = Model(params, config, tokenizer, experiment.decode), held_out[split]
        if final:
            return evaluate_pairs(model, pairs, data.target)
        samples = _sample_scores(model, pairs[: train.eval_samples], data.target)
        return {"loss": mean_loss(model, pairs), **samples}

    return Task(
        init=functools.partial(init_model, config=config),
        batch=lambda step: packed.batch(train.seed, step, rows),
        loss=translation_loss(
            config, tokenizer.start_id, train.label_smoothing, dtype, train.implementation
        ),
        evaluate=evaluate,
    )


def _sample_scores(model: Model, pairs: list[Pair], language: str) -> Metrics:
    if not pairs:
        return {}
    sources, references = zip(*pairs, strict=True)
    outputs, _ = translate_lines(model.params, model.config, model.tokenizer, model.decode, sources)
    for source, output, reference in zip(
        sources[:_SHOWN_SAMPLES], outputs, references, strict=False
    ):
        _log.info("  %r -> %r (reference: %r)", source, output, reference)
    scores = translation_scores(outputs, references, language)
    return {f"sample_{name}": scores[name] for name in ("bleu", "chrf", "exact_match")}
