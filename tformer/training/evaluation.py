"""How good a translator is on a list of pairs."""

import logging
import re
from collections.abc import Sequence

import numpy as np
import sacrebleu

from tformer.data.corpus import Pair
from tformer.errors import InputError
from tformer.runs.folder import Metrics
from tformer.runs.model import Model
from tformer.runs.scoring import encode_pairs, most_tokens, token_log_probs
from tformer.runs.translating import translate_lines

# sacreBLEU's own choices for Japanese and Korean need MeCab; characters need nothing.
_BLEU_TOKENIZERS = {"zh": "zh", "ja": "char", "ko": "char"}
_log = logging.getLogger(__name__)


def evaluate_pairs(model: Model, pairs: Sequence[Pair], language: str) -> Metrics:
    """The loss, and the scores of the model's own translations."""
    sources, references = zip(*pairs, strict=True)
    outputs, cuts = translate_lines(
        model.params, model.config, model.tokenizer, model.decode, sources
    )
    if lines := sorted({index + 1 for index, _ in cuts}):
        _log.warning("%d of %d lines were cut, from line %d on", len(lines), len(pairs), lines[0])
    return {"loss": mean_loss(model, pairs), **translation_scores(outputs, references, language)}


def mean_loss(model: Model, pairs: Sequence[Pair]) -> float:
    """Nats per target token, end tokens included, without label smoothing."""
    most = most_tokens(model.config)
    kept = [pair for pair in encode_pairs(model.tokenizer, pairs) if max(map(len, pair)) <= most]
    if not kept:
        raise InputError(f"every pair to evaluate has more than {most} tokens")
    if len(kept) < len(pairs):
        _log.warning("the loss leaves out %d pairs of over %d tokens", len(pairs) - len(kept), most)
    log_probs = token_log_probs(model.params, model.config, model.tokenizer.start_id, kept)
    return -float(np.concatenate(log_probs).mean(dtype=np.float64))


def translation_scores(outputs: Sequence[str], references: Sequence[str], language: str) -> Metrics:
    """What `sacrebleu` gives on the raw text, and the share of lines that are exactly right."""
    tokenize = _BLEU_TOKENIZERS.get(re.split("[-_]", language.lower())[0], "13a")
    scores: Metrics = {}
    for name, metric in (("bleu", sacrebleu.BLEU(tokenize=tokenize)), ("chrf", sacrebleu.CHRF())):
        scores[name] = metric.corpus_score(outputs, [references]).score
        scores[f"{name}_signature"] = str(metric.get_signature())
    pairs = zip(outputs, references, strict=True)
    return scores | {"exact_match": sum(a.strip() == b.strip() for a, b in pairs) / len(outputs)}
