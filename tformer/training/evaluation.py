"""How good a model is on held-out text."""

import logging
import math
from collections.abc import Sequence

import numpy as np

from tformer.config.experiment import Experiment
from tformer.config.sections import DataConfig, masked_share
from tformer.data.columns import Example
from tformer.data.corpus import is_complete
from tformer.data.documents import in_parts
from tformer.data.scripts import bleu_tokenizer_for
from tformer.errors import InputError
from tformer.inference.model import Model
from tformer.inference.predicting import Prediction, joined
from tformer.inference.scoring import encode_examples, fits_context, most_tokens, score_ids
from tformer.inference.translating import translate_lines
from tformer.runs.folder import Metrics

_SHOWN_SAMPLES, _SHOWN_TOKENS = 3, 40
_log = logging.getLogger(__name__)


def evaluate_text(
    model: Model, examples: Sequence[Example], experiment: Experiment, *, final: bool
) -> Metrics:
    """`loss` is in nats per token, without label smoothing.

    The `final` metrics count what was cut or left out. Before that, samples are logged.
    """
    train = experiment.train
    samples = None if final else train.eval_samples
    if model.config.is_encoder_decoder:
        return _of_translator(model, examples, experiment.data, samples)
    whole = filter(is_complete, examples)
    examples = [(*each[:-1], part) for each in whole for part in in_parts(each[-1:])]
    if model.config.decoder_layers:
        return _of_language_model(model, examples, samples)
    return _of_gap_filler(
        model, examples, masked_share(train.mask_rate, experiment.origin.format_1)
    )


def translation_scores(
    outputs: Sequence[str], references: Sequence[str], data: DataConfig
) -> Metrics:
    """What `sacrebleu` gives on the raw text, and the share of lines that are exactly right."""
    import sacrebleu

    asked = data.bleu_tokenizer
    tokenize = bleu_tokenizer_for(references) if asked == "auto" else asked
    # Without `force`, it warns of text that is tokenised already.
    bleu = sacrebleu.BLEU(tokenize=tokenize, force=tokenize == "none")
    scores: Metrics = {}
    for name, metric in (("bleu", bleu), ("chrf", sacrebleu.CHRF())):
        scores[name] = metric.corpus_score(outputs, [references]).score
        scores[f"{name}_signature"] = str(metric.get_signature())
    pairs = zip(outputs, references, strict=True)
    return scores | {"exact_match": sum(a.strip() == b.strip() for a, b in pairs) / len(outputs)}


def _of_translator(
    model: Model, pairs: Sequence[Example], data: DataConfig, samples: int | None
) -> Metrics:
    """The loss on all pairs, and the scores of its translations: of all, or of some samples."""
    most, encoded = most_tokens(model), encode_examples(model, pairs)
    kept = [index for index, pair in enumerate(encoded) if max(map(len, pair)) < most]
    if not kept:
        raise InputError(f"every pair to evaluate has more than {most} tokens")
    found = joined(score_ids(model, [encoded[index] for index in kept]))
    bits = _bits_per_byte(found, [pairs[index] for index in kept])
    metrics = {"loss": _loss(found), "bits_per_byte": bits}
    if samples == 0:
        return metrics
    stride = max(1, len(pairs) // samples) if samples else 1  # A corpus may be sorted by length.
    sources, references = zip(*pairs[::stride][:samples], strict=True)
    outputs, cut, split = translate_lines(model, sources)
    scores = translation_scores(outputs, references, data)
    if samples:
        _show(sources, outputs, references)
        return metrics | {f"sample_{key}": scores[key] for key in ("bleu", "chrf", "exact_match")}
    counts = {"cut_outputs": len(cut), "split_sources": split}
    return metrics | scores | counts | {"dropped_from_loss": len(pairs) - len(kept)}


def _of_language_model(model: Model, examples: Sequence[Example], samples: int | None) -> Metrics:
    """All text is scored, so a prompt that does not fit beside it loses its start."""
    encoded = encode_examples(model, examples)
    loss = _loss(found := joined(score_ids(model, encoded)))
    metrics = {
        "loss": loss,
        "perplexity": math.exp(min(loss, 80)),
        "bits_per_byte": _bits_per_byte(found, examples),
    }
    *given, text = examples[0]
    if samples:
        prompt = "".join(given) or text[: min(30, len(text) // 2)].rsplit(" ", 1)[0]
        reference = text if given else text[len(prompt) :]
        _show([prompt], model.generate([prompt], max_new_tokens=_SHOWN_TOKENS), [reference[:60]])
    if samples is None and given:
        metrics["cut_prompts"] = sum(not fits_context(model, *pair, True) for pair in encoded)
    return metrics


def _of_gap_filler(model: Model, examples: Sequence[Example], mask_rate: float) -> Metrics:
    """Every token is hidden once, among about `mask_rate` of its text, and never left to be seen.

    `baseline_accuracy` is that of always guessing the commonest of these very tokens.
    """
    passes = max(2, round(1 / mask_rate))
    found = joined(score_ids(model, encode_examples(model, examples), passes))
    return {
        "loss": _loss(found),
        "accuracy": float(np.mean(found.best_tokens[:, 0] == found.targets)),
        "baseline_accuracy": float(np.bincount(found.targets).max() / len(found.targets)),
    }


def _bits_per_byte(found: Prediction, examples: Sequence[Example]) -> float:
    """It does not depend on the tokenizer. End tokens add to the bits, not to the bytes."""
    size = sum(len(example[-1].encode()) for example in examples)
    return _loss(found) * len(found.targets) / math.log(2) / max(1, size)


def _loss(found: Prediction) -> float:
    return -float(found.log_probs.mean(dtype=np.float64))


def _show(given: Sequence[str], outputs: Sequence[str], references: Sequence[str]) -> None:
    for texts in zip(given[:_SHOWN_SAMPLES], outputs, references, strict=False):
        _log.info("  %r -> %r (reference: %r)", *texts)
