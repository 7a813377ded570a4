"""The built-in task: it reads the text, and trains the model on its objective."""

import dataclasses
import functools
import logging
from collections.abc import Sequence
from typing import Any

import numpy as np

from tformer.api.contract import CAUSALITY, quick_faults
from tformer.config.experiment import Experiment
from tformer.config.objectives import ObjectiveSpec
from tformer.config.ranking import Ranking
from tformer.config.record import with_derived_fields
from tformer.config.schedules import rows_after
from tformer.data.batches import Batch
from tformer.data.chat import chat_format
from tformer.data.lengths import Lengths
from tformer.data.mixture import (
    fingerprint_of,
    open_splits,
    set_names,
    sources_of,
    training_sources,
)
from tformer.data.packing.documents import PackedDocuments
from tformer.data.packing.mixture import PackedMixture
from tformer.data.packing.splitting import Splitter
from tformer.devices.features import compute_dtype
from tformer.errors import ConfigError
from tformer.inference.generating import Sampler
from tformer.inference.model import model_of
from tformer.inference.predicting import StepSettings
from tformer.inference.searching import decodes_with_cache
from tformer.kernels.hardware import hardware
from tformer.layers.linear import Params
from tformer.models.costs import flops_per_token
from tformer.models.packed import UNMASKED_ROWS, with_totals
from tformer.models.tokens import within_positions
from tformer.models.transformer import init_model
from tformer.runs.folder import Metrics
from tformer.tasks.activations import activation_statistics
from tformer.tasks.evaluation import OwnLoss, evaluate_sets
from tformer.tasks.finetuning import with_starting_model
from tformer.tasks.kernel_choice import choose_implementation
from tformer.tasks.loss import batch_hidden_states, with_token_dropout
from tformer.tasks.objectives import objective_for
from tformer.tasks.task import Loss, OfTextLoss, Task, TextParts
from tformer.tasks.text_data import (
    choose_tokenizer,
    dropped_examples,
    in_memory,
    log_data,
    with_labels,
    with_tokenizer_file,
)

# The least rise of the validation loss, relative and absolute, that is worth a warning.
# A smaller one is noise, or too little to act on.
_SHARE, _NATS = 0.01, 0.01
_log = logging.getLogger(__name__)


