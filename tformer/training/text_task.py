"""The built-in task: it reads the text, and trains the model on its objective."""

import functools
import logging

import jax

from tformer.api.contract import CAUSALITY, quick_faults
from tformer.config.experiment import Experiment
from tformer.config.ranking import Ranking
from tformer.config.record import resolve
from tformer.data.corpus import Corpus, is_complete
from tformer.data.splits import open_named, open_split
from tformer.data.tokenizer import UnknownTextError
from tformer.data.vocabulary import check_encodable, tokenizer_for
from tformer.devices.features import compute_dtype
from tformer.errors import ConfigError, InputError
from tformer.layers.linear import Params
from tformer.models.costs import flops_per_token
from tformer.models.packed import with_totals
from tformer.models.tokens import within_positions
from tformer.models.transformer import init_model
from tformer.objectives import objective_for
from tformer.pipelines.model import model_of
from tformer.runs.folder import Metrics
from tformer.training.finetuning import starting_tokenizer
from tformer.training.kernel_choice import choose_implementation
from tformer.training.task import Task
from tformer.training.token_dropout import with_token_dropout

_log = logging.getLogger(__name__)


def text_task(experiment: Experiment) -> Task:
    """The task of `train.objective`: translation, next-token prediction or masked LM.

    A batch has `tokens` and `segment_ids` to read, and `targets` with their `weights`. For
    translation it also has `source` and `source_segment_ids`; for masked LM, the targets' `places`.
    Every split is read here, so that a fault in any of them shows before training starts.
    """
    check_trainable(experiment)
    _check_architecture(experiment)
    corpora = open_text(experiment)
    path, reason = choose_implementation(experiment, jax.default_backend())
    data, train, splits = experiment.data, experiment.train, tuple(corpora)[1:]
    objective = objective_for(experiment.model, train.objective)
    held_out = {split: list(corpora[split].examples()) for split in splits}
    if not any(map(is_complete, held_out["valid"])):
        raise InputError(f"the held-out end of {corpora['valid'].name} is blank: set --data.valid")
    tokenizer = starting_tokenizer(experiment) or tokenizer_for(
        corpora["train"], experiment.tokenizer, objective.spec, experiment.origin.format_1
    )
    try:
        tokenizer.encode(data.prefix)
    except UnknownTextError as error:
        raise UnknownTextError("data.prefix", error.lacked, error.word) from None
    for split in corpora:
        if getattr(data, split) and tokenizer.can_refuse_text:
            check_encodable(open_named(experiment, split), tokenizer, data.encoding)
    if experiment.model.vocab_size not in (None, tokenizer.vocab_size):
        raise ConfigError(
            f"model.vocab_size={experiment.model.vocab_size}, but the tokenizer has "
            f"{tokenizer.vocab_size} tokens: leave it unset, and use --tokenizer.vocab_size"
        )
    config, example = resolve(experiment, tokenizer.vocab_size).model, held_out["valid"][0]
    packed = objective.pack(experiment, corpora["train"], tokenizer)
    count, dtype = train.batch_tokens // data.max_length, compute_dtype(train.precision)
    _log.info("Data: %s; %.1f epochs", packed.describe(), train.steps * count / len(packed))
    for split, shared in corpora["train"].overlap.items():
        if shared:
            why = "repeat earlier ones" if split == "repeats" else f"are in the {split} text too"
            _log.info("Left out of training: %d examples that %s", shared, why)
    _log.info("Validation opens with %s", " -> ".join(repr(text[:60]) for text in example))
    _log.info("Computing in %s on the %s path%s", dtype.name, path, reason and f"; {reason}")
    loss = objective.loss(config, train.label_smoothing, dtype, path, train.remat, train.z_loss)
    dropped = dict(packed.dropped)
    if not (data.keep_overlap or experiment.origin.format_1):
        dropped["overlap"] = sum(corpora["train"].overlap.values())
    lengths = objective.lengths(experiment, packed, held_out["valid"])
    scored = train.mask_rate if objective.spec.masks_tokens else 1
    flops = flops_per_token(config, data.max_length, scored)

    def evaluate(params: Params, split: str, final: bool) -> Metrics:
        model = model_of(experiment, params, tokenizer, lengths)
        metrics = objective.evaluate(model, held_out[split], experiment, final=final)
        if final and split == "valid":
            metrics |= {f"dropped_{reason}": count for reason, count in dropped.items()}
        return metrics

    return Task(
        init=functools.partial(init_model, config=config),
        batch=lambda step, rows=slice(None): packed.batch(train.seed, step, count, rows),
        loss=with_token_dropout(loss, train.token_dropout, tokenizer, path),
        evaluate=evaluate,
        before_split=with_totals,
        splits=splits,
        tokenizer=tokenizer,
        fingerprints={split: corpus.fingerprint for split, corpus in corpora.items()},
        flops_per_token=flops and flops / scored,
        lengths=lengths,
        rows_digest=packed.digest,
    )


def open_text(experiment: Experiment) -> dict[str, Corpus]:
    """The corpus of each split that the experiment has, `train` first."""
    splits = ("train", "valid", "test") if experiment.data.test else ("train", "valid")
    return {split: open_split(experiment, split) for split in splits}


def check_trainable(experiment: Experiment) -> None:
    """Refuses what this machine cannot train, on any data."""
    check_sections(experiment)
    path, _ = choose_implementation(experiment, jax.default_backend())
    if path == "cudnn" and jax.default_backend() != "gpu":
        raise ConfigError("train.implementation=cudnn needs a GPU, and JAX finds none")


def check_sections(experiment: Experiment) -> None:
    """Refuses sections that are each valid, but not together."""
    model, train, length = experiment.model, experiment.train, experiment.data.max_length
    objective = objective_for(model, train.objective)
    objective.check(experiment)
    if train.select not in ("", "last") and not experiment.task:
        objective.spec.check_metric(Ranking(train.select).name, "train.select", final=False)
    if experiment.data.prefix and not objective.spec.needs_source:
        raise ConfigError("data.prefix is for translation: a model with one stack has no source")
    if within_positions(model, length) < length:
        raise ConfigError(
            f"data.max_length={length} is more than model.max_positions={model.max_positions}"
        )
    if train.batch_tokens < length * train.micro_batches:
        raise ConfigError(
            f"train.batch_tokens={train.batch_tokens} must hold a row of data.max_length={length} "
            f"for each of train.micro_batches={train.micro_batches}"
        )


def _check_architecture(experiment: Experiment) -> None:
    """Refuses a decoder that sees later tokens, whose loss would look too good to be true.

    A run of format 1 was allowed to start, so it may also resume.
    """
    model = experiment.model
    if len(model.pattern) > (depth := max(model.encoder_layers, model.decoder_layers)):
        _log.warning("The model has %d layers, so the rest of model.pattern is not used", depth)
    for fault in quick_faults(model) if model.own_slots else ():
        if fault.startswith(CAUSALITY) and not experiment.origin.format_1:
            raise ConfigError(
                f"with your own layers the decoder sees what it should predict: {fault}. "
                "Keep to call.mask, or where call.causal is True, to earlier positions"
            )
        _log.warning("With your own layers, %s: see tformer.check_contract", fault)
