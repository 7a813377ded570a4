"""How good a model is on held-out text."""

import logging
import math
import re
from collections.abc import Sequence

import numpy as np

from tformer.config.experiment import Experiment
from tformer.config.sections import DataConfig
from tformer.data.columns import Example
from tformer.data.corpus import is_complete
from tformer.data.documents import in_parts
from tformer.errors import InputError
from tformer.inference.model import Model
from tformer.inference.predicting import Prediction, joined
from tformer.inference.scoring import encode_examples, most_tokens, score_ids
from tformer.inference.translating import translate_lines
from tformer.runs.folder import Metrics

# sacreBLEU's own choices for Japanese and Korean need MeCab; characters need nothing.
_BLEU_TOKENIZERS = {"zh": "zh", "ja": "char", "ko": "char"}
_SHOWN_SAMPLES, _SHOWN_TOKENS = 3, 40
_log = logging.getLogger(__name__)


def evaluate_text(
    model: Model, examples: Sequence[Example], experiment: Experiment, *, final: bool
) -> Metrics:
    """`loss` is in nats per token, without label smoothing. Unless `final`, samples are logged."""
    samples = 0 if final else experiment.train.eval_samples
    if model.config.translates:
        return _of_translator(model, examples, experiment.data, None if final else samples)
    whole = filter(is_complete, examples)
    examples = [(*each[:-1], part) for each in whole for part in in_parts(each[-1:])]
    if model.config.decoder_layers:
        return _of_language_model(model, examples, samples)
    return _of_gap_filler(model, examples, experiment.train.mask_rate)


def translation_scores(
    outputs: Sequence[str], references: Sequence[str], data: DataConfig
) -> Metrics:
    """What `sacrebleu` gives on the raw text, and the share of lines that are exactly right."""
    import sacrebleu

    language, asked = re.split("[-_]", data.target.lower().split(".")[-1])[0], data.bleu_tokenizer
    tokenize = _BLEU_TOKENIZERS.get(language, "13a") if asked == "auto" else asked
    # Without `force`, it warns of text that is tokenised already.
    bleu = sacrebleu.BLEU(tokenize=tokenize, force=asked == "none")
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
    most = most_tokens(model)
    kept = [pair for pair in encode_examples(model, pairs) if max(map(len, pair)) < most]
    if not kept:
        raise InputError(f"every pair to evaluate has more than {most} tokens")
    if len(kept) < len(pairs):
        _log.warning("the loss leaves out %d pairs of over %d tokens", len(pairs) - len(kept), most)
    metrics = {"loss": _loss(joined(score_ids(model, kept)))}
    if samples == 0:
        return metrics
    stride = max(1, len(pairs) // samples) if samples else 1  # A corpus may be sorted by length.
    sources, references = zip(*pairs[::stride][:samples], strict=True)
    outputs, cuts = translate_lines(model, sources)
    scores = translation_scores(outputs, references, data)
    if samples:
        _show(sources, outputs, references)
        return metrics | {f"sample_{key}": scores[key] for key in ("bleu", "chrf", "exact_match")}
    if cuts:
        _log.warning(
            "%d of %d translations met decode.max_new_tokens or max_source_tokens; in line %d, %s",
            *(len(dict(cuts)), len(pairs), cuts[0][0] + 1, cuts[0][1]),
        )
    return metrics | scores


def _of_language_model(model: Model, examples: Sequence[Example], samples: int) -> Metrics:
    """Bits per byte do not depend on the tokenizer. End tokens add to the bits, not the bytes."""
    found = joined(score_ids(model, encode_examples(model, examples)))
    loss, size = _loss(found), sum(len(example[-1].encode()) for example in examples)
    if samples:
        *given, text = examples[0]
        prompt = "".join(given) or text[: min(30, len(text) // 2)].rsplit(" ", 1)[0]
        reference = text if given else text[len(prompt) :]
        _show([prompt], model.generate([prompt], max_new_tokens=_SHOWN_TOKENS), [reference[:60]])
    return {
        "loss": loss,
        "perplexity": math.exp(min(loss, 80)),
        "bits_per_byte": loss * len(found.targets) / math.log(2) / size,
    }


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


def _loss(found: Prediction) -> float:
    return -float(found.log_probs.mean(dtype=np.float64))


def _show(given: Sequence[str], outputs: Sequence[str], references: Sequence[str]) -> None:
    for texts in zip(given[:_SHOWN_SAMPLES], outputs, references, strict=False):
        _log.info("  %r -> %r (reference: %r)", *texts)