def text_task(experiment: Experiment, loss: Loss | None = None) -> Task:
    """The built-in `Task` for the experiment's text and objective, such as translation.

    A batch has `tokens` and `segment_ids` to read, and `targets` with their `weights`, each of
    [rows, length]. For translation it also has `source` and `source_segment_ids`. For a masked
    language model it has `places`, the indices of the masked tokens, to which the targets belong,
    and the `unmasked` tokens. Every split is read here, so that a fault in any of them shows before
    training starts.

    A `loss` of your own, given here or by `dataclasses.replace`, is validated too: on batches of
    the held-out text, in which segment 0 is padding. Its keys are then fixed, and tformer's dropout
    is off under them. The model's plain loss is reported as `cross_entropy`. The task's FLOPs are
    unknown, unless you give it a `flops_per_token`.

    >>> tformer.text_task(tformer.load_experiment("numbers")).batch(1)["tokens"].shape
    (20, 32)
    """
    experiment = with_tokenizer_file(experiment)
    if not experiment.origin.is_resolved:  # A launch has done this already.
        experiment = with_labels(with_starting_model(experiment))
    check_trainable(experiment)
    _check_architecture(experiment)
    data, train, splits = experiment.data, experiment.train, open_splits(experiment)
    for split in splits.keys() - {"train"}:
        splits[split] = {name: in_memory(part) for name, part in splits[split].items()}
    objective = objective_for(experiment.model, train.objective)
    tokenizer: Any = choose_tokenizer(experiment, objective.spec, splits)
    sources = training_sources(splits, tokenizer)
    each = {name: objective.pack(*part, tokenizer) for name, part in sources.items()}
    log_data(experiment, splits | {"train": sources}, packed := PackedMixture(each, data.weights))
    if data.across_documents and not all(isinstance(x, PackedDocuments) for x in each.values()):
        raise ConfigError("data.across_documents is for running text, and not for pairs or chats")
    valid = [example for _, corpus in splits["valid"].values() for example in corpus.examples()]
    lengths = Lengths.most(objective.lengths(experiment, rows, valid) for rows in each.values())

    sized = with_derived_fields(experiment, tokenizer and tokenizer.vocab_size)
    config, (path, reason) = sized.model, choose_implementation(experiment)
    dtype, scored = (
        compute_dtype(train),
        train.mask_rate if objective.spec.masks_tokens else 1,
    )
    _log.info("Computing in %s on the %s path%s", dtype.name, path, reason and f"; {reason}")
    plain = with_token_dropout(text_loss(sized), train.token_dropout, tokenizer, path)
    if config.decoder_layers and not config.labels:
        decodes_with_cache(config)  # If it does not, the log says so before training starts.
    length = train.lengthened(data.max_length)
    flops = flops_per_token(config, length, scored) if has_flops(experiment) else None
    after = functools.partial(rows_after, experiment, row_length=data.max_length)

    trains_chat_tokens = train.lora_chat_tokens and any(x.holds_chat for _, x in sources.values())
    split_tokens = Splitter(tokenizer, train) if train.split_rate else None
    step = StepSettings(dtype, path, train.batch_tokens // train.micro_batches, data.max_length)

    def batch(step: int, rows: slice = slice(None)) -> Batch:
        found = packed.batch(train.seed, step, numbers := range(after(step - 1), after(step)), rows)
        if split_tokens:
            found = split_tokens(found, step, len(numbers), rows)
        if data.across_documents:
            ids = np.ones_like(found["segment_ids"])
            found |= {"segment_ids": ids, UNMASKED_ROWS: ids[:, :1]}
        return found

    def evaluate(
        params: Params, split: str, final: bool, own_loss: OwnLoss | None, sampler: Sampler | None
    ) -> Metrics:
        model = model_of(experiment, params, tokenizer, lengths)
        model = dataclasses.replace(model, sampler=sampler, step_settings=None if final else step)
        own_loss = own_loss if train.valid_loss == "own" else None
        metrics = evaluate_sets(objective, model, splits[split], final=final, own_loss=own_loss)
        if not own_loss and train.valid_loss == "own":
            metrics["loss"] = OfTextLoss(metrics["loss"])
            metrics["loss"].arguments = params, split, final
        dropped = (
            dropped_examples(experiment, sources, packed) if final and split == "valid" else {}
        )
        return metrics | {f"dropped_{reason}": count for reason, count in dropped.items()}

    def progress(step: int) -> dict[str, float]:
        return {f"epochs/{name}".rstrip("/"): x for name, x in packed.epochs(after(step)).items()}

    return Task(
        init=functools.partial(init_model, config=config),
        batch=batch,
        loss=loss or plain,
        evaluate=evaluate,  # type: ignore[arg-type]
        text=TextParts(plain, batch, evaluate),
        hidden_states=batch_hidden_states(config, dtype, path, train.remat),
        before_split=with_totals,
        splits=tuple(splits)[1:],
        tokenizer=tokenizer,
        fingerprints={split: fingerprint_of(parts) for split, parts in splits.items()},
        flops_per_token=flops and OfTextLoss(flops / scored),
        row_length=data.max_length,
        rows_per_epoch=len(packed),
        progress=progress,
        review=_warn_of_overfitting,
        activations=functools.partial(activation_statistics, config=config, dtype=dtype),
        lengths=lengths,
        rows_digest=packed.digest,
        lora_tokens=tuple(chat_format(tokenizer).special_ids) if trains_chat_tokens else (),
    )


def text_loss(experiment: Experiment) -> Loss:
    """The loss of the experiment's objective, in its precision and on its path."""
    config, train = experiment.model, experiment.train
    how = compute_dtype(train), choose_implementation(experiment)[0], train.remat
    loss = objective_for(config, train.objective).loss
    return loss(config, train.label_smoothing, *how, train.z_loss)


def has_flops(experiment: Experiment) -> bool:
    """Whether the estimate of `flops_per_token` holds for this experiment.

    It does not under LoRA, which skips most gradients, or for a classifier, which counts texts.
    """
    objective = objective_for(experiment.model, experiment.train.objective)
    return not (experiment.train.lora_rank or objective.spec.labelled)


def fingerprints_of(experiment: Experiment) -> dict[str, str]:
    """The fingerprint of each split, as `text_task` would give it, without tokenizing."""
    return {split: fingerprint_of(parts) for split, parts in open_splits(experiment).items()}


def check_trainable(experiment: Experiment) -> None:
    """Refuses an experiment that this machine cannot train, whatever its data."""
    check_sections(experiment)
    path, _ = choose_implementation(experiment)
    if path == "cudnn" and hardware().platform != "gpu":
        raise ConfigError("train.implementation=cudnn needs a GPU, and JAX finds none")


def check_sections(experiment: Experiment) -> None:
    """Refuses sections of the config that are each valid, but not together."""
    model, train, length = experiment.model, experiment.train, experiment.data.max_length
    objective = objective_for(model, train.objective)
    objective.check(experiment)
    if train.select not in ("", "last") and not experiment.task:
        check_metric(experiment, train.select, "train.select", final=False)
    if (
        any(x.data.prefix for x in sources_of(experiment).values())
        and not objective.spec.needs_source
    ):
        raise ConfigError("data.prefix is for translation: a model with one stack has no source")
    if train.split_rate:
        _check_splitting(experiment, objective.spec)
    if within_positions(model, length) < length:
        raise ConfigError(
            f"data.max_length={length} is more than model.max_positions={model.max_positions}"
        )
    if train.batch_tokens < length * train.micro_batches:
        raise ConfigError(
            f"train.batch_tokens={train.batch_tokens} must hold a row of data.max_length={length} "
            f"for each of train.micro_batches={train.micro_batches}"
        )


def check_metric(experiment: Experiment, metric: str, flag: str, *, final: bool) -> None:
    """Refuses a metric that validation does not report: at the end if `final`, else in training."""
    *sets, name = Ranking(metric).name.split("/")
    objective_for(experiment.model, experiment.train.objective).spec.check_metric(
        name, flag, final=final
    )
    if sets and not (known := set_names(experiment)).issuperset(sets):
        names = ", ".join(sorted(known)) or "none with a name"
        raise ConfigError(f"{flag}={metric} names no validation set: there are {names}")


def _check_splitting(experiment: Experiment, objective: ObjectiveSpec) -> None:
    """Refuses a `train.split_rate` where tokens cannot be split, or have no room to be."""
    model, length = experiment.model, experiment.data.max_length
    if objective.masks_tokens or objective.labelled:
        raise ConfigError("train.split_rate is for translation and for predicting the next token")
    # A source shares a wider row with others, so at worst each of its tokens is split.
    longest = 2 * length if objective.needs_source else experiment.train.lengthened(length)
    if within_positions(model, longest) < longest:
        raise ConfigError(
            f"train.split_rate could lengthen a text to {longest} tokens, which is more than "
            f"model.max_positions={model.max_positions}: lower data.max_length"
        )


def _check_architecture(experiment: Experiment) -> None:
    """Refuses a decoder that sees later tokens, whose loss would look too good to be true.

    A run that an earlier version allowed to start may also go on, with the code that it had.
    """
    model, origin = experiment.model, experiment.origin
    goes_on = origin.has_begun and not origin.accepts_code_change
    if len(model.pattern) > (depth := max(model.encoder_layers, model.decoder_layers)):
        _log.warning("The model has %d layers, so the rest of model.pattern is not used", depth)
    for fault in quick_faults(model) if model.own_slots else ():
        if fault.startswith(CAUSALITY) and not goes_on:
            raise ConfigError(
                f"with your own layers the decoder sees what it should predict: {fault}. "
                "Keep to call.mask, or where call.causal is True, to earlier positions"
            )
        _log.warning("With your own layers, %s: see tformer.check_contract", fault)


def _warn_of_overfitting(rows: Sequence[Metrics], label: str) -> None:
    """Warns if the validation loss has risen from its lowest while the training loss fell."""
    valid = [row for row in rows if row["split"] == "valid"]
    train = [row for row in rows if row["split"] == "train"]
    if not valid:
        return
    best, last = min(valid, key=lambda row: row["loss"]), valid[-1]
    until_best = [row for row in train if row["step"] <= best["step"]]
    has_risen = last["loss"] - best["loss"] > max(_SHARE * best["loss"], _NATS)
    if has_risen and until_best and train[-1]["loss"] < until_best[-1]["loss"]:
        _log.warning(
            "%sthe model overfits: its validation loss rose from %.4g at step %d to %.4g at step "
            "%d, while its training loss fell. More text helps most; else try a higher "
            "--model.dropout or --train.token_dropout, or a shorter run",
            *(label, best["loss"], best["step"], last["loss"], last["step"]),
        )
