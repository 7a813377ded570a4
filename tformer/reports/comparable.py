"""Which runs can be ranked together, and by which metric."""

from collections.abc import Sequence

from tformer.config.ranking import Ranking
from tformer.reports.summaries import Summary

_ACROSS_TOKENIZERS = ("bits_per_byte", "chrf")


def fair_ranking(ranking: Ranking, runs: Sequence[Summary]) -> Ranking:
    """The ranking that was asked for, or one that compares across tokenizers if it must.

    If the metric is per token and runs on the same text have different tokenizers, bits per byte or
    chrF takes its place, provided that every finished run has it.
    """
    tokenizers: dict[str, set[str]] = {}
    for run in runs:
        if run.tokenizer and _is_per_token(ranking, run):
            tokenizers.setdefault(run.validation, set()).add(run.tokenizer)
    if any(len(each) > 1 for each in tokenizers.values()):
        for name in _ACROSS_TOKENIZERS:
            if all(f"valid.{name}" in run.results for run in runs if run.results):
                return Ranking(name)
    return ranking


def comparability_key(ranking: Ranking, run: Summary) -> tuple[str, ...]:
    """What finished runs must share to compare: the validation text, and how it is tokenized."""
    tokenizer = run.tokenizer if _is_per_token(ranking, run) else ""
    return run.validation, tokenizer, run.bleu_tokenizer if ranking.name == "bleu" else ""


def _is_per_token(ranking: Ranking, run: Summary) -> bool:
    """Whether the metric depends on the tokenizer, as loss and masked-token accuracy do."""
    if run.objective.labelled:  # A classifier's metrics are per text.
        return False
    is_of_masks = run.objective.masks_tokens and "accuracy" in ranking.name
    return ranking.name in ("loss", "perplexity") or is_of_masks
